"""Writes a checkpoint's model as safetensors, one tensor at a time, with no ranks and no engine."""

import pickle
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from zero_ext.checkpoint import pretrained
from zero_ext.checkpoint.saved.checkpoint import SavedCheckpoint, SavedModel
from zero_ext.checkpoint.saved.files import Files, latest_tag, naming_file
from zero_ext.checkpoint.saved.tensors import SavedTensor
from zero_ext.errors import CheckpointError
from zero_ext.safetensors_io import ADAPTER, DEFAULT_SHARD_SIZE, ShardedWriter, weight_files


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
    overwrite: bool = False,
) -> Exported:
    """Master weights are preferred to the rounded ones. ``dtype`` applies to floating-point tensors."""
    folder = _tag_folder(Path(checkpoint, tag or ""))
    files, home, target = Files(str(folder), pickle_module=_TENSORS_ONLY), folder.resolve().parent, Path(out)
    with naming_file("export", folder):
        sources = _sources(files)
        model = {name: source for name, source in sources.items() if source is not None}
        if adapters := pretrained.adapters_in(home, model):
            parts = {place: pretrained.adapter_tensors(model, name, home / place) for name, place in adapters.items()}
        else:
            parts = {Path(): model}
        for place in parts:
            weights = weight_files(target / place, "model") | weight_files(target / place, ADAPTER)
            if weights and not overwrite:
                raise CheckpointError(
                    f"{target / place} already holds a model, in {min(weights)}. Name another folder, or pass "
                    "--overwrite to replace it."
                )
        if not adapters and (configured := list(filter(pretrained.has_config, (home, target)))):
            pretrained.require_whole(model, configured[0])
    layout = (None, ADAPTER) if adapters else (max_shard_size,)
    size = 0
    for place, tensors in parts.items():
        with naming_file("write", out), ShardedWriter(target / place, *layout) as writer:
            for name, source in tensors.items():
                is_float = all(piece.is_floating_point() for piece in source.all_pieces())
                writer.add(name, source.read(files, dtype if is_float else None))
            if adapters or pretrained.has_config(home):
                pretrained.describe(home / place, writer.staging, writer.usual_dtype)
        size += writer.sizes.total()
    return Exported(files.folder, sum(map(len, parts.values())), size, [name for name in sources if name not in model])


def _tag_folder(folder: Path) -> Path:
    """In a Trainer's ``output_dir``, it is that of the last checkpoint whose save finished."""
    if tag := latest_tag(folder):
        return folder / tag
    finished = (path.parent.name for path in folder.glob("checkpoint-*/latest"))
    steps = [int(match[1]) for name in finished if (match := re.fullmatch(r"checkpoint-(\d+)", name))]
    return _tag_folder(folder / f"checkpoint-{max(steps)}") if steps else folder


def _sources(files: Files) -> dict[str, SavedTensor | None]:
    if not files.matching(r".*mp_rank_\d+_model_states\.pt"):
        raise CheckpointError(f"{files.folder} holds no DeepSpeed checkpoint. Name the folder of one, or pass its tag.")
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
    return sources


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
