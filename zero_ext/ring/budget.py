"""One ring's part in the memory budget: what it holds, how its layers run, and what happens when it does not fit."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from zero_ext.budget.allocator import AllocatorPeak, has_statistics
from zero_ext.budget.measuring import bytes_on, size_of_inputs
from zero_ext.budget.meter import ByteMeter
from zero_ext.budget.planner import report
from zero_ext.budget.planner.search import USABLE
from zero_ext.budget.planner.sizes import Size
from zero_ext.budget.recompute import Segment
from zero_ext.budget.tiling import Tiling
from zero_ext.errors import ConfigError
from zero_ext.ring import residence
from zero_ext.ring.calls.conductor import Call, Inputs
from zero_ext.ring.calls.running import Function
from zero_ext.ring.layers import Layer, Stack
from zero_ext.ring.ledger import Demand, Meter, ledger
from zero_ext.ring.residence import Level, Residence, Sizes
from zero_ext.ring.ring import Ring
from zero_ext.ring.update.optimizer import RingOptimizer
from zero_ext.tensors import bytes_by_storage


class BudgetError(ConfigError):
    is_on_all_ranks = True


class RingBudget:
    """``usable`` is the bytes that this rank plans to use. ``relocate`` moves more of the model to the host."""

    def __init__(
        self,
        ring: Ring,
        budgets: Sequence[float],
        sizes: Sizes,
        where: Residence,
        optimizer: RingOptimizer | None,
        relocate: Callable[[Residence], None],
    ) -> None:
        self.ring = ring
        self.budgets = tuple(budgets)
        self.usable = budgets[ring.grid.stage] * USABLE
        self.residence = where
        self.can_move_state = True
        self._sizes = sizes
        self._optimizer = optimizer
        self._relocate = relocate
        self._device = ring.grid.device
        self._has_statistics = has_statistics(self._device)
        self._tilings = {layer: Tiling() for layer in ring.layers}
        self._world = ring.conductor.parts.rounds.world
        if not ledger.accounts:  # what destroyed engines have left is not held against this one
            ledger.end_pass()
            ledger.worst = 0
        ledger.accounts.add(self)

    def close(self) -> None:
        ledger.accounts.discard(self)
        ledger.end_pass()

    # For the ledger

    @property
    def is_training(self) -> bool:
        return self._optimizer is not None and self.ring.model.training

    def held(self) -> int:
        """With the optimizer's state even before the first step has made it."""
        tensors: list[object] = [own for kind, own in self.ring.tensors().items() if kind != "gathered_parameters"]
        to_come = 0
        if self._optimizer is not None:
            tensors += [list(self._optimizer.masters.shares.values()), list(self._optimizer.state.values())]
            is_to_come = not self._optimizer.state and self._optimizer.masters.device == self._device
            to_come = int(self._sizes.state) * is_to_come
        return bytes_on(self._device, tensors) + to_come

    def keep_layers(self, room: float) -> float:
        """Replicas gather their shards together, and so cannot each decide what stays."""
        supply = self.ring.supply
        return supply.keep_own(room) if supply.moves_own_layers and not supply.is_sharded else 0

    def before_metering(self) -> None:
        supply = self.ring.supply
        supply.most_bytes = 0
        if not supply.is_sharded:
            supply.release_own()

    def unmetered(self) -> int:
        return self.ring.supply.most_bytes

    def new_meter(self) -> Meter:
        return AllocatorPeak(0) if self._has_statistics else ByteMeter().start()

    # For the calls

    @property
    def offloads(self) -> bool:
        return ledger.current is None or ledger.current.is_offloaded

    def tiled(self, layer: Layer, function: Function) -> Function:
        tiling = self._tilings[layer]
        tiling.spared = 0
        return tiling.around(layer.module, function) if ledger.current is None or ledger.current.is_tiled else function

    def keep_while_room(self, layer: Layer, segment: Segment, hidden: torch.Tensor, offloaded: int) -> None:
        if (current := ledger.current) is not None:
            current.offloaded += offloaded
            current.spared_by_tiles = max(current.spared_by_tiles, self._tilings[layer].spared)
        weights = [flat.whole for flat in self.ring.store.units[layer.number].flats]
        others = bytes_by_storage([weights, [] if offloaded else hidden])
        saved = bytes_by_storage(segment.saved_tensors())
        ledger.keep(segment, sum(size for key, size in saved.items() if key not in others))

    @contextmanager
    def around_call(self, inputs: Inputs, context: tuple[bool, bool]) -> Iterator[None]:
        """Collective. ``context`` says whether gradients are on, and whether the model is in training mode."""
        ledger.end_pass_if_over()
        current = ledger.begin_call(self._figures(size_of_inputs(inputs), context), self)
        current.unfinished += 1
        try:
            yield
            current.unfinished -= 1
        finally:
            ledger.end_pass_if_over()
        if not context[0]:
            self._check_evaluation()

    def note_stack(self, stack: Stack, hidden_bytes: int, moves_weights: bool) -> None:
        """The model's own arguments may not show how large a call is."""
        if ledger.current is not None:
            ledger.reserved = max(ledger.reserved, self._sizes.in_transit * moves_weights)
            ledger.begin_call(Demand({(self.ring.name, stack.number): hidden_bytes}), self)

    def has_room_for_visits(self) -> bool:
        current = ledger.current
        return current is not None and current.meter is None and ledger.room >= self._sizes.in_transit

    def expect_backward(self, call: Call) -> None:
        if ledger.current is not None:
            ledger.current.waiting.add(call)
            ledger.current.unfinished += 1

    def after_backward(self, call: Call) -> None:
        if ledger.current is not None and call in ledger.current.waiting:
            ledger.current.waiting.remove(call)
            ledger.current.unfinished -= 1
        ledger.end_pass_if_over()

    # Verdicts

    def before_update(self) -> None:
        """Collective over the job. Refusing here, with all of a step's passes seen, gives a figure that will do."""
        ledger.end_pass()
        in_update = 0 if self.residence.has_state_on_host else self._sizes.in_update
        peak = max(self._take_worst(), ledger.held() + in_update)
        if self._world.max(peak > self.usable / USABLE)[0] and not self._relocates(peak):
            advice = "smaller micro-batches; more stages; a fused optimizer; fewer trainable weights, as with LoRA"
            self.check(self._least_budget(peak), "", f"What would help: {advice}. No weight has changed.", share=0)

    def check(self, peak: float, where: str, advice: str, share: float = 1.0) -> None:
        """Collective over the job. Raises on every rank if one's ``peak`` exceeds that ``share`` of its budget."""
        grid = self.ring.grid
        peaks = self._world.max(*(math.ceil(peak) * (stage == grid.stage) for stage in range(grid.stages)))
        if any(peak > budget * share for peak, budget in zip(peaks, self.budgets, strict=True)):
            raise BudgetError(f"{report.refusal_of_peaks(peaks, self.budgets, where)} {advice}")

    def exchange(self, figures: tuple) -> list[tuple]:
        """Collective over the ring: every rank's figures. Owners also free the caches that callers have dropped."""
        self.ring.conductor.release_caches()
        return self.ring.conductor.waves.exchange(figures)

    def _peak_at(self, where: Residence, peak: float) -> float:
        """From a peak that was found with the model where it is now."""

        def resident(at: Residence) -> float:
            return self._sizes.at_rest(at.level, at.has_state_on_host) + self._sizes.state * (not at.has_state_on_host)

        return peak + resident(where) - resident(self.residence)

    def _residences(self) -> list[Residence]:
        if not residence.has_host(self._device):
            return [self.residence]
        moves_state = self._optimizer is not None and self.can_move_state
        return [Residence(level, moves_state and level >= Level.STATE) for level in Level]

    def _relocates(self, peak: float) -> bool:
        """Collective. Takes the first of the last resorts under which every rank fits, if there is one."""
        further = [where for where in self._residences() if where.level > self.residence.level]
        too_much = self._world.max(*(self._peak_at(where, peak) > self.usable for where in further))
        for where in (where for where, is_too_much in zip(further, too_much, strict=True) if not is_too_much):
            self._relocate(where)
            self.residence = where
            ledger.forget()
            return True
        return False

    def _least_budget(self, peak: float) -> float:
        """The lowest peak among those places that ``initialize`` would choose for a budget of that size."""
        least = functools.partial(residence.least_level, self._sizes)
        peaks = {where: self._peak_at(where, peak) for where in self._residences()}
        if len(peaks) == 1:
            return peak
        fitting = (size for where, size in peaks.items() if least(size).level >= where.level and size > self.usable)
        return min(fitting, default=peak)

    def _take_worst(self) -> float:
        worst, ledger.worst = ledger.worst, 0
        return worst

    def _figures(self, own: Size, mode: tuple[bool, bool]) -> Demand:
        """Collective over the ring. This rank's own batch decides the head's memory, and all batches the layers'."""
        ring, figures = self.ring, Demand()
        sizes = [Size(*size) for size in self.exchange(tuple(own))]
        trained = sum(weight.requires_grad for weight in ring.model.parameters())
        context = ring.name, mode, trained, bytes_on(self._device, ring.gradients.tensors()) > 0
        figures[context] = 1
        figures[context, "cache"] = bytes_on(self._device, list(ring.conductor.parts.tools.keeper.tensors.values()))
        for name in Size._fields[:-1]:
            figures[context, name, "own", own.kind] = getattr(own, name)
            figures[context, name, "all"] = sum(getattr(size, name) for size in sizes)
            for size in sizes:
                figures[context, name, size.kind] = max(figures[context, name, size.kind], getattr(size, name))
        return figures

    def _check_evaluation(self) -> None:
        """During training, as for a reference model, the verdict is left to the step."""
        is_training = any(account.is_training for account in ledger.accounts)
        advice = "What would help: smaller or shorter batches, as with per_device_eval_batch_size."
        self.check(0 if is_training else self._take_worst(), " in this evaluation", advice)
