"""Models with experts: stacks in four bits, LoRA that never merges into them, and folders in MXFP4 or FP8.

Nothing here knows an architecture. It all goes by what Transformers' ``use_experts_implementation`` says of a module.
"""

from zero_ext.hf.experts.lora import adapt

__all__ = ["adapt"]
