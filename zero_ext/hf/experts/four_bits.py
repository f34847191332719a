"""Takes a ``quantization_config`` to a model's experts, which Transformers leaves as they are."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers.quantizers.quantizers_utils import should_convert_module

from zero_ext.errors import ConfigError, ZeroExtError, warn
from zero_ext.expert_stacks import Form, PackedExperts, Stack
from zero_ext.hf import quantizing, stored
from zero_ext.hf.experts.forward import experts_forward, follows_interface, stack_names
from zero_ext.hf.experts.lora import teach_peft_packed_stacks

_BLOCK = 64  # weights to a scale, as in the linear layers
_SKIP = 'llm_int8_skip_modules=["experts", "lm_head"]'


class _FourBitExperts(PackedExperts):
    forward = experts_forward
    unpacked_class: type

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _empty, (self.unpacked_class,), self.__getstate__()


@functools.cache
def _class_for(original: type) -> Any:
    teach_peft_packed_stacks()
    return type(original.__name__, (_FourBitExperts, original), {"unpacked_class": original})


def _empty(original: type) -> nn.Module:
    return object.__new__(_class_for(original))


def defer_experts(model: Any, sources: dict[str, stored.Source]) -> None:
    """Make the stacks packed weights that are still unread, and take them out of ``sources``.

    A folder that is already quantized is loaded as it was stored.
    """
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is None or quantizer.pre_quantized:
        return
    left = []
    for path, module in list(model.named_modules()):
        names = _wanted_stacks(path, module, quantizer.modules_to_not_convert)
        if not names:
            continue
        if not (follows_interface(module) and all(_can_pack(module, name) for name in names)):
            left.append(path)
            continue
        if not quantizer.quantization_config.load_in_4bit:
            raise ConfigError(
                f"zero_ext quantizes experts such as {path} to four bits, and not to eight. Set load_in_4bit, or keep "
                f"the experts in 16 bits with {_SKIP}."
            )
        _pack(module, {name: (sources.pop(f"{path}.{name}"), f"{path}.{name}") for name in names}, quantizer)
        vars(model)["save_pretrained"] = functools.partial(_save_only_adapters, model)
    if left:
        warn(
            f"{left[0]} and the like stay unquantized. Their class does not use Transformers' interface for experts, "
            f"or an expert's size is no multiple of {_BLOCK}. To say that this is meant, set {_SKIP}."
        )


def _wanted_stacks(path: str, module: nn.Module, skipped: list[str]) -> list[str]:
    if follows_interface(module):
        names = list(stack_names(module))
    elif type(module).__name__.endswith("Experts") and not any(isinstance(m, nn.Linear) for m in module.modules()):
        names = [name for name, _ in module.named_parameters()]
    else:
        return []
    if not should_convert_module(path, skipped):
        return []
    return [name for name in names if should_convert_module(f"{path}.{name}", skipped)]


def _can_pack(module: nn.Module, name: str) -> bool:
    shape = module.get_parameter(name).shape
    return len(shape) == 3 and shape[0] > 1 and (shape[1] * shape[2]) % _BLOCK == 0


def _pack(module: Any, sources: dict[str, tuple[stored.Source, str]], quantizer: Any) -> None:
    from bitsandbytes.nn import Params4bit

    config = quantizer.quantization_config
    module.__class__ = _class_for(module.__class__)
    module.compute_dtype = config.bnb_4bit_compute_dtype
    module.forms = {name: Form(getattr(module, name).shape, getattr(module, name).dtype) for name in sources}
    for name, (source, key) in sources.items():
        stack = Stack(module, name)
        stack.weight = Params4bit(
            blocksize=_BLOCK,
            compress_statistics=config.bnb_4bit_use_double_quant,
            quant_type=config.bnb_4bit_quant_type,
            quant_storage=config.bnb_4bit_quant_storage,
        )
        quantizing.defer_packing(stack, functools.partial(_open, source, key, stack.shape[0]))


def _open(source: stored.Source, key: str, experts: int) -> Callable[[int, int], torch.Tensor]:
    """A function that gives a range of the experts."""
    if source.is_read_by_expert(experts):
        return functools.partial(source.read_experts, key)
    whole = source.read(key)
    return lambda start, stop: whole[start:stop]


def _save_only_adapters(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """After Transformers' own ``add_adapter``, its ``save_pretrained`` writes nothing else."""
    if getattr(model, "_hf_peft_config_loaded", False):
        return type(model).save_pretrained(model, *args, **kwargs)
    raise ZeroExtError(
        "Transformers could not load these four-bit experts again. Save the adapter, or call "
        "zero_ext.hf.save_pretrained(engine, folder, merge_adapters=True), which writes them dequantized."
    )
