"""Sends the worst rank's figures to DeepSpeed's monitor, which writes on rank 0 only."""

from collections.abc import Mapping

from zero_ext.engine_view import Engine
from zero_ext.errors import warn
from zero_ext.memory.allocators import FIGURE_NAMES
from zero_ext.memory.background_vote import BackgroundVote


class MonitorFeed:
    def __init__(self) -> None:
        self._largest = BackgroundVote((*FIGURE_NAMES, "cache_clears"), "the comparison of memory figures")
        self._samples = 0
        self._failed = False

    def after_step(self, engine: Engine, figures: Mapping[str, int]) -> None:
        """Write the previous step's figures, which the ranks have compared meanwhile, and post this step's."""
        if largest := self._largest.read():
            events = [(f"Memory/{name}", value, self._samples) for name, value in largest.items()]
            try:
                engine.monitor.write_events(events)
            except OSError as error:
                if not self._failed:
                    self._failed = True
                    warn(f"the monitor did not take the memory figures ({error}). Training goes on.")
        self._largest.post(figures)
        self._samples = engine.global_samples
