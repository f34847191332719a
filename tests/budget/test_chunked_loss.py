"""The chunked loss against the plain one, in one process."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import zero_ext
from tests.harness import allocations
from zero_ext.pipe.chunked_loss.head import ChunkedHead
from zero_ext.pipe.chunked_loss.loss_fn import CrossEntropyLoss

WIDTH, CLASSES = 16, 301


class Head(nn.Linear):
    def __init__(self, after, bias=True, classes=CLASSES):
        super().__init__(WIDTH, classes, bias)
        self.after = after

    def forward(self, hidden):
        return self.after(super().forward(hidden))


class Doubled(torch.autograd.Function):
    """Its backward pass is not the derivative of its forward pass."""

    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def written_to_later(logits):
    halved = logits / 2
    logits[:, 0].mul_(3)
    return halved + logits


def batch(classes=CLASSES, shape=(3, 37), ignored=0.3):
    generator = torch.Generator().manual_seed(1)
    labels = torch.randint(classes, shape, generator=generator)
    labels[torch.rand(shape, generator=generator) < ignored] = -100
    return torch.randn(*shape, WIDTH, generator=generator), labels


def outcome(run, module, hidden, scale=0.37):
    hidden = hidden.clone().requires_grad_()
    module.zero_grad()
    loss = run(hidden)
    (loss * scale).backward()
    return [loss.detach(), hidden.grad, *(p.grad for p in module.parameters() if p.requires_grad)]


def plain(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten(), reduction="sum", **options)


def assert_alike(got, want, tolerance=1e-5):
    for mine, theirs in zip(got, want, strict=True):
        assert mine.dtype == theirs.dtype
        assert (mine.double() - theirs.double()).norm() <= tolerance * theirs.double().norm()


def compare(layer, module, hidden, labels, chunked=True, tolerance=1e-5, scale=0.37, **options):
    head, loss = ChunkedHead.of(layer), CrossEntropyLoss(**options)
    got = outcome(lambda x: loss(head(x), labels).total, module, hidden, scale)
    assert_alike(got, outcome(lambda x: plain(layer(x), labels, **options), module, hidden, scale), tolerance)
    assert head.is_chunked == chunked


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize(
    ("after", "chunked"),
    [
        (lambda x: x, True),
        (lambda x: torch.tanh(x / 0.3) * 0.3, True),
        (lambda x: 1 - 2.5 * x.float().contiguous() * torch.tensor(0.5), True),
        (lambda x: x.reshape(-1, CLASSES).view(3, 37, -1)[:, :, :].clamp(-0.5, 0.5), True),
        (lambda x: x.log_softmax(1), False),
        (lambda x: x * torch.linspace(0, 2, CLASSES), False),
        (lambda x: x.flip(-1), False),
        (lambda x: x.mul_(2), False),
        (Doubled.apply, False),
        (lambda x: Doubled.apply(x.tanh()) * 3, False),
        (written_to_later, False),
    ],
)
def test_any_head_has_the_plain_loss_and_gradients(after, chunked, smoothing):
    head = Head(after)
    compare(head, head, *batch(), chunked, label_smoothing=smoothing)


@pytest.mark.parametrize(
    "project",
    [
        lambda module, x: F.linear(x, weight=module.weight),
        lambda module, x: x @ module.weight.T + module.bias,
        lambda module, x: torch.matmul(F.layer_norm(x, [WIDTH]), module.weight.t()) / 4,
    ],
)
def test_a_tied_layers_function_is_chunked(project):
    embedding = nn.Embedding(CLASSES, WIDTH)
    embedding.bias = nn.Parameter(torch.randn(CLASSES))
    embedding.bias.requires_grad_("bias" in project.__code__.co_names)
    hidden, labels = batch()
    compare(functools.partial(project, embedding), embedding, hidden, labels.clamp(min=0), ignore_index=7)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_and_autocast_round_as_the_plain_loss_does(dtype, frozen):
    head, (hidden, labels) = Head(lambda x: torch.tanh(x / 3) * 3).requires_grad_(not frozen), batch()
    options = {"tolerance": torch.finfo(dtype).eps, "label_smoothing": 0.1, "scale": 64.0}
    narrow = copy.deepcopy(head).to(dtype)
    compare(narrow, narrow, hidden.to(dtype), labels, **options)
    with torch.autocast("cpu", dtype):
        compare(head, head, hidden, labels, **options)


def test_fp16_gradients_are_scaled_before_they_are_rounded():
    head, (hidden, labels) = nn.Linear(WIDTH, CLASSES).half(), batch(classes=10)
    with torch.no_grad():
        head.bias[10:] = -17  # their probabilities are below the smallest fp16 number
    fused = CrossEntropyLoss().fuse(head)
    got = outcome(lambda x: fused(x, labels).total, head, hidden.half(), 1024.0)[2][10:]
    want = outcome(lambda x: plain(head(x), labels), head, hidden.half(), 1024.0)[2][10:]
    assert want.any()
    assert_alike([got], [want], 1e-2)


def test_a_models_own_loss_is_chunked_and_its_logits_can_still_be_read():
    module, (hidden, labels) = nn.Linear(WIDTH, CLASSES), batch()
    head = ChunkedHead.of(module)

    def model(x, read):
        logits = module(x) * 0.5
        loss = nn.CrossEntropyLoss()(logits[..., :-1, :].contiguous().view(-1, CLASSES), labels[:, 1:].reshape(-1))
        return loss + logits.square().mean() if read else loss

    for read in (False, True):
        want = outcome(functools.partial(model, read=read), module, hidden)
        with head.deferred():
            assert_alike(outcome(functools.partial(model, read=read), module, hidden), want)
        assert head.is_chunked


def test_only_the_first_training_pass_decides_against_chunks():
    module, (hidden, _) = nn.Linear(WIDTH, CLASSES), batch()
    head = ChunkedHead.of(module)
    with torch.no_grad():
        head(hidden).argmax(-1)
    assert head.is_chunked
    head(hidden).argmax(-1)
    assert not head.is_chunked and type(head(hidden)) is torch.Tensor


def test_no_targets_and_a_second_backward_pass():
    head, (hidden, labels) = nn.Linear(WIDTH, CLASSES), batch()
    fused = CrossEntropyLoss().fuse(head)
    assert fused(hidden, labels).count == (labels >= 0).sum()
    assert not any(part.any() for part in outcome(lambda x: fused(x, labels * 0 - 100).total, head, hidden))
    total = fused(hidden, labels).total
    first, second = (torch.autograd.grad(total, head.parameters(), retain_graph=True) for _ in range(2))
    assert_alike(second, first)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_logits_are_never_whole_and_nothing_is_left(dtype):
    head = Head(lambda x: torch.tanh(x / 3) * 3, classes=2000).to(dtype)
    hidden, labels = batch(2000, (4, 512), ignored=0)
    fused, hidden = CrossEntropyLoss().fuse(head), hidden.to(dtype)

    def step():
        fused(hidden, labels).total.backward()
        head.zero_grad()

    peak, left = allocations(step)
    assert peak < labels.numel() * 2000 * 4 / 6
    assert left == 0


def test_bad_input_is_named():
    head, (hidden, labels) = nn.Linear(WIDTH, CLASSES), batch()
    fused = CrossEntropyLoss().fuse(head)
    with pytest.raises(IndexError, match="Target 301 is out of bounds"):
        fused(hidden, labels.clamp(min=CLASSES))
    with pytest.raises(zero_ext.ZeroExtError, match=r"labels of shape \(37, 3\)"):
        fused(hidden, labels.T)
    with pytest.raises(zero_ext.ZeroExtError, match="class indices"):
        fused(hidden, labels.float())
    with pytest.raises(zero_ext.ConfigError, match="label_smoothing"):
        CrossEntropyLoss(label_smoothing=2)
    assert CrossEntropyLoss().fuse(nn.LayerNorm(4)) is None
