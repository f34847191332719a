"""The record of a forward pass so far, which lets the next stage reach the same state without the weights.

An *event* is a call of a block, or an operation in the glue that is random or reads a weight or the
result of an event. Each tensor that an event returns has a *slot*. Replay gives it a stand-in, which
at the cut either becomes the real tensor or stays unreadable. So a later stage computes with true values or raises.
"""

import itertools
import json
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from zero_ext.hf.replay import values
from zero_ext.hf.replay.absent import UNFORESEEN, StandIn
from zero_ext.hf.replay.anatomy import SplitError
from zero_ext.hf.replay.values import Arguments
from zero_ext.pipe.runtime.wire import dtype_named
from zero_ext.tensors import become


@dataclass(eq=False)
class Slot:
    number: int
    tensor: "weakref.ref[torch.Tensor]"
    keys: list[Hashable] = field(default_factory=list)  # the places in the code that returned it
    last_read: int = -1  # a position


class Tape:
    def __init__(self, device: torch.device, received: dict[str, Any] | None) -> None:
        self.slots: list[Slot] = []
        self._device, self._slots_by_id = device, dict[int, Slot]()
        self._events: list[Any] = []
        self._received, self._cursor = received, 0
        if received is not None:
            self._events, self._sent, self._aliased = json.loads(received["tape"].numpy().tobytes())
        self._stand_ins: list[torch.Tensor] = []
        self._overwritten: dict[int, torch.Tensor] = {}  # by storage: tensors with no slot that an event wrote to
        self._unshared: list[tuple[torch.Tensor, int]] = []
        self._problem: str | None = None

    @property
    def replaying(self) -> bool:
        return self._received is not None

    @property
    def at_end(self) -> bool:
        return self._cursor == len(self._events)

    def slot_of(self, tensor: torch.Tensor) -> Slot | None:
        slot = self._slots_by_id.get(id(tensor))
        return slot if slot is not None and slot.tensor() is tensor else None

    def depends_on_weights(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, torch.nn.Parameter) or self.is_carried(tensor)

    def is_carried(self, tensor: torch.Tensor) -> bool:
        """Whether the next stage can be given this tensor's value."""
        if self.slot_of(tensor):
            return True
        return bool(self._overwritten) and type(tensor) is torch.Tensor and _storage(tensor) in self._overwritten

    def record(self, name: str, key: Hashable, arguments: Arguments, call: Callable[[], Any]) -> Any:
        digest, snapshot, ordinals = self._digest(arguments), arguments.snapshot(), itertools.count()
        local = [(t, t._version) for t in arguments.tensors if not (self.depends_on_weights(t) or t.is_inference())]
        result = call()
        written = [arguments.numbers[id(tensor)] for tensor, version in local if tensor._version != version]
        self._note_written(arguments, written)

        def encode_tensor(tensor: torch.Tensor) -> Any:
            if id(tensor) in arguments.numbers and not self.slot_of(tensor):
                return ["argument", arguments.numbers[id(tensor)]]
            slot = self.slot_of(tensor) or self._new_slot(tensor)
            slot.keys.append((key, next(ordinals)))
            return ["tensor", slot.number, list(tensor.shape), str(tensor.dtype)[6:], tensor.is_cpu]

        try:
            code, changes = values.encode(result, arguments, encode_tensor), []
            for container, _ in values.changed_since(snapshot):
                contents = values.encode(tuple(values.contents_of(container)), arguments, encode_tensor)
                changes.append([arguments.numbers[id(container)], contents])
            self._events.append([name, digest, code, changes, written])
        except values.NotPortable as error:
            self.forbid_cut(f"{name} gives a {error}, which cannot be sent to another stage")
        return result

    def replay(self, name: str, key: Hashable, arguments: Arguments) -> Any:
        event: list[Any] = ["its last layer", *[None] * 4] if self.at_end else self._next()
        expected, digest, code, changes, written = event
        if (expected, digest) != (name, self._digest(arguments)):
            difference = f"{name} with other arguments" if expected == name else expected
            raise SplitError(
                f"The model takes different paths on two stages: this one reached {name}, and the one before it "
                f"{difference}. Its forward pass must depend on nothing that differs between ranks, such as "
                "Python's random numbers, the order of a set, or what a layer has stored on a module."
            )
        self._note_written(arguments, written)
        ordinals = itertools.count()

        def decode_tensor(number: int, shape: list[int], dtype: str, on_host: bool) -> torch.Tensor:
            is_new = number == len(self.slots)
            if is_new or list(self._stand_ins[number].shape) != shape:
                device = "cpu" if on_host else self._device
                refusal = f"a result of {name}, which an earlier stage did not send. {UNFORESEEN}"
                fresh = StandIn.of(shape, refusal, dtype=dtype_named(dtype), device=device)
                if is_new:
                    self._stand_ins.append(fresh)
                    self._new_slot(fresh)
                else:  # reshaped in place
                    become(self._stand_ins[number], fresh)
            self.slots[number].keys.append((key, next(ordinals)))
            return self._stand_ins[number]

        result = values.decode(code, arguments, decode_tensor, self._device)
        for number, contents in changes:
            values.refill(arguments.objects[number], values.decode(contents, arguments, decode_tensor, self._device))
        return result

    def resume(self) -> None:
        """End the replay: the stand-ins of the tensors that were sent become those tensors."""
        assert self._received is not None
        for number, tensor in zip(self._sent, self._received["tensors"], strict=True):
            become(self._stand_ins[number], tensor.view_as(tensor))
        for target, tensor in zip(self._overwritten.values(), self._received["overwritten"], strict=True):
            target.copy_(tensor)
        carried = [*(self._stand_ins[number] for number in self._sent), *self._overwritten.values()]
        self._unshared = [(carried[index], carried[index]._version) for index in self._aliased]
        self._received, self._stand_ins = None, []

    def forbid_cut(self, problem: str) -> None:
        self._problem = self._problem or problem

    def check_aliases(self) -> None:
        """Views of one tensor arrive as separate tensors, so a change to one would not show in the other."""
        if any(tensor._version != version for tensor, version in self._unshared):
            raise SplitError(
                "The model changes in place a tensor that shares memory with another from an earlier stage."
            )

    def message(self, slots: Iterable[Slot]) -> dict[str, Any]:
        """What the next stage needs to replay this tape and go on with those of ``slots`` that are still alive."""
        if self._problem:
            raise SplitError(f"{self._problem}.")
        sent = {s.number: t for s in slots if (t := s.tensor()) is not None and not isinstance(t, StandIn)}
        storages = [_storage(tensor) for tensor in (*sent.values(), *self._overwritten.values())]
        users, were_aliased = Counter(storages), {_storage(tensor) for tensor, _ in self._unshared}
        aliased = [index for index, storage in enumerate(storages) if users[storage] > 1 or storage in were_aliased]
        text = json.dumps([self._events, list(sent), aliased], separators=(",", ":"))
        return {
            "tape": torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8),
            "tensors": list(sent.values()),
            # A buffer may be written to again before it is sent.
            "overwritten": [tensor if tensor.grad_fn else tensor.clone() for tensor in self._overwritten.values()],
        }

    def _next(self) -> Any:
        self._cursor += 1
        return self._events[self._cursor - 1]

    def _new_slot(self, tensor: torch.Tensor) -> Slot:
        slot = self._slots_by_id[id(tensor)] = Slot(len(self.slots), weakref.ref(tensor))
        self.slots.append(slot)
        return slot

    def _note_written(self, arguments: Arguments, numbers: list[int]) -> None:
        for tensor in (arguments.objects[number] for number in numbers):
            self._overwritten.setdefault(_storage(tensor), tensor if tensor._base is None else tensor._base)

    def _digest(self, arguments: Arguments) -> int:
        def identity(tensor: torch.Tensor) -> Any:
            if slot := self.slot_of(tensor):
                return slot.number
            return None if isinstance(tensor, torch.nn.Parameter) else tuple(tensor.shape)

        return arguments.digest([identity(tensor) for tensor in arguments.tensors])


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else id(tensor)
