"""The public name for measuring a schedule without a cluster."""

from zero_ext.pipe.plan import simulator
from zero_ext.pipe.plan.schedules import Placement

__all__ = ["simulate"]


def simulate(name: str, placement: Placement, count: int) -> simulator.Figures:
    """``count`` is the number of micro-batches in a step."""
    return simulator.simulate(name, placement, count)
