"""The watch on real engines: what it records, clean runs, and its own failures."""

import collections
import gc
import itertools
import json
import os
import re
import resource
import signal
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import zero_ext
from tests.harness import Storages, device, on_ranks
from tests.memory.engines import (
    batches,
    build,
    build_pipeline,
    collector_off,
    plugin_warnings,
    step,
    train,
    train_pipeline,
)
from tests.memory.test_leaks import STEPS, WATCH, list_on_every_layer, module_variable
from zero_ext.memory.watch import inquiry


@pytest.mark.quick
@on_ranks(2)
def test_only_the_leaking_rank_warns_and_records_it():
    engine, history = build(WATCH, 3), []
    with plugin_warnings() as warnings:
        for tokens in batches(STEPS):
            step(engine, tokens)
            if dist.get_rank() == 1:
                history.append(torch.ones(2**18))
    findings = zero_ext.memory_stats(engine)["findings"]
    recorded = [record["message"] for record in records() if record["type"] == "finding"]
    assert [f"zero_ext: {finding}" for finding in findings] == warnings
    assert recorded == findings and len(findings) == dist.get_rank()
    assert all(finding.startswith("rank 1 grows 1.0 MiB a step: ") for finding in findings)


def records():
    return [json.loads(line) for line in Path(f"zero_ext_report/rank{dist.get_rank()}.jsonl").read_text().splitlines()]


@on_ranks(1)
def test_a_new_leak_is_found_after_harmless_growth_and_after_another_leak():
    engine, losses, first, second = build(WATCH), [], [], []
    with plugin_warnings() as warnings:
        for number, tokens in enumerate(batches(170)):
            losses.append(step(engine, tokens).detach())
            first += [torch.ones(500)] * (number >= 60)
            second += [torch.ones(50_000)] * (number >= 120)
    assert [re.search(r"\.(\w+) \(list\)", warning)[1] for warning in warnings] == ["first", "second"], warnings


@on_ranks(1)
def test_slow_scales_find_one_growing_tensor_and_growth_outside_tensors():
    engine, tokens = build(WATCH), next(batches(1, 4, 4))
    watch = engine._zero_ext_observer.watch
    watch._inquiries[1] = inquiry.Inquiry(8, patient=True)  # the same logic as over 128 steps to a block
    everything, blobs = torch.ones(0), []
    with plugin_warnings() as warnings:
        for _ in range(70):
            everything = torch.cat([everything, torch.ones(2**15)])
            step(engine, tokens)
        for _ in range(130):
            blobs.append(bytearray(2**19))
            step(engine, tokens)
    assert re.search(r"grows 128\.0 KiB a step: \S+\.everything \(Tensor\) holds 1 tensor\.", warnings[0]), warnings
    assert re.search(r"grows 5\d\d\.\d KiB a step in live host memory outside tensors", warnings[1]), warnings


@pytest.mark.parametrize("stage", [0, 3])
@on_ranks(1)
def test_no_false_alarm_in_500_clean_steps(stage):
    engine = build(WATCH, stage)
    with plugin_warnings() as warnings, mock.patch.object(inquiry, "take_census") as census:
        train(engine, 500)
    assert warnings == [] and not census.called


@on_ranks(1)
def test_no_false_alarm_from_habits_that_look_like_growth():
    """Lengths that keep rising, detached losses, a bounded buffer, and a second engine that is in use."""
    teacher = build(WATCH)
    train(teacher, 1)
    engine, losses, recent = build(WATCH), [], collections.deque(maxlen=100)
    with plugin_warnings() as warnings, collector_off():
        for length in itertools.chain(range(8, 800, 8), range(8, 800, 8)):
            tokens = next(batches(1, length, length))
            with torch.no_grad():
                target = teacher.module.embedding(tokens) * teacher(tokens)
            losses.append(step(engine, tokens).detach())
            recent.append(target)
    assert warnings == []


@on_ranks(1)
def test_no_false_alarm_from_data_that_is_loaded_once_during_an_inquiry():
    engine, losses = build(WATCH), []
    with plugin_warnings() as warnings:
        for number, tokens in enumerate(batches(80)):
            losses.append(step(engine, tokens).detach())
            if number == 27:
                held_out = list(batches(40))
                engine.module.examples = list(batches(40))
    assert warnings == [] and len(held_out) == 40


@on_ranks(2)
def test_no_false_alarm_in_a_pipeline():
    engine = build_pipeline(WATCH)
    with plugin_warnings() as warnings:
        train_pipeline(engine, 60)
    assert warnings == []
    assert [record["step"] for record in records() if record["type"] == "sample"] == list(range(1, 61))


@on_ranks(1)
def test_the_watch_holds_no_tensor():
    engine, storages, history = build(WATCH), Storages(), []
    local = storages.watch(torch.ones(1000))
    with plugin_warnings() as warnings, collector_off():
        for tokens in batches(STEPS):
            history.append(storages.watch(torch.ones(1000)))
            step(engine, tokens)
        del history, local
        assert storages.live_bytes() == 0
    assert len(warnings) == 1


