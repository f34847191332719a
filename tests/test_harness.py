import os

import pytest
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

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


@on_ranks(2, stand_in=True)
def test_the_stand_in_keeps_an_accelerators_rules_and_counts_its_bytes():
    accelerator, rank = get_accelerator(), dist.get_rank()
    assert (accelerator.current_device(), device()) == (0, torch.device("fake", rank))
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=device()) + torch.ones(2)
    for stray in (torch.ones(2), torch.ones(2, device=f"fake:{1 - rank}"), torch.ones(2, 2, device=device()).T):
        with pytest.raises(RuntimeError, match="NCCL would refuse"):
            dist.all_reduce(stray)

    accelerator.set_device(rank)
    del stray
    before, kept = accelerator.memory_allocated(), [torch.ones(1000, device=device())]
    assert allocations(lambda: kept.append((kept[0] + 1).sin())) == (8000, 4000)
    assert allocations(lambda: kept.append(torch.view_as_complex(kept[0].add_(1).view(-1, 2)))) == (0, 0)
    assert allocations(lambda: kept.append(kept[0].cpu())) == (0, 0)
    assert allocations(lambda: kept[1].untyped_storage().resize_(0)) == (0, -4000)
    assert accelerator.memory_stats()["allocated_bytes.all.current"] == before + 4000
    assert accelerator.max_memory_allocated() == before + 8000
