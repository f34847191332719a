"""One step's gathers and reductions under ZeRO-2 and ZeRO-3.

Gradients collect in a stash, and are handed to ZeRO in *rounds* whose order all replicas share. A weight
that is tied across stages is sharded differently on each, so it is summed whole and has the last round.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.graph import get_gradient_edge

from zero_ext import comm
from zero_ext.engine_view import StockPipelineEngine
from zero_ext.errors import ZeroExtError
from zero_ext.pipe.optim.gradients import WholeGradients, backward_pass, tied_across_ranks
from zero_ext.pipe.optim.sharded_state import USE_STEP, ShardedState
from zero_ext.pipe.optim.sharded_weights import persistent_gathered_together
from zero_ext.pipe.optim.units import Sweep
from zero_ext.pipe.runtime.backward import StageGraph, WeightPass
from zero_ext.pipe.runtime.clock import profiler_range
from zero_ext.pipe.runtime.stage import Stage, Unit
from zero_ext.plan.schedules import Action, F, I


class StepReduction(WholeGradients):
    """The plan's actions gather each stage once and reduce it once. No pass holds a collective."""

    def __init__(self, engine: StockPipelineEngine, state: ShardedState, training: bool) -> None:
        super().__init__(engine)
        self._state, self._weights, self._training = state, state.weights, training
        self._replicas = engine.grid.dp_group

    def whole_step(self) -> AbstractContextManager[None]:
        return self._weights.in_charge() if self._weights else nullcontext()

    def backward(self, run: Callable[[float], None], scale: float) -> None:
        run(scale)

    def around_update(self) -> AbstractContextManager[None]:
        # Under autocast, a coalesced gather would round the weights.
        is_exact = self._weights and not self._engine.torch_autocast_enabled()
        return persistent_gathered_together(self._engine.optimizer) if is_exact else nullcontext()

    def gather(self, stage: int) -> None:
        root, units = self._state.units(stage)
        for unit, following in zip([root, *units], [*units, []], strict=True):
            self._gather(unit, following)

    def reduce(self, stage: int) -> None:
        root, units = self._state.units(stage)
        with self._round() if self._training else nullcontext():
            for unit in (*reversed(units), root):
                if self._weights:
                    self._weights.release(p for p in unit if p not in self._state.reduced_last)
                if self._training:
                    self._hand_over_own(unit)

    def check(self) -> None:
        if stray := self._state.stash.sums.keys() - map(id, self._state.reduced_last):
            name = next(name for name, p in self._engine.module.named_parameters() if id(p) in stray)
            raise ZeroExtError(f"Another stage of this rank uses {name}. Declare that with a TiedLayerSpec.")

    def finish(self, factor: float) -> float:
        engine, stash = self._engine, self._state.stash
        for weight, group in tied_across_ranks(engine):
            if weight in self._state.group_of:
                stash.sums[id(weight)] = total = stash.pop(weight, engine.device).to(stash.dtype)
                dist.all_reduce(total, group=group)
        engine._force_grad_boundary = True
        with self._round():
            for parameter in self._state.reduced_last:
                self._hand_over(parameter)
        engine._force_grad_boundary = False
        return factor

    def drop(self) -> None:
        engine, optimizer = self._engine, self._engine.optimizer
        self._state.stash.sums.clear()
        if self._weights:
            optimizer.zero_grad()
            optimizer._partition_all_parameters()
        else:
            super().drop()
            optimizer.micro_step_id = -1
            optimizer._release_preflattened_grad_buffers()
            for table in (optimizer.averaged_gradients, optimizer.all_grad_tensors):
                table.update(dict.fromkeys(table))
            for kind in ("accumulated", "partition_only", "unpublished"):
                setattr(optimizer, f"_offload_{kind}_param_ids", set())
        if engine.zero_cpu_offload():
            optimizer.reset_cpu_buffers()

    def _gather(self, unit: Unit, following: Unit) -> None:
        if self._weights:
            with comm.slow_wait("the gather of a stage's weights", self._replicas):
                self._weights.gather(unit)
                self._weights.prefetch(following)

    def _reducing(self) -> AbstractContextManager[object]:
        return comm.slow_wait("the reduction of a stage's gradients", self._replicas)

    @contextmanager
    def _round(self) -> Iterator[None]:
        engine = self._engine
        with backward_pass(engine):
            if not self._weights:  # a round may have no parameter, which would do this
                engine.optimizer.setup_buckets()
            yield
            with self._reducing():
                engine.allreduce_gradients()
        self._state.stash.with_zero.clear()

    def _hand_over_own(self, unit: Unit) -> None:
        with self._reducing():
            for parameter in reversed(unit):
                if parameter not in self._state.reduced_last:
                    self._hand_over(parameter)

    @torch.no_grad()
    def _hand_over(self, parameter: Any) -> None:
        if (group := self._state.group_of.get(parameter)) is None:
            return
        gradient = self._state.stash.pop(parameter, self._engine.device).to(parameter.dtype)
        self._state.stash.with_zero.add(id(parameter))
        if self._weights:
            parameter.grad = torch.empty_like(parameter) if parameter.shape != gradient.shape else gradient
            parameter.grad.data = gradient  # assignment checks the shape, and a sharded parameter is empty
            self._engine.optimizer.reduce_ready_partitions_and_remove_grads(parameter)
        else:
            parameter.grad = gradient
            self._engine.optimizer.process_gradients(parameter, group)