class Touchy:
    """A lazy proxy, such as some libraries keep among their globals."""

    def __getattribute__(self, name):
        raise AssertionError(f"the census read {name}")

    __eq__ = __len__ = __repr__ = __iter__ = __getattribute__


@on_ranks(1)
def test_the_census_runs_no_user_code_and_takes_any_tensor():
    engine, holder, history = build(WATCH), Touchy(), []
    holder.odd = [torch.eye(3).to_sparse(), torch.ones(10**12, device="meta"), torch.nn.UninitializedParameter()]
    holder.history = history
    del history
    with plugin_warnings() as warnings:
        for tokens in batches(STEPS):
            object.__getattribute__(holder, "history").append(tokens)
            step(engine, tokens)
    assert len(warnings) == 1 and ".holder.history (list)" in warnings[0], warnings


@on_ranks(1)
def test_a_census_is_bounded_and_still_finds_a_leak_beside_a_huge_container():
    engine, history = build(WATCH), []
    corpus = [[[]] for _ in range(200_000)] + [torch.ones(1) for _ in range(10)]
    with plugin_warnings() as warnings, mock.patch("zero_ext.memory.watch.walk.MOST_OBJECTS", 60_000):
        for tokens in batches(STEPS):
            history.append(tokens)
            step(engine, tokens)
    assert ".history (list)" in warnings[0] and "reached its limit" in warnings[0], (warnings, len(corpus))


@on_ranks(1)
def test_training_goes_on_when_the_census_fails_or_warnings_are_errors():
    engine = build(WATCH)
    with warnings.catch_warnings():
        warnings.simplefilter("error", zero_ext.ZeroExtWarning)
        module_variable(engine)
    assert len(zero_ext.memory_stats(engine)["findings"]) == 1
    with plugin_warnings() as told, mock.patch.object(inquiry, "take_census", side_effect=MemoryError):
        list_on_every_layer(engine)
    assert len(told) == 1 and "failed and is now off (MemoryError())" in told[0]
    assert engine.global_steps == 2 * STEPS == records()[-1]["step"]


@on_ranks(1)
def test_training_goes_on_when_the_figures_cannot_be_read():
    engine = build(WATCH)
    with plugin_warnings() as warnings, mock.patch("zero_ext.memory.allocators.figures", side_effect=OSError):
        train(engine, 3)
    train(engine, 1)
    assert len(warnings) == 1 and "cannot read the memory figures" in warnings[0]
    assert [record["step"] for record in records()[1:]] == [4]


@pytest.mark.parametrize("trouble", ["full disk", "a file in the folder's place"])
@on_ranks(1)
def test_training_and_the_watch_go_on_when_the_file_cannot_be_written(trouble):
    if trouble == "full disk":
        os.mkdir("zero_ext_report")
        os.symlink("/dev/full", "zero_ext_report/rank0.jsonl")
    else:
        Path("zero_ext_report").touch()
    with plugin_warnings() as warnings:
        module_variable(build(WATCH))
    assert len(warnings) == 2 and "cannot write" in warnings[0] and "module_level" in warnings[1]


@on_ranks(1)
def test_the_file_resumes_after_a_write_was_cut_short():
    from zero_ext.memory.report.reader import read_runs

    engine = build(WATCH)
    train(engine, 3)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize("zero_ext_report/rank0.jsonl") + 20, limits[1]))
    with plugin_warnings():
        train(engine, 3)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    train(engine, 2)
    (run,) = read_runs(Path("zero_ext_report"))
    assert [number for number, _ in run.ranks[0].series["process_bytes"]] == [1, 2, 3, 7, 8]
    assert run.notes == ["rank0.jsonl: skipped line 5, cut short or damaged."]


@pytest.mark.any_device
@on_ranks(1)
def test_samples_keep_live_cached_and_process_memory_apart():
    engine, tokens = build(WATCH), next(batches(1))
    for _ in range(3):
        step(engine, tokens)
    gc.collect()
    blocks = [torch.ones(2**14, device=device()) for _ in range(1024)]  # 64 MiB, in pieces that come from the heap
    step(engine, tokens)
    del blocks[:-1]
    step(engine, tokens)
    before, held, freed = [record for record in records() if record["type"] == "sample"][-3:]
    place = "heap" if device().type == "cpu" else "device"
    live, cached = f"{place}_live_bytes", f"{place}_cached_bytes"
    assert held[live] - before[live] == pytest.approx(2**26, rel=0.05) == held[live] - freed[live]
    assert freed[cached] - held[cached] == pytest.approx(2**26, rel=0.05)
    assert freed["process_bytes"] == pytest.approx(held["process_bytes"], abs=2**23)
    assert held["tensors_added"] - freed["tensors_added"] == pytest.approx(1023, abs=3)
