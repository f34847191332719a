"""A failed step raises on every rank and leaves nothing behind."""

import contextlib
import itertools
import random
import time

import pytest
import torch
import torch.distributed as dist

import zero_ext
from tests.harness import RankFailure, allocations, on_ranks, run_ranks
from tests.pipe.test_data import as_callable
from tests.pipe.trial import ALL_SCHEDULES, Trial, adam, token_loss
from zero_ext.pipe.runtime import last_resort, transport


class Planted(Exception):
    pass


def failing(at_call, error=Planted):
    calls = itertools.count()

    def hook(*_):
        if next(calls) == at_call:
            raise error("planted")

    return hook


@contextlib.contextmanager
def fault(trial, where, layer, micro_batch, here=True, error=Planted):
    """Yields a feed. The fault strikes once, on the rank that runs that part, if ``here``."""
    strike = failing(micro_batch if here else -1, error)
    with contextlib.ExitStack() as stack:
        if where == "forward":
            stack.enter_context(trial.layers[layer].register_forward_hook(strike))
        elif where == "backward":
            stack.enter_context(next(trial.layers[layer].parameters()).register_hook(strike))
        elif where == "loss":
            trial.engine.module.loss_fn = lambda *pair: strike() or token_loss(*pair)
        yield (lambda batches: (strike() or batch for batch in batches)) if where == "fetch" else iter
    trial.engine.module.loss_fn = token_loss


