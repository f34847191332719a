"""Goes from a rising figure to a finding: a baseline when growth starts, and a census if it lasts."""

from collections.abc import Mapping

from zero_ext.memory.watch import findings
from zero_ext.memory.watch.blame import growing_holders
from zero_ext.memory.watch.census import Census, take_census
from zero_ext.memory.watch.findings import Finding
from zero_ext.memory.watch.trend import BLOCKS, COUNTS, Trend

_BLOCKS_TO_VERDICT = BLOCKS - 1
_FIRST_REST_BLOCKS = 100
_LEAST_UNEXPLAINED_BYTES_A_STEP = 32 * 1024
_MOST_FINDINGS = 3


class Inquiry:
    """Watches at one time scale.

    Over a short time, longer batches and caches that are warming up look like growth too. So only an
    inquiry that is ``patient`` acts on bytes; the others wait for a rising count of tensors or graphs.
    """

    def __init__(self, block_steps: int, patient: bool) -> None:
        self._trend = Trend(block_steps)
        self._patient = patient
        self._baseline: Census | None = None
        self._suspected: dict[str, float] = {}
        self._blocks_to_wait = 0
        self._known_rates: dict[str, float] = {}
        self._rest_blocks = _FIRST_REST_BLOCKS

    def add(self, sample: Mapping[str, int]) -> list[Finding]:
        if not self._trend.add(sample):
            return []
        self._blocks_to_wait -= 1
        if self._baseline is None:
            rates = {name: rate for name, rate in self._trend.rates().items() if self._patient or name in COUNTS}
            if self._is_news(rates):
                self._baseline, self._suspected, self._blocks_to_wait = take_census(), rates, _BLOCKS_TO_VERDICT
            return []
        if self._blocks_to_wait > 0:
            return []
        baseline, self._baseline = self._baseline, None
        rates = self._trend.rates()
        self._rest(rates)
        return self._verdict(baseline, rates) if any(map(self._trend.has_risen, self._suspected)) else []

    def forget(self) -> None:
        """Make growth that is already known count as news again."""
        self._known_rates, self._rest_blocks = {}, _FIRST_REST_BLOCKS

    def _is_news(self, rates: dict[str, float]) -> bool:
        """A census stops the rank for a moment, so growth that has had one gets the next ever later."""
        if self._blocks_to_wait <= 0 and rates and self._known_rates:
            self._known_rates = {}
            self._rest_blocks *= 4
        return any(rate > 1.25 * self._known_rates.get(name, 0) for name, rate in rates.items())

    def _rest(self, rates: dict[str, float]) -> None:
        """Growth that began after the baseline was not examined, so it stays news."""
        for name, suspected in self._suspected.items():
            examined = min(suspected, rates.get(name, suspected))
            self._known_rates[name] = max(examined, self._known_rates.get(name, 0))
        self._blocks_to_wait = self._rest_blocks

    def _verdict(self, baseline: Census, rates: dict[str, float]) -> list[Finding]:
        steps = _BLOCKS_TO_VERDICT * self._trend.block_steps
        lasting = [name for name in rates if name not in COUNTS and (name in self._suspected or not self._patient)]
        figure = next(iter(lasting), None)  # the samples list the most telling figure first
        rate = rates[figure] if figure else 0
        census = take_census(baseline.went_far)
        holders = growing_holders(baseline, census, steps, rate * steps / 4 if self._patient and rate else None)
        found = []
        for holder in holders[:_MOST_FINDINGS]:
            # What a graph has saved for its backward pass shows only in the allocator's figure.
            unmeasured = rate if holder.example.has_graph and len(holders) == 1 else 0
            found.append(findings.of_holder(holder, max(holder.growth / steps, unmeasured)))
        if not found and figure and self._patient and rate >= _LEAST_UNEXPLAINED_BYTES_A_STEP:
            found.append(findings.of_no_holder(figure, rate))
        if census.cut_short:
            note = " The census reached its limit, so it may have missed a holder."
            found = [finding._replace(text=finding.text + note) for finding in found]
        return found
