"""Merges a LoRA or DoRA adapter into a ZeRO-3 model, with one layer whole at a time.

deepspeed --num_accelerators 2 examples/merge_lora.py BASE_MODEL ADAPTER OUTPUT_FOLDER
"""

import argparse

import deepspeed
from export_safetensors import export, load_sharded
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from torch import nn

from zero_ext import GatheredParameters


def merge_adapter(model: PeftModel) -> nn.Module:
    """The base model, still sharded, with the adapter added to its weights."""
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            # Every rank merges, since PEFT notes in the layer that it has. Rank 0's values are stored.
            with GatheredParameters(layer, modifier_rank=0):
                layer.merge()
    return model.unload()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base_model")
    parser.add_argument("adapter")
    parser.add_argument("output_folder")
    parser.add_argument("--local_rank", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()

    deepspeed.init_distributed()
    with load_sharded(args.base_model) as base:
        # The adapter is small, and is loaded whole. DoRA's set-up reads the base weights through a gather.
        model = PeftModel.from_pretrained(base, args.adapter)
    export(merge_adapter(model), args.output_folder)


if __name__ == "__main__":
    main()
