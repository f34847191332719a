"""Long runs of ZeRO-3, of a pipeline and of a split Transformers model, to see whether memory creeps up.

A run is made of cycles. Each has steps of random lengths, an evaluation, gathers, a checkpoint and
injected failures, and ends with a step of one fixed length, after which memory is read.
"""

import copy
import importlib.util
import math
import random
import shutil
import statistics
import tempfile
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from torch import Tensor, nn

import zero_ext
from benchmarks import BenchmarkError, Skipped, events
from benchmarks.measure import everyones, worst
from benchmarks.meters import live_tensor_bytes
from benchmarks.pipeline.workloads import Transformer, cross_entropy
from benchmarks.suites import Row
from zero_ext.comm import accelerator_device
from zero_ext.memory.host import resident_bytes

WORDS, WIDTH, LONGEST = 64, 32, 96
CYCLES, WARM_UP_SHARE = 40, 0.2
# Each engine gets a copy, since DeepSpeed 0.18 takes torch_adam out of it.
CONFIG = {
    "train_micro_batch_size_per_gpu": 2,
    "optimizer": {"type": "Adam", "params": {"lr": 1e-3, "torch_adam": True}},
    "gradient_clipping": 1.0,
}
SHARDED = {**CONFIG, "zero_optimization": {"stage": 3, "reduce_bucket_size": 50_000}}


class Injected(Exception):
    pass


class Trap(nn.Module):
    """A layer that fails once when it is armed."""

    armed = False

    def forward(self, hidden: Tensor) -> Tensor:
        if self.armed:
            self.armed = False
            raise Injected("a failure in the forward pass")
        return hidden


def layers(depth: int) -> list[nn.Module]:
    torch.manual_seed(0)
    blocks = (nn.Sequential(Transformer(WIDTH), Trap()) for _ in range(depth))
    return [nn.Embedding(WORDS, WIDTH), *blocks, nn.Linear(WIDTH, WORDS)]


def batch(length: int) -> tuple[Tensor, Tensor]:
    """Each label is the next number after its input, so any rank can make either half and the loss can fall."""
    tokens = (torch.arange(2 * length, device=accelerator_device()).view(2, length) * 7 + length) % WORDS
    return tokens, (tokens + 1) % WORDS


@contextmanager
def expected_failure() -> Iterator[None]:
    try:
        yield
    except (Injected, zero_ext.PipelineStepError, zero_ext.GatherError):
        return
    raise BenchmarkError(f"An injected failure did not reach rank {dist.get_rank()}.")


def sharded_bystander() -> nn.Module:
    """A pipeline's own parameters are whole, so its gathers are of a sharded second model."""
    model = nn.Sequential(*layers(1)).to(accelerator_device())
    deepspeed.zero.Init(module=model, config_dict_or_path=SHARDED)
    return model


class Run:
    name: str
    engine: Any

    def resume(self, folder: Path) -> None:
        if self.engine.load_checkpoint(str(folder), tag="soak")[0] is None:
            raise BenchmarkError(f"The checkpoint that the {self.name} run saved did not load.")


class PipelineRun(Run):
    name = "pipeline"

    def __init__(self) -> None:
        ranks = dist.get_world_size()
        self.sharded = sharded_bystander()
        module = deepspeed.PipelineModule(layers(ranks), ranks, loss_fn=cross_entropy, partition_method="uniform")
        section = {"pipeline": {"schedule": "zb1p", "overlap": True}}
        config = {**CONFIG, "gradient_accumulation_steps": ranks + 1, "zero_ext": section}
        self.engine = zero_ext.initialize(model=module, config=copy.deepcopy(config))[0]

    def train(self, length: int) -> float:
        lengths = iter(range(length, length + self.engine.micro_batches))
        return self.engine.train_batch(lambda: batch(next(lengths))).item()

    def evaluate(self, length: int) -> float:
        return self.engine.eval_batch(lambda: batch(length)).item()

    def fail_in_a_step(self, culprit: int) -> None:
        """One rank fails, and the engine tells the others."""
        if dist.get_rank() == culprit:
            next(layer for layer in self.engine.module.modules() if isinstance(layer, Trap)).armed = True
        self.train(LONGEST)


class SplitRun(PipelineRun):
    """Each checkpoint is resumed under the other of two layouts."""

    name = "Transformers"

    def __init__(self) -> None:
        ranks, self.sharded = dist.get_world_size(), sharded_bystander()
        self.engine = self._build({"schedule": "zb1p", "partition": [1] * (ranks - 1) + [ranks + 1]})
        self._other = self._build({"schedule": "zbv", "partition": [1] * 2 * ranks})

    def _build(self, layout: dict[str, Any]) -> Any:
        import transformers

        ranks = dist.get_world_size()
        sizes = {"vocab_size": WORDS, "hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": 2}
        torch.manual_seed(0)
        shape = transformers.LlamaConfig(num_hidden_layers=2 * ranks, tie_word_embeddings=True, **sizes)
        model = transformers.LlamaForCausalLM(shape)
        model.gradient_checkpointing_enable()
        for layer in model.model.layers:
            layer.mlp = nn.Sequential(layer.mlp, Trap())
        section = {"pipeline": {"stages": ranks, **layout}}
        config = {**CONFIG, "gradient_accumulation_steps": ranks + 1, "zero_ext": section}
        return zero_ext.initialize(model=model, config=copy.deepcopy(config))[0]

    def _batches(self, length: int) -> Iterator[dict[str, Tensor]]:
        for tokens, _ in map(batch, range(length + 1, length + 1 + self.engine.micro_batches)):
            yield {"input_ids": tokens, "labels": tokens}

    def train(self, length: int) -> float:
        return self.engine.train_batch(self._batches(length)).item()

    def evaluate(self, length: int) -> float:
        return self.engine.eval_batch(self._batches(length)).item()

    def resume(self, folder: Path) -> None:
        before = self.evaluate(WIDTH)
        self.engine, self._other = self._other, self.engine
        super().resume(folder)
        if not math.isclose(after := self.evaluate(WIDTH), before, rel_tol=1e-4):
            raise BenchmarkError(f"A change of layout changed the evaluation loss from {before} to {after}.")


