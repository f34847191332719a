"""What changes in the Transformers and PEFT models within a ring's model."""

import functools
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from zero_ext.hf import experts
from zero_ext.hf.ring import generation
from zero_ext.hf.ring.generation_budget import GenerationBudget
from zero_ext.hf.ring.library import pretrained_in
from zero_ext.pipe.chunked_loss.head import ChunkedHead
from zero_ext.ring.engine import RingEngine
from zero_ext.ring.ring import Ring

_TRL_BUDGET_PER_COLUMN = 16 * 4096 * 4  # so that a tile of 4,096 rows in fp32 takes a sixteenth of the budget
_BATCHING = ("generate_batch", "init_continuous_batching")


def adapt(engine: RingEngine) -> None:
    ring, patches = engine.ring, engine.ring.patches
    experts.adapt(ring.model, patches)
    for model in pretrained_in(ring.model):
        # On train() and eval(), Transformers picks kernels for this device, or else for the first parameter's.
        model._kernels_device = ring.grid.device
        _keep_todays_names(model)
        if head := ChunkedHead.of(model.get_output_embeddings()):
            patches.wrap(model, "forward", functools.partial(_with_lazy_logits, head))
            ring.before_write.append(head.make_whole)  # logits that the script still holds are of the old weights
        if model.can_generate() and hasattr(model, "generate"):
            budget = None if engine.budget is None else GenerationBudget(engine.budget, model)
            patches.wrap(model, "generate", functools.partial(generation.generate, ring, model, budget))
            for name in filter(functools.partial(hasattr, type(model)), _BATCHING):
                patches.wrap(model, name, generation.refuse_batching)
    for module in ring.model.modules():
        if hasattr(type(module), "merge_and_unload"):
            patches.wrap(module, "merge_and_unload", functools.partial(_when_whole, ring))
    if engine.budget is not None:
        _narrow_trls_tiles(ring, min(engine.budget.budgets))


def _keep_todays_names(model: Any) -> None:
    """A model that was loaded under ZeRO-3 would be saved with legacy names that its files never had, such as gamma."""
    legacy = [renaming.source_patterns for renaming in get_checkpoint_conversion_mapping("legacy")]
    conversions = getattr(model, "_weight_conversions", None)
    if conversions and hasattr(conversions[0], "was_used"):
        model._weight_conversions = [
            each for each in conversions if each.source_patterns not in legacy or each.was_used()
        ]


def _with_lazy_logits(head: ChunkedHead, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """With labels, the logits are computed only if the script reads more of them than the model's loss does."""
    with nullcontext() if kwargs.get("labels") is None else head.deferred():
        return stock(*args, **kwargs)


def _when_whole(ring: Ring, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The merged model is an ordinary one, unless a gather has lent the weights and takes the result back."""
    if not ring.is_whole:
        ring.dissolve()
    return stock(*args, **kwargs)


def _narrow_trls_tiles(ring: Ring, budget: float) -> None:
    """TRL's trainers compute log-probabilities in tiles of a fixed size, with several temporaries of each."""
    trl = sys.modules.get("trl.trainer.utils")
    columns = max(int(budget / _TRL_BUDGET_PER_COLUMN) // 1024, 1) * 1024
    if getattr(trl, "_CHUNKED_LOGPROB_CHUNK_SIZE", 0) > columns:
        ring.patches_of_engine.set(trl, "_CHUNKED_LOGPROB_CHUNK_SIZE", columns)
