"""What each of the demo's two ranks runs. The engines differ only in the config's ``zero_ext`` section."""

import gc
import json
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist

from zero_ext import activation
from zero_ext.cli.demo import MARK, METERED_STEPS, model
from zero_ext.cli.demo.meter import ByteMeter

Step = Callable[[], float]
ENGINES: dict[str, dict[str, Any]] = {"stock": {"zero_ext": False}, "zero_ext": {"zero_ext": {}}}


def _config(**settings: Any) -> dict[str, Any]:
    """A new one for each engine: DeepSpeed 0.18 takes ``torch_adam`` out of it, and would then need a compiler."""
    return {
        "train_micro_batch_size_per_gpu": model.MICRO_BATCH,
        "optimizer": {"type": "Adam", "params": {"lr": 3e-3, "torch_adam": True}},
        "gradient_clipping": 0.0,  # stock clips a pipeline by its first stage's norm, so the losses would differ
        **settings,
    }


def pipeline(ids: torch.Tensor, section: dict[str, Any]) -> tuple[Any, Step]:
    module = deepspeed.PipelineModule(model.layers(), 2, loss_fn=model.next_word_loss, partition_method="uniform")
    engine = deepspeed.initialize(model=module, config=_config(gradient_accumulation_steps=4, **section))[0]
    data = model.micro_batches(ids, seed=0)
    return engine, lambda: engine.train_batch(data).item()


def zero3_with_a_gather(ids: torch.Tensor, section: dict[str, Any]) -> tuple[Any, Step]:
    network = torch.nn.Sequential(*model.layers())
    averages = [parameter.detach().clone() for parameter in network.parameters()]
    sharding = {"stage": 3, "reduce_bucket_size": 300_000, "stage3_param_persistence_threshold": 0}
    engine = deepspeed.initialize(model=network, config=_config(zero_optimization=sharding, **section))[0]
    data, gathered = model.micro_batches(ids, seed=dist.get_rank()), deepspeed.zero.GatheredParameters

    def step() -> float:
        inputs, labels = next(data)
        loss = model.next_word_loss(engine(inputs), labels)
        engine.backward(loss)
        engine.step()
        with gathered(list(network.parameters())):
            for average, parameter in zip(averages, network.parameters(), strict=True):
                average.lerp_(parameter.detach(), 0.1)
        return loss.item()

    return engine, step


def measure(engine: Any, step: Step, steps: int, doing: str) -> dict[str, Any]:
    """Bytes are counted over the first two steps, since stock keeps some buffers from its first step on."""
    losses, seconds, meter = [], [], ByteMeter()
    gc.collect()
    for index in range(steps):
        start = time.perf_counter()
        with meter if index < METERED_STEPS else nullcontext():
            losses.append(step())
        seconds.append(time.perf_counter() - start)
        if index == 0:
            meter.ignore(list(engine.basic_optimizer.state.values()))
            meter.peak = 0
        elif index == METERED_STEPS - 1:
            dist.barrier()  # by now gloo's threads have let go of the step's tensors
            worst = torch.tensor([meter.peak, meter.live])
            dist.all_reduce(worst, dist.ReduceOp.MAX)
        tell({"doing": f"{doing}, loss {losses[-1]:.3f}"})
    peak, held = worst.tolist()
    step_time = statistics.median(seconds[METERED_STEPS:])
    return {"losses": [losses[0], losses[-1]], "peak": peak, "held": held, "seconds": step_time}


def tell(event: dict[str, Any]) -> None:
    if dist.get_rank() == 0:
        print(MARK + json.dumps(event), flush=True)


def main(text: str, steps: int) -> None:
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would need a compiler
    deepspeed.init_distributed()
    activation.arm()
    gc.freeze()  # DeepSpeed collects garbage many times while it builds an engine
    ids = model.word_ids(text)
    # In this order, since a pipeline leaves its process groups in DeepSpeed's globals.
    for job, build in (("ZeRO-3", zero3_with_a_gather), ("pipeline", pipeline)):
        for name, section in ENGINES.items():
            engine, step = build(ids, section)
            tell({"job": job, "engine": name, **measure(engine, step, steps, f"{job} on {name}")})
            engine.destroy()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]).read_text(encoding="utf-8"), int(sys.argv[2]))
