"""Errors that reach every rank, and calls that some ranks skip."""

import os
import time
from unittest import mock

import pytest
import torch.distributed as dist

from tests.harness import on_ranks
from zero_ext import ConfigError, comm
from zero_ext.comm import attendance


@pytest.mark.quick
@on_ranks(3)
def test_an_error_on_one_rank_is_raised_on_all():
    rank = dist.get_rank()
    failures = comm.Failures(comm.world("a test"), "Testing", ConfigError)
    expected = (KeyError, "key") if rank == 1 else (ConfigError, "Testing failed.\nOn rank 1: KeyError: 'key'")
    with pytest.raises(expected[0], match=expected[1]), failures.together():
        if rank == 1:
            raise KeyError("key")
    with failures.together():
        pass
    assert failures.holding(lambda: 1 // (rank - 2), "held")() == [-1, -1, "held"][rank]
    with pytest.raises(ConfigError, match="Testing failed. No harm.\nOn rank 2: ZeroDivisionError"):
        failures.raise_together("No harm.")


@on_ranks(4)
def test_a_roll_call_waits_for_slow_ranks_and_not_for_those_that_skip_it():
    rank, world, pair = dist.get_rank(), comm.world("a vote"), dist.new_group([1, 2])
    comm.set_slow_rank_warning(0.8)
    with mock.patch.object(attendance, "_PATIENCE_SECONDS", 0.3):
        # Rank 1 stands in a barrier, and yet comes in the end.
        time.sleep(1.5 * (rank == 2))
        if rank in (1, 2):
            dist.barrier(pair)
        comm.roll_call("save")

        for callers, elsewhere, place in (([0], dist.barrier, "torch.distributed"), ([0, 1, 2], world.max, "a vote")):
            if rank in callers:
                with pytest.raises(comm.CommError, match=f"Every rank must call save, but rank 3 .*{place}.*Do so"):
                    comm.roll_call("save", "Do so.")
            elsewhere()
            time.sleep(0.2 * (rank == 3))
            open(f"came {place} {rank}", "w").close()
            comm.roll_call("save")
            assert all(os.path.exists(f"came {place} {other}") for other in range(4))

    if rank == 0:
        with pytest.raises(comm.CommError, match="Every rank must call save, but rank 3 has exited"):
            comm.roll_call("save")
    elif rank == 3:
        comm.job._job()._finalizer()
