"""Write the model in a DeepSpeed checkpoint as safetensors, for any ZeRO stage and for pipelines."""

import argparse
import sys


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="a Trainer's output_dir, save_checkpoint's folder, or a tag's folder")
    add("out", metavar="OUT", help="the folder for the model")
    add("--tag", help="which checkpoint in CHECKPOINT (default: the last that was saved)")
    add(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="the type of the floating-point tensors (default: the most precise that was saved)",
    )
    add("--max-shard-size", metavar="SIZE", default="5GB", help="the largest size of one file (default: %(default)s)")
    add("--overwrite", action="store_true", help="replace a model that is in OUT")


def run(args: argparse.Namespace) -> int:
    import torch

    from zero_ext.checkpoint.export import export

    dtype = args.dtype and getattr(torch, args.dtype)
    result = export(args.checkpoint, args.out, args.tag, dtype, args.max_shard_size, args.overwrite)
    if result.left_out:
        print(f"Left out, as safetensors holds only dense tensors: {', '.join(result.left_out)}", file=sys.stderr)
    print(f"Wrote {result.tensors} tensors ({result.size / 1e6:,.1f} MB) from {result.source} to {args.out}")
    return 0
