"""Finds the lists of layers that the ring deals out: a model's one list, or an encoder's and a decoder's."""

from typing import Any, NamedTuple

from torch import nn

from zero_ext.hf.pieces import base_of, within
from zero_ext.hf.replay.anatomy import SplitError, caller_of, find_layers, outermost_lists


class Stack(NamedTuple):
    """``caller`` is the module whose ``forward`` goes through the layers. ``numbers`` count through all stacks."""

    name: str
    caller: nn.Module
    layers: list[nn.Module]
    numbers: range


def stacks_of(model: Any) -> list[Stack]:
    base = base_of(within(model))
    lists = [find_layers(model, base)]
    if getattr(base.config, "is_encoder_decoder", False):
        in_encoder = set(base.get_encoder().modules())
        found = [entry for entry in outermost_lists(model, "") if entry[1] in in_encoder and entry != lists[0]]
        lists[:0] = sorted(found, key=lambda entry: sum(weight.numel() for weight in entry[1].parameters()))[-1:]
    stacks: list[Stack] = []
    for name, layers in lists:
        if len(set(layers)) < len(layers):
            raise SplitError(f"Its list of layers, {name}, holds one module several times.")
        start = stacks[-1].numbers.stop if stacks else 0
        stacks.append(Stack(name, caller_of(model, name), list(layers), range(start, start + len(layers))))
    return stacks


def refuse_hooks_with_batch_data(model: nn.Module, stack: Stack) -> None:
    """PEFT hands some of a call's arguments to its adapters by hooks, which an owner would apply to others' batches."""
    inner = (part for layer in stack.layers for child in layer.children() for part in child.modules())
    functions = (_function_of(hook) for part in inner for hook in part._forward_pre_hooks.values())
    if not (found := [f for f in functions if str(getattr(f, "__module__", "")).startswith("peft.")]):
        return
    for hooks in (part._forward_pre_hooks for part in model.modules()):  # PEFT leaves them behind after an error
        for key in [key for key, hook in hooks.items() if _function_of(hook) is found[0]]:
            del hooks[key]
    raise SplitError(
        "PEFT passes a value for each row to the adapters through hooks, as for adapter_names, activated LoRA, Poly "
        "and X-LoRA. The ring cannot send that with the batch. Use plain LoRA, and choose its adapter with set_adapter."
    )


def _function_of(hook: Any) -> Any:
    return getattr(hook, "func", hook)
