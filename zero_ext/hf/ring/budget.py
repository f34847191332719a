"""Keeps ``memory_budget`` under the ring, where nobody knows in advance which calls the script will make.

A *pass* lasts from a call of a model until no backward pass is outstanding, and takes in the calls of all rings in the
process. A pass unlike any before is metered with every layer recomputed, in tiles, and with its input in host memory.
In the others, an owner uses the room that such a pass left: first for the inputs, then to run layers whole, and then to
keep their activations, of which it drops the oldest when there is too little. Each rank decides alone.
"""

import functools
import json
import math
import sys
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from zero_ext.budget.allocator import AllocatorPeak, has_statistics
from zero_ext.budget.meter import ByteMeter
from zero_ext.budget.offload import Offload
from zero_ext.budget.planner import report
from zero_ext.budget.planner.search import USABLE
from zero_ext.budget.planner.sizes import Size
from zero_ext.budget.planner.state import footprint
from zero_ext.budget.recompute import Segment, recompute
from zero_ext.budget.tiling import PEAK_OVER_SAVED
from zero_ext.errors import ConfigError
from zero_ext.hf.pieces import base_of
from zero_ext.patching import Patches
from zero_ext.pipe.budget import setting
from zero_ext.pipe.budget.batches import size_of_inputs
from zero_ext.pipe.runtime.stage import Stage
from zero_ext.tensors import bytes_by_storage

if TYPE_CHECKING:
    from zero_ext.hf.ring.calls import Ring

_STRETCH = 1.1  # a pass that is this much larger than a metered one is metered itself
_REMEMBERED_PASSES = 128
_TRL_BUDGET_PER_COLUMN = 16 * 4096 * 4  # so that a tile of 4,096 rows in fp32 takes a sixteenth of the budget

Demand = Counter[Any]  # the figures of a pass's calls. Its memory does not fall when one of them grows.


class _Need(NamedTuple):
    """Of a pass in which every layer is recomputed."""

    rise: float
    for_inputs: float  # on top of that, to keep the layers' inputs on the device
    for_whole_layers: float  # and to do without tiles


_UNKNOWN = _Need(math.inf, 0, 0)


class _Pass:
    """Bytes above ``start`` are counted as if every layer were recomputed."""

    def __init__(self, start: int) -> None:
        self.start, self.demand, self.calls = start, Demand(), 0
        self.rise = 0.0  # as foreseen, up to the call from which it is metered
        self.is_tiled = self.is_offloaded = True
        self.spared_by_tiles = self.offloaded = 0.0
        self.meter: ByteMeter | AllocatorPeak | None = None
        self.waiting: weakref.WeakSet[Any] = weakref.WeakSet()  # the calls whose backward pass can still come
        self.unfinished = 0  # also those that have failed, or whose graphs the script has let go


class _Ledger:
    """One for the process, since a policy and its reference model share the device."""

    def __init__(self) -> None:
        self.budgets: weakref.WeakSet[RingBudget] = weakref.WeakSet()
        self.current: _Pass | None = None
        self.worst = 0.0  # the highest metered peak that no vote has heard of yet
        self._room = 0.0
        self._kept: deque[tuple[weakref.ref[Segment], int]] = deque()
        self._rises: deque[tuple[Demand, _Need]] = deque(maxlen=_REMEMBERED_PASSES)

    def in_use(self) -> list["RingBudget"]:
        return [budget for budget in self.budgets if not budget.core.is_destroyed]

    def held(self) -> int:
        return sum(budget.held() for budget in self.in_use())

    def begin_call(self, figures: Demand, budget: "RingBudget") -> _Pass:
        self.end_pass_if_over()
        current = self.current = self.current or _Pass(self.held())
        current.demand.update({(current.calls, key): figure for key, figure in figures.items()})
        current.calls += 1
        if current.meter is None:
            need = min(filter(None, (_bound(current.demand, *known) for known in self._rises)), default=_UNKNOWN)
            room, rise = budget.usable - current.start, need.rise
            current.is_offloaded = rise + need.for_inputs > room
            rise += need.for_inputs * (not current.is_offloaded)
            current.is_tiled = rise + need.for_whole_layers > room
            rise += need.for_whole_layers * (not current.is_tiled)
            self.set_room(room - rise)
            if self._room >= 0:
                current.rise = rise
            else:
                current.meter = budget.new_meter()
        return current

    def end_pass_if_over(self) -> None:
        if self.current is not None and not self.current.waiting:
            self.end_pass()

    def end_pass(self) -> None:
        ended, self.current = self.current, None
        if ended is None or ended.meter is None:
            return
        if isinstance(ended.meter, ByteMeter):
            ended.meter.stop()
        self.worst = max(self.worst, ended.start + ended.meter.peak)  # what was only foreseen is no ground to refuse
        if not ended.unfinished:
            need = _Need(ended.rise + ended.meter.peak, ended.offloaded, ended.spared_by_tiles * PEAK_OVER_SAVED)
            self._rises.append((ended.demand, need))

    def keep(self, segment: Segment, size: int) -> None:
        self._kept.append((weakref.ref(segment), size))
        self.set_room(self._room)

    def set_room(self, room: float) -> None:
        """The last layers stay, since the backward pass frees them before it recomputes any."""
        self._room, self._kept = room, deque(entry for entry in self._kept if entry[0]() is not None)
        excess = sum(size for _, size in self._kept) - room
        while self._kept and excess > 0:
            reference, size = self._kept.popleft()
            excess -= size
            if (segment := reference()) is not None:
                segment.forget_saved()


