"""What a saved model or adapter consists of, as pieces that can be made whole one at a time."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from zero_ext import quantized
from zero_ext.errors import ZeroExtError
from zero_ext.expert_stacks import PackedExperts, Stack
from zero_ext.hf import quantizing
from zero_ext.hf.deferred import Deferred
from zero_ext.hf.experts import merging
from zero_ext.patching import overridden
from zero_ext.zero3.params import is_sharded


class Piece(NamedTuple):
    """``compute`` gives a tensor for each of ``likes`` while ``inputs`` are whole. They lie on one stage."""

    likes: dict[str, torch.Tensor]  # the model's own tensors, which may be shards or on the meta device
    inputs: list[torch.Tensor]
    compute: Callable[[], list[torch.Tensor]]

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor) -> "Piece":
        take = tensor.clone if isinstance(tensor, Deferred) else tensor.detach  # a clone is read, and is not kept
        return cls({name: tensor}, [tensor], lambda: [take()])


def as_meta(tensor: Any) -> torch.Tensor:
    return torch.empty(tensor.ds_shape if is_sharded(tensor) else tensor.shape, dtype=tensor.dtype, device="meta")


def has_adapters(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def base_of(model: Any) -> Any:
    """The Transformers model within a PEFT wrapper."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def within(model: Any) -> Any:
    """The one Transformers model, or PEFT wrapper, in a module of the script's own. Anything else stays as it is."""
    found = set(_outermost_models(model)) if isinstance(model, nn.Module) else set()
    return found.pop() if len(found) == 1 else model


