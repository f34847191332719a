"""The allocations here really fail: they ask for more than any machine can address."""

import contextlib
import logging
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import zero_ext
from tests.harness import device, on_ranks
from tests.memory.engines import batches, build, build_pipeline, step, train, train_pipeline
from zero_ext.memory import inventory


class Greedy:
    def __call__(self, *_):
        try:
            torch.empty(2**58, dtype=torch.uint8, device=device())
        except RuntimeError as error:
            self.error = error
            raise


@contextlib.contextmanager
def logged():
    messages = []
    with mock.patch.object(
        logging.getLogger("zero_ext"), "handle", lambda record: messages.append(record.getMessage())
    ):
        yield messages


@pytest.mark.quick
@pytest.mark.parametrize("phase", [pytest.param("forward", marks=pytest.mark.any_device), "backward", "step"])
@on_ranks(1)
def test_what_is_held_is_logged_once_and_the_same_error_comes_through(phase):
    engine, greedy = build({"cache": False}), Greedy()
    train(engine, 1)
    hooks = {
        "forward": engine.module.head.register_forward_hook,
        "backward": engine.module.embedding.weight.register_hook,
        "step": engine.optimizer.register_step_pre_hook,
    }
    hooks[phase](greedy)
    with logged() as messages, pytest.raises(RuntimeError) as raised:
        step(engine, next(batches(1)))
    assert raised.value is greedy.error and len(messages) == 1
    place = device().type
    assert "rank 0 ran out of memory" in messages[0] and f"  parameters: 24.5 KiB on {place}\n" in messages[0]
    assert re.search(rf"optimizer state: 49\.0 KiB on {place}", messages[0])
    assert ("gradients: none" in messages[0]) == (phase == "forward")
    assert re.search(r"(heap|device) cache: .* releasable; .* free", messages[0])


@on_ranks(1)
def test_open_gathers_are_listed_with_their_call_sites_and_the_report_file_gets_it():
    from zero_ext.memory.report.reader import read_runs

    engine = build({"watch": True}, 3)
    engine.module.head.register_forward_hook(Greedy())
    with logged() as messages, pytest.raises(RuntimeError), zero_ext.GatheredParameters(engine.module.head.weight):
        engine(next(batches(1)))
    assert len(messages) == 1 and re.search(r"open gathers:\n +8\.0 KiB .*test_oom\.py:\d+", messages[0]), messages
    (event,) = read_runs(Path("zero_ext_report"))[0].ranks[0].events
    assert f"zero_ext: {event.message}" == messages[0]


@on_ranks(2)
def test_a_pipeline_lists_its_micro_batches_on_the_rank_that_failed():
    engine = build_pipeline({})
    if dist.get_rank() == 0:
        engine.module.forward_funcs[0].weight.register_hook(Greedy())
    with logged() as messages, pytest.raises(RuntimeError):
        train_pipeline(engine, 1)
    assert len(messages) == (dist.get_rank() == 0)
    assert all("micro-batches in flight:\n    " in message for message in messages), messages


@on_ranks(1)
def test_a_stock_pipeline_reports_too():
    engine = build_pipeline({"pipeline": False})
    engine.module.forward_funcs[0].register_forward_hook(Greedy())
    with logged() as messages, pytest.raises(RuntimeError):
        train_pipeline(engine, 1)
    assert len(messages) == 1


@on_ranks(1)
def test_other_errors_are_not_reported_and_a_failing_report_hides_nothing():
    engine, greedy = build({}), Greedy()
    with logged() as messages, pytest.raises(RuntimeError, match="indices"):
        engine(torch.ones(2, 2))
    assert messages == []
    engine.module.head.register_forward_hook(greedy)
    failing = mock.patch.object(inventory, "held_bytes", side_effect=MemoryError)
    with logged() as messages, failing, pytest.raises(RuntimeError) as raised:
        engine(next(batches(1)))
    assert raised.value is greedy.error and messages == ["zero_ext: cannot list what is held: MemoryError()"]
