"""Writes a folder that Transformers or PEFT loads, with only a small part of the model whole at a time."""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers.dynamic_module_utils import custom_object_save

from zero_ext.config.sizes import size_argument
from zero_ext.engine_view import Engine
from zero_ext.errors import ZeroExtError
from zero_ext.hf import pieces
from zero_ext.hf.weights import NamedWeights, WeightStream
from zero_ext.safetensors_io import ADAPTER, DEFAULT_SHARD_SIZE, ShardedWriter, weight_files

Describe = Callable[[Path, torch.dtype], None]
_MOST_AT_ONCE = 256 * 2**20


def save_pretrained(
    engine: Engine | torch.nn.Module,
    folder: str | os.PathLike,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    merge_adapters: bool = False,
    *,
    is_main_process: bool | None = None,
) -> None:
    """Write safetensors and the config, or a PEFT model's adapters. Call it on every rank.

    Args:
        engine: a pipeline or an engine of any ZeRO stage.
        max_shard_size: the most that one file holds, unless a single tensor is larger. An adapter is one file.
        merge_adapters: write the base model with the active adapters added to it. The live model does not change.
        is_main_process: whether this rank writes. By default rank 0 alone does, so no shared disk is needed.
    """
    limit, stream = size_argument("max_shard_size", max_shard_size), WeightStream(engine, "zero_ext.hf.save_pretrained")
    if is_main_process is None:
        is_main_process = not dist.is_initialized() or dist.get_rank() == 0
    save(stream, Path(folder), is_main_process, limit, merge_adapters)


def save(
    stream: WeightStream,
    folder: Path,
    writes: bool,
    limit: int,
    merge_adapters: bool = False,
    add_files: Callable[[Path], None] = lambda folder: None,
) -> None:
    """What ``add_files`` writes, such as a tokenizer, comes into place together with the weights."""
    # A merge holds the weight, its copy and the adapter's product.
    budget = min(limit // 4, _MOST_AT_ONCE)
    model = stream.model

    def write(batches: Iterator[NamedWeights], open_writer: Callable[[], ShardedWriter], describe: Describe) -> None:
        with ExitStack() as stack:
            with stream.together():
                writer = stack.enter_context(open_writer()) if writes else None
            for batch in batches:
                with stream.together():
                    while writer and batch:
                        writer.add(*batch.pop(0))
            with stream.together():
                if writer:
                    describe(writer.staging, writer.usual_dtype)
                    if writer.folder == folder:
                        add_files(writer.staging)
                    stack.close()

    if merge_adapters or not pieces.has_adapters(model):
        parts, tied = pieces.model_pieces(model)
        describe = _model_config(pieces.base_of(model), tied)
        return write(stream.model_batches(parts, budget), partial(ShardedWriter, folder, limit), describe)
    for name in model.peft_config:
        open_writer = partial(_adapter_writer, folder if name == "default" else folder / name, model, name)
        write(stream.adapter_batches(name, budget), open_writer, _adapter_config(model, name))
    with stream.together():
        if writes and "default" not in model.peft_config:
            add_files(folder)


def _adapter_writer(folder: Path, model: Any, name: str) -> ShardedWriter:
    bases = {model.peft_config[name].base_model_name_or_path, pieces.base_of(model).name_or_path} - {None, ""}
    if not bases and weight_files(folder, "model"):
        raise ZeroExtError(
            f"{folder} holds a model, to which Transformers would add this adapter, and the adapter names no base "
            "model. Save it to another folder."
        )
    return ShardedWriter(folder, None, ADAPTER, folder.resolve() in {Path(base).resolve() for base in bases})


def _model_config(model: Any, tied: bool) -> Describe:
    def describe(folder: Path, dtype: torch.dtype) -> None:
        config = copy.deepcopy(model.config)
        config.dtype, config.architectures = dtype, [type(model).__name__]
        for part in (config, config.get_text_config()):  # the weights are written dequantized
            vars(part).pop("quantization_config", None)
        if not tied:
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        if model.is_remote_code():
            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)

    return describe


def _adapter_config(model: Any, name: str) -> Describe:
    def describe(folder: Path, dtype: torch.dtype) -> None:
        config, base = copy.deepcopy(model.peft_config[name]), pieces.base_of(model)
        config.inference_mode = True
        config.base_model_name_or_path = config.base_model_name_or_path or base.name_or_path or None
        # AutoPeftModel needs a task or the class.
        origin = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
        config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else origin)

    return describe
