"""Gathers of ZeRO-3 parameters that are transactions: all ranks commit and release together, or none commits."""

from zero_ext import compat
from zero_ext.config.settings import GatherSettings
from zero_ext.gather import options
from zero_ext.gather.context import GatheredParameters
from zero_ext.gather.reports import GatherError
from zero_ext.gather.stream import iter_gathered

__all__ = ["GatherError", "GatheredParameters", "configure", "iter_gathered"]


def configure(settings: GatherSettings) -> None:
    """Set the defaults of every gather in this process."""
    compat.require("gather", '"gather": false')
    options.set_defaults(settings)
