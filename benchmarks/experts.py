"""A mixture of experts under ZeRO-3, FSDP2, DeepSpeed's AutoEP and the ring: full fine-tuning, LoRA and GRPO."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import deepspeed
import torch
import torch.distributed as dist

from benchmarks import Skipped, events, post_training
from benchmarks.fine_tuning import contenders, workload
from benchmarks.fine_tuning.contenders import Contender, Learner, Step
from benchmarks.fine_tuning.workload import Shape, Workload
from benchmarks.measure import bytes_sent, check_losses, on_gpu, take_turns, worst
from benchmarks.meters import Footprint
from benchmarks.pipeline import compare
from benchmarks.suites import Row

FULL = Shape(layers=6, width=256, words=1024, length=128)
ON_GPU = Shape(layers=12, width=1024, words=32768, length=2048)
QUICK = Shape(layers=6, width=64, words=256, length=32)
EXPERTS = 32
CHOSEN = 2  # a sixteenth, as in Qwen3-30B-A3B
RANK = 4
_STACKS = ["experts.gate_up_proj", "experts.down_proj"]
_OWN_KERNEL = "grouped_mm_under_another_name"

SCALED = Contender("stock", 3, scaled=True)
FSDP = Contender("fsdp")
RING = SCALED._replace(engine="ring")
Build = Callable[[], Step]


class WithExperts(Workload):
    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.name = f"Qwen3-MoE, {self.weights / 1e6:.0f}M"
        self.description = f"Each token takes {CHOSEN} of {EXPERTS} experts. {self.description}"

    def model(self) -> Any:
        import transformers

        layers, width, words, _ = self.shape
        heads = {"num_attention_heads": width // 64, "num_key_value_heads": 1}
        experts = {"num_experts": EXPERTS, "num_experts_per_tok": CHOSEN, "moe_intermediate_size": width * 3 // 4}
        sizes = {"hidden_size": width, "num_hidden_layers": layers, "vocab_size": words}
        config = transformers.Qwen3MoeConfig(use_cache=False, norm_topk_prob=True, **heads, **experts, **sizes)
        torch.manual_seed(0)
        return transformers.Qwen3MoeForCausalLM(config)


def run(quick: bool, rounds: int | None = None) -> Iterator[Row]:
    if not all(map(importlib.util.find_spec, ("trl", "peft"))):
        raise Skipped("It needs TRL and PEFT. Install the extras: pip install -e '.[bench,hf]'")
    if dist.get_world_size() < 2:
        raise Skipped("A pipeline needs 2 ranks or more.")
    work = WithExperts(QUICK if quick else ON_GPU if on_gpu() else FULL)
    events.tell("notes", work.description)

    def entries(build: Callable[[Contender, Workload], Step], *field: Contender) -> list[tuple[Row, Build]]:
        return [(contender.fields(), functools.partial(build, contender, work)) for contender in field]

    auto_ep = {**SCALED.fields(), "contender": "stock AutoEP, ZeRO-1"}, functools.partial(_auto_ep, work)
    by_peft = {**RING.fields(), "contender": f"{RING.name}, PEFT's path"}, functools.partial(_lora, RING, work, True)
    for task, field in {
        "Full fine-tuning": [*entries(contenders.build, SCALED, FSDP, RING), auto_ep],
        "LoRA on the experts": [*entries(_lora, SCALED, FSDP), by_peft, *entries(_lora, RING)],
        "GRPO": entries(post_training._grpo, SCALED, RING),
    }.items():
        yield from _compare(f"{task}, {work.name}", field, work, rounds or (2 if quick else 3))
        contenders.destroy_engines()


def _compare(title: str, field: list[tuple[Row, Build]], work: Workload, rounds: int) -> Iterator[Row]:
    rows = {}
    steps = {}
    for fields, build in field:
        name = fields["contender"]
        events.tell("progress", f"bytes of {name}, {title}")
        try:
            figures, steps[name] = _build_and_meter(build, work)
        except Skipped as refusal:
            events.tell("notes", f"{name} is left out. {refusal}")
            continue
        rows[name] = {"workload": title, **fields, **figures}
    check_losses({name: row["losses"] for name, row in rows.items()}, 10 * compare.TOLERANCE)

    seconds = take_turns(steps, rounds, title)
    first = rows[SCALED.name]
    for name, row in rows.items():
        ratios = {f"{kind}_ratio": row[f"{kind}_bytes"] / first[f"{kind}_bytes"] for kind in ("peak", "sent")}
        yield {**row, **ratios, **compare.timing(name, seconds)}


def _build_and_meter(build: Build, work: Workload) -> tuple[Row, Callable[[], float]]:
    footprint = Footprint()
    step = functools.partial(build(), work.batches)
    losses = [step()]
    sent = bytes_sent(lambda: losses.append(step()))
    peak = footprint.peak_of(step)
    return {"losses": worst(losses), "peak_bytes": worst([peak])[0], "sent_bytes": sent}, step


def _lora(contender: Contender, work: Workload, by_peft: bool = False) -> Step:
    import peft
    from transformers.integrations import moe

    model = work.model().train()
    if by_peft:  # the plugin leaves a kernel that it does not know to PEFT
        moe.ExpertsInterface.register(_OWN_KERNEL, moe.grouped_mm_experts_forward)
        model.set_experts_implementation(_OWN_KERNEL)
    model = peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules=["q_proj"], target_parameters=_STACKS))
    # FSDP2 wraps the layers of the model within.
    learner = contenders.learner(contender, work, model.get_base_model() if contender == FSDP else model)
    return functools.partial(contenders._data_parallel, learner)


@contenders._without_grid
def _auto_ep(work: Workload) -> Step:
    """Each rank holds an equal share of every layer's experts."""
    ranks = dist.get_world_size()
    if importlib.util.find_spec("deepspeed.module_inject.auto_ep") is None or EXPERTS % ranks:
        raise Skipped(f"It needs a DeepSpeed that has it, and a number of ranks that divides {EXPERTS}.")
    config = contenders._config(workload.MICRO_BATCHES_PER_RANK, zero_stage=1)
    config["expert_parallel"] = {"enabled": True, "autoep_size": ranks, "preset_model": "qwen3_moe"}
    config["optimizer"] = {"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": True, "fused": True}}
    model = work.model().train()
    engine = deepspeed.initialize(model=model, config=config)[0]
    contenders.engines.append(engine)

    @contenders._without_grid
    def backward(loss: torch.Tensor) -> None:
        engine.backward(loss * workload.MICRO_BATCHES_PER_RANK)  # the engine takes their mean
        engine.step()

    return functools.partial(contenders._data_parallel, Learner(engine, backward, lambda: None))
