"""The caller's side of one layer's forward pass: it writes the request, and acts on the reply."""

from typing import Any

import torch

from zero_ext.hf.replay import values
from zero_ext.hf.ring import cache, messages
from zero_ext.hf.ring.remembered import Remembered
from zero_ext.pipe.runtime import wire
from zero_ext.pipe.runtime.wire import StageIO

Sent = dict[tuple[int, int], torch.Tensor]  # what one owner already has of this call's tensors, by id and version


class Request:
    """``inputs`` are the tensors among the arguments, in the order in which their gradients come back."""

    def __init__(
        self,
        args: tuple,
        kwargs: dict[str, Any],
        remembered: Remembered,
        cached_layers: set[int],
        store: cache.Store,
        owner: int,
    ) -> None:
        self._store, self._owner = store, owner
        self._hidden = args[0] if args else kwargs.get("hidden_states")
        self._caches: list[tuple[Any, Any]] = []

        def narrowed(value: Any) -> Any:
            if (twin := cache.narrowed(value, cached_layers)) is not value:
                self._caches.append((twin, value))
            return twin

        # The owner's hooks need only the lengths of what has been collected so far.
        self._collected = {key: [None] * len(v) for key, v in (messages.collector() or {}).items() if type(v) is list}
        self._lengths = {key: len(entries) for key, entries in self._collected.items()}
        args, kwargs = tuple(map(narrowed, args)), {key: narrowed(value) for key, value in kwargs.items()}
        self._call = args, kwargs, self._collected, remembered
        self._arguments = values.Arguments(self._call)
        self.inputs: list[torch.Tensor] = []
        self._indices: dict[int, int] = {}

    def message(self, shared: messages.SharedObjects, sent: Sent, device: torch.device) -> StageIO:
        code = shared.encode(self._call, self._encode_tensor, self._arguments)
        # Masks, rotary tables and an encoder's output go to each owner once in a call. An inference tensor has no
        # version that would show a change.
        keys = [None if t is self._hidden or t.is_inference() else (id(t), t._version) for t in self.inputs]
        tensors = [None if key in sent else tensor.detach() for key, tensor in zip(keys, self.inputs, strict=True)]
        sent.update((key, tensor) for key, tensor in zip(keys, self.inputs, strict=True) if key)
        tracks, kind = torch.is_grad_enabled(), device.type
        autocast = wire.name_of(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else None
        description = [code, keys, self._store.take_released(self._owner), tracks, autocast]
        needs_gradient = [tracks and tensor.requires_grad for tensor in self.inputs]
        return StageIO(description, [*tensors, messages.random_state(device)], needs_gradient)

    def _encode_tensor(self, tensor: torch.Tensor) -> Any:
        if isinstance(tensor, cache.Kept):
            handle = tensor.handle
            if handle is None or (handle.store, handle.owner) != (self._store, self._owner):
                return ["tensor", "absent", id(tensor), list(tensor.shape), wire.name_of(tensor.dtype)]
            operations = values.encode(tensor.operations, values.Arguments(), self._encode_tensor)
            return ["tensor", "kept", id(tensor), handle.number, operations]
        if self._indices.setdefault(id(tensor), len(self.inputs)) == len(self.inputs):
            self.inputs.append(tensor)
        return ["tensor", "given", self._indices[id(tensor)]]

    def result(self, description: Any, outputs: list[torch.Tensor], device: torch.device) -> Any:
        """What the layer returned. What it changed in its arguments is changed here too."""
        code, changes, overwritten, rebound = description
        arguments = self._arguments
        for twin, original in self._caches:
            arguments.objects[arguments.numbers[id(twin)]] = original

        def decode_tensor(kind: str, number: Any, shape: Any = None, dtype: str = "") -> torch.Tensor:
            if kind == "given":
                return outputs[number]
            handle = None if number is None else cache.Handle(self._store, self._owner, number)
            return cache.Kept.of(shape, getattr(torch, dtype), device, handle)

        for position, number in rebound:
            kept = arguments.objects[position]
            kept.handle, kept.operations = cache.Handle(self._store, self._owner, number), ()
        for position, index in overwritten:
            if (target := arguments.objects[position]).data_ptr() != outputs[index].data_ptr():
                target.copy_(outputs[index])
        result = values.decode(code, arguments, decode_tensor, device)
        for position, contents in changes:
            values.refill(arguments.objects[position], values.decode(contents, arguments, decode_tensor, device))
        for key, entries in self._collected.items():
            (messages.collector() or {})[key] += entries[self._lengths[key] :]
        return result
