"""The public name for measuring a schedule without a cluster."""

from zero_ext.plan.simulator import simulate

__all__ = ["simulate"]
