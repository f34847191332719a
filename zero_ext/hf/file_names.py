"""Turns a model's tensors into those that its files hold, a few at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, revert_weight_conversion

from zero_ext.hf.quantizing import without_quantizer


class FileNames:
    """Transformers converts a whole state dict at once. ``likes`` is that dict on the meta device."""

    def __init__(self, given: Any, likes: dict[str, torch.Tensor]) -> None:
        self._model = model = object.__new__(type(given))
        vars(model).update(vars(given))  # a split model refuses to be copied
        if (transforms := getattr(model, "_weight_conversions", None)) is not None:
            transforms = model._weight_conversions = without_quantizer(transforms)
        transforms = get_model_conversion_mapping(model, add_legacy=False) if transforms is None else transforms
        converters = [item.reverse_transform() for item in reversed(transforms) if isinstance(item, WeightConverter)]
        self._group_of: dict[str, set[str]] = {}
        groups: dict[str, set[str]] = {}
        for name in likes:
            matches = (converter.rename_source_key(name) for converter in converters)
            if key := next((key for key, pattern in matches if pattern is not None), None):
                self._group_of[name] = groups.setdefault(key, set())
                self._group_of[name].add(name)
        # Some renamings depend on which other names there are, so they are found for all at once.
        plain = {name: like for name, like in likes.items() if name not in self._group_of}
        keys = {id(like): key for key, like in revert_weight_conversion(model, dict(plain)).items()}
        self._renamed = {name: keys[id(like)] for name, like in plain.items()}
        self._waiting: dict[str, torch.Tensor] = {}

    def convert(self, name: str, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
        """A tensor that is stored joined to others is kept until the last of them comes."""
        if name in self._renamed:
            yield self._renamed[name], tensor
            return
        self._waiting[name] = tensor
        if self._group_of[name] <= self._waiting.keys():
            group = {member: self._waiting.pop(member) for member in self._group_of[name]}
            yield from revert_weight_conversion(self._model, group).items()
