import os

import pytest
import torch
import torch.distributed as dist

from tests.harness import RankFailure, allocations, device, on_ranks, run_ranks


@pytest.mark.any_device
@on_ranks(1, 3)
def test_ranks_share_a_process_group():
    total = torch.tensor(dist.get_rank() + 1, device=device())
    dist.all_reduce(total)
    assert total.item() == sum(range(dist.get_world_size() + 1))


def fail_on_rank_1(how):
    if dist.get_rank() == 1:
        os._exit(3) if how == "dies" else pytest.fail("planted")
    dist.barrier()


@pytest.mark.parametrize(("how", "message"), [("dies", "rank 1: its process died"), ("raises", "planted")])
def test_a_failure_on_one_rank_fails_the_test(how, message):
    with pytest.raises(RankFailure, match=message):
        run_ranks(2, fail_on_rank_1, how)


def test_allocations_tell_the_peak_from_what_is_left():
    kept = []
    assert allocations(lambda: kept.append(torch.empty(1000).clone())) == (8000, 4000)
