"""Runs a scratch copy of the model once, to see that its layers depend on nothing that a request would not bring."""

import functools
import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from zero_ext.budget.randomness import seeded
from zero_ext.hf.pieces import base_of, within
from zero_ext.hf.replay.absent import METADATA
from zero_ext.hf.replay.anatomy import SplitError
from zero_ext.hf.replay.scratch import scratch_copy, text_batch
from zero_ext.hf.replay.values import Arguments
from zero_ext.hf.ring import messages, remembered
from zero_ext.hf.ring.stacks import Stack, refuse_hooks_with_batch_data, stacks_of
from zero_ext.patching import Patches
from zero_ext.tensors import function_name

_OUTER = -1  # in place of a layer's number


class Survey(NamedTuple):
    private: dict[str, int]  # by name, the parameters and buffers that one layer alone uses, with that layer's number
    remembered: dict[int, list[str]]  # by layer, the attributes in which it keeps tensors for its next call


def survey(model: Any, device: torch.device, dtype: torch.dtype | None) -> Survey:
    twin = scratch_copy(model, device, dtype)
    trial, patches = _Trial(twin), Patches()
    inner = within(twin)  # what a module around it takes is unknown, and all of its own tensors are outer
    for stack in stacks_of(twin):
        patches.wrap(stack.caller, "forward", functools.partial(trial.call_stack, stack))
        for number, layer in zip(stack.numbers, stack.layers, strict=True):
            patches.wrap(layer, "forward", functools.partial(trial.call_layer, stack, number))
            for tensor in itertools.chain(layer.parameters(), layer.buffers()):
                trial.users[tensor].add(number)
    try:
        with seeded(0), torch.no_grad(), trial:
            inner.eval()(**trial.noted(_batch(base_of(inner), 12, device)))  # LayerDrop skips layers in training
            _call_with_labels(inner.train(), trial, _batch(base_of(inner), 10, device))
            named = itertools.chain(twin.named_parameters(), twin.named_buffers())
            users = {name: set(trial.users[tensor]) for name, tensor in named}
            with suppress(Exception):  # a model that cannot run with a cache can still be trained
                for use_cache in (False, True):
                    trial.decodes = use_cache
                    inner.eval()(**trial.noted(_batch(base_of(inner), 4, device)), use_cache=use_cache)
    finally:
        patches.undo()
    if not trial.called:
        raise SplitError("Its forward pass calls none of its layers.")
    private = {name: number for name, numbers in users.items() for number in numbers if numbers == {number} - {_OUTER}}
    return Survey(private, {number: sorted(paths) for number, paths in trial.remembered.items()})


def _call_with_labels(model: Any, trial: "_Trial", batch: dict[str, torch.Tensor]) -> None:
    """A loss may read more than the outputs, as AdaLoRA's reads the adapters. Its labels can only be guessed."""
    for_tokens, for_rows = torch.zeros_like(batch["input_ids"]), torch.zeros_like(batch["input_ids"][:, 0])
    for labels in (for_tokens, for_rows, for_rows.float()):
        try:
            model(**trial.noted(dict(batch)), labels=labels)
            return
        except SplitError:
            raise
        except Exception:
            continue
    model(**trial.noted(batch))


def _batch(base: Any, length: int, device: torch.device) -> dict[str, torch.Tensor]:
    if base.main_input_name != "input_ids":
        raise SplitError(f"It takes {base.main_input_name}, and only models that take input_ids are split.")
    batch = text_batch(base, length, device, "token_type_ids" in inspect.signature(base.forward).parameters)
    del batch["labels"]
    if getattr(base.config, "is_encoder_decoder", False):
        batch["decoder_input_ids"] = batch["input_ids"].clone()
    return batch


class _Trial(TorchFunctionMode):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model, self._shared = model, messages.SharedObjects(model)
        self.users: dict[torch.Tensor, set[int]] = defaultdict(set)
        self._state = {*model.parameters(), *model.buffers()}
        self._makers = WeakIdKeyDictionary()  # of each tensor that depends on the batch
        self._stack: Stack | None = None
        self._layer, self._last_layer, self.called = _OUTER, _OUTER, False
        self._given: dict[int, Any] = {}
        self.decodes = False
        self.remembered: dict[int, set[str]] = defaultdict(set)
        self._left: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)  # by each layer's last call

    def noted(self, value: Any) -> Any:
        for tensor in Arguments(value).tensors:
            self._makers[tensor] = self._layer
        return value

    def call_stack(self, stack: Stack, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._stack is not None:
            raise SplitError(f"It calls the layers in {stack.name} from within those in {self._stack.name}.")
        refuse_hooks_with_batch_data(self._model, stack)
        self._stack, self._last_layer = stack, _OUTER
        try:
            return stock(*args, **kwargs)
        finally:
            self._stack, self._layer = None, _OUTER

    def call_layer(self, stack: Stack, number: int, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._stack is not stack or number <= self._last_layer or self._layer != _OUTER:
            raise SplitError(f"It calls layer {number} out of turn, and the ring passes each layer once, in order.")
        given = args, kwargs, messages.collector()
        self._shared.encode(given, lambda tensor: None)
        self._layer = self._last_layer = number
        self._given, self.called = Arguments(*given).numbers, True
        result = stock(*args, **kwargs)
        self._shared.encode(result, lambda tensor: None)
        self._layer = _OUTER
        self._note_what_is_left(stack.layers[number - stack.numbers.start], number)
        for tensor in Arguments(result, *given).tensors:
            if tensor in self._makers:
                self._makers[tensor] = _OUTER
        return result

    def _note_what_is_left(self, layer: torch.nn.Module, number: int) -> None:
        """A layer that leaves more when it is asked for a cache has its cache in attributes."""
        left = {path: t for path, t in remembered.tensors_in_attributes(layer).items() if t in self._makers}
        if self.decodes and left.keys() - self._left[number].keys():
            self.remembered[number].update(left)
        self._left[number] = left

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function_name(function) in METADATA:
            return function(*args, **(kwargs or {}))
        tensors = Arguments(args, kwargs).tensors
        for tensor in tensors:
            self._check_read(tensor)
        result = function(*args, **(kwargs or {}))
        return self.noted(result) if any(tensor in self._makers for tensor in tensors) else result

    def _check_read(self, tensor: torch.Tensor) -> None:
        is_given = self._layer != _OUTER and id(tensor) in self._given
        for path in (path for path, left in self._left[self._layer].items() if left is tensor):
            self.remembered[self._layer].add(path)
        if tensor in self._state and not is_given:
            self.users[tensor].add(self._layer)
        if not is_given and (maker := self._makers.get(tensor, self._layer)) != self._layer:
            raise SplitError(
                f"{_place(self._layer).capitalize()} reads a tensor that {_place(maker)} has left in an attribute, a "
                "global or a hook, where another rank would not find it."
            )


def _place(layer: int) -> str:
    return "the code around the layers" if layer == _OUTER else f"layer {layer}"
