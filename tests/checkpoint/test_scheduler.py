from zero_ext.checkpoint.scheduler import Source, rearranged


def test_lists_by_group_follow_their_groups_and_others_stay():
    first = {"base_lrs": [1, 2], "decays": [10, 20], "milestones": [5, 9], "history": [7, 8, 9], "last_epoch": 4}
    second = {**first, "base_lrs": [3, 4], "decays": [30, 40]}
    own = {"base_lrs": [0, 0], "decays": [0, 0], "milestones": [5, 9], "history": [], "last_epoch": 0}
    state = rearranged(own, first, [Source(second, 1, 2), Source(first, 0, 2)])
    assert state == {**first, "base_lrs": [4, 1], "decays": [40, 10]}


def test_a_group_with_no_source_keeps_its_own_values():
    saved = {"base_lrs": [1], "_last_lr": [0.5]}
    state = rearranged({"base_lrs": [7, 8]}, saved, [None, Source(saved, 0, 1)])
    assert state == {"base_lrs": [7, 1], "_last_lr": [0.5, 0.5]}
