"""Writes a checkpoint's model as safetensors, one tensor at a time, with no ranks and no engine."""

import os
import pickle
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from zero_ext.checkpoint.saved.checkpoint import SavedCheckpoint, SavedModel
from zero_ext.checkpoint.saved.files import Files, latest_tag, naming_file
from zero_ext.checkpoint.saved.tensors import SavedTensor
from zero_ext.errors import CheckpointError
from zero_ext.safetensors_io import DEFAULT_SHARD_SIZE, ShardedWriter


class Exported(NamedTuple):
    source: str
    tensors: int
    size: int
    left_out: list[str]  # entries of the model's state that are no dense tensors


def export(
    checkpoint: str,
    out: str,
    tag: str | None = None,
    dtype: torch.dtype | None = None,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
) -> Exported:
    """Master weights are preferred to the rounded ones. ``dtype`` applies to floating-point tensors."""
    files = Files(_folder(checkpoint, tag), pickle_module=_TENSORS_ONLY)
    if not files.matching(r".*mp_rank_\d+_model_states\.pt"):
        raise CheckpointError(f"{files.folder} holds no DeepSpeed checkpoint. Name the folder of one, or pass its tag.")
    with naming_file("export", files.folder):
        saved = SavedCheckpoint(files)
        if saved.slices > 1:
            raise CheckpointError(
                f"{files.folder} has {saved.slices} tensor-parallel slices, and does not say how to join them. "
                "Convert it with the tools of the library that sliced the model."
            )
        model = SavedModel(saved)
        if any(stage.header.get("ds_autoep_layers") for stage in model.stages):
            raise CheckpointError(f"{files.folder} has AutoEP experts. Convert it with DeepSpeed's ds_to_universal.py.")
        sources = {name: _source(model, name) for name in model.names()}
        if not any(sources.values()):
            raise CheckpointError(f"{files.folder} holds no weights.")
    size = 0
    with naming_file("write", out), ShardedWriter(out, max_shard_size) as writer:
        for name, source in sources.items():
            if source is not None:
                is_float = all(piece.is_floating_point() for piece in source.all_pieces())
                tensor = source.read(files, dtype if is_float else None)
                writer.add(name, tensor)
                size += tensor.nbytes
                del tensor
    left_out = [name for name, source in sources.items() if source is None]
    return Exported(files.folder, len(sources) - len(left_out), size, left_out)


def _folder(checkpoint: str, tag: str | None) -> str:
    tag = tag or latest_tag(checkpoint)
    return os.path.join(checkpoint, tag) if tag else checkpoint


def _source(model: SavedModel, name: str) -> SavedTensor | None:
    if source := model.master([name]) or model.frozen([name]):
        source.all_pieces()  # a damaged file is found before any is written
        return source
    value = model.values.get(name)
    return SavedTensor.of(value) if torch.is_tensor(value) and value.layout == torch.strided else None


class _StandIn:
    """Takes the place of any other object in a pickle, such as the client state's."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {})

    __setitem__ = append = extend = add = __init__

    def __call__(self, *_: Any, **__: Any) -> "_StandIn":
        return self


class _Unpickler(pickle.Unpickler):
    """Imports and calls nothing that a checkpoint names, except for what builds tensors and plain containers."""

    def find_class(self, module: str, name: str) -> Any:
        rebuilds = module in ("torch._utils", "torch._tensor") and name.startswith("_rebuild_") and name.isidentifier()
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        known = rebuilds or is_dtype or f"{module}.{name}" in _PLAIN_CLASSES
        return super().find_class(module, name) if known else _StandIn


_PLAIN_CLASSES = {
    "collections.OrderedDict",
    "torch.Size",
    "torch.Tensor",
    "torch.device",
    "torch.nn.parameter.Parameter",
    "torch.serialization._get_layout",
    "torch.storage.UntypedStorage",
}
_TENSORS_ONLY = SimpleNamespace(
    __name__=__name__, Unpickler=_Unpickler, load=lambda file, **options: _Unpickler(file, **options).load()
)
