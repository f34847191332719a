"""Write the model in a DeepSpeed checkpoint as safetensors, for any ZeRO stage and for pipelines."""

import argparse
import sys


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="the folder that was given to save_checkpoint, or one tag's folder")
    add("out", metavar="OUT", help="the folder for the safetensors files")
    add("--tag", help='which checkpoint in CHECKPOINT (default: the one that its file "latest" names)')
    add(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="the type of the floating-point tensors (default: the most precise that was saved)",
    )
    add("--max-shard-size", metavar="SIZE", default="5GB", help="the largest size of one file (default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    import torch

    from zero_ext.checkpoint.export import export

    dtype = args.dtype and getattr(torch, args.dtype)
    result = export(args.checkpoint, args.out, args.tag, dtype, args.max_shard_size)
    if result.left_out:
        print(f"Left out, as safetensors holds only dense tensors: {', '.join(result.left_out)}", file=sys.stderr)
    print(f"Wrote {result.tensors} tensors ({result.size / 1e6:,.1f} MB) from {result.source} to {args.out}")
    return 0