class MicroBatchReduction(StepReduction):
    """Every pass gathers unit by unit, and every backward pass reduces so. Only shards outlive a pass."""

    def __init__(self, engine: StockPipelineEngine, state: ShardedState, training: bool) -> None:
        super().__init__(engine, state, training)
        self._sweep: Sweep | None = None
        self._last_entered: dict[tuple[int, int], int] = {}

    @property
    def is_broken(self) -> bool:
        return self._sweep is not None and self._sweep.is_broken

    def around_pass(self, action: Action, stage: Stage, graph: StageGraph) -> AbstractContextManager[None]:
        """The collectives of a pass. They take place even if the pass fails or is skipped."""
        if action.kind is F:
            return self._forward(action, stage, graph)
        # What an input pass finds stays in the stash, for the round of the next weight pass.
        return nullcontext() if action.kind is I else self._backward(action)

    @contextmanager
    def _forward(self, action: Action, stage: Stage, graph: StageGraph) -> Iterator[None]:
        enter = functools.partial(self._enter, action)
        sweep = self._sweep = Sweep(*self._state.units(stage.index), enter, self._release)

        def enter_unit(position: int) -> None:
            if position < sweep.position:
                raise ZeroExtError(f"Stage {stage.index} runs its layers out of their order. {USE_STEP}")
            if position > sweep.position and torch.is_grad_enabled():
                graph.mark(functools.partial(self._reached, sweep.position, graph.weight_pass), self._engine.device)
                self._last_entered[action[1:]] = position
            sweep.advance(position)

        idle, stage.before_unit = stage.before_unit, enter_unit
        try:
            yield
        finally:
            stage.before_unit = idle
        sweep.finish()
        self._sweep = None

    @contextmanager
    def _backward(self, action: Action) -> Iterator[None]:
        root, units = self._state.units(action.stage)
        last_entered = self._last_entered.pop(action[1:], -1)
        if action.stage == 0 and not any(p.requires_grad for unit in (root, *units) for p in unit):
            yield
            return
        enter, leave = functools.partial(self._enter, action), functools.partial(self._leave, action)
        with self._round():
            self._sweep = Sweep(root, units[::-1], enter, leave)
            self._back_to(last_entered)
            yield
            self._sweep.finish()
        self._sweep = None

    def _reached(self, position: int, weight_pass: WeightPass) -> None:
        if self._sweep is None:
            weight_pass.append(functools.partial(self._back_to, position))
        else:
            self._sweep.advance(self._sweep.end - 1 - position, must_stay=self._awaits_gradient)

    def _back_to(self, position: int) -> None:
        assert self._sweep is not None
        self._sweep.advance(self._sweep.end - 1 - position)

    def _awaits_gradient(self, unit: Unit) -> bool:
        """An earlier layer may use a weight of this unit unannounced. With nothing to gather, the round can wait."""
        if self._weights:
            return False
        idle = (p for p in unit if p.requires_grad and id(p) not in self._state.stash.sums)
        return any(torch._C._will_engine_execute_node(get_gradient_edge(parameter).node) for parameter in idle)

    def _enter(self, action: Action, unit: Unit, following: Unit) -> None:
        if self._weights:
            with profiler_range("gather", action.stage, action.micro_batch):
                self._gather(unit, following)

    def _leave(self, action: Action, unit: Unit) -> None:
        self._release(unit)
        with profiler_range("reduction", action.stage, action.micro_batch):
            self._hand_over_own(unit)

    def _release(self, unit: Unit) -> None:
        if self._weights:
            self._weights.release(parameter for parameter in unit if parameter not in self._state.resident)
