"""A linear head with its loss and their backward pass: on whole logits, and with ``zero_ext.CrossEntropyLoss``."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F

import zero_ext
from benchmarks.measure import check_losses, on_gpu, take_turns
from benchmarks.meters import allocator_peak
from benchmarks.pipeline import compare
from benchmarks.suites import Row
from zero_ext.comm import accelerator_device

# Tokens, width and words. Every token is a target, which is the chunked loss's worst case.
SIZES = ((128, 32, 50257), (512, 384, 12288), (1024, 1024, 16384))
SIZES_ON_GPU = ((4096, 1024, 50257), (4096, 4096, 128256))
QUICK_SIZES = ((128, 32, 4096),)


def run(quick: bool, rounds: int | None = None) -> Iterator[Row]:
    for size in QUICK_SIZES if quick else SIZES_ON_GPU if on_gpu() else SIZES:
        yield from _compare(*size, rounds or (3 if quick else 7))


def _compare(tokens: int, width: int, words: int, rounds: int) -> Iterator[Row]:
    torch.manual_seed(0)
    with accelerator_device():
        head, labels = torch.nn.Linear(width, words, bias=False), torch.randint(words, (tokens,))
        hidden = torch.randn(tokens, width, requires_grad=True)
    fused = zero_ext.CrossEntropyLoss().fuse(head)
    actions = {
        "torch, whole logits": lambda: _backward(F.cross_entropy(head(hidden), labels, reduction="sum")),
        "zero_ext chunked": lambda: _backward(fused(hidden, labels).total),
    }
    check_losses({name: [action()] for name, action in actions.items()}, compare.TOLERANCE)
    workload = f"{tokens} tokens, width {width}, {words} words"
    peaks, seconds = [allocator_peak(action) for action in actions.values()], take_turns(actions, rounds, workload)
    for name, peak in zip(actions, peaks, strict=True):
        figures = {"peak_bytes": peak, "peak_ratio": peak / peaks[0], **compare.timing(name, seconds)}
        yield {"workload": workload, "contender": name, **figures}


def _backward(loss: torch.Tensor) -> float:
    loss.backward()
    return loss.item()