def _bound(demand: Demand, metered: Demand, need: _Need) -> _Need | None:
    """Memory grows at most with the square of a size."""
    growth = max(figure / metered[key] if metered[key] else math.inf for key, figure in demand.items() if figure)
    return _Need(*(figure * max(growth, 1) ** 2 for figure in need)) if growth <= _STRETCH else None


ledger = _Ledger()


def _kept_while_room(layer: torch.nn.Module, function: Callable[..., Any], *inputs: Any) -> Any:
    """A layer that cannot run twice keeps its activations anyway."""

    def marks() -> list[tuple[int, int]]:
        return [(id(tensor), tensor._version) for tensor in (*inputs, *layer.buffers())]

    before, segment = marks(), Segment(function, inputs, {})
    result = segment.run(*inputs)
    if marks() == before and not result.reads_store:  # which may have changed by the backward pass
        resident = [weight for weight in layer.parameters() if not hasattr(weight, "ds_id")]
        on_device = inputs[1:] if ledger.current and ledger.current.is_offloaded and not inputs[0].is_cpu else inputs
        saved, others = bytes_by_storage(segment.saved_tensors()), bytes_by_storage([resident, on_device])
        ledger.keep(segment, sum(size for key, size in saved.items() if key not in others))
    return result


class RingBudget:
    """One ring's part. ``usable`` is the bytes that this rank plans to use."""

    def __init__(self, ring: "Ring", model: Any) -> None:
        core = self.core = ring.core
        self._ring, self._model = ring, model
        self._budgets = setting.budgets_of(core.settings, core.num_stages)
        self.usable = self._budgets[core.stage_id] * USABLE
        self._has_statistics, self._is_in_call = has_statistics(core.device), False
        self._state = self._update = 0.0
        kept_whole = setting.limit_weights_kept_whole(core)
        if core.basic_optimizer is not None:
            weights, training = setting.state_of(core)
            planned = footprint(weights, training._replace(kept_whole=kept_whole), core.reduce_mode)
            self._state, self._update = planned.resident - weights.at_rest, planned.at_step
        if not ledger.in_use():  # what destroyed engines have left is not held against this one
            ledger.end_pass()
            ledger.worst = 0
        ledger.budgets.add(self)

    def attach(self, patches: Patches) -> None:
        for module in {base_of(self._model), *(stack.caller for stack in self._ring.stacks)}:
            patches.wrap(module, "forward", self._around_call)
        # TRL's trainers compute log-probabilities in tiles of a fixed size, with several temporaries of each.
        trl, columns = sys.modules.get("trl.trainer.utils"), int(min(self._budgets) / _TRL_BUDGET_PER_COLUMN)
        if getattr(trl, "_CHUNKED_LOGPROB_CHUNK_SIZE", 0) > (columns := max(columns // 1024, 1) * 1024):
            patches.set(trl, "_CHUNKED_LOGPROB_CHUNK_SIZE", columns)

    def held(self) -> int:
        """Between passes, with the optimizer's state even before the first step has made it."""
        core, model = self.core, self._model
        others = [*model.parameters(), *model.buffers(), core.stashed_gradients(), self._ring.store.tensors()]
        is_to_come = not getattr(core.basic_optimizer, "state", None)
        return setting.resident_bytes(core, others) + int(self._state) * is_to_come

    def new_meter(self) -> ByteMeter | AllocatorPeak:
        return AllocatorPeak(0) if self._has_statistics else ByteMeter().start()

    def run_layer(self, stage: Stage, offload: Offload, function: Callable[..., Any], *inputs: Any) -> Any:
        current, moved, stage.tiling.spared = ledger.current or _Pass(0), offload.moved_bytes, 0
        function = stage.tiling.around(stage.model, function) if current.is_tiled else function
        with offload.around_layer() if current.is_offloaded and self.core.device.type != "cpu" else nullcontext():
            run = recompute if stage.recomputes(stage.index) else functools.partial(_kept_while_room, stage.model)
            result = run(function, *inputs)
        current.offloaded += offload.moved_bytes - moved
        current.spared_by_tiles = max(current.spared_by_tiles, stage.tiling.spared)
        return result

    def expect_backward(self, call: Any) -> None:
        if ledger.current is not None:
            ledger.current.waiting.add(call)
            ledger.current.unfinished += 1

    def after_backward(self, call: Any) -> None:
        if ledger.current is not None and call in ledger.current.waiting:
            ledger.current.waiting.remove(call)
            ledger.current.unfinished -= 1

    def before_update(self) -> None:
        """Collective over the job. Refusing here, with all of a step's passes seen, gives a figure that will do."""
        ledger.end_pass()
        gradients = setting.bytes_on(self.core.device, self.core.stashed_gradients())
        copied = max((parameter.nbytes for _, parameter in self.core.module.outer.own.values()), default=0)
        ledger.worst = max(ledger.worst, ledger.held() + max(self._update - gradients, copied))
        advice = "smaller micro-batches; more stages; a fused optimizer; fewer trainable weights, as with LoRA"
        try:
            self.check(self._take_worst(), "", f"What would help: {advice}. No weight has changed.")
        except ConfigError:
            self.core.drop_gradients()
            raise

    def check(self, peak: float, where: str, advice: str, share: float = 1.0) -> None:
        """Collective over the job. Raises on every rank if one's ``peak`` exceeds that ``share`` of its budget."""
        ranks = range(self.core.num_stages)
        peaks = self._ring.world.max(*(math.ceil(peak) * (rank == self.core.stage_id) for rank in ranks))
        if any(peak > budget * share for peak, budget in zip(peaks, self._budgets, strict=True)):
            raise ConfigError(f"{report.refusal_of_peaks(peaks, self._budgets, where)} {advice}")

    def exchange(self, figures: Any) -> list[Any]:
        """Collective over the ring: every rank's figures. Owners also free the caches that callers have dropped."""
        store, rank = self._ring.store, self.core.stage_id
        released = {owner: store.take_released(owner) for owner in list(store.released)}
        heard = list(map(json.loads, self.core.wiring.pipeline.all_gather(json.dumps([figures, released]).encode())))
        store.release([number for _, by_owner in heard for number in by_owner.get(str(rank), ())])
        return [theirs for theirs, _ in heard]

    def _take_worst(self) -> float:
        worst, ledger.worst = ledger.worst, 0
        return worst

    def _around_call(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_call or self._ring.generation is not None:
            return stock(*args, **kwargs)
        with self.core.clock.unless_training():
            with self._one_call({**dict(enumerate(args)), **kwargs}):
                result = stock(*args, **kwargs)
            if not torch.is_grad_enabled():
                self._check_evaluation()
        return result

    @contextmanager
    def _one_call(self, inputs: dict[Any, Any]) -> Iterator[None]:
        self._ring.agree(f"a call {self._ring.mode()}")
        current, self._is_in_call = ledger.begin_call(self._figures(size_of_inputs(inputs)), self), True
        current.unfinished += 1
        try:
            yield
            current.unfinished -= 1
        finally:
            self._is_in_call = False
            ledger.end_pass_if_over()

    def _figures(self, own: Size) -> Demand:
        """Collective over the ring. This rank's own batch decides the head's memory, and all batches the layers'."""
        core, figures, sizes = self.core, Demand(), [Size(*size) for size in self.exchange(own)]
        trained = sum(weight.requires_grad for weight in self._model.parameters())
        context = self._ring.name, self._ring.mode(), trained, bool(core.stashed_gradients())
        figures[context], figures[context, "cache"] = 1, setting.bytes_on(core.device, self._ring.store.tensors())
        for name in Size._fields[:-1]:
            figures[context, name, "own", own.kind] = getattr(own, name)
            figures[context, name, "all"] = sum(getattr(size, name) for size in sizes)
            for size in sizes:
                figures[context, name, size.kind] = max(figures[context, name, size.kind], getattr(size, name))
        return figures

    def _check_evaluation(self) -> None:
        """During training, as for a reference model, the verdict is left to the step."""
        self._ring.agree("the end of a call")
        trains = any(other.core.basic_optimizer is not None and other._model.training for other in ledger.in_use())
        advice = "What would help: smaller or shorter batches, as with per_device_eval_batch_size."
        self.check(0 if trains else self._take_worst(), " in this evaluation", advice)
