"""Finds each weight of a model in its safetensors files, whose names and shapes may differ from the model's."""

import copy
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.modeling_utils import str_to_torch_dtype

from zero_ext.errors import ZeroExtError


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
        try:
            return self._reader.get_tensor(key)
        finally:
            if self._state() != self._as_opened:
                raise ZeroExtError(
                    f"{self._path} has been written to since zero_ext.hf.from_pretrained opened it, so {key} is lost. "
                    "Call from_pretrained again, and leave the files as they are until initialize has returned."
                )

    def _state(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


class StoredTensor(NamedTuple):
    file: StoredFile
    key: str
    dtype: torch.dtype
    shape: list[int]

    def read(self) -> torch.Tensor:
        return self.file.read(self.key)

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
        return self.convert(StoredTensor.read)[name]

    def convert(self, tensor_of: Callable[[StoredTensor], torch.Tensor]) -> dict[str, torch.Tensor]:
        if self.converter is None:
            return {self.name: tensor_of(self.parts[0][0])}
        converter = copy.deepcopy(self.converter)
        for stored, pattern in self.parts:
            converter.add_tensor(self.name, stored.key, pattern, tensor_of(stored))
        weights = converter.convert(self.name, model=self.outline, config=self.outline.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in weights.items()}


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
