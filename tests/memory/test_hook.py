"""When the hook clears, on real engines and ranks."""

import csv
import ctypes.util
import gc
import json
import os
import pickletools
import statistics
import subprocess
import sys
import weakref
import zipfile
from pathlib import Path
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist

import zero_ext
from tests.comm.test_groups import without_direct_connections
from tests.harness import allocations, launch, on_ranks, run_ranks
from tests.memory.engines import (
    Model,
    batches,
    build,
    build_pipeline,
    clears,
    config_for,
    plugin_warnings,
    step,
    train,
    train_pipeline,
)
from tests.memory.scripted import GIB, ScriptedDevice
from zero_ext.config.settings import parse_section
from zero_ext.memory import allocators, cache
from zero_ext.memory.host import Headroom, HostMemory, resident_bytes


def vote_on_every_step():
    cache.VOTE_PERIOD_SECONDS = 0  # as with steps of a real model's length


def clear_steps(engine, steps, before_step=lambda number: None):
    cleared = []
    for number, tokens in enumerate(batches(steps, 4, 8), engine.global_steps + 1):
        before_step(number)
        before = clears(engine)
        step(engine, tokens)
        cleared += [number] * (clears(engine) - before)
    return cleared


def same_on_all_ranks(value):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, value)
    return all(theirs == value for theirs in everyone)


@pytest.mark.parametrize(
    ("section", "items"),
    [
        ({}, ["cache (pressure)"]),
        ({"every": 10}, ["cache (every 10 steps)"]),
        ({"every": 1, "gc_every": 5}, ["cache (every step, gc every 5 steps)"]),
        ({"policy": "off", "gc_every": 2}, ["cache (gc every 2 steps)"]),
        (False, []),
    ],
)
def test_start_up_items(section, items):
    assert cache.describe(parse_section({"cache": section}).cache) == items


@pytest.mark.quick
@pytest.mark.parametrize("stage", [0, 3])
@on_ranks(2)
def test_every_counts_optimizer_steps_not_micro_batches(stage):
    engine = build({"cache": {"every": 2}}, stage, gradient_accumulation_steps=3)
    assert clear_steps(engine, 14) == [6, 12]


@pytest.mark.quick
@pytest.mark.parametrize("own_engine", [True, False])
@on_ranks(2)
def test_every_works_in_a_pipeline(own_engine):
    engine = build_pipeline({"cache": {"every": 2}, "pipeline": own_engine})
    train_pipeline(engine, 5)
    engine.eval_batch(iter([(tokens, tokens) for tokens in batches(2, 8, 8)]))
    assert clears(engine) == 2


@on_ranks(1)
def test_a_step_skipped_for_overflow_counts():
    engine = build({"cache": {"every": 1}}, 2, fp16={"enabled": True, "initial_scale_power": 32})
    train(engine, 2)
    assert engine.skipped_steps == clears(engine) == 2


@on_ranks(2)
def test_every_works_under_accelerate():
    import accelerate

    zero_ext.install()
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    accelerate.PartialState(backend="gloo")
    config = config_for(2, {"cache": {"every": 2}}, gradient_accumulation_steps=2, zero_allow_untested_optimizer=True)
    del config["optimizer"]
    accelerator = accelerate.Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin(hf_ds_config=config))
    model = Model()
    engine, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    for tokens in batches(10):
        with accelerator.accumulate(engine):
            accelerator.backward(engine(tokens))
            optimizer.step()
    assert (engine.global_steps, clears(engine)) == (5, 2)
    assert accelerator.unwrap_model(engine, keep_fp32_wrapper=False) is model


@on_ranks(1)
def test_checkpoints_hold_nothing_of_the_plugin_and_the_interval_resumes():
    engine = build({"cache": {"every": 4}, "watch": True}, 3)
    train(engine, 3)
    engine.save_checkpoint("saved")
    for path in Path("saved").rglob("*.pt"):
        with zipfile.ZipFile(path) as archive:
            (pickled,) = [archive.read(name) for name in archive.namelist() if name.endswith("data.pkl")]
        words = {argument for _, argument, _ in pickletools.genops(pickled) if isinstance(argument, str)}
        assert {word for word in words if "zero_ext" in word} <= {"zero_ext"}  # the key in the user's own config
    resumed = build({"cache": {"every": 4}}, 3)
    resumed.load_checkpoint("saved")
    assert clear_steps(resumed, 6) == [4, 8]


