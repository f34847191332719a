"""A Trainer loads its scheduler itself, by the position of each parameter group. The engine loads groups by name."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from zero_ext import patching
from zero_ext.checkpoint.scheduler import fitted_to


def scheduler_follows_groups(trainer: Any) -> AbstractContextManager[None]:
    """Within the block, each group gets the rates of the saved group that its parameters were in."""
    if not trainer.is_deepspeed_enabled:
        return nullcontext()
    scheduler = trainer.lr_scheduler
    own, stock = scheduler.state_dict(), scheduler.load_state_dict
    return patching.overridden(scheduler, load_state_dict=lambda saved: stock(fitted_to(trainer.deepspeed, own, saved)))
