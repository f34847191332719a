"""Host memory while a Transformers model is loaded into a pipeline, and while it is saved."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import zero_ext
from benchmarks import Skipped, events
from benchmarks.measure import everyones
from benchmarks.meters import require_resident_peak, resident_peak
from benchmarks.suites import Row
from zero_ext import hf
from zero_ext.safetensors_io import ShardedWriter

SIZES = {"hidden_size": 768, "intermediate_size": 2048, "vocab_size": 16000, "num_attention_heads": 12}
LAYERS_PER_RANK, QUICK_LAYERS_PER_RANK = 8, 3
FILE_BYTES = 100_000_000


def run(quick: bool) -> Iterator[Row]:
    try:
        hf.require("This suite")
    except ImportError as error:
        raise Skipped(str(error)) from None
    require_resident_peak()
    import transformers

    transformers.logging.disable_progress_bar()
    loaders = {"stock": transformers.AutoModelForCausalLM.from_pretrained, "zero_ext": hf.from_pretrained}
    layers = (QUICK_LAYERS_PER_RANK if quick else LAYERS_PER_RANK) * dist.get_world_size()
    with tempfile.TemporaryDirectory() as scratch:  # one for each rank, as nodes may share no disk
        source, target = Path(scratch, "source"), Path(scratch, "target")
        _write_model(source, layers)
        # ZeRO-3 comes first, since a pipeline leaves its process groups in DeepSpeed's globals.
        sharding = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}
        engine = _start(hf.from_pretrained(source, dtype=torch.float32), zero_optimization=sharding)
        yield _saving("save from ZeRO-3", "stock", lambda: _save_as_the_trainer_does(engine, target))
        yield _saving("save from ZeRO-3", "zero_ext", lambda: hf.save_pretrained(engine, target, FILE_BYTES))
        engine.destroy()

        engine = _pipeline(hf.from_pretrained, source, torch.float32)
        yield _saving("save from a pipeline", "zero_ext", lambda: hf.save_pretrained(engine, target, FILE_BYTES))
        engine.destroy()
        for dtype in (torch.float32, torch.bfloat16):
            _pipeline(hf.from_pretrained, source, dtype).destroy()  # a process's first engine imports and loads code
            for name, load in loaders.items():
                yield _loading(name, load, source, dtype)


def _write_model(folder: Path, layers: int) -> None:
    import transformers

    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers, **SIZES))
    torch.manual_seed(0)
    with ShardedWriter(folder, FILE_BYTES) as writer:
        model.config.save_pretrained(writer.staging)
        for name, tensor in model.state_dict().items():
            writer.add(name, torch.empty(tensor.shape, dtype=torch.bfloat16).uniform_(-0.02, 0.02))


def _start(model: Any, **config: Any) -> Any:
    """With no optimizer, whose state would hide the weights."""
    return zero_ext.initialize(model=model, config={"train_micro_batch_size_per_gpu": 1, **config})[0]


def _pipeline(load: Callable[..., Any], folder: Path, dtype: torch.dtype) -> Any:
    section = {"pipeline": {"stages": dist.get_world_size()}}
    return _start(load(folder, dtype=dtype), zero_ext=section, bf16={"enabled": dtype == torch.bfloat16})


def _save_as_the_trainer_does(engine: Any, folder: Path) -> None:
    weights = engine._zero3_consolidated_16bit_state_dict()
    if dist.get_rank() == 0:
        engine.module.save_pretrained(folder, state_dict=weights, max_shard_size=FILE_BYTES)


def _loading(contender: str, load: Callable[..., Any], folder: Path, dtype: torch.dtype) -> Row:
    workload = f"load bfloat16 files as {str(dtype).removeprefix('torch.')}"
    events.tell("progress", f"{workload}, {contender}")
    peak, engine = resident_peak(lambda: _pipeline(load, folder, dtype))
    share = sum(param.nbytes for param in engine.module.parameters())
    engine.destroy()
    return _row(workload, contender, peak, share)


def _saving(workload: str, contender: str, save: Callable[[], None]) -> Row:
    events.tell("progress", f"{workload}, {contender}")
    return _row(workload, contender, resident_peak(save)[0], FILE_BYTES)


def _row(workload: str, contender: str, peak: int, unit: int) -> Row:
    peak, unit = max(everyones((peak, unit)), key=lambda pair: pair[0] / pair[1])
    return {"workload": workload, "contender": contender, "peak_bytes": peak, "unit_bytes": unit, "units": peak / unit}
