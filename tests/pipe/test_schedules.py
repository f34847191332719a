"""Schedules, plans and the simulator. None of this needs a rank."""

import gc
import itertools
import math
import subprocess
import sys

import pytest

from zero_ext import ConfigError
from zero_ext.plan.early_receives import with_early_receives
from zero_ext.plan.lowering import Exchange, Expect, Gather, PlanError, Reduce, in_flight, lower, needed_by
from zero_ext.plan.overlap import tuned
from zero_ext.plan.program import OVERLAP_LATENCY, PlanOptions, proven_program
from zero_ext.plan.routes import routed_program
from zero_ext.plan.schedules import (
    EVALUATION,
    SCHEDULES,
    Action,
    B,
    F,
    Placement,
    W,
    all_actions,
    check_fit,
    placement_for,
    unsplit,
)
from zero_ext.plan.simulator import simulate
from zero_ext.plan.verifier import prove


def proven(name, placement, count, whole=False):
    actions = all_actions(name, placement, count)
    for latency in (None, OVERLAP_LATENCY):
        plan = lower(list(map(unsplit, actions)) if whole else actions, placement, latency)
        programs = with_early_receives(plan, placement.stages) if latency else plan.programs
        prove(programs, placement, count, training=name != EVALUATION)
        assert [[step for step in program if isinstance(step, Action)] for program in programs] == (
            list(map(unsplit, actions)) if whole else actions
        )


@pytest.mark.parametrize("name", SCHEDULES)
def test_tuning_for_overlap_costs_neither_time_nor_memory(name):
    for ranks, rounds in itertools.product(range(1, 7), (2, 3, 5)):
        placement, count = placement_for(name, ranks), rounds * ranks
        before = all_actions(name, placement, count)
        after = tuned(before, placement, OVERLAP_LATENCY)
        plans = [lower(actions, placement, OVERLAP_LATENCY) for actions in (before, after)]
        prove(plans[1].programs, placement, count)
        assert plans[1].ticks <= plans[0].ticks
        assert all(max(in_flight(new)) <= max(in_flight(old)) for old, new in zip(before, after, strict=True))


def test_tuning_hides_transfers_and_saves_splits():
    placement = placement_for("dualpipev", 2)
    before = all_actions("dualpipev", placement, 8)
    assert lower(tuned(before, placement, 1), placement, 1).ticks < lower(before, placement, 1).ticks
    before = all_actions("zbv", placement, 8)
    assert sum(map(len, tuned(before, placement, 1))) < sum(map(len, before))
    placement = Placement(2).across([0, 1])
    for count in (8, 80):  # only the passes that fill and drain the pipeline stay split
        _, last_rank = tuned(all_actions("zb1p", placement, count), placement, 1)
        assert sorted(action.micro_batch for action in last_rank if action.kind is W) == [0, 1, count - 1]


@pytest.mark.parametrize("name", SCHEDULES)
def test_an_early_receive_passes_no_transfer_and_forces_no_wait(name):
    moved = 0
    for ranks, rank in itertools.combinations(range(4, -1, -1), 2):
        placement, used, last_from, expected = placement_for(name, ranks), {None}, {}, None
        for step, following in itertools.pairwise(
            proven_program(name, placement, 4 * ranks, rank, PlanOptions(overlap=True))
        ):
            if isinstance(step, Action):
                used.add(needed_by(step, placement.stages))
            elif isinstance(step, Expect):
                needed = used | {needed_by(following, placement.stages)}
                assert expected is None and all(last_from.get(early.sender) in needed for early in step.receives)
                expected, moved = step.exchange, moved + 1
            else:
                assert expected in (None, step)
                expected = None
                last_from.update((transfer.sender, transfer.message) for transfer in step.receives)
    assert moved


def test_zb1p_makes_room_for_a_link_between_nodes():
    assert Placement(4).across([7, 7, 7, 7]) == Placement(4)
    for nodes, slow in (([0, 1], 1), ([0, 0, 0, 1], 3), ([0, 0, 1, 1, 2, 2, 3, 3], 4)):
        plain = Placement(len(nodes))
        spread = plain.across(nodes)
        assert spread.slow_link_to == slow
        for count in range(1, 3 * plain.ranks):
            proven("zb1p", spread, count)
        before, after = (all_actions("zb1p", placement, 4 * plain.ranks) for placement in (plain, spread))
        assert [max(in_flight(mine)) for mine in after] == [max(in_flight(mine)) + 1 for mine in before]
        assert lower(after, spread, 1).ticks < lower(before, plain, 1).ticks


def least_count(name, ranks):
    return {"interleaved": ranks, "dualpipev": 2 * ranks}.get(name, 3)


@pytest.mark.slow
@pytest.mark.parametrize("name", SCHEDULES)
def test_no_deadlock_on_1_to_64_ranks(name):
    for ranks in range(1, 65):
        if least_count(name, ranks) <= 3 or ranks <= 17 or ranks in (33, 64):
            proven(name, placement_for(name, ranks), least_count(name, ranks))


