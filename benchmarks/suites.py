"""The suites. Each is a module whose ``run(quick, **options)`` gives rows of figures, the same on every rank."""

import importlib
from collections.abc import Iterable
from typing import Any, NamedTuple

Row = dict[str, Any]


class Suite(NamedTuple):
    module: str
    title: str
    ranks: int  # on one machine, unless the user says otherwise; 0 where no rank is needed
    options: tuple[str, ...] = ()
    by_default: bool = True

    def run(self, quick: bool, options: dict[str, Any]) -> Iterable[Row]:
        return importlib.import_module(f"benchmarks.{self.module}").run(quick, **options)


_TIMED_PIPELINE = ("rounds", "micro_batches", "schedules")
SUITES = {
    "speed": Suite("pipeline.speed", "Pipeline step time", 2, _TIMED_PIPELINE),
    "memory": Suite("pipeline.memory", "Pipeline memory", 2, ("micro_batches", "schedules")),
    "depth": Suite("pipeline.depth", "Activation memory of a deep pipeline", 8, ("micro_batches", "schedules")),
    "zero": Suite("pipeline.zero", "Pipelines with ZeRO", 4, ("rounds", "micro_batches")),
    "hugging_face": Suite("pipeline.hugging_face", "A Hugging Face model", 2, (*_TIMED_PIPELINE, "model")),
    "fine_tuning": Suite("fine_tuning", "Fine-tuning: ZeRO, FSDP2 and a pipeline with memory budgets", 2, ("rounds",)),
    "post_training": Suite("post_training", "DPO and GRPO: ZeRO, FSDP2 and the ring", 2, ("rounds",)),
    "moving": Suite("moving", "Moving activations or weights", 2, ("rounds",)),
    "streaming": Suite("streaming", "Streaming weights from the host", 2, ("rounds", "accelerator")),
    "experts": Suite("experts", "A mixture of experts", 2, ("rounds",)),
    "long_rows": Suite("long_rows", "The longest row that fits a budget", 2, ("rounds",)),
    "chunked_loss": Suite("chunked_loss", "The chunked loss", 1, ("rounds",)),
    "weights": Suite("weights", "Loading and saving a Transformers model", 2),
    "resume": Suite("resume", "Resuming in another layout", 2),
    "gather": Suite("gather", "Gathers", 2),
    "step_hook": Suite("step_hook", "The step hook", 2),
    "simulated": Suite("pipeline.simulated", "Schedules on 64 ranks", 0, ("micro_batches", "schedules")),
    "soak": Suite("soak", "Soak", 2, ("steps",), by_default=False),
}
