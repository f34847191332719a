"""The policy against a real CUDA allocator."""

import pytest
import torch
import torch.distributed as dist

import zero_ext
from tests.harness import device, on_ranks
from tests.memory.engines import batches, build, clears, step, train
from zero_ext.memory import allocators, cache

pytestmark = pytest.mark.gpu

MIB = 2**20


def allocate(size):
    return torch.empty(size, dtype=torch.uint8, device=device())


@on_ranks(1)
def test_an_interval_clear_empties_the_device_cache_and_keeps_the_peak_counter():
    engine = build({"cache": {"every": 2}})
    train(engine, 2)
    allocate(1024 * MIB)
    train(engine, 1)
    assert zero_ext.memory_stats(engine)["device_cached_bytes"] >= 900 * MIB
    reserved = torch.cuda.memory_reserved()
    train(engine, 1)
    assert reserved - torch.cuda.memory_reserved() >= 900 * MIB
    assert torch.cuda.max_memory_allocated() >= 1024 * MIB


@on_ranks(2)
def test_a_real_retry_on_one_rank_makes_both_clear():
    cache.VOTE_PERIOD_SECONDS = 0
    engine = build({})
    train(engine, 3)
    if dist.get_rank() == 1:
        allowed = torch.cuda.memory_reserved() + 1024 * MIB
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
        allocate(600 * MIB)
        allocate(700 * MIB)  # fits only once the allocator has flushed the block before
    counts = []
    for tokens in batches(4):
        step(engine, tokens)
        counts.append(clears(engine))
    assert counts == [0, 1, 1, 1]
    assert zero_ext.memory_stats(engine)["allocator_retries"] == dist.get_rank()


@on_ranks(1)
def test_release_memory_empties_the_pinned_cache():
    engine = build({})
    (pinned,) = [allocator for allocator in allocators.present() if allocator.name == "pinned"]
    block = torch.empty(256 * MIB, dtype=torch.uint8, pin_memory=True)
    zero_ext.release_memory(engine)
    assert pinned.usage().live >= 256 * MIB
    del block
    torch.empty(128 * MIB, dtype=torch.uint8, pin_memory=True)
    assert pinned.usage().releasable >= 128 * MIB
    zero_ext.release_memory(engine)
    assert pinned.usage().live + pinned.usage().cached < 128 * MIB


@on_ranks(2)
def test_a_calm_hook_does_not_wait_for_the_device():
    cache.VOTE_PERIOD_SECONDS = 0
    engine = build({"watch": True})
    train(engine, 3)
    dist.barrier()
    torch.cuda.synchronize()
    finished = torch.cuda.Event()
    torch.cuda._sleep(3 * 10**9)  # cycles: more than a second of queued work
    finished.record()
    for _ in range(3):
        engine._zero_ext_observer.stepped(engine)
    assert not finished.query()
