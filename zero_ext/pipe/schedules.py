"""The public names for adding a schedule."""

from zero_ext.plan.schedules import SCHEDULES, B, F, I, Placement, Schedule, W

__all__ = ["SCHEDULES", "B", "F", "I", "Placement", "Schedule", "W"]