@pytest.mark.quick
@on_ranks(1, 3)
def test_pressure_on_one_rank_makes_all_clear_on_the_same_step():
    vote_on_every_step()
    scripted = ScriptedDevice().install()

    def script(number):
        if dist.get_rank() == dist.get_world_size() - 1 and number == 4:
            scripted.retries += 1
        if dist.get_rank() == 0 and number == 9:
            scripted.reserved = 79 * GIB

    engine = build({})
    with plugin_warnings() as warnings, mock.patch.object(allocators.HostHeap, "clear") as clear_heap:
        assert clear_steps(engine, 14, script) == [5, 10]
    assert scripted.clears == 2 and not clear_heap.called and not warnings
    assert zero_ext.memory_stats(engine)["cache_released_bytes"] == (59 if dist.get_rank() == 0 else 10) * GIB


@on_ranks(2)
def test_ranks_with_different_clocks_agree_and_miss_no_retry():
    scripted, ticks = ScriptedDevice().install(), iter(range(10**6))
    cache.time = mock.Mock(monotonic=lambda: next(ticks) * (0.001, 0.05)[dist.get_rank()])

    def script(number):
        scripted.retries += number == 30 and dist.get_rank() == 1

    cleared = clear_steps(build({}), 140, script)
    assert len(cleared) == 1 and 30 < cleared[0] <= 32 + cache.MOST_STEPS_BETWEEN_VOTES and same_on_all_ranks(cleared)
    assert next(ticks) < 15  # the clock is read once for each vote


@on_ranks(2)
def test_futile_clears_back_off_with_one_warning_and_recover():
    vote_on_every_step()
    scripted = ScriptedDevice().install()

    def refill(number):
        if dist.get_rank() == 1:
            scripted.reserved = (79 if number <= 50 or number == 80 else 40) * GIB

    engine = build({})
    with plugin_warnings() as warnings:
        assert clear_steps(engine, 50, refill) == [2, 4, 6, 11, 20, 37]
        assert zero_ext.memory_stats(engine)["backing_off"]
        assert clear_steps(engine, 35, refill) == [81]
        assert not zero_ext.memory_stats(engine)["backing_off"]
    assert len(warnings) == (dist.get_rank() == 0)
    assert all("does not end the pressure on rank 1's device cache" in warning for warning in warnings)


@pytest.mark.any_device
@on_ranks(2)
def test_votes_work_without_direct_connections():
    vote_on_every_step()
    scripted = ScriptedDevice().install()
    without_direct_connections()
    engine = build({})

    def script(number):
        scripted.retries += number == 3 and dist.get_rank() == 1

    assert clear_steps(engine, 6, script) == [4]


@on_ranks(2)
def test_a_calm_step_clears_nothing_and_allocates_no_tensor():
    vote_on_every_step()
    engine = build({})
    train(engine, 3)
    assert allocations(lambda: [engine._zero_ext_observer.stepped(engine) for _ in range(5)]) == (0, 0)
    assert clears(engine) == 0


def fragment_the_heap():
    """Leaves 128 MiB free between blocks that stay in use."""
    blocks = [torch.ones(2**14) for _ in range(2048 + 64)]
    return blocks[::33]


@on_ranks(2)
def test_low_host_memory_on_one_rank_really_returns_the_heap():
    vote_on_every_step()
    engine = build({})
    kept = fragment_the_heap()
    assert clear_steps(engine, 3) == []
    before = resident_bytes()
    if dist.get_rank() == 1:
        HostMemory.headroom = lambda self: Headroom(2**27, 8 * GIB)  # a mock of a container that is nearly full
    assert clear_steps(engine, 12) == [5]  # once: after it, the heap has nothing more to give
    assert before - resident_bytes() > 100 * 2**20 and len(kept) == 64


def resident_between_steps(section):
    engine, resident = build(section, 3, Model(width=256, depth=10)), []
    for tokens in batches(8, 128, 3072):
        step(engine, tokens)
        resident.append(resident_bytes())
    return statistics.mean(resident[3:])


def test_clearing_every_step_lowers_resident_memory_under_zero3():
    never, always = (run_ranks(2, resident_between_steps, {"cache": policy}) for policy in (False, {"every": 1}))
    assert all(cleared < 0.85 * kept for kept, cleared in zip(never, always, strict=True)), (never, always)


