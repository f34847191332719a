"""Gathers of ZeRO-3 parameters that are transactions: all ranks commit and release together, or none commits."""

from zero_ext._deepspeed import compat, zero3, zero3_events, zero3_storage
from zero_ext.config import GatherSettings
from zero_ext.gather import options
from zero_ext.gather.context import GatheredParameters
from zero_ext.gather.reports import GatherError
from zero_ext.gather.stream import iter_gathered

__all__ = ["GatherError", "GatheredParameters", "configure", "iter_gathered"]


def configure(settings: GatherSettings) -> None:
    """Set the defaults of every gather in this process."""
    required = (*zero3.REQUIRED, *zero3_storage.REQUIRED, *zero3_events.REQUIRED)
    compat.require("gather", required, '"gather": false')
    options.set_defaults(settings)
