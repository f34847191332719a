"""What a block leaves outside its result: in an attribute, a global, or a variable of one of its hooks.

A later stage finds it in the same place, from the moment at which it replays that block. Numbers and tensors arrive.
A tensor with a graph is not sent, since most are only logged. Its place gets a stand-in, which raises if it is read.
"""

import ast
import json
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch

from zero_ext.budget.snapshot import MISSING, Path, Place, Snapshot, name_of, read
from zero_ext.hf.replay.absent import StandIn
from zero_ext.hf.replay.anatomy import Anatomy
from zero_ext.hf.replay.showing import shown
from zero_ext.pipe.runtime import wire
from zero_ext.tensors import is_dense

_LARGEST_SENT = 2**20  # elements
_REMEMBERED = 256  # places for each block, since a log may use a new key every time
_NOT_SENT = (
    "on an earlier stage. Such a tensor reaches a later stage only if it is detached and small. Pass it through the "
    "layers' arguments and results, take it from the model's outputs, or choose a zero_ext.pipeline.partition that "
    "keeps the writer and the reader on one stage."
)
_KINDS: dict[type, str] = {list: "list", tuple: "list", deque: "list", dict: "dict", OrderedDict: "dict"}


class BlockStates:
    """One stage's view of what each block can reach."""

    def __init__(self, anatomy: Anatomy) -> None:
        self.anatomy = anatomy
        self._snapshots: dict[str, Snapshot] = {}
        self._written: dict[str, dict[Path, None]] = defaultdict(dict)

    def snapshot(self, block: str) -> Snapshot:
        if block not in self._snapshots or not self._snapshots[block].is_current():
            everywhere = torch.nn.modules.module
            hooks = {
                "_forward_pre_hooks": everywhere._global_forward_pre_hooks,
                "_forward_hooks": everywhere._global_forward_hooks,
            }
            self._snapshots[block] = Snapshot(dict(self.anatomy.blocks[block].named_modules(prefix=block)) | hooks)
        return self._snapshots[block]

    def left_since(self, block: str, before: Snapshot) -> tuple[Snapshot, list[Path]]:
        """With the places that it wrote in earlier passes, since writing the same value again shows no change."""
        after, written = self.snapshot(block), self._written[block]
        changed = [] if after is before else [p for p, now in after.places.items() if _differs(now, before, p)]
        left = [path for path in {**written, **dict.fromkeys(changed)} if path in after.places]
        lasting = [path for path in left if path in before.places or isinstance(after.places[path].holder, Mapping)]
        self._written[block] = dict.fromkeys(lasting[-_REMEMBERED:])
        return after, left

    def release(self) -> None:
        """After a step, so that a script frees what it takes out of its logs."""
        self._snapshots = {block: kept for block, kept in self._snapshots.items() if not kept.holds_results}


class Leftovers(ExitStack):
    """Those of one pass. Leaving the ``with`` block takes out of their places those that were put there."""

    def __init__(self, states: BlockStates, device: torch.device, received: list[torch.Tensor] | None) -> None:
        super().__init__()
        self._states, self._device, self._calls = states, device, 0
        self._entries: dict[str, list[Any]] = json.loads(received[0].numpy().tobytes()) if received else {}
        self._data = received[1:] if received else []  # the tensors' bytes, one after the other
        self._size = sum(map(len, self._data))

    def record(self, block: str, run: Callable[[], Any]) -> Any:
        self._calls += 1
        before = self._states.snapshot(block)
        result = run()
        after, paths = self._states.left_since(block, before)
        for path in paths:
            if (code := self._encode(after.places[path].value)) is not MISSING:
                parents = [after.places.get(path[:depth]) for depth in range(len(path) + 1)]
                kinds = [parent and _KINDS.get(type(parent.value), "other") for parent in parents]
                self._entries.setdefault(str(self._calls), []).append([list(map(self._encode_key, path)), kinds, code])
        return result

    def replay(self, block: str) -> None:
        self._calls += 1
        if entries := self._entries.get(str(self._calls)):
            holders = self._states.snapshot(block).holders
            for steps, kinds, code in entries:
                path = tuple(map(self._decode_key, steps))
                self._show(holders, path, kinds, self._decode(code, f"{block} has left in {name_of(path)}"))

    def message(self) -> list[torch.Tensor] | None:
        if not self._entries:
            return None
        text = torch.frombuffer(bytearray(json.dumps(self._entries).encode()), dtype=torch.uint8)
        return [text, torch.cat(self._data)] if self._data else [text]

    def _show(self, holders: dict[Path, Any], path: Path, kinds: list[Any], value: Any) -> None:
        """``kinds`` says what lies at each depth of the path. Lists and dicts that this rank lacks are made."""
        depth = next((depth for depth in reversed(range(len(path))) if path[:depth] in holders), 0)
        if not (depth and all(kinds[depth + 1 :])):  # the hook is not on this rank
            return
        holder = holders[path[:depth]]
        for key, kind in zip(path[depth:-1], kinds[depth + 1 :], strict=False):
            if not (isinstance(holder, Mapping) or type(key) is int):
                return
            if kind == "other":
                if isinstance(value, StandIn):
                    self.enter_context(shown(holder, key, value))
                return
            if not isinstance(inner := read(holder, key), dict if kind == "dict" else list | deque):
                inner = self.enter_context(shown(holder, key, {} if kind == "dict" else []))
            holder = inner
        if isinstance(holder, Mapping) or type(path[-1]) is int:
            self.enter_context(shown(holder, path[-1], value))

    def _encode(self, value: Any) -> Any:
        if value is None or isinstance(value, int | float | str):
            return value
        if not isinstance(value, torch.Tensor) or isinstance(value, torch.nn.Parameter):
            return MISSING
        code = [list(value.shape), wire.name_of(value.dtype), value.is_cpu]
        if value.requires_grad or not is_dense(value) or value.numel() > _LARGEST_SENT:
            return [*code, None]
        copy = torch.empty(value.numel(), dtype=value.dtype, device=self._device).copy_(value.reshape(-1))
        self._data.append(copy.view(torch.uint8))
        self._size += copy.nbytes
        return [*code, [self._size - copy.nbytes, self._size]]

    def _decode(self, code: Any, place: str) -> Any:
        if not isinstance(code, list):
            return code
        shape, name, on_host, span = code
        dtype, device = wire.dtype_named(name), torch.device("cpu") if on_host else self._device
        if span is not None:
            value = torch.empty(shape, dtype=dtype, device=device)
            value.view(-1).view(torch.uint8).copy_(self._data[0][slice(*span)])
            return value
        needs_gradient = dtype.is_floating_point and torch.is_grad_enabled()
        refusal = f"a tensor that {place}, {_NOT_SENT}"
        return StandIn.of(shape, refusal, dtype=dtype, device=device, requires_grad=needs_gradient)

    def _encode_key(self, key: Any) -> Any:
        if isinstance(key, torch.nn.Module):
            names = (name for name, module in self._states.anatomy.model.named_modules() if module is key)
            return ["module", next(names, "")]
        return key if type(key) in (str, int) else ["literal", repr(key)]

    def _decode_key(self, code: Any) -> Any:
        if not isinstance(code, list):
            return code
        with suppress(ValueError, SyntaxError):
            kind, text = code
            return self._states.anatomy.model.get_submodule(text) if kind == "module" else ast.literal_eval(text)
        return code[1]


def _differs(now: Place, before: Snapshot, path: Path) -> bool:
    then = before.places.get(path)
    return then is None or then.value is not now.value or then.version != now.version