def _outermost_models(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(base_of(module), transformers.PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from _outermost_models(child)


def model_pieces(model: Any) -> tuple[list[Piece], bool]:
    """The base model, dequantized and with the active adapters merged, and whether its tied weights are still equal."""
    if has_adapters(model) and any(config.is_prompt_learning for config in model.peft_config.values()):
        raise ZeroExtError("a learned prompt cannot be merged into the weights. Leave merge_adapters out.")
    base = base_of(model)
    if quantizer := getattr(base, "hf_quantizer", None):
        quantizing.check_method(quantizer.quantization_config)
    adapted = dict(_adapted_layers(base)) if has_adapters(model) else {}
    for name, layer in base.named_modules():
        if quantized.is_layer(layer) or isinstance(layer, PackedExperts):
            adapted[name] = layer
    dtype = next((p.dtype for p in base.parameters() if p.is_floating_point() and not quantized.is_packed(p)), None)
    pieces, ignored = [], set(getattr(base, "_keys_to_ignore_on_save", None) or ())
    for name, tensor in base.state_dict(keep_vars=True).items():
        owner = next((prefix for prefix in _prefixes(name) if prefix in adapted), None)
        if owner is None and name not in ignored:
            pieces.append(Piece.of(name, tensor))
        elif owner is not None and (layer := adapted[owner]) is not None:
            pieces.extend(_merged_pieces(owner, layer, dtype))
            adapted[owner] = None
    plain = {name: piece.inputs[0] for piece in pieces if len(piece.inputs) == 1 for name in piece.likes}
    ties = getattr(base, "all_tied_weights_keys", None) or {}
    if any(name not in plain or plain[name] is not plain.get(origin) for name, origin in ties.items()):
        return pieces, False
    return [piece for piece in pieces if piece.likes.keys().isdisjoint(ties)], True


def adapter_names(model: Any, adapter: str) -> dict[str, str | None]:
    """For each key of the adapter's file, the tensor's name in ``model``. A learned prompt has none."""
    import peft

    state, prompt = model.state_dict(keep_vars=True), torch.empty(0)
    names: dict[int, str | None] = {id(prompt): None} | {id(tensor): name for name, tensor in state.items()}
    with overridden(model, get_prompt_embedding_to_save=lambda _: prompt):
        saved = peft.get_peft_model_state_dict(model, state, adapter)
    if computed := [key for key, tensor in saved.items() if id(tensor) not in names]:
        raise ZeroExtError(
            f"{type(model.peft_config[adapter]).__name__} computes {computed[0]} as it saves, which cannot be "
            "streamed. Call the model's own save_pretrained within zero_ext.GatheredParameters(model)."
        )
    prefix = "" if isinstance(model, peft.PeftModel) else "base_model.model."
    return {prefix + key: names[id(tensor)] for key, tensor in saved.items()}


def prompt_piece(key: str, model: Any, adapter: str) -> Piece:
    """PEFT saves what the prompt's encoder gives, and not the encoder."""
    encoder = model.prompt_encoder[adapter]

    def compute() -> list[torch.Tensor]:
        with overridden(model, prompt_encoder={adapter: _twin(encoder, {}).eval()}):
            return [model.get_prompt_embedding_to_save(adapter)]

    return Piece({key: encoder.embedding.weight}, list(encoder.parameters()), compute)


def _prefixes(name: str) -> Iterator[str]:
    return (name[:index] for index, letter in enumerate(name) if letter == ".")


def _adapted_layers(base: nn.Module) -> Iterator[tuple[str, Any]]:
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    modules = base.named_modules(remove_duplicate=False)
    return ((name, module) for name, module in modules if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper))


def _merged_pieces(name: str, layer: Any, dtype: torch.dtype | None) -> Iterator[Piece]:
    """``dtype`` is that of a dequantized weight."""
    original = layer.original_module if hasattr(layer, "modules_to_save") else getattr(layer, "token_adapter", layer)
    original = original.get_base_layer() if hasattr(original, "get_base_layer") else original
    if isinstance(original, PackedExperts):
        yield from _expert_pieces(name, layer, original, dtype)
        return
    likes = original.state_dict(keep_vars=True)
    compute = functools.partial(_merged, layer, list(likes))
    if quantized.is_layer(original):
        if layer is not original and type(layer).__module__ != "peft.tuners.lora.bnb":
            raise ZeroExtError(
                f"{name} is a {type(layer).__module__} layer, and only LoRA and DoRA are merged into a quantized "
                "weight. Save the adapter, and merge it into the unquantized model."
            )
        shape = (original.out_features, original.in_features)[:: -1 if _is_transposed(original) else 1]
        likes = dict(original.named_parameters(), weight=torch.empty(shape, dtype=dtype, device="meta"))
        compute = functools.partial(_merged_in_full_precision, layer, original, likes)
    yield Piece({f"{name}.{key}": like for key, like in likes.items()}, list(layer.parameters()), compute)


def _expert_pieces(name: str, layer: Any, experts: PackedExperts, dtype: torch.dtype | None) -> Iterator[Piece]:
    """One for each weight, since a single stack is already large."""
    for key, tensor in experts.state_dict(keep_vars=True).items():
        if quantized.weight_name(key) != key:
            continue
        like = tensor
        if quantized.is_packed(tensor):
            like = torch.empty(Stack(experts, key).shape, dtype=dtype, device="meta")
        inputs = [tensor, *merging.adapter_weights(layer, key)]
        yield Piece({f"{name}.{key}": like}, inputs, functools.partial(merging.merged, layer, key, tensor, like.dtype))


def _is_transposed(layer: Any) -> bool:
    return getattr(layer, "source_cls", None) is transformers.pytorch_utils.Conv1D


def _merged_in_full_precision(layer: Any, original: Any, likes: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    """PEFT would quantize the sum again, and so round away much of what the adapter has learned."""
    twin = _twin(layer, {id(original.weight): nn.Parameter(quantized.dequantized(original).float(), False)})
    if layer is not original:
        from peft.tuners.lora import Linear

        twin.__class__ = Linear
        twin.float().merge()
        twin = twin.get_base_layer()
    merged = dict(twin.named_parameters(), weight=twin.weight.T if _is_transposed(original) else twin.weight)
    return [merged[key].to(like.dtype, memory_format=torch.contiguous_format) for key, like in likes.items()]


def _merged(layer: Any, keys: list[str]) -> list[torch.Tensor]:
    """PEFT merges in place, and to unmerge would leave rounding errors in the weights. So it merges a copy."""
    twin = _twin(layer, {})
    if hasattr(twin, "unload_and_optionally_merge_module"):
        merged = twin.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    else:
        twin.merge()
        merged = twin.get_base_layer()
    state = merged.state_dict()
    return [state[key] for key in keys]


def _twin(module: Any, made: dict[int, Any]) -> Any:
    """A copy with its own plain parameters and no hooks. ``deepcopy`` would follow ZeRO-3's hooks into the engine."""
    twin = object.__new__(type(module))
    vars(twin).update({key: copy.copy(v) if type(v) in (list, dict) else v for key, v in vars(module).items()})
    vars(twin).update(_forward_pre_hooks={}, _forward_hooks={})
    for param in module.parameters(recurse=False):
        if id(param) not in made:
            made[id(param)] = nn.Parameter(param.detach().clone(), requires_grad=False)
    vars(twin)["_parameters"] = {name: made.get(id(param)) for name, param in module._parameters.items()}
    vars(twin)["_modules"] = {
        name: None if child is None else _twin(child, made) for name, child in module._modules.items()
    }
    return twin
