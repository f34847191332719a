"""Runs the micro-batches that the Trainer dealt to the ranks of one pipeline through that pipeline.

Batches go to the first stage's rank, and each prediction goes back to the rank that its batch came from.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from zero_ext import comm
from zero_ext.pipe.engine import PipelineEngine
from zero_ext.pipe.loss import Objective
from zero_ext.pipe.runtime import wire
from zero_ext.trainer.objectives import NUM_ITEMS, Batch

_PURPOSE = "pooling the Trainer's batches"


class Pool:
    def __init__(self, engine: PipelineEngine) -> None:
        self._engine, self._group = engine, engine.grid.get_pipe_parallel_group()
        self._side = comm.group(engine.grid.pp_group, _PURPOSE)
        self._failures = comm.Failures(comm.world(_PURPOSE), "Passing on the Trainer's batches or predictions")
        placement = engine.pipelined.placement
        self._first, self._last = self._side.ranks[0], self._side.ranks[placement.rank_of(placement.stages - 1)]
        self._waiting: list[Batch] = []

    def add(self, inputs: Mapping[str, Any], num_items: Any) -> None:
        self._waiting.append(dict(inputs) if num_items is None else {**inputs, NUM_ITEMS: num_items})

    def train(self, objective: Objective) -> torch.Tensor:
        """One optimizer step on all that was added."""
        batches, count = self._pooled()
        return self._engine.train_batch(batches, num_micro_batches=count, objective=objective).detach().float()

    def evaluate(self, objective: Objective, predicts: bool) -> tuple[Any, Any]:
        """The loss and the predictions of the one batch that this rank has added."""
        with self._engine.evaluating():  # the predictions count on their way to their ranks too
            return self._evaluate(objective, predicts)

    def _evaluate(self, objective: Objective, predicts: bool) -> tuple[Any, Any]:
        batches, count = self._pooled()
        result = self._engine.eval_batch(
            batches,
            predicts and "list",
            reduce_output=None,
            bcast_loss=False,
            num_micro_batches=count,
            objective=objective,
        )
        losses, predictions = result if predicts else (result, [None] * count)
        ranks, is_last = self._side.ranks, self._side.rank == self._last
        with self._failures.together():
            messages = [self._packed((losses.pop(0), predictions.pop(0)), "a prediction") for _ in ranks if is_last]
        if not is_last:
            return self._receive(self._last)
        own = messages.pop(ranks.index(self._last))
        for rank in ranks:
            if rank != self._last:
                self._send(messages.pop(0), rank)
        return wire.unpack_value(own, self._engine.device)

    def _pooled(self) -> tuple[Iterator[Batch], int]:
        """The batches of all ranks in their order, which only the first stage's rank gets, and their number."""
        batches, self._waiting = self._waiting, []
        counts, is_first = self._side.all_gather(str(len(batches)).encode()), self._side.rank == self._first
        with self._failures.together():
            messages = [self._packed(batches.pop(0), "the batch") for _ in range(0 if is_first else len(batches))]
        while messages:
            self._send(messages.pop(0), self._first)
        for rank, count in zip(self._side.ranks[1:], counts[1:], strict=True) if is_first else ():
            # They wait in host memory, so that this rank's device holds no more batches than any other.
            batches += [tree_map_only(torch.Tensor, torch.Tensor.cpu, self._receive(rank)) for _ in range(int(count))]
        return iter(batches), sum(map(int, counts))

    def _packed(self, value: Any, what: str) -> wire.PackedMessage:
        return wire.pack_value(value, self._engine.device, "The Trainer", what)

    def _send(self, message: wire.PackedMessage, rank: int) -> None:
        self._side.send(wire.head_of(message), rank)
        self._transfer(dist.isend, message.buffers, rank)

    def _receive(self, rank: int) -> Any:
        sizes, header = wire.read_head(self._side.recv(rank))
        buffers = [torch.empty(size, dtype=torch.uint8, device=self._engine.device) for size in sizes]
        self._transfer(dist.irecv, buffers, rank)
        return wire.unpack_value(wire.PackedMessage(header, buffers), self._engine.device)

    def _transfer(self, operation: Any, buffers: list[torch.Tensor], rank: int) -> None:
        operations = [dist.P2POp(operation, buffer, rank, self._group) for buffer in buffers]
        for work in dist.batch_isend_irecv(operations) if operations else ():
            comm.wait_for_transfer(work, self._engine.device.type == "cpu")