@pytest.mark.parametrize("name", SCHEDULES)
def test_no_deadlock_for_any_count(name):
    for ranks in range(1, 7):
        for count in range(1, 4 * ranks + 2):
            placement = placement_for(name, ranks, stages_per_rank=2 + count % 3)
            proven(EVALUATION, placement, count)
            try:
                check_fit(name, placement, count)
            except ConfigError:
                continue
            proven(name, placement, count)
            if name == "dualpipev":
                proven(name, placement, count, whole=True)


@pytest.mark.parametrize("ranks", [2, 3, 4, 8, 16])
def test_figures_match_the_published_formulas(ranks):
    """Idle ticks, where a stage's forward pass takes one, and the most stage activations that a rank holds."""
    count = 4 * ranks
    published = {
        "1f1b": (3 * (ranks - 1), ranks),
        "zb1p": (ranks - 1, ranks),
        "interleaved": (3 * (ranks - 1), 3 * ranks - 1),
        "zbv": (ranks - 1, 2 * ranks),
    }
    for name, expected in published.items():
        figures = simulate(name, placement_for(name, ranks), count)
        assert (figures.ticks - figures.busy_ticks, max(figures.stages_in_flight)) == expected, name

    placement = placement_for("dualpipev", ranks)
    assert max(simulate("dualpipev", placement, count).stages_in_flight) == 2 * ranks + 1
    # DualPipeV's formula assumes that ranks exchange in step, as they do here without overlap.
    assert lower(all_actions("dualpipev", placement, count), placement, None).ticks - 6 * count == 2 * (ranks - 1)

    half = simulate("v_half", placement, count)
    assert half.peak_activations == math.ceil((ranks + 1) / 2)
    assert half.ticks - half.busy_ticks <= 6 * (ranks - 1)  # 1F1B's bubble, in these half-size stages' ticks


@pytest.mark.parametrize("name", SCHEDULES)
def test_neither_bubble_nor_memory_grows_with_the_count(name):
    few, many = (simulate(name, placement_for(name, 4), count) for count in (16, 160))
    assert (few.ticks - few.busy_ticks, few.stages_in_flight) == (many.ticks - many.busy_ticks, many.stages_in_flight)


def test_a_large_plan_is_cached():
    arguments = "1f1b", Placement(64), 512, 0, PlanOptions(overlap=True)
    assert routed_program(*arguments) is routed_program(*arguments)
    assert gc.isenabled()


def two_rank_programs():
    placement = Placement(2)
    return placement, lower(all_actions("1f1b", placement, 3), placement, None).programs


def test_the_verifier_finds_a_deadlock_that_gloo_would_forgive():
    placement, programs = two_rank_programs()
    for program in programs:  # both ranks now send before they receive
        index = next(i for i, step in enumerate(program) if isinstance(step, Exchange) and step.sends and step.receives)
        program[index : index + 1] = [Exchange(program[index].sends, ()), Exchange((), program[index].receives)]
    with pytest.raises(PlanError, match="deadlocks"):
        prove(programs, placement, 3)


def test_the_verifier_finds_transfers_that_cross():
    placement, programs = two_rank_programs()
    first, second = [i for i, step in enumerate(programs[1]) if isinstance(step, Exchange) and step.receives][:2]
    programs[1][first] = Exchange((), programs[1][second].receives)
    with pytest.raises(PlanError, match="delivers"):
        prove(programs, placement, 3)


def test_the_verifier_finds_work_left_out():
    placement, programs = two_rank_programs()
    programs[0].pop()
    with pytest.raises(PlanError, match="undone"):
        prove(programs, placement, 3)


@pytest.mark.parametrize("name", SCHEDULES)
def test_each_stage_is_gathered_once_and_reduced_once_in_a_step_of_any_length(name):
    for ranks, count, overlap in itertools.product((1, 2, 3, 5), (1, 3, 7, 10), (False, True)):
        placement = placement_for(name, ranks)
        program = proven_program(name, placement, count, ranks // 2, PlanOptions(overlap, gather_once=True))
        for kind in (Gather, Reduce):
            stages = [step.stage for step in program if type(step) is kind]
            assert sorted(stages) == sorted(placement.stages_of(ranks // 2))


def test_a_reduction_does_not_hold_up_the_previous_stage():
    *_, last_send, last = proven_program("1f1b", Placement(2), 4, 1, PlanOptions(gather_once=True))
    assert type(last) is Reduce and last_send.sends[0].message.is_gradient


def test_the_verifier_finds_a_pass_on_weights_that_are_not_gathered():
    placement, programs = two_rank_programs()
    for program, message in [
        ([programs[0][0], Gather(0), *programs[0][1:], Reduce(0)], "not gathered"),
        ([Gather(0), *programs[0][:-1], Reduce(0), programs[0][-1]], "not gathered"),
        ([Gather(0), *programs[0]], "never reduces"),
    ]:
        with pytest.raises(PlanError, match=message):
            prove([program, programs[1]], placement, 3)


def test_the_planner_refuses_a_schedule_that_waits_for_itself():
    actions = [[Action(B, 0, 0), Action(F, 0, 0)], [Action(F, 1, 0), Action(B, 1, 0)]]
    with pytest.raises(PlanError, match="deadlocks"):
        lower(actions, Placement(2), None)


def test_planning_needs_no_torch():
    code = "import sys, zero_ext.pipe.simulator; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
