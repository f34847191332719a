"""Memory and speed on a pretrained model of the GPT-2 family, cut into pipeline layers."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks import BenchmarkError, Skipped, events
from benchmarks.measure import check_losses, everyones, on_gpu
from benchmarks.pipeline import compare
from benchmarks.pipeline.contenders import STOCK, TORCH, ours, runnable
from benchmarks.pipeline.workloads import Workload, batches, cross_entropy
from benchmarks.suites import Row

MODEL = "distilbert/distilgpt2"
LENGTH, LENGTH_ON_GPU, QUICK_LENGTH = 64, 1024, 16


class Embeddings(nn.Module):
    def __init__(self, body: Any) -> None:
        super().__init__()
        self.words, self.positions = body.wte, body.wpe

    def forward(self, tokens: Tensor) -> Tensor:
        return self.words(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))


class Block(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, hidden: Tensor) -> Tensor:
        output = self.block(hidden)
        return output[0] if isinstance(output, tuple) else output  # a tuple before Transformers 5


def run(
    quick: bool,
    rounds: int | None = None,
    micro_batches: int | None = None,
    schedules: Sequence[str] | None = None,
    model: str = MODEL,
) -> Iterator[Row]:
    count = micro_batches or 2 * dist.get_world_size()
    workload = _workload(model, _load(model), LENGTH_ON_GPU if on_gpu() else QUICK_LENGTH if quick else LENGTH)
    schedules = schedules or (["1f1b"] if quick else ["1f1b", "dualpipev"])
    field = runnable([*STOCK, *TORCH, *ours(overlap=False)], workload, count, schedules)
    bytes_rows = compare.memory(workload, field, count)
    time_rows = compare.speed(workload, field, count, rounds or (2 if quick else 7), with_limit=False)
    for of_bytes, of_time in zip(bytes_rows, time_rows, strict=True):
        yield {**of_bytes, **of_time}


def _load(name: str) -> Any:
    events.tell("progress", f"loading {name}")
    model, problem = None, None
    try:
        import transformers

        no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}  # each contender would draw its own
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.model_type != "gpt2":
            raise BenchmarkError(f"{name} is a {config.model_type} model, and only gpt2 models can be cut into layers.")
        config.update(no_dropout)
        model = transformers.GPT2LMHeadModel.from_pretrained(name, config=config, attn_implementation="sdpa").float()
        events.tell("notes", f"Loaded with Transformers {transformers.__version__}.")
    except BenchmarkError:
        raise
    except Exception as error:  # each of the hub's HTTP clients has errors of its own
        problem = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
    for rank, reason in enumerate(everyones(problem)):
        if reason:
            raise Skipped(f"The model {name} cannot be loaded on rank {rank}. {reason}")
    return model


def _workload(name: str, model: Any, length: int) -> Workload:
    body = model.transformer
    # Torch's pipelines cannot tie weights across stages, so every contender trains the head as a weight of its own.
    head = nn.Sequential(body.ln_f, copy.deepcopy(model.lm_head))
    layers = [Embeddings(body), *map(Block, body.h), head]

    def window() -> tuple[Tensor, Tensor]:
        tokens = torch.randint(model.config.vocab_size, (1, min(length, model.config.n_positions) + 1))
        return tokens[:, :-1], tokens[:, 1:]

    torch.manual_seed(0)
    workload = Workload(name, layers, cross_entropy, batches(window), learning_rate=1e-3)
    inputs, labels = (tensor.cpu()[:, :QUICK_LENGTH] for tensor in workload.batches[0])
    with torch.no_grad():
        scores = {"the whole model": model(inputs).logits, "its layers in turn": nn.Sequential(*layers)(inputs)}
    check_losses({way: [cross_entropy(each, labels).item()] for way, each in scores.items()}, compare.TOLERANCE)
    return workload
