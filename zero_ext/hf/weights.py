"""Streams a model's whole weights out of pipeline stages and ZeRO-3 shards."""

import json
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
import transformers

from zero_ext import comm, hf
from zero_ext.comm.job import all_have_met
from zero_ext.config.sizes import size_argument
from zero_ext.engine_view import Engine
from zero_ext.errors import ZeroExtError
from zero_ext.gather import GatheredParameters
from zero_ext.hf import pieces
from zero_ext.hf.file_names import FileNames
from zero_ext.hf.pieces import Piece
from zero_ext.hf.pipeline_ranks import PipelineRanks
from zero_ext.hf.replay import own_saving
from zero_ext.hf.replay.held import HeldPart
from zero_ext.ring.engine import ring_of
from zero_ext.zero3.bucketing import runs
from zero_ext.zero3.params import is_sharded

NamedWeights = list[tuple[str, torch.Tensor]]
_PURPOSE = "streaming the weights"


def iter_weights(
    engine: Engine | torch.nn.Module, max_bytes: int | str = "256MiB", merge_adapters: bool = False
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield, on every rank, the whole ``(name, tensor)`` pairs that ``save_pretrained`` would write. Collective.

    About ``max_bytes`` of them, or one tensor, are made whole at a time. A tensor may be the model's own, so do not
    write to it, and copy it if it must outlast the next training step.
    """
    budget, stream = size_argument("max_bytes", max_bytes), WeightStream(engine, "iter_weights")
    if pieces.has_adapters(stream.model) and not merge_adapters:
        active = stream.model.active_adapters
        active = active() if callable(active) else active
        if len(active) != 1:
            raise ZeroExtError(f"iter_weights streams one adapter, and {active} are active. Merge them, or set one.")
        batches = stream.adapter_batches(active[0], budget)
    else:
        batches = stream.model_batches(pieces.model_pieces(stream.model)[0], budget)
    return (batch.pop(0) for batch in batches for _ in range(len(batch)))


def unsupported(engine: Engine | torch.nn.Module) -> str | None:
    """What keeps the weights of ``engine`` from being streamed."""
    if not isinstance(pieces.base_of(_model_of(engine)), transformers.PreTrainedModel):
        return f"a {type(_model_of(engine)).__name__} is neither a Transformers model nor a PEFT wrapper of one"
    if getattr(pieces.base_of(_model_of(engine)), "hf_quantizer", None) and not pieces.has_adapters(_model_of(engine)):
        return "the model is quantized, and has no adapter"
    if isinstance(engine, deepspeed.DeepSpeedEngine) and (engine.autotp_size() > 1 or engine.has_moe_layers):
        return "the engine splits them by tensor or expert parallelism"
    return None


class WeightStream:
    """``engine`` may also be a bare model, whole or sharded by ``zero.Init``.

    ``call`` is the one that all ranks are in. A rank that holds all of the weights goes on alone if the others skip
    it, and with ``alone_if_whole`` does not wait to find that out.
    """

    def __init__(self, engine: Engine | torch.nn.Module, call: str, alone_if_whole: bool = False) -> None:
        if problem := unsupported(engine):
            raise ZeroExtError(f"zero_ext.hf cannot stream these weights, because {problem}.")
        self.model, module = _model_of(engine), _module_of(engine)
        if pieces.has_adapters(self.model):
            hf.require("saving adapters", "peft")
        self._split = module if isinstance(module, HeldPart) else None
        self._is_ring = ring_of(self.model) is not None
        if self._split is None and not self._is_ring and any(param.is_meta for param in self.model.parameters()):
            raise ZeroExtError("this model has weights that are not on this rank. Give the engine from initialize.")
        self.is_whole = not (self._split is not None or self._is_ring or any(map(is_sharded, self.model.parameters())))
        self._world = None
        if dist.is_initialized() and not (self.is_whole and (alone_if_whole or not all_have_met())):
            with suppress(comm.CommError) if self.is_whole else nullcontext():
                comm.roll_call(call, "No single rank holds all the weights of a pipeline, or under ZeRO-3.")
                self._world = comm.world(_PURPOSE)
        self.together = comm.Failures(self._world, call).together

    def model_batches(self, parts: list[Piece], budget: int) -> Iterator[NamedWeights]:
        likes = {name: pieces.as_meta(like) for piece in parts for name, like in piece.likes.items()}
        names = FileNames(pieces.base_of(self.model), likes)
        for batch in self.batches(parts, budget):
            batch[:] = [pair for name, tensor in batch for pair in names.convert(name, tensor)]
            yield batch

    def adapter_batches(self, adapter: str, budget: int) -> Iterator[NamedWeights]:
        # PEFT may ask the hub whether the embeddings belong in the file. One rank asks, so that all agree.
        text = b""
        with self.together(), own_saving.listing():
            if self._world is None or self._world.rank == 0:
                text = json.dumps(pieces.adapter_names(self.model, adapter)).encode()
        names = json.loads(self._world.broadcast(text, 0) if self._world else text)
        state = self.model.state_dict(keep_vars=True)
        parts = [
            Piece.of(key, state[name]) if name else pieces.prompt_piece(key, self.model, adapter)
            for key, name in names.items()
        ]
        yield from self.batches(parts, budget)

    def batches(self, parts: list[Piece], budget: int) -> Iterator[NamedWeights]:
        """Each list is emptied when the next is asked for, so that two are never held at once."""
        owners = self._owners(parts)
        sizes = [max(map(_bytes_of, (piece.inputs, piece.likes.values()))) for piece in parts]
        for run in runs(range(len(parts)), sizes, budget):
            mine = [index for index in run if owners is None or owners[index] == dist.get_rank()]
            inputs = [parts[index].inputs for index in mine]
            with self.together(), GatheredParameters(inputs, undeclared_writes="ignore"), torch.no_grad():
                values = {index: parts[index].compute() for index in mine}
            if owners is not None:
                values = PipelineRanks(self._split, _PURPOSE).share(values)
            batch = [pair for index in run for pair in zip(parts[index].likes, values.pop(index), strict=True)]
            yield batch
            batch.clear()

    def _owners(self, parts: list[Piece]) -> list[int] | None:
        """For each piece, the first rank of this pipeline that holds it."""
        if self._split is None:
            return None
        side = PipelineRanks(self._split, _PURPOSE).side
        answers = side.all_gather(bytes(not any(tensor.is_meta for tensor in piece.inputs) for piece in parts))
        owners = []
        for index, piece in enumerate(parts):
            holders = [rank for rank, answer in zip(side.ranks, answers, strict=True) if answer[index]]
            if not holders:
                raise ZeroExtError(f"no stage of the pipeline holds {next(iter(piece.likes))}.")
            owners.append(holders[0])
        return owners


def _bytes_of(tensors: Iterable[torch.Tensor]) -> int:
    return sum(pieces.as_meta(tensor).nbytes for tensor in tensors)


def _module_of(engine: Engine | torch.nn.Module) -> Any:
    return engine.module if isinstance(engine, deepspeed.DeepSpeedEngine) else engine


def _model_of(engine: Engine | torch.nn.Module) -> Any:
    module = _module_of(engine)
    model = module.model if isinstance(module, HeldPart) else module
    return getattr(model, "_orig_mod", model)
