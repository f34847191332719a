"""What Transformers and PEFT need in a folder of exported weights. It comes from the files beside the checkpoint."""

import json
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

import torch

from zero_ext.checkpoint.saved.tensors import SavedTensor
from zero_ext.errors import CheckpointError
from zero_ext.safetensors_io import ADAPTER
from zero_ext.wording import listed

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
_DESCRIPTION = re.compile(r"(?!trainer_state|zero_to_|.*\.index\.json).*\.(json|jinja|md|model|py|tiktoken|txt)")
_WRAPPER = "base_model.model."


def has_config(folder: Path) -> bool:
    """A file of that name may well be DeepSpeed's config."""
    return (folder / CONFIG).is_file() and b'"model_type"' in (folder / CONFIG).read_bytes()


def adapters_in(folder: Path, names: Iterable[str]) -> dict[str, Path]:
    """The adapters that have tensors among ``names`` and a config in ``folder``, each with its place there."""
    places = {path.parent.name: Path(path.parent.name) for path in folder.glob(f"*/{ADAPTER_CONFIG}")}
    places |= {"default": Path()} if (folder / ADAPTER_CONFIG).exists() else {}
    words = {word for name in names for word in name.split(".")[1:]}
    return {adapter: place for adapter, place in places.items() if adapter in words}


def adapter_tensors(model: dict[str, SavedTensor], adapter: str, folder: Path) -> dict[str, SavedTensor]:
    """By the keys of PEFT's file. The one that a Trainer wrote lists them, and has what is frozen or computed."""
    own = re.compile(rf"(\.modules_to_save)?\.{re.escape(adapter)}(?=\.|$)")
    keys = {name: _WRAPPER + own.sub("", name.removeprefix(_WRAPPER)) for name in model}
    marked = {keys[name]: model[name] for name in model if own.search(name)}
    if (path := folder / f"{ADAPTER}.safetensors").exists():
        from safetensors.torch import load_file

        found = {keys[name]: tensor for name, tensor in model.items()} | marked
        rounded = {key: SavedTensor.of(tensor) for key, tensor in load_file(path).items()}
        return rounded | {key: found[key] for key in rounded if key in found and found[key].shape == rounded[key].shape}
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    is_plain = config["peft_type"] == "LORA" and config["bias"] == "none" and not config.get("trainable_token_indices")
    if not (marked and is_plain):
        raise CheckpointError(
            f"The checkpoint has no plain LoRA adapter named {adapter}, and {path} is not there to list its tensors. "
            "Resume from it, and call zero_ext.hf.save_pretrained."
        )
    return {key.replace("lora_magnitude_vector.weight", "lora_magnitude_vector"): t for key, t in marked.items()}


def require_whole(names: Iterable[str], folder: Path) -> None:
    """Transformers gives random values to what a folder lacks. A model whose code it lacks cannot be checked."""
    try:
        import transformers

        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        kind = getattr(transformers, config.architectures[0]) if config.architectures else None
        with torch.device("meta"):
            model = (kind or transformers.AutoModel.from_config)(config)
    except (ImportError, AttributeError, ValueError):
        return
    prefix = f"{model.base_model_prefix}."
    present = {name.removeprefix(prefix) for name in (*names, *model.all_tied_weights_keys)}
    if missing := [name for name, _ in model.named_parameters() if name.removeprefix(prefix) not in present]:
        raise CheckpointError(
            f"The checkpoint lacks {listed(missing)}, which the model in {folder / CONFIG} needs. If it holds an "
            f'adapter, put that adapter\'s {ADAPTER_CONFIG} beside its file "latest".'
        )


def describe(source: Path, target: Path, dtype: torch.dtype) -> None:
    """Copy the configs, the tokenizer and the model's code."""
    for path in source.iterdir():
        if path.is_file() and _DESCRIPTION.fullmatch(path.name):
            shutil.copyfile(path, target / path.name)
    if has_config(target):  # Transformers casts the weights to the type that it names
        config = json.loads((target / CONFIG).read_bytes())
        config.pop("torch_dtype", None)
        (target / CONFIG).write_text(json.dumps(config | {"dtype": str(dtype).removeprefix("torch.")}, indent=2) + "\n")