class Zero3Run(Run):
    name = "ZeRO-3"

    def __init__(self) -> None:
        self.sharded = nn.Sequential(*layers(2))
        sharding = {**SHARDED["zero_optimization"], "stage3_param_persistence_threshold": WIDTH}
        self.engine = zero_ext.initialize(
            model=self.sharded, config=copy.deepcopy({**SHARDED, "zero_optimization": sharding})
        )[0]

    def train(self, length: int) -> float:
        inputs, labels = batch(length + dist.get_rank())
        loss = cross_entropy(self.engine(inputs), labels)
        self.engine.backward(loss)
        self.engine.step()
        return loss.item()

    def evaluate(self, length: int) -> None:
        self.engine.eval()
        with torch.no_grad():
            self.engine(batch(length)[0])
        self.engine.train()

    def fail_in_a_step(self, culprit: int) -> None:
        """All ranks fail: nothing could tell those that wait inside one of ZeRO's collectives."""
        self.sharded[1][1].armed = True
        self.train(LONGEST)


def run(quick: bool, steps: int | None = None) -> Iterator[Row]:
    if dist.get_world_size() < 2:
        raise Skipped("The soak needs 2 ranks or more.")
    kinds = [Zero3Run, PipelineRun]
    if importlib.util.find_spec("transformers"):
        kinds.append(SplitRun)
    else:
        events.tell("notes", "The run of a split model is left out, as Transformers is not installed.")
    for kind in kinds:
        with _checkpoint_folder() as (folder, shared):
            if not shared:
                events.tell("notes", f"{kind.name}: checkpoints are saved but not loaded, as the nodes share no disk.")
            yield _soak(kind(), steps or (200 if quick else 2000), folder, shared)


def _soak(job: Any, steps: int, folder: Path, can_load: bool) -> Row:
    cycles = min(CYCLES, max(steps // 10, 3))
    lengths, done = random.Random(0), Counter[str]()
    losses, live, resident = [], [], []
    for cycle in range(cycles):
        while done["steps"] < steps * (cycle + 1) // cycles - 1:
            job.train(lengths.randint(1, LONGEST))
            done["steps"] += 1
        culprit = cycle % dist.get_world_size()
        job.evaluate(lengths.randint(1, LONGEST))
        _gather(job.sharded, culprit)
        with expected_failure():
            job.fail_in_a_step(culprit)
        with expected_failure(), zero_ext.GatheredParameters(list(job.sharded.parameters()), modifier_rank=0):
            if dist.get_rank() == culprit:
                raise Injected("a failure in a gather")
        job.engine.save_checkpoint(str(folder), tag="soak")
        if can_load:
            job.resume(folder)
        losses.append(job.train(LONGEST))
        done.update(steps=1, evaluations=1, gathers=2, failures=2, saves=1, loads=can_load)
        live.append(live_tensor_bytes())
        resident.append(resident_bytes())
        events.tell("progress", f"{job.name}, step {done['steps']} of {steps}, loss {losses[-1]:.3f}")

    warm = max(round(WARM_UP_SHARE * cycles), 1)
    # A single reading of RSS can be off by a few pages of malloc's, so each end is a median.
    ends = max((cycles - warm) // 8, 1)
    growth = statistics.median(resident[-ends:]) / statistics.median(resident[warm:][:ends]) - 1
    live_growth, resident_growth = worst([max(live[warm:]) - live[warm], growth])
    return {
        "workload": job.name,
        **done,
        "warm_up_steps": steps * (warm + 1) // cycles,
        "losses": worst([losses[0], losses[-1]]),
        "live_growth_bytes": live_growth,
        "resident_growth": resident_growth,
        "live_bytes": worst(live),
        "resident_bytes": worst(resident),
    }


def _gather(model: nn.Module, writer: int) -> None:
    with zero_ext.GatheredParameters(list(model.parameters()), modifier_rank=writer), torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(0.999)
    for group in zero_ext.iter_gathered(model, max_bytes=20_000):
        if not all(parameter.isfinite().all() for _, parameter in group):
            raise BenchmarkError("A gathered parameter is not finite.")


@contextmanager
def _checkpoint_folder() -> Iterator[tuple[Path, bool]]:
    """One path for all ranks, and whether they all see the same files there."""
    folder = Path(tempfile.gettempdir(), f"zero_ext-soak-{everyones(uuid.uuid4().hex)[0]}")
    folder.mkdir(mode=0o700, exist_ok=True)
    try:
        (folder / f"rank{dist.get_rank()}").touch()
        dist.barrier()
        yield folder, all(everyones(len(list(folder.glob("rank*"))) == dist.get_world_size()))
        dist.barrier()
    finally:
        shutil.rmtree(folder, ignore_errors=True)