def test_a_replaced_malloc_is_noticed():
    library = ctypes.util.find_library("jemalloc") or pytest.skip("needs jemalloc")
    code = "from zero_ext.memory.allocators import present; print('allocators:', len(present()))"
    replaced = subprocess.run([sys.executable, "-c", code], env={**os.environ, "LD_PRELOAD": library}, stdout=-1)
    assert b"allocators: 0" in replaced.stdout


@on_ranks(1)
def test_a_policy_with_nothing_to_clear_says_so():
    allocators.present = tuple
    with plugin_warnings() as warnings:
        train(build({"cache": {"every": 1}, "watch": True}), 6)
    assert len(warnings) == 1 and "the cache policy has no effect" in warnings[0]


class Cycle:
    def __init__(self):
        self.me = self


@pytest.mark.quick
@on_ranks(2)
def test_gc_every_collects_on_the_same_step_with_automatic_collection_off():
    engine = build({"cache": {"policy": "off", "gc_every": 3}}, 1, disable_python_gc=True)
    if not hasattr(engine, "collect_python_gc"):
        gc.disable()  # this release does not have the key
    collected = []
    for number, tokens in enumerate(batches(7), 1):
        garbage = weakref.ref(Cycle())
        step(engine, tokens)
        collected += [number] * (garbage() is None)
    assert collected == [3, 6] and not gc.isenabled()
    assert (zero_ext.memory_stats(engine)["gc_collections"], clears(engine)) == (2, 0)


@on_ranks(2)
def test_the_monitor_gets_the_worst_ranks_figures():
    scripted = ScriptedDevice().install()
    engine = build({"cache": {"every": 2}}, csv_monitor={"enabled": True, "output_path": "logs", "job_name": "job"})

    def script(number):
        scripted.allocated = number * 100 + (50 if number % 2 == dist.get_rank() else 0)

    def column(name):
        with open(f"logs/job/Memory_{name}.csv") as file:
            return [tuple(map(int, row)) for row in list(csv.reader(file))[1:]]

    clear_steps(engine, 5, script)
    if dist.get_rank() == 0:
        assert column("device_live_bytes") == [(4, 150), (8, 250), (12, 350), (16, 450)]
        assert column("cache_clears") == [(4, 0), (8, 1), (12, 1), (16, 2)]
        assert all(value > 2**26 for _, value in column("process_bytes"))


@pytest.mark.parametrize("stage", [0, 2, 3])
@on_ranks(2)
def test_memory_stats_are_plain_and_tell_the_kinds_of_state_apart(stage):
    weights = sum(parameter.nbytes for parameter in Model().parameters())
    engine = build({}, stage)
    train(engine, 2)
    stats = zero_ext.memory_stats(engine)
    assert json.loads(json.dumps(stats)) == stats
    assert stats["parameters_bytes"] == weights / (2 if stage == 3 else 1)
    # Adam's two moments. ZeRO halves them and adds half a master copy, which at stage 3 may be the shard itself.
    assert round(stats["optimizer_state_bytes"] / weights, 1) in {0: [2], 2: [1.5], 3: [1, 1.5]}[stage]
    engine.backward(engine(next(batches(1))))
    assert zero_ext.memory_stats(engine)["gradients_bytes"] >= weights / (2 if stage else 1)


@on_ranks(1)
def test_other_engines_and_the_class_are_untouched():
    before = dict(vars(deepspeed.DeepSpeedEngine))
    build({"cache": {"every": 1}})
    stock = build(None)
    train(stock, 2)
    assert dict(vars(deepspeed.DeepSpeedEngine)) == before and clears(stock) == 0


SCRIPT = """
import deepspeed
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
from tests.memory.engines import *
engine = build({"watch": True}, 3)
train(engine, 1)
"""


@pytest.mark.slow
def test_a_launched_job_ends_cleanly_with_a_vote_unread(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    result = launch("train.py", cwd=tmp_path, env={"PYTHONPATH": os.pathsep.join(paths)})
    assert "cache (pressure), watch" in result.stdout
    assert sorted(os.listdir(tmp_path / "zero_ext_report")) == ["rank0.jsonl", "rank1.jsonl"]
