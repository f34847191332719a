"""Watches a piece of a model run: its seconds, its bytes, and what it saves for the backward pass.

The seconds come from its operations and nominal rates, and not from a clock, so they are the same in every run.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.flop_counter import flop_registry

from zero_ext.budget.meter import ByteMeter
from zero_ext.budget.planner.costs import nominal_device
from zero_ext.tensors import StorageKey, bytes_by_storage, size_of, tensors_in

_QUANTIZED_PRODUCTS = ("bitsandbytes::gem", "bitsandbytes::int8_scaled_mm", "bitsandbytes::int8_mixed_scaled_mm")
_CALL_OVERHEAD = 5e-6  # seconds around each operation, in Python and autograd


class Recorder(ByteMeter):
    def __init__(self) -> None:
        super().__init__()
        self._device = nominal_device(get_accelerator().device_name())
        self.seconds = 0.0
        self.parameters: dict[torch.Tensor, None] = {}  # the trainable ones that were used
        self.saved: set[StorageKey] = set()  # the storages that autograd was given to keep
        # The products with a trainable matrix, whose weight gradients a split backward pass puts off.
        self.deferred_seconds, self._deferred_gradients = 0.0, 0
        self._deferred_inputs: dict[StorageKey, int] = {}
        self._from_weights: set[StorageKey] = set()
        self._is_paused = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self, saved_tensors_hooks(self._note_saved, lambda tensor: tensor):
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def restart_peak(self) -> int:
        peak, self.peak = self.peak, self.live
        return peak

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_paused:
            return func(*args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        self.count(result, (args, kwargs))
        with torch._C.DisableTorchFunction():
            seconds = self._nominal_seconds(func, args, kwargs or {}, result)
            self._note_weights(tensors_in((args, kwargs)), result, seconds)
        self.seconds += seconds + _CALL_OVERHEAD
        return result

    def _nominal_seconds(self, operation: Any, args: Any, kwargs: dict[str, Any], result: Any) -> float:
        if getattr(operation, "is_view", False):
            return 0.0
        formula = flop_registry.get(getattr(operation, "overloadpacket", None))
        flops = formula(*args, **kwargs, out_val=result) if formula else 0
        if operation.name().startswith(_QUANTIZED_PRODUCTS):
            flops = 2 * args[0].shape[-1] * tensors_in(result)[0].numel()
        return self._device.seconds(flops, size_of((args, kwargs, result)))

    def _note_weights(self, given: list[torch.Tensor], result: Any, seconds: float) -> None:
        trainable = [tensor for tensor in given if isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad]
        self.parameters.update(dict.fromkeys(trainable))
        self._from_weights.update(bytes_by_storage(trainable))
        inputs, outputs = bytes_by_storage(given), bytes_by_storage(result)
        activations = {key: size for key, size in inputs.items() if key not in self._from_weights}
        matrices = bytes_by_storage([tensor for tensor in given if tensor.dim() > 1])
        if inputs and not activations:  # a cast or a copy of a weight
            self._from_weights.update(outputs)
        elif torch.is_grad_enabled() and not self._from_weights.isdisjoint(matrices):
            self.deferred_seconds += seconds
            self._deferred_inputs.update(activations)
            self._deferred_gradients += sum(outputs.values())

    @property
    def deferred_bytes(self) -> int:
        return sum(self._deferred_inputs.values()) + self._deferred_gradients

    def _note_saved(self, tensor: torch.Tensor) -> torch.Tensor:
        self.saved.update(bytes_by_storage(tensor))
        with self.paused():
            return tensor.detach()
