"""What each of the demo's two ranks runs. The engines differ only in the config's ``zero_ext`` section."""

import functools
import gc
import itertools
import json
import statistics
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from zero_ext import activation
from zero_ext.budget.meter import ByteMeter
from zero_ext.cli.demo import MARK, METERED_STEPS, model
from zero_ext.gather import iter_gathered
from zero_ext.safetensors_io import ShardedWriter

ZERO3_BLOCKS = 12
ENGINES: dict[str, dict[str, Any]] = {"stock": {"zero_ext": False}, "zero_ext": {"zero_ext": {}}}


def _config(**settings: Any) -> dict[str, Any]:
    """A new one for each engine: DeepSpeed 0.18 takes ``torch_adam`` out of it, and would then need a compiler."""
    return {
        "train_micro_batch_size_per_gpu": model.MICRO_BATCH,
        "optimizer": {"type": "Adam", "params": {"lr": 3e-3, "torch_adam": True}},
        "gradient_clipping": 0.0,  # stock clips a pipeline by its first stage's norm, so the losses would differ
        **settings,
    }


def pipeline(ids: torch.Tensor, name: str, steps: int, folder: Path) -> dict[str, Any]:
    """Bytes are counted over the first two steps, since stock keeps some buffers from its first step on."""
    module = deepspeed.PipelineModule(model.layers(), 2, loss_fn=model.next_word_loss, partition_method="uniform")
    engine = deepspeed.initialize(model=module, config=_config(gradient_accumulation_steps=4, **ENGINES[name]))[0]
    data, losses, seconds, meter = model.micro_batches(ids, seed=0), [], [], ByteMeter()
    gc.collect()
    for index in range(steps):
        start = time.perf_counter()
        with meter if index < METERED_STEPS else nullcontext():
            losses.append(engine.train_batch(data).item())
        seconds.append(time.perf_counter() - start)
        if index == 0:
            meter.ignore(list(engine.basic_optimizer.state.values()))
            meter.peak = 0
        elif index == METERED_STEPS - 1:
            memory = _worst(meter)
        tell({"doing": f"pipeline on {name}, loss {losses[-1]:.3f}"})
    engine.destroy()
    return {"losses": [losses[0], losses[-1]], **memory, "seconds": statistics.median(seconds[METERED_STEPS:])}


def zero3(ids: torch.Tensor, name: str, steps: int, folder: Path) -> dict[str, Any]:
    """The memory and the time are those of saving the trained weights."""
    network = torch.nn.Sequential(*model.layers(ZERO3_BLOCKS))
    size = sum(parameter.nbytes for parameter in network.parameters())
    sharding = {"stage": 3, "reduce_bucket_size": 300_000, "stage3_gather_16bit_weights_on_model_save": True}
    engine = deepspeed.initialize(model=network, config=_config(zero_optimization=sharding, **ENGINES[name]))[0]
    data, losses = model.micro_batches(ids, seed=dist.get_rank()), []
    for inputs, labels in itertools.islice(data, steps):
        loss = model.next_word_loss(engine(inputs), labels)
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
        tell({"doing": f"ZeRO-3 on {name}, loss {losses[-1]:.3f}"})
    save = engine.save_16bit_model if name == "stock" else functools.partial(_save_streamed, network)
    with ByteMeter() as meter:
        save(folder)
    memory, start = _worst(meter), time.perf_counter()
    save(folder)
    seconds = time.perf_counter() - start
    engine.destroy()
    return {"losses": [losses[0], losses[-1]], **memory, "seconds": seconds, "size": size}


def _save_streamed(network: torch.nn.Module, folder: Path) -> None:
    """What ``zero_ext.hf.save_pretrained`` does for a Transformers model."""
    with ShardedWriter(folder) if dist.get_rank() == 0 else nullcontext() as writer:
        for batch in iter_gathered(network, max_bytes="512KiB"):
            for name, parameter in batch:
                if writer:
                    writer.add(name, parameter)
    dist.barrier()


def _check_saved_weights(folder: Path) -> None:
    weights = load_file(folder / "model.safetensors")
    torch.testing.assert_close(weights, dict(torch.load(folder / "pytorch_model.bin")))


def _worst(meter: ByteMeter) -> dict[str, int]:
    dist.barrier()  # by now gloo's threads have let go of their tensors
    worst = torch.tensor([meter.peak, meter.live])
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return dict(zip(("peak", "held"), worst.tolist(), strict=True))


def tell(event: dict[str, Any]) -> None:
    if dist.get_rank() == 0:
        print(MARK + json.dumps(event), flush=True)


def main(text: Path, steps: int) -> None:
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would need a compiler
    deepspeed.init_distributed()
    activation.arm()
    gc.freeze()  # DeepSpeed collects garbage many times while it builds an engine
    ids = model.word_ids(text.read_text(encoding="utf-8"))
    # In this order, since a pipeline leaves its process groups in DeepSpeed's globals.
    for job, run in (("ZeRO-3", zero3), ("pipeline", pipeline)):
        for name in ENGINES:
            tell({"job": job, "engine": name, **run(ids, name, steps, text.parent)})
    _check_saved_weights(text.parent)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
