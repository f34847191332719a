"""Finds each weight of a model in its safetensors files, whose names and shapes may differ from the model's."""

import copy
import os
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.modeling_utils import str_to_torch_dtype

from zero_ext.errors import ZeroExtError

# The attribute of a module that says where its parameters are stored. It stays with the module when PEFT moves that
# under another name or copies it, which an attribute of the parameter would not.
_ORIGINS = "_zero_ext_origins"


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

    def read(self, dtype: torch.dtype, device: torch.device | str) -> torch.Tensor:
        if device == "meta":
            return torch.empty(self.shape, dtype=dtype, device=device)
        return self.file.read(self.key).to(device, dtype, copy=True)


class Outline:
    """What a conversion asks of the model, as that was before PEFT or a pipeline changed it."""

    def __init__(self, model: Any) -> None:
        self.config, self.tensors = model.config, model.state_dict()

    def get_parameter(self, name: str) -> torch.Tensor:
        return self.tensors[name]


@dataclass(eq=False)
class Source:
    """Stored tensors that make one or more weights together, as the experts of a layer make one stacked weight."""

    name: str
    converter: Any
    outline: Outline
    parts: list[tuple[str, Any, StoredTensor]] = field(default_factory=list)  # the key, its pattern, the tensor

    def read(self, dtype: torch.dtype, device: torch.device | str) -> dict[str, torch.Tensor]:
        if self.converter is None:
            return {self.name: self.parts[0][2].read(dtype, device)}
        converter = copy.deepcopy(self.converter)
        for key, pattern, stored in self.parts:
            converter.add_tensor(self.name, key, pattern, stored.read(dtype, device))
        weights = converter.convert(self.name, model=self.outline, config=self.outline.config)
        return {name: (value[0] if isinstance(value, list) else value).contiguous() for name, value in weights.items()}

    def __deepcopy__(self, memo: dict) -> "Source":
        return self


class Origin(NamedTuple):
    source: Source
    name: str  # among the source's results
    version: int  # of the meta parameter, which an in-place write raises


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
            source.parts.append((key, pattern, stored[key]))
    found = {}
    for source in sources.values():
        try:
            found.update(dict.fromkeys(source.read(torch.float32, "meta"), source))
        except Exception as error:
            raise ZeroExtError(
                f"the {len(source.parts)} stored tensors from {source.parts[0][0]} on do not make {source.name}, "
                f"so some may be missing: {error}"
            ) from error
    return found


def record_origins(model: nn.Module, sources: dict[str, Source]) -> None:
    """A tied weight gets its origin under each of its names."""
    origins = {
        param: Origin(sources[name], name, param._version)
        for name, param in model.named_parameters(remove_duplicate=False)
        if name in sources
    }
    for module in model.modules():
        if own := {name: origins[param] for name, param in module._parameters.items() if param in origins}:
            setattr(module, _ORIGINS, own)


def unread(model: nn.Module) -> dict[nn.Parameter, Origin]:
    """The parameters of ``model`` that are on the meta device and are stored."""
    return {
        param: origin
        for module in model.modules()
        for name, origin in vars(module).get(_ORIGINS, {}).items()
        if (param := module._parameters.get(name)) is not None and param.is_meta
    }


def fill(origins: dict[nn.Parameter, Origin], device: torch.device | str) -> None:
    """Read these parameters in place."""
    by_source: dict[Source, list[nn.Parameter]] = {}
    for param, origin in origins.items():
        if param._version > origin.version:
            raise ZeroExtError(
                f"{origin.name} was written to while it was on the meta device, where a write has no effect. "
                "Change it after initialize, or load the model with Transformers' own from_pretrained."
            )
        by_source.setdefault(origin.source, []).append(param)
    # A conversion holds its inputs beside its result, so it comes while little else has been read.
    for source in sorted(by_source, key=lambda source: source.converter is None):
        _fill_from(source, by_source[source], origins, device)


def _fill_from(source: Source, params: Iterable[nn.Parameter], origins: dict, device: torch.device | str) -> None:
    values: dict[str, torch.Tensor] = {}
    for param in params:
        name = origins[param].name
        if name not in values or values[name].dtype != param.dtype:
            values = source.read(param.dtype, device)
        value = values.pop(name)
        if value.shape != param.shape:
            raise ZeroExtError(f"{name} has the shape {[*param.shape]}, and is stored with {[*value.shape]}.")
        # A slice of a fused tensor would keep all of that alive.
        replace_data(param, value if value.untyped_storage().nbytes() == value.nbytes else value.clone())


def replace_data(param: nn.Parameter, value: torch.Tensor) -> None:
    """``param.data = value``, which torch refuses between the meta device and another."""
    other = nn.Parameter(value, param.requires_grad)
    vars(other).update(vars(param))
    torch.utils.swap_tensors(param, other)
