"""Runs the micro-batches that the Trainer dealt to the ranks of one pipeline through that pipeline.

Each gets the loss that it would have on its own rank, so the step is the one that data parallelism would take.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from zero_ext import patching
from zero_ext.hf.pipeline_ranks import PipelineRanks

_NUM_ITEMS = "num_items_in_batch"

Run = Callable[[Any, dict[str, Any], Any], Any]  # of the model, a micro-batch, and the Trainer's count of targets


class PooledSteps:
    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._ranks = PipelineRanks(engine.module, "pooling the Trainer's batches")
        self._waiting: list[dict[str, Any]] = []

    def add(self, inputs: Mapping[str, Any], num_items: Any) -> None:
        self._waiting.append(_micro_batch(inputs, num_items))

    def train(self, loss_of: Run) -> torch.Tensor:
        """One optimizer step. The result is the mean over all ranks of the sum of their micro-batches' losses."""
        mine, self._waiting = self._waiting, []
        batches = self._ranks.pool(mine)
        per_rank = len(batches) / len(self._ranks.side.ranks)  # the engine takes the mean over its micro-batches
        with self._losses_from(lambda *arguments: loss_of(*arguments) * per_rank):
            return self._engine.train_batch(iter(batches), num_micro_batches=len(batches)).detach().float()

    def evaluate(self, inputs: Mapping[str, Any], num_items: Any, run: Run) -> tuple[Any, Any]:
        """The loss and the predictions, as ``run`` gives them, of this rank's batch."""
        batches = self._ranks.pool([_micro_batch(inputs, num_items)])
        results = []

        def record(model: Any, batch: dict[str, Any], num_items: Any) -> torch.Tensor:
            loss, predictions = run(model, batch, num_items)
            # A copy is a plain tensor, where the logits have not been computed yet.
            results.append(tree_map_only(torch.Tensor, torch.clone, (loss, predictions)))
            return torch.zeros((), device=self._engine.device)

        with self._losses_from(record):
            self._engine.eval_batch(iter(batches), num_micro_batches=len(batches))
        by_rank = dict(zip(self._ranks.side.ranks, results, strict=True)) if results else {}
        return self._ranks.share(by_rank)[self._ranks.side.rank]

    def _losses_from(self, run: Run) -> AbstractContextManager[None]:
        return patching.overridden(
            self._engine.module, compute_loss=lambda model, batch: run(model, batch, batch.pop(_NUM_ITEMS, None))
        )


def _micro_batch(inputs: Mapping[str, Any], num_items: Any) -> dict[str, Any]:
    return dict(inputs) if num_items is None else {**inputs, _NUM_ITEMS: num_items}
