"""The four kinds of data, and evaluation."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zero_ext
from tests.harness import Storages, on_ranks
from tests.pipe.trial import VOCAB, Trial, token_loss, tokens
from zero_ext import SplitFetch, WholeBatch, comm

both_shapes = pytest.mark.parametrize("schedule", ["1f1b", "dualpipev"])


def as_callable(batches):
    return iter(batches).__next__


def as_whole(batches):
    return WholeBatch(lambda: [torch.cat(half) for half in zip(*batches, strict=True)])


def as_split(batches):
    return SplitFetch(*(iter(half).__next__ for half in zip(*batches, strict=True)))


@pytest.mark.quick
@pytest.mark.any_device
@both_shapes
@on_ranks(3)
def test_every_kind_trains_and_evaluates_alike(schedule):
    trial = Trial(schedule)
    for feed in (iter, as_callable, as_whole, as_split):
        trial.step(feed=feed)
        data = trial.data(9)
        assert trial.engine.eval_batch(feed(data[0])).item() == pytest.approx(trial.reference_loss(data).item(), 1e-4)


@both_shapes
@on_ranks(3)
def test_who_fetches_and_how_often(schedule):
    trial, calls = Trial(schedule), []
    inputs, labels = tokens(1, size=12)[0]
    first, last = dist.get_rank() == 0, trial.engine.is_last_stage()

    def noting(name, value):
        return lambda: calls.append(name) or value

    trial.engine.train_batch(SplitFetch(inputs=noting("inputs", inputs), labels=noting("labels", labels)))
    trial.engine.train_batch(WholeBatch(noting("whole", (inputs, labels))))
    trial.engine.train_batch(data=noting("pair", (inputs, labels)))
    counts = [calls.count(name) for name in ("inputs", "labels", "whole", "pair")]
    assert counts == [6 * first, 6 * last, int(first or last), 6 * (first or last)]


@both_shapes
@on_ranks(2)
def test_a_closure_and_its_batches_are_let_go(schedule):
    trial, batches, alive = Trial(schedule), Storages(), []
    gc.disable()

    def fetch():
        alive.append(batches.live_bytes())
        return [batches.watch(half.clone()) for half in tokens(1, size=8)[0]]

    closure = weakref.ref(fetch)
    trial.engine.train_batch(fetch)
    assert max(alive, default=0) <= 3 * 8 * 5 * 8  # the labels of the micro-batches in flight, and no inputs

    trial.layers[-1].register_forward_pre_hook(lambda *_: alive.append(batches.live_bytes()))
    trial.engine.train_batch(WholeBatch(fetch))
    assert not any(alive[-1:])
    del fetch
    assert closure() is None and batches.live_bytes() == 0


@on_ranks(2)
def test_an_iterator_continues_until_it_is_spent():
    trial, held = Trial(), Storages()
    first, second = trial.data(1), trial.data(2)
    iterator = iter([tuple(held.watch(half.clone()) for half in batch) for batch in first[0] + second[0]])
    trial.step(first, feed=lambda _, iterator=iterator: iterator)
    del iterator
    trial.step(feed=as_callable)
    trial.engine.eval_batch(iter(first[0]))
    trial.step(second, feed=lambda _: None)
    assert held.live_bytes() == 0
    with pytest.raises(StopIteration):
        trial.engine.train_batch()


@on_ranks(2)
def test_the_training_loader_survives_evaluation():
    torch.multiprocessing.set_start_method("fork", force=True)  # as under a launcher; a fork server starts slowly
    batches = tokens(4)
    trial = Trial(training_data=[sample for batch in batches for sample in zip(*batch, strict=True)])
    loader = trial.engine.training_dataloader
    trial.engine.eval_batch(iter(tokens(4, seed=5)))
    assert trial.engine.training_dataloader is loader
    trial.step([batches], feed=lambda _: None)


@on_ranks(2)
def test_batch_fn():
    trial = Trial()
    trial.engine.set_batch_fn(lambda batch: (batch["x"], batch["y"]))
    trial.step(feed=lambda batches: ({"x": x, "y": y} for x, y in batches))
    trial.step(feed=lambda batches: WholeBatch(lambda: dict(zip("xy", as_whole(batches).fetch(), strict=True))))
    with pytest.raises(zero_ext.ZeroExtError, match="set_batch_fn"):
        trial.engine.train_batch(as_split(tokens(4)))


@on_ranks(3)
def test_bad_data_is_named_on_every_rank():
    trial = Trial()
    bad = [
        (None, "There is no data"),
        (tokens(6), r"is a list. Pass an iterator"),
        (lambda: {"input_ids": 1}, "must be a pair"),
        (as_whole(tokens(1, size=7)), r"shape \(7, 5\) into 6 equal"),
    ]
    for data, message in bad:
        with pytest.raises(zero_ext.ZeroExtError, match=message):
            trial.engine.train_batch(data)
    with pytest.raises(TypeError, match="takes a function"):
        WholeBatch(tokens(1)[0])
    trial.step()


@on_ranks(2)
def test_a_third_item_gets_a_warning():
    with pytest.warns(zero_ext.ZeroExtWarning, match="a batch has 3 items"):
        Trial().step(feed=lambda batches: ((*batch, "weights") for batch in batches))


@pytest.mark.any_device
@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "dualpipev"])
@on_ranks(4)
def test_evaluation(schedule):
    def two_losses(logits, labels):
        return token_loss(logits, labels), (logits.argmax(-1) == labels).sum()

    trial = Trial(schedule, ranks=2, overlap=schedule == "interleaved")
    engine, data, close = trial.engine, trial.data(), {"check_device": False, "atol": 1e-4, "rtol": 1e-4}
    mine = data[trial.replica]
    logits = [trial.reference(inputs).detach() for inputs, _ in mine]
    has_logits = engine.is_last_stage()

    loss, joined = engine.eval_batch(iter(mine), return_logits=True)
    torch.testing.assert_close(loss, trial.reference_loss(data).detach(), **close)
    torch.testing.assert_close(joined, torch.cat(logits) if has_logits else None, **close)
    _, apart = engine.eval_batch(iter(mine), return_logits="list", num_micro_batches=3)
    torch.testing.assert_close(apart, logits[:3] if has_logits else None, **close)
    outputs = engine.eval_batch(iter(mine), compute_loss=False, reduce_output=None, num_micro_batches=1)
    torch.testing.assert_close(outputs, logits[:1] if has_logits else None, **close)
    assert (engine.eval_batch(iter(mine), bcast_loss=False) is not None) == has_logits

    engine.module.loss_fn = two_losses
    each = [[list(two_losses(trial.reference(x).detach(), y)) for x, y in batches] for batches in data]
    torch.testing.assert_close(engine.eval_batch(iter(mine), reduce_output=None), each[trial.replica], **close)
    means = list(torch.tensor(each).mean((0, 1)))
    torch.testing.assert_close(engine.eval_batch(iter(mine)), means, **close)

    engine.module.loss_fn = token_loss
    trial.step()


@on_ranks(2)
def test_evaluation_on_varying_lengths():
    trial = Trial()
    batches = trial.data(lengths=(3, 6))[0]
    _, logits = trial.engine.eval_batch(iter(batches), return_logits=True)
    assert logits is None or [part.shape for part in logits] == [(2, 3, VOCAB), (2, 6, VOCAB)] * 2
    with pytest.raises(zero_ext.ZeroExtError, match="reduce_output=None"):
        trial.engine.eval_batch(iter(batches), compute_loss=False)


@on_ranks(2)
def test_a_model_that_returns_its_own_loss():
    class Energy(nn.Module):
        def forward(self, hidden):
            return hidden.square().mean()

    trial = Trial(layers=lambda _: [nn.Embedding(VOCAB, 4), nn.Linear(4, 4), nn.Linear(4, 4), Energy()], loss_fn=None)
    trial.loss_fn = lambda loss, _: loss
    trial.step()


@on_ranks(2)
def test_the_loss_stage_fetches_while_the_pipeline_fills():
    """The first stage waits until the loss stage is fetching, so that cannot come after its first input."""
    trial, gate = Trial(), comm.world("the test's gate")

    def meeting_first(batches):
        gate.max()
        yield from batches

    trial.step(feed=meeting_first)
