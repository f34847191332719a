"""Writes a ZeRO-3 Transformers model as sharded safetensors, with one file's worth whole at a time.

deepspeed --num_accelerators 2 examples/export_safetensors.py MODEL OUTPUT_FOLDER [--max_bytes 2GB]
"""

import argparse
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

import zero_ext


def export(model: PreTrainedModel, folder: str | Path, max_bytes: int | str = "2GB") -> None:
    """Every rank calls this, and rank 0 writes. ``from_pretrained(folder)`` loads the result."""
    folder, writes = Path(folder), dist.get_rank() == 0
    if writes:
        model.config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)
    files, total_bytes = {}, 0
    # keep_vars gives the parameters themselves, and the buffers that belong in a checkpoint. Tied weights come once.
    for number, batch in enumerate(zero_ext.iter_gathered(model.state_dict(keep_vars=True), max_bytes), start=1):
        file = f"model-{number:05d}.safetensors"
        files.update({name: file for name, _ in batch})
        total_bytes += sum(tensor.nbytes for _, tensor in batch)
        if writes:
            _save(batch, folder / file)
    if writes:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    dist.barrier()


def _save(batch: list[tuple[str, torch.Tensor]], file: Path) -> None:
    save_file({name: tensor.detach().cpu().contiguous() for name, tensor in batch}, file, metadata={"format": "pt"})


@contextmanager
def load_sharded(name: str) -> Iterator[PreTrainedModel]:
    """Load a causal language model straight into shards. Within the block, Transformers and PEFT know of ZeRO-3."""
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    zero_ext.install()
    notice = HfDeepSpeedConfig(config)  # Transformers holds it weakly
    try:
        yield AutoModelForCausalLM.from_pretrained(name)
    finally:
        unset_hf_deepspeed_config()
        del notice


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("output_folder")
    parser.add_argument("--max_bytes", default="2GB", help="the size of a file, and of what is gathered at once")
    parser.add_argument("--local_rank", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()

    deepspeed.init_distributed()
    with load_sharded(args.model) as model:
        export(model, args.output_folder, args.max_bytes)


if __name__ == "__main__":
    main()
