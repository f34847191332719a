"""What a ring tells the user: one line after its first steps, and a row of statistics for each stage."""

from typing import Any

from zero_ext.budget.planner import ring_costs
from zero_ext.budget.planner.ring_costs import RingJob
from zero_ext.config.sizes import format_bytes
from zero_ext.pipe import reporting
from zero_ext.ring.residence import Level, Residence
from zero_ext.ring.ring import Ring

_STEP = 3  # by which the trials are over and the layers have been timed
_ON_HOST = {Level.LAYERS: "the layers", Level.OUTER: "the layers, the embedding and the head"}


class Summary:
    def __init__(self, ring: Ring, job: RingJob) -> None:
        self._ring = ring
        self._job = job
        self._steps = 0
        self._sent_before = 0.0
        self._is_read = False

    def before_step_ends(self) -> None:
        """Events are recorded on the device only for the step that is summed up, or once someone reads them."""
        self._ring.clock.times_device = self._is_read or self._steps == _STEP - 2

    def after_step(self, micro_batches: int, where: Residence) -> None:
        grid = self._ring.grid
        self._steps += 1
        sent = grid.bytes_sent - self._sent_before
        self._sent_before = grid.bytes_sent
        if self._steps == _STEP and grid.rank == 0:
            print(self._line(sent, micro_batches, where), flush=True)

    def row(self) -> dict[str, object]:
        self._is_read = True
        return self._row()

    def _row(self) -> dict[str, Any]:
        ring = self._ring
        layers = [layer.number for layer in ring.layers if layer.owner == ring.grid.stage]
        seconds = ring.clock.seconds()
        return reporting.row_of(ring.grid.stage, layers, list(seconds.items()), seconds.total(), ring.grid.device)

    def _line(self, sent: float, micro_batches: int, where: Residence) -> str:
        grid, conductor, row = self._ring.grid, self._ring.conductor, self._row()
        parts = [f"zero_ext ring: {_counted(grid.stages, 'stage')} by {_counted(grid.replicas, 'replica')}"]
        if conductor.chooser.last is not None:
            parts.append("the {} move, {}".format(*conductor.chooser.last))
        if conductor.visited_because:
            count, reason = len(conductor.visited_because), next(iter(conductor.visited_because.values()))
            parts.append(f"{_counted(count, 'layer')} on their callers, the first because {reason}")
        on_host = ["the optimizer's state"] * where.has_state_on_host + [_ON_HOST.get(where.level, "")]
        if any(on_host):
            parts.append(f"in host memory: {' and '.join(filter(None, on_host))}")
        stock = ring_costs.zero3_bytes_sent(self._job, micro_batches)
        parts.append(f"peak {format_bytes(row['peak_bytes'])}")
        parts.append(f"sends {format_bytes(sent)} a step (ZeRO-3: {format_bytes(stock)})")
        total = sum(value for key, value in row.items() if key.endswith("_seconds"))
        idle = (row["waiting_seconds"] + row["transfer_seconds"]) / (total or 1)
        return "; ".join([*parts, f"idle {idle:.0%}"])


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
