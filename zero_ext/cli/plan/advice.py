"""Chooses one of the ways that fit, and gives its config with what the script must change."""

import json
from collections.abc import Iterator
from typing import Any

from zero_ext.budget.planner import report
from zero_ext.cli.plan.ways import POOLED, RING, STOCK, Answer, Planner

# The times are nominal, so a way that asks more of the user must win clearly.
_PIPELINE_MUST_WIN_BY = 1.15  # it needs our Trainer or train_batch
_FIXED_RING_MUST_WIN_BY = 1.05  # it does not adapt to the real links
_STOCK_MUST_WIN_BY = 1.05  # it keeps no budget
_LOADER = "Load the model with zero_ext.hf.from_pretrained"


def best_of(planner: Planner, fitting: list[Answer]) -> Answer:
    def handicapped(answer: Answer) -> tuple[float, float]:
        if answer.way.kind == RING:
            factor = _FIXED_RING_MUST_WIN_BY ** (len(_fixed_keys(planner, answer)) + (answer.way.zero_stage != 3))
        else:
            factor = _PIPELINE_MUST_WIN_BY if answer.way.kind == POOLED else _STOCK_MUST_WIN_BY
        return answer.seconds * factor, answer.peak

    return min(fitting, key=handicapped)


def _fixed_keys(planner: Planner, answer: Answer) -> dict[str, Any]:
    """What a ring's config must say, since ``"auto"`` would choose otherwise."""
    way, keys = answer.way, dict[str, Any]()
    if planner.args.stages or planner.automatic(way.zero_stage, answer.tokens).stages != way.stages:
        keys |= {"stages": way.stages, "schedule": "ring"}
    if planner.automatic(way.zero_stage, answer.tokens, way.stages).move != way.move:
        keys["move"] = way.move
    return keys


def config_of(planner: Planner, answer: Answer) -> dict[str, Any]:
    args, training = planner.args, answer.job.training
    zero: dict[str, Any] = {"stage": training.zero_stage}
    if answer.way.kind != RING:
        zero["reduce_bucket_size"] = training.bucket
    if args.offload_optimizer:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
    config = {
        "train_micro_batch_size_per_gpu": args.micro_batch_size,
        "gradient_accumulation_steps": answer.job.num_micro_batches,
        **({} if args.dtype == "fp32" else {args.dtype: {"enabled": True}}),
        "zero_optimization": zero,
    }
    if answer.way.kind == STOCK:
        return config
    if answer.layout is None:
        pipeline = {"stages": "auto", **_fixed_keys(planner, answer)}
    else:
        plan, partition = answer.layout
        pipeline = {"stages": answer.way.stages, "schedule": plan.mode.schedule, "partition": partition}
    return config | {"zero_ext": {"pipeline": {**pipeline, "memory_budget": args.memory}}}


def recommendation(planner: Planner, answer: Answer) -> Iterator[str]:
    """Its paragraphs."""
    yield f"Recommended: {_name(answer)}"
    if answer.layout is not None:
        yield report.plan_table(answer.layout.plan, answer.job, answer.layout.partition)
    if answer.on_host.size:
        yield " ".join(_in_host_memory(planner, answer))
    automatic = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    yield json.dumps(config_of(planner, answer) | automatic)
    yield "\n".join(_batch_sizes(planner, answer))
    changes = [f"- {change}." for change in _changes_to_the_script(planner, answer)]
    yield "\n".join(["Change this in the script:", *changes]) if changes else "The script needs no change."


def _name(answer: Answer) -> str:
    way = answer.way
    if way.kind == STOCK:
        return f"stock ZeRO-{way.zero_stage}, without zero_ext.pipeline."
    if answer.layout is not None:
        return f"a pipeline of {way.stages} stages, {report.mode_text(answer.layout.plan)}."
    if way.stages == 1:
        return "the ring, with one stage."
    return f"the ring, with {way.stages} stages. Its {way.move} move in training."


def _in_host_memory(planner: Planner, answer: Answer) -> Iterator[str]:
    on_host, ranks = answer.on_host, planner.args.ranks
    kept = {
        "the optimizer's state and the gradients": on_host.has_optimizer,
        "the layers": on_host.has_layers,
        "the inputs of recomputed layers": any(choice.is_offloaded for choice in answer.choices),
        "the embedding and the head": on_host.has_outer_weights,
    }
    in_all = f", and at most {report.size_text(on_host.size * ranks)} in all" * (ranks > 1)
    yield f"It needs {report.size_text(on_host.size)} of host memory for each rank{in_all}."
    if things := [thing for thing, is_there in kept.items() if is_there]:
        yield f"Kept there: {'; '.join(things)}."
    if answer.ring is not None and on_host.streamed:
        tokens = answer.ring.tokens_that_hide_uploads(on_host)
        yield f"{on_host.streamed} of a rank's {len(answer.ring.own_layers)} layers are streamed from there."
        yield f"The computing hides their uploads from {tokens:,} tokens in a micro-batch."


def _batch_sizes(planner: Planner, answer: Answer) -> Iterator[str]:
    """A Trainer deals micro-batches to every rank, and a pipeline pools them, so its accumulation is smaller."""
    args, count = planner.args, answer.job.num_micro_batches
    rows = args.micro_batch_size
    steps = max(count // answer.way.stages, 1) if answer.way.kind == POOLED else count
    precision = "" if args.dtype == "fp32" else f", {args.dtype}=True"
    yield f"For a Trainer, pass per_device_train_batch_size={rows}, gradient_accumulation_steps={steps}{precision}."
    yield f"That gives {rows * steps * args.ranks} sequences a step."
    yield f'In a loop of your own, write {rows} and {count} for the two batch sizes that are "auto".'


def _changes_to_the_script(planner: Planner, answer: Answer) -> Iterator[str]:
    args = planner.args
    if answer.way.kind == STOCK:
        if answer.choices[0].recomputed:
            yield "Switch gradient checkpointing on"
        return
    if answer.way.kind == POOLED:
        yield "Use zero_ext.hf.Trainer, zero_ext.hf.SFTTrainer or engine.train_batch"
    if args.bits:
        double = ", bnb_4bit_use_double_quant=True" * (args.bits == 4)
        yield f"{_LOADER} and BitsAndBytesConfig(load_in_{args.bits}bit=True{double})"
    elif answer.on_host.has_layers:
        yield f"{_LOADER}, since Transformers' own loader would put its shards on the devices"
    elif answer.way.zero_stage != 3 and planner.shapes.weights * answer.job.training.weight_bytes > args.memory:
        yield f"{_LOADER}, or every rank first loads all of it into host memory"