def everyone(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def random_failures(trial, chooser, places, rounds):
    for _ in range(rounds):
        where, micro_batch = chooser.choice(places), chooser.randrange(trial.count)
        layer, replica = chooser.randrange(len(trial.layers)), chooser.randrange(trial.replicas)
        data, steps = trial.data(50, lengths=chooser.choice([[5], [5], [2, 7]])), trial.engine.global_steps
        with fault(trial, where, layer, micro_batch, replica == trial.replica) as feed:
            with pytest.raises((Planted, zero_ext.PipelineStepError)) as caught:
                trial.engine.train_batch(feed(data[trial.replica]))
        culprits = [rank for rank, own in enumerate(everyone(caught.type is Planted)) if own]
        assert culprits and trial.engine.global_steps == steps
        if caught.type is Planted:
            assert f"rank {dist.get_rank()}, stage " in caught.value.__notes__[0]
        else:
            assert (caught.value.rank, caught.value.micro_batch) == (culprits[0], micro_batch)
            assert f"in the {where}" in str(caught.value) and "Planted: planted" in str(caught.value)
        trial.step()


@pytest.mark.slow
@pytest.mark.any_device
@pytest.mark.parametrize("schedule", ALL_SCHEDULES)
@on_ranks(2, 3)
def test_random_failure_points(schedule):
    chooser = random.Random(f"{schedule}{dist.get_world_size()}")
    for overlap in (False, True):
        trial = Trial(schedule, overlap=overlap, clip=0.5)
        random_failures(trial, chooser, ["fetch", "forward", "loss", "backward"], rounds=5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("schedule", "zero", "precision", "places"),
    [
        ("1f1b", 0, "fp32", ["fetch", "forward", "loss", "backward"]),
        ("zbv", 1, "fp32", ["forward", "backward"]),
        ("zb1p", 0, "bf16", ["forward", "backward"]),
        ("interleaved", 1, "fp16", ["forward", "backward"]),
        ("1f1b", 2, "fp32", ["forward", "loss", "backward"]),
        ("zb1p", 2, "fp32", ["fetch", "backward"]),
        ("zbv", 3, "fp32", ["forward", "backward"]),
        ("interleaved", 3, "fp32", ["fetch", "forward", "backward"]),
    ],
)
@on_ranks(4)
def test_replicas_fail_together(schedule, zero, precision, places):
    trial = Trial(schedule, ranks=2, zero=zero, precision=precision, clip=0.5)
    random_failures(trial, random.Random(zero), places, rounds=4)


@pytest.mark.parametrize("zero", [2, 3])
@on_ranks(4)
def test_an_offloaded_optimizer_forgets_a_failed_step(zero):
    config = {"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}
    trial = Trial(ranks=2, zero=zero, tied=True, clip=0.5, optimizer=adam, config=config)
    for _ in range(2):
        with pytest.raises(StopIteration):
            trial.engine.train_batch(iter(trial.data(8)[0][: 3 + trial.replica]))
        trial.step()


@pytest.mark.parametrize("short_rank", [0, 2])
@on_ranks(3)
def test_data_that_runs_out_on_one_stage_stops_all(short_rank):
    trial = Trial()
    batches = trial.data()[0][: 4 if dist.get_rank() == short_rank else None]
    for call in (trial.engine.train_batch, trial.engine.eval_batch):
        for feed in (iter, as_callable):
            with pytest.raises(StopIteration):
                call(feed(batches))
    trial.step()


@pytest.mark.quick
@on_ranks(3)
def test_inputs_and_labels_stay_paired_after_a_failure():
    trial = Trial()
    lost, following = trial.data(1), trial.data(2)
    with fault(trial, "forward", 2, 1), pytest.raises((Planted, zero_ext.PipelineStepError)):
        trial.engine.train_batch(iter(lost[0] + following[0]))
    trial.step(following, feed=lambda _: None)


@pytest.mark.parametrize("overlap", [False, True])
@on_ranks(2)
def test_out_of_memory_is_caught_alike_and_frees_everything(overlap):
    trial = Trial("zbv", overlap=overlap)
    data = trial.data(lengths=[300])[0]

    def fail_and_keep_the_error():
        with fault(trial, "loss", 0, 2, error=torch.OutOfMemoryError), pytest.raises(torch.OutOfMemoryError) as caught:
            trial.engine.train_batch(iter(data))
        trial.kept = caught.value

    assert allocations(fail_and_keep_the_error).left < 1024
    trial.step(trial.data(size=1))


@pytest.mark.gpu
@on_ranks(2)
def test_a_real_out_of_memory_error_on_the_device():
    trial = Trial("zb1p", overlap=True)
    trial.step()
    with trial.layers[2].register_forward_hook(lambda _, __, output: output + output.new_empty(2**40)[0]):
        with pytest.raises(torch.OutOfMemoryError):
            trial.engine.train_batch(iter(trial.data()[0]))
    trial.step()


@on_ranks(2)
def test_no_memory_for_a_receive_buffer():
    """A mock of an allocator that is full for one call."""
    trial, strike = Trial(), failing(2 if dist.get_rank() else -1, torch.OutOfMemoryError)

    class Tight:
        def __getattr__(self, name):
            return (name == "empty" and strike()) or getattr(torch, name)

    transport.torch = Tight()
    with pytest.raises(torch.OutOfMemoryError):
        trial.engine.train_batch(iter(trial.data()[0]))
    trial.step()


@on_ranks(2)
def test_timers_survive_a_failure():
    trial = Trial(config={"wall_clock_breakdown": True, "steps_per_print": 1})
    random_failures(trial, random.Random(0), ["forward", "backward"], rounds=4)


@on_ranks(2)
def test_a_loss_that_cannot_be_trained_on():
    trial = Trial()
    for loss_fn, message in [(lambda x, _: x, "one scalar loss"), (lambda x, _: x.sum().detach(), "does not depend")]:
        trial.engine.module.loss_fn = loss_fn
        with pytest.raises(zero_ext.ZeroExtError, match=message):
            trial.engine.train_batch(iter(trial.data()[0]))


def swallow_a_failure_in_the_optimizer(path):
    last_resort.GRACE_SECONDS = 0.5
    trial = Trial()
    trial.engine.optimizer.register_step_pre_hook(failing(dist.get_rank()))
    try:
        trial.engine.train_batch(iter(trial.data()[0]))
    except Planted:
        with pytest.raises(zero_ext.ZeroExtError, match="cannot run after"):
            trial.engine.train_batch(iter(trial.data()[0]))
        time.sleep(2)  # as a save does that first copies its state to the host
        path.write_text("saved")
    dist.barrier()


def test_a_failure_that_others_cannot_hear_of_ends_the_job_after_an_emergency_save(capsys, tmp_path):
    with pytest.raises(RankFailure, match="rank 0: its process died"):
        run_ranks(2, swallow_a_failure_in_the_optimizer, tmp_path / "state")
    assert "Planted: planted" in capsys.readouterr().out
    assert (tmp_path / "state").read_text() == "saved"


@on_ranks(2)
def test_an_error_that_every_rank_meets_in_the_optimizer_leaves_the_processes_alive():
    last_resort.GRACE_SECONDS = 1
    trial, watchdogs, stock = Trial(), [], last_resort.end_job_unless_all_stop
    last_resort.end_job_unless_all_stop = lambda *arguments: watchdogs.append(stock(*arguments))
    trial.engine.optimizer.register_step_pre_hook(failing(0))
    with pytest.raises(Planted):
        trial.engine.train_batch(iter(trial.data()[0]))
    watchdogs[0].join()
    dist.barrier()
