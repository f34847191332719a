"""What the side channel costs as ranks are added: counted on real ranks, and computed for 1,024."""

import collections
import math
from unittest import mock

import psutil
import pytest
import torch.distributed as dist

from tests.harness import run_ranks
from zero_ext import comm
from zero_ext.activation.startup_check import StartupCheck
from zero_ext.comm import connections, job, rounds
from zero_ext.config.settings import Settings


class CountingStore:
    def __init__(self, store, counts):
        self._store, self._counts = store, counts

    def __getattr__(self, name):
        def call(keys, *rest):
            self._counts.update(calls=1, keys=len(keys) if isinstance(keys, list) else 1)
            return getattr(self._store, name)(keys, *rest)

        return call


def costs():
    store, process, before = collections.Counter(), psutil.Process(), psutil.Process().num_fds()
    comm.set_slow_rank_warning(None)  # on a busy machine its entries would be counted

    def counted(prefix, real=job.job_store):
        return CountingStore(real(prefix), store)

    with mock.patch.object(job, "job_store", counted), mock.patch.object(comm, "job_store", counted):
        check = StartupCheck("test", Settings())
        check.verify_if_all_arrive()
        check.verify(range(dist.get_world_size()))
        group = comm.world("a test")
    with mock.patch.object(connections.Sender, "send", autospec=True, side_effect=connections.Sender.send) as send:
        assert group.max(dist.get_rank()) == [dist.get_world_size() - 1]
        messages = send.call_count
        assert len(group.distinct(bytes(80))) == 1
        longest = max(len(call.args[1]) for call in send.call_args_list)
        assert group.broadcast(b"word", 1) == b"word"
    return {"descriptors": process.num_fds() - before, "messages": messages, "longest": longest, **store}


@pytest.mark.slow
@pytest.mark.parametrize("size", [4, 11, 32])
def test_each_ranks_cost_is_logarithmic_and_the_stores_is_near_linear(size):
    steps, ranks = math.ceil(math.log2(size)), run_ranks(size, costs, timeout=200)
    print(size, {key: (max(rank[key] for rank in ranks), sum(rank[key] for rank in ranks)) for key in ranks[0]})
    assert max(rank["descriptors"] for rank in ranks) == 3 + 2 * steps
    assert {rank["messages"] for rank in ranks} == {steps}
    assert max(rank["longest"] for rank in ranks) <= 100 + size / 8 + 1
    assert max(rank["calls"] for rank in ranks) <= 20
    assert sum(rank["keys"] for rank in ranks) <= size * (20 + 2 * steps)


@pytest.mark.parametrize("size", [*range(1, 20), 1000, 1024])
def test_the_rounds_reach_everyone_over_few_edges(size):
    plans = [rounds.dissemination(member, size) for member in range(size)]
    assert {len(plan) for plan in plans} == {math.ceil(math.log2(size))}
    heard = [1 << member for member in range(size)]
    for step in zip(*plans, strict=True):
        assert all(step[edge.target].source == member for member, edge in enumerate(step))
        heard = [own | heard[edge.source] for own, edge in zip(heard, step, strict=True)]
    assert set(heard) == {2**size - 1}

    root = size // 3
    reached, front, depth = [root], [root], -1
    while front:
        edges = [(member, child) for member in front for child in rounds.broadcast_tree(member, root, size)[1]]
        assert all(rounds.broadcast_tree(child, root, size)[0] == parent for parent, child in edges)
        assert all(child in (edge.target for edge in plans[parent]) for parent, child in edges)
        front, depth = [child for _, child in edges], depth + 1
        reached += front
    assert sorted(reached) == list(range(size)) and depth <= len(plans[0])
