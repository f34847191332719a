"""Programs whose updates could go wrong without a word are exact, or are refused before any weight changes."""

import contextlib
import functools
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import zero_ext
from tests.harness import on_ranks
from tests.pipe.trial import VOCAB, WIDTH, Around, Block, Trial, adam, language_layers

CHECKPOINTED = {"pipeline": {"activation_checkpoint_interval": 1}}
NO_REUSE = {"zero_optimization": {"stage3_max_reuse_distance": 0}}


def between(*middle):
    """A model whose first stage has ``middle``."""
    return lambda stages: [nn.Embedding(VOCAB, WIDTH), *middle, *(Block() for _ in middle), nn.Linear(WIDTH, VOCAB)]


def assert_refused(trial, message):
    with pytest.raises(zero_ext.ZeroExtError, match=message):
        trial.engine.train_batch(iter(trial.data()[trial.replica]))
    assert trial.engine.global_steps == 0
    trial.check_weights()


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@on_ranks(2)
def test_the_comparison_fails_for_every_tensor_when_the_update_is_skipped(precision):
    trial = Trial(precision=precision, tied=True, clip=1.0)
    trial.step_reference(trial.data())
    assert all(error > 5 for error in trial.errors())


class Branch(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = Block(), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.left(x) if x.flatten()[0] > 0 else x + self.right(x)


def branching(stages):
    return [nn.Embedding(VOCAB, WIDTH), *(Branch() for _ in range(2 * stages - 2)), nn.Linear(WIDTH, VOCAB, False)]


@pytest.mark.any_device
@pytest.mark.parametrize("zero", [2, 3])
@on_ranks(4)
def test_replicas_take_their_own_branches(zero):
    for schedule, reduce, config in [("1f1b", None, NO_REUSE), ("zbv", None, {}), ("dualpipev", "step", CHECKPOINTED)]:
        Trial(schedule, ranks=2, zero=zero, reduce=reduce, layers=branching, tied=True, clip=0.5, config=config).run()


class Borrower(nn.Module):
    """Uses a weight of another layer, unknown to ``parameters()``."""

    def __init__(self, lender):
        super().__init__()
        self.lenders = [lender]

    def forward(self, x):
        return x + F.linear(x, self.lenders[0].weight)


@pytest.mark.parametrize("zero", [2, 3])
@on_ranks(4)
def test_weights_that_several_layers_use(zero):
    torch.manual_seed(0)
    twice = Block()
    Trial(ranks=2, zero=zero, layers=between(twice, twice), config={**CHECKPOINTED, **NO_REUSE}).run()
    for order in (1, -1):
        lender = nn.Linear(WIDTH, WIDTH)
        Trial(ranks=2, zero=zero, layers=between(*[lender, Block(), Borrower(lender)][::order]), config=NO_REUSE).run()


class Force(nn.Linear):
    @torch.enable_grad()
    def forward(self, x):
        x = x if x.requires_grad else x.detach().requires_grad_()
        return x + torch.autograd.grad(F.linear(x, self.weight, self.bias).tanh().sum(), x, create_graph=True)[0]


@on_ranks(2)
def test_layers_that_are_hard_to_checkpoint():
    torch.manual_seed(0)
    for schedule in ("1f1b", "zb1p"):
        Trial(schedule, layers=between(Force(WIDTH, WIDTH)), config=CHECKPOINTED).run()
    overwrites = Around(nn.Identity(), before=lambda pair: pair[1].add_(pair[0]))
    assert_refused(
        Trial(layers=between(KeepsInput(WIDTH, WIDTH), overwrites), config=CHECKPOINTED), "changed in place later"
    )


class KeepsInput(nn.Linear):
    def forward(self, x):
        return super().forward(x.tanh()), x


@pytest.mark.parametrize("zero", [0, 2])
@on_ranks(2)
def test_gradient_hooks_on_a_tied_weight(zero):
    rows = (torch.arange(VOCAB) % 2)[:, None] / 2
    trial = Trial(zero=zero, tied=True)
    for weight in (trial.layers[0].weight, trial.reference[0].weight):
        weight.register_hook(lambda gradient: gradient * rows)
    trial.run()

    trial = Trial(zero=zero, tied=True)
    trial.layers[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    assert_refused(trial, "not linear")


@on_ranks(2)
def test_a_fetch_that_refills_one_buffer():
    def refilled(batches):
        buffers = [torch.empty_like(tensor) for tensor in batches[0]]
        return ([buffer.copy_(tensor) for buffer, tensor in zip(buffers, batch, strict=True)] for batch in batches)

    for schedule in ("1f1b", "zb1p", "dualpipev"):
        Trial(schedule).step(feed=refilled)


@pytest.mark.parametrize("zero", [1, 2])
@on_ranks(2)
def test_a_parameter_that_is_unfrozen_after_initialize_is_refused(zero):
    trial = Trial(zero=zero, layers=between(Block().requires_grad_(False)))
    trial.layers[1].requires_grad_(True)
    assert_refused(trial, "frozen")


class OwnCheckpoint(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@contextlib.contextmanager
def offloaded_once():
    """As offloaders do that forget a tensor once they have handed it back."""
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: [tensor.detach()], list.pop):
        yield


@on_ranks(2)
def test_a_backward_pass_splits_under_saved_tensor_hooks_and_says_when_it_cannot():
    for hooks in (torch.autograd.graph.save_on_cpu, offloaded_once):
        trial, passes = Trial("zb1p"), []
        trial.layers[2].up.weight.register_hook(lambda _, t=trial, seen=passes: seen.append(t.engine.clock.activity))
        data = trial.data()
        with hooks(), warnings.catch_warnings():
            warnings.simplefilter("error", zero_ext.ZeroExtWarning)
            trial.engine.train_batch(iter(data[0]))
        trial.step_reference(data)
        trial.check_weights()
        assert set(passes) == ({"backward pass for the weights"} if dist.get_rank() else set())

    def compiled(stages):
        return [*language_layers(stages)[:2], Block(), Block()]

    for layers, cause in [
        (lambda _: [*compiled(2)[:2], OwnCheckpoint(), OwnCheckpoint()], "own activation"),
        (compiled, "Compiled"),
    ]:
        trial = Trial("zb1p", layers=layers, loss_fn=lambda x, _: x.square().mean())
        if cause == "Compiled" and dist.get_rank():
            trial.engine.module.compile(backend="aot_eager")
        with pytest.warns(zero_ext.ZeroExtWarning, match=cause) if dist.get_rank() else contextlib.nullcontext():
            trial.step()


def summed_loss(logits, labels):
    total = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")
    return zero_ext.LossSum(total, (labels != -100).sum())


def uneven(trial, seed):
    data = trial.data(seed, lengths=[3, 40, 7])
    for replica, batches in enumerate(data):
        batches[replica][1].fill_(-100)
        batches[-1][1][:, : 1 + replica] = -100
    return data


@pytest.mark.any_device
@pytest.mark.parametrize(
    "setups",
    [
        [("1f1b", 0, "fp32"), ("zbv", 0, "fp16"), ("zb1p", 0, "bf16"), ("interleaved", 1, "fp16")],
        [("1f1b", 2, "fp16"), ("zb1p", 2, "fp32"), ("1f1b", 3, "bf16"), ("zbv", 3, "fp16")],
    ],
    ids=["whole", "sharded"],
)
@on_ranks(4)
def test_every_target_counts_the_same(setups):
    for schedule, zero, precision in setups:
        trial = Trial(schedule, ranks=2, zero=zero, precision=precision, tied=True, clip=0.5, loss_fn=summed_loss)
        for seed in range(2):
            trial.step(uneven(trial, seed))
        assert float(trial.engine.get_global_grad_norm()) == pytest.approx(trial.reference_norm.item(), rel=0.05)
        data = uneven(trial, 5)
        expected = trial.reference_loss(data).item()
        assert trial.engine.eval_batch(iter(data[trial.replica])).item() == pytest.approx(expected, rel=trial.tolerance)


@on_ranks(2)
def test_a_step_without_targets_and_a_loss_that_changes_its_kind():
    trial = Trial(loss_fn=summed_loss)
    empty = [(inputs, torch.full_like(labels, -100)) for inputs, labels in trial.data()[0]]
    assert trial.engine.train_batch(iter(empty)).item() == 0
    trial.check_weights()
    kinds = iter([summed_loss, lambda logits, _: logits.mean()] * 2)
    trial.engine.module.loss_fn = lambda *pair: next(kinds)(*pair)
    with pytest.raises(zero_ext.ZeroExtError, match="for some micro-batches only"):
        trial.engine.train_batch(iter(trial.data()[0]))


@on_ranks(2)
def test_a_step_of_any_length_on_any_schedule():
    for schedule in ("interleaved", "dualpipev", "v_half"):
        trial, samples = Trial(schedule, optimizer=adam), 0
        full_step = trial.engine.train_batch
        for trial.count in (1, 3, 5):
            trial.engine.train_batch = functools.partial(full_step, num_micro_batches=trial.count)
            trial.step()
            samples += 2 * trial.count
        assert trial.engine.global_samples == samples


@pytest.mark.parametrize("zero", [1, 2])
@on_ranks(2)
def test_the_step_on_which_the_loss_scale_grows(zero):
    scaling = {"fp16": {"enabled": True, "initial_scale_power": 6, "loss_scale_window": 1}}
    trial = Trial(zero=zero, precision="fp16", config=scaling)
    trial.run(3)
    assert trial.engine.optimizer.loss_scale > 2**6
