"""Memory and speed on a pretrained causal language model: stock ZeRO against the model split into stages."""

import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import deepspeed
import torch
import torch.distributed as dist

import zero_ext
from benchmarks import Skipped, events
from benchmarks.measure import everyones, on_gpu
from benchmarks.pipeline import compare
from benchmarks.pipeline.contenders import Contender, Step
from benchmarks.suites import Row
from zero_ext.comm import accelerator_device
from zero_ext.plan.schedules import RING, check_fit, placement_for

MODEL = "distilbert/distilgpt2"
LENGTH, LENGTH_ON_GPU, QUICK_LENGTH = 128, 1024, 15
ZERO_STAGES = {"ZeRO-3": 3, "ZeRO-1": 1}
BUCKETS = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"], 5_000_000)


class FineTuning(NamedTuple):
    name: str
    model: Any  # a template: each contender trains its own copy
    rows: torch.Tensor  # the tokens of each micro-batch


def run(
    quick: bool,
    rounds: int | None = None,
    micro_batches: int | None = None,
    schedules: Sequence[str] | None = None,
    model: str = MODEL,
) -> Iterator[Row]:
    ranks = dist.get_world_size()
    count = micro_batches or 4 * ranks
    if ranks < 2 or count % ranks:
        raise Skipped("It needs 2 ranks or more, and a number of micro-batches that ZeRO can deal out evenly.")
    loaded = _load(model)
    shape, length = loaded.config.get_text_config(), LENGTH_ON_GPU if on_gpu() else QUICK_LENGTH if quick else LENGTH
    size = count, 1, min(length, getattr(shape, "max_position_embeddings", length))
    workload = FineTuning(model, loaded, torch.randint(shape.vocab_size, size, generator=torch.manual_seed(0)))
    field = [Contender("stock", name) for name in ZERO_STAGES]
    if ranks <= shape.num_hidden_layers:
        field.append(Contender("zero_ext", RING))
    for schedule in schedules or (["1f1b"] if quick else ["1f1b", "zb1p", "zbv"]):
        try:
            check_fit(schedule, placement := placement_for(schedule, ranks), count)
            if placement.stages > shape.num_hidden_layers:
                raise zero_ext.ConfigError(f"The model has too few layers for {placement.stages} stages.")
            field.append(Contender("zero_ext", schedule))
        except zero_ext.ConfigError as error:
            events.tell("notes", f"{model}: {schedule} is left out. {error}")
    bytes_rows = compare.memory(workload, field, count, _build)
    time_rows = compare.speed(workload, field, count, rounds or (2 if quick else 7), with_limit=False, build=_build)
    for of_bytes, of_time in zip(bytes_rows, time_rows, strict=True):
        yield {**of_bytes, **of_time}


def _load(name: str) -> Any:
    events.tell("progress", f"loading {name}")
    model, problem = None, None
    try:
        import transformers

        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        # Each contender would draw its own dropout.
        config.update({key: 0.0 for key, value in config.to_dict().items() if "drop" in key and type(value) is float})
        config.use_cache = False
        model = transformers.AutoModelForCausalLM.from_pretrained(name, config=config, dtype=torch.float32).train()
        events.tell("notes", f"Loaded with Transformers {transformers.__version__}.")
    except Exception as error:  # each of the hub's HTTP clients has errors of its own
        problem = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
    for rank, reason in enumerate(everyones(problem)):
        if reason:
            raise Skipped(f"The model {name} cannot be loaded on rank {rank}. {reason}")
    return model


def _build(contender: Contender, workload: FineTuning, count: int, loads_data: bool) -> Step:
    """The first step builds the engine, so that a meter counts the weights and the optimizer's state too."""
    ranks, is_split = dist.get_world_size(), contender.engine == "zero_ext"
    pools = is_split and contender.schedule != RING
    rows = (workload.rows if pools else workload.rows[dist.get_rank() :: ranks]).to(accelerator_device())
    batches = [{"input_ids": tokens, "labels": tokens} for tokens in rows]

    @functools.cache
    def engine() -> Any:
        model = copy.deepcopy(workload.model)
        config: Any = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": len(batches)}
        config["gradient_clipping"] = 0.0
        if is_split:
            config["zero_ext"] = {"pipeline": {"stages": ranks, "schedule": contender.schedule}}
        else:
            config["zero_optimization"] = {"stage": ZERO_STAGES[contender.schedule], **BUCKETS}
            deepspeed.utils.groups.mpu = None  # stock would take an earlier pipeline's groups for this engine's
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
        return (zero_ext if is_split else deepspeed).initialize(model=model, optimizer=optimizer, config=config)[0]

    def sharded_step() -> torch.Tensor:
        total = torch.zeros((), device=accelerator_device())
        for batch in batches:
            engine().backward(loss := engine()(**batch).loss)
            engine().step()
            total += loss.detach()
        dist.all_reduce(total)
        return total / count

    return (lambda: engine().train_batch(iter(batches))) if pools else sharded_step
