"""Finds each weight of a model in its safetensors files, whose names and shapes may differ from the model's."""

import copy
import functools
import json
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.modeling_utils import str_to_torch_dtype

from zero_ext.errors import ZeroExtError
from zero_ext.tensors import host_memory

# The conversions of Transformers in which, along other dimensions than the first, no expert depends on another.
_STACKING = "MergeModulelist"
_WITHIN_AN_EXPERT = ("Concatenate", "Transpose")
_LENGTH_BYTES = 8


class StoredFile:
    """A safetensors file. It stays open, so a save that puts another file in its place does not affect it."""

    def __init__(self, path: str) -> None:
        self._path = path
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            self._as_opened = self._state()
            # The pages of a mapped file would count as the process's memory.
            self._reader = safe_open(path, "pt", backend="pread")
        except (OSError, SafetensorError) as error:
            raise ZeroExtError(f"{path} is unreadable or cut short ({error}). Download or copy it again.") from None

    def tensors(self) -> dict[str, "StoredTensor"]:
        entries = {key: self._reader.get_slice(key) for key in self._reader.offset_keys()}
        return {
            key: StoredTensor(self, key, str_to_torch_dtype[entry.get_dtype()], entry.get_shape())
            for key, entry in entries.items()
        }

    def read(self, key: str) -> torch.Tensor:
        with self._unchanged(key):
            return self._reader.get_tensor(key)

    def read_into(self, out: torch.Tensor, key: str, skipped_bytes: int) -> None:
        """A part of a tensor. For a slice, safetensors would read all of it."""
        with self._unchanged(key):
            unfilled = memoryview(host_memory(out)).cast("B")
            position = self._starts[key] + skipped_bytes
            while unfilled and (count := os.preadv(self._descriptor, [unfilled], position)):
                unfilled = unfilled[count:]
                position += count

    @functools.cached_property
    def _starts(self) -> dict[str, int]:
        """The file has the length of its header, the header in JSON, and then the tensors."""
        length = int.from_bytes(os.pread(self._descriptor, _LENGTH_BYTES, 0), "little")
        header = json.loads(os.pread(self._descriptor, length, _LENGTH_BYTES))
        return {key: _LENGTH_BYTES + length + header[key]["data_offsets"][0] for key in self._reader.offset_keys()}

    @contextmanager
    def _unchanged(self, key: str) -> Iterator[None]:
        try:
            yield
        finally:
            if self._state() != self._as_opened:
                raise ZeroExtError(
                    f"{self._path} has been written to since zero_ext.hf.from_pretrained opened it, so {key} is lost. "
                    "Call from_pretrained again, and leave the files as they are until initialize has returned."
                )

    def _state(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


@dataclass(frozen=True, eq=False)
class StoredTensor:
    file: StoredFile
    key: str
    dtype: torch.dtype
    shape: list[int]

    def read(self) -> torch.Tensor:
        return self.file.read(self.key)

    def read_rows(self, start: int, stop: int) -> torch.Tensor:
        """A range along the first dimension."""
        rows = torch.empty(stop - start, *self.shape[1:], dtype=self.dtype, device="cpu")
        self.file.read_into(rows, self.key, start * rows[0].nbytes)
        return rows

    def header(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


class Outline:
    """What a conversion asks of the model, as that was before PEFT or a pipeline changed it."""

    def __init__(self, model: Any) -> None:
        self.config, self.tensors = copy.deepcopy(model.config), model.state_dict()

    def get_parameter(self, name: str) -> torch.Tensor:
        return self.tensors[name]


@dataclass(eq=False)
class Source:
    """Stored tensors that make one or more weights together, as the experts of a layer make one stacked weight."""

    name: str
    converter: WeightConverter | None
    outline: Outline
    parts: list[tuple[StoredTensor, str | None]] = field(default_factory=list)  # each with the pattern that it matched

    def read(self, name: str) -> torch.Tensor:
        """In host memory and the stored dtype."""
        return self.convert(lambda stored: stored.read())[name]

    def read_experts(self, name: str, start: int, stop: int) -> torch.Tensor:
        """A range of a stacked weight's experts. It needs ``is_read_by_expert``."""
        if all(len(stored.shape) == 3 for stored, _ in self.parts):
            return self.convert(lambda stored: stored.read_rows(start, stop))[name]
        chosen = [part for parts in self._by_pattern() for part in parts[start:stop]]
        return replace(self, parts=chosen).read(name)

    def is_read_by_expert(self, experts: int) -> bool:
        """Whether the files hold a tensor for each expert, or fused ones, in a way that lets some be read alone."""
        operations = list(self.converter.operations) if self.converter else []
        if operations and type(operations[0]).__name__ == _STACKING and operations[0].dim == 0:
            operations.pop(0)
            is_regular = all(len(parts) == experts for parts in self._by_pattern())
            is_regular &= all(len(stored.shape) == 2 for stored, _ in self.parts)
        else:
            is_regular = all(len(stored.shape) == 3 and stored.shape[0] == experts for stored, _ in self.parts)
        return is_regular and all(map(_keeps_experts_apart, operations))

    def _by_pattern(self) -> list[list[tuple[StoredTensor, str | None]]]:
        groups = defaultdict(list)
        for stored, pattern in self.parts:
            groups[pattern].append((stored, pattern))
        return list(groups.values())

    def convert(self, tensor_of: Callable[[StoredTensor], torch.Tensor]) -> dict[str, torch.Tensor]:
        if self.converter is None:
            return {self.name: tensor_of(self.parts[0][0])}
        converter = copy.deepcopy(self.converter)
        for stored, pattern in self.parts:
            converter.add_tensor(self.name, stored.key, pattern, tensor_of(stored))
        weights = converter.convert(self.name, model=self.outline, config=self.outline.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in weights.items()}


def _keeps_experts_apart(operation: Any) -> bool:
    if type(operation).__name__ not in _WITHIN_AN_EXPERT or getattr(operation, "check_dims", False):
        return False  # to check dimensions is to compare with the shape of the whole stack
    return all(getattr(operation, name, 1) % 3 != 0 for name in ("dim", "dim0", "dim1"))


def find_sources(model: Any, stored: dict[str, StoredTensor], transforms: Sequence[Any]) -> dict[str, Source]:
    """The source of each of the model's weights that is stored, by Transformers' conversion mapping."""
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    by_pattern: dict[str | None, Any] = {pattern: each for each in converters for pattern in each.source_patterns}
    outline = Outline(model)
    wanted, prefix = outline.tensors, model.base_model_prefix
    sources: dict[str, Source] = {}
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, prefix, wanted)
        if name not in wanted and key in wanted:
            name, pattern = key, None
        if name in wanted:
            source = sources.setdefault(name, Source(name, by_pattern.get(pattern), outline))
            source.parts.append((stored[key], pattern))
    found = {}
    for source in sources.values():
        try:
            found.update(dict.fromkeys(source.convert(StoredTensor.header), source))
        except Exception as error:
            raise ZeroExtError(
                f"the {len(source.parts)} stored tensors from {source.parts[0][0].key} on do not make {source.name}, "
                f"so some may be missing: {error}"
            ) from error
    return found
