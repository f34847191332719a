"""The pipeline engine. It wires a plan, the data and the executor to DeepSpeed's engine."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.activation_checkpointing import checkpointing
from deepspeed.runtime.torch_autocast import autocast_if_enabled

from zero_ext import comm
from zero_ext.budget import saved_tensors
from zero_ext.budget.randomness import StepSeeds
from zero_ext.budget.snapshot import leaving_no_trace
from zero_ext.config.settings import PipelineSettings, parse_section
from zero_ext.errors import ZeroExtError
from zero_ext.frozen import FrozenParameters
from zero_ext.patching import overridden
from zero_ext.pipe import customisations, reporting, stock, support
from zero_ext.pipe.budget.keeper import MemoryBudget
from zero_ext.pipe.checkpoint.methods import CheckpointMethods
from zero_ext.pipe.data import DeviceLoader, Feed, Part, is_spent
from zero_ext.pipe.experts import survey_experts
from zero_ext.pipe.layer_list import pipelined
from zero_ext.pipe.loss import Objective
from zero_ext.pipe.optim import norm
from zero_ext.pipe.optim.gradients import WholeGradients, tied_across_ranks
from zero_ext.pipe.optim.sharded_gradients import MicroBatchReduction, StepReduction
from zero_ext.pipe.optim.sharded_state import ShardedState
from zero_ext.pipe.optim.tied_hooks import TiedHookCheck
from zero_ext.pipe.protocol import Pipelined
from zero_ext.pipe.runtime import results, split
from zero_ext.pipe.runtime.clock import Activity
from zero_ext.pipe.runtime.consensus import Consensus, StepRequest
from zero_ext.pipe.runtime.executor import Executor, Step
from zero_ext.pipe.runtime.interrupts import DeferredInterrupt
from zero_ext.pipe.runtime.results import LossAccumulator, Means
from zero_ext.pipe.runtime.stage import Stage
from zero_ext.pipe.runtime.wiring import connect
from zero_ext.plan import schedules
from zero_ext.plan.program import PlanOptions
from zero_ext.plan.routes import RoutedProgram, routed_program

Verify = Callable[[list[int]], None]  # checks that these ranks run this plugin, before any collective of its own
Summarise = Callable[[Means, Means], Any]  # takes the means of this replica, and those of all replicas


class PipelineEngine(CheckpointMethods, stock.WithAnyZeroStage):
    """DeepSpeed's pipeline engine on another executor. ``initialize`` builds it."""

    budget: MemoryBudget | None = None  # chooses the schedule and the recomputed layers under pipeline.memory_budget
    is_destroyed = False
    data_iterator: Any

    def __init__(
        self, *args: Any, settings: PipelineSettings | None = None, verify: Verify | None = None, **kwargs: Any
    ) -> None:
        stock.construct(self, *args, **kwargs)
        stock.remove_idle_forward_hooks(self)
        self._settings = settings or parse_section(self.config.get("zero_ext", {})).pipeline
        self._frozen = FrozenParameters(self)
        self._tied_hooks = TiedHookCheck()
        self._customisations = customisations.Watch()
        self.measures_gradient_norm = bool(self.monitor.enabled)  # even where no clipping needs it
        placement = self.pipelined.placement
        self.stages: list[Stage] = self.pipelined.build_stages()
        norm.count_untied_parameters(self.module)
        sharded = self.zero_optimization_partition_gradients()
        self._sharded = ShardedState(self, self.stages) if sharded else None
        self._loader = DeviceLoader(self.device)
        if verify:
            verify(list(range(dist.get_world_size())))
        self._wiring = connect(self, placement, self._settings.overlap)
        self.clock = self._wiring.clock
        independent = not (survey_experts(self.module)[0] or self.zero_optimization_partition_weights())
        self._consensus = Consensus(self.clock, self.grid.data_parallel_id, independent)
        self.set_schedule(support.schedule_for(placement, self._settings), self._settings.reduce)
        self._customisations.check(self)

    @property
    def pipelined(self) -> Pipelined:
        return pipelined(self.module)

    def set_schedule(self, name: str, reduce: str | None = None) -> None:
        """Between steps, on every rank: change to another schedule for this placement, or to another ``reduce``."""
        schedules.check_fit(name, self._wiring.placement, self.micro_batches)
        self.reduce_mode = support.reduce_mode(
            name, int(self.zero_optimization_stage()), reduce or self._settings.reduce
        )
        self.schedule_name = name
        self._program(name, self.micro_batches)

    def set_train_batch_size(self, train_batch_size: int) -> None:
        num_micro_batches, rest = divmod(train_batch_size, self.train_micro_batch_size_per_gpu() * self.dp_world_size)
        if not rest:
            schedules.check_fit(self.schedule_name, self._wiring.placement, num_micro_batches)
        super().set_train_batch_size(train_batch_size)

    def train_batch(
        self,
        data_iter: Any = None,
        *,
        data: Any = None,
        num_micro_batches: int | None = None,
        objective: Objective | None = None,
    ) -> torch.Tensor:
        """Train on one batch and return its mean loss, an fp32 scalar on every rank.

        The data is an iterator, a callable, a ``WholeBatch`` or a ``SplitFetch``. Only an iterator is
        kept, for later calls that pass no data. ``num_micro_batches`` is for a step of another length
        than ``gradient_accumulation_steps``, such as an epoch's last. ``objective(model, batch)`` gives a split
        model's ``(loss, metrics)`` in place of its own loss.
        """
        if data_iter is not None and data is not None:
            raise TypeError("data and data_iter are two names for one argument. Pass one of them.")
        data = data if data_iter is None else data_iter
        if hasattr(data, "__next__"):
            self.set_dataiterator(data)
        num_micro_batches = self.micro_batches if num_micro_batches is None else num_micro_batches
        objective = self.pipelined.objective(objective, computes_loss=True)
        try:
            with self._one_step() as interrupt:
                request = StepRequest("train_batch", num_micro_batches, f"{self.schedule_name}, {self.reduce_mode}")
                self._consensus.before_passes(request, self._check_can_train)
                self._train(self.data_iterator if data is None else data, num_micro_batches, objective, interrupt)
        finally:
            if is_spent(self.data_iterator):
                self.data_iterator = iter(())
        return self.agg_train_loss

    def eval_batch(
        self,
        data_iter: Any = None,
        return_logits: bool | str = False,
        compute_loss: bool = True,
        reduce_output: str | None = "avg",
        bcast_loss: bool = True,
        num_micro_batches: int | None = None,
        *,
        objective: Objective | None = None,
    ) -> Any:
        """Evaluate one batch, from the same kinds of data as :meth:`train_batch`.

        ``return_logits=True`` adds all micro-batches' outputs, joined along dimension 0 where their
        shapes allow, and ``"list"`` keeps them apart. Ranks other than the loss stage's get None.
        """
        num_micro_batches = self.micro_batches if num_micro_batches is None else num_micro_batches
        if reduce_output is not None and str(reduce_output).lower() != "avg":
            raise ValueError(f"reduce_output must be 'avg' or None, and is {reduce_output!r}.")
        average = reduce_output is not None
        shared = bool(compute_loss and (bcast_loss or self.monitor.enabled))
        objective = self.pipelined.objective(objective, compute_loss)
        self.module.eval()
        with self.evaluating(), self._one_step() as interrupt, torch.no_grad():
            self._consensus.before_passes(
                StepRequest("eval_batch", num_micro_batches, None, "avg" if average else None, shared)
            )
            losses = LossAccumulator(
                num_micro_batches, computes_loss=compute_loss, average=average, keep_logits=return_logits
            )
            step = self._step(
                False, self._feed(data_iter, num_micro_batches, self.batch_fn), objective, losses, interrupt
            )
            result, logits = self._run(step, lambda own, mean: mean.loss(), shares=shared)
        checkpointing.reset()
        reporting.after_evaluation(self, result if compute_loss else None)
        return (result, logits) if return_logits else result

    def evaluating(self) -> AbstractContextManager[None]:
        """Collective. What happens within the block must fit the memory budget, if there is one."""
        return nullcontext() if self.budget is None or self.is_destroyed else self.budget.evaluating(self)

    def rehearse(self, inputs: Any, labels: Any, objective: Objective | None) -> None:
        """Collective. Run one micro-batch forward with autograd on, for the stages' probes."""
        feed = self._feed(lambda: inputs if self.pipelined.takes_whole_batch else (inputs, labels), 1, None)
        with leaving_no_trace(self.stages[0].model), torch.enable_grad():
            step = self._step(False, feed, objective, LossAccumulator(1, average=False), DeferredInterrupt())
            self._run(step, lambda own, mean: None, shares=False)

    def clip_fp32_gradients(self) -> Any:
        return (customisations.clipping() or norm.clip_unwrapped)(self)

    def destroy(self) -> None:
        """Also breaks the engine's references to itself, so that ``del`` frees it without the collector."""
        if self.is_destroyed:  # its parameters may belong to another engine by now
            return
        self.is_destroyed = True
        super().destroy()
        stock.break_cycles(self)
        if (sharded := vars(self).get("_sharded")) is not None:
            sharded.close()

    def _check_can_train(self) -> None:
        if self.optimizer is None:
            raise ZeroExtError("train_batch needs an optimizer. Pass one to initialize, or name one in the config.")
        if not torch.is_grad_enabled():
            raise RuntimeError("train_batch() requires gradients enabled. Use eval_batch() instead.")
        if problem := self._frozen.problem():
            raise ZeroExtError(problem)
        self._customisations.check(self)

    def _train(
        self, data: Any, num_micro_batches: int, objective: Objective | None, interrupt: DeferredInterrupt
    ) -> None:
        self.module.train()
        self.timers("train_batch").start()
        feed = self._feed(data, num_micro_batches, self.batch_fn)
        if self.budget is not None:
            try:
                self.budget.before_step(self, feed, num_micro_batches, objective)
            except comm.CommError:
                raise
            except ZeroExtError as refusal:  # which it raises on every rank
                self._consensus.raise_on_all([refusal])
        losses = LossAccumulator(
            num_micro_batches,
            additional_losses=self.module.get_additional_losses,
            typical_count=self._typical_count if stock.computes_in_fp16(self) else None,
        )
        step = self._step(True, feed, objective, losses, interrupt)
        with nullcontext(lambda: None) if self.budget is None else self.budget.checking(self) as after_passes:
            with self._tied_hooks.watching(weight for weight, _ in tied_across_ranks(self)):
                (own, mean, additional, factor), _ = self._run(step, functools.partial(self._summary, losses), True)
            after_passes()

            self.clock.begin(Activity.REDUCTION, self.stages[0].index, None)
            self.agg_train_loss = mean.to(self.device)
            self.dp_group_loss = self.agg_train_loss.clone() if own is None else own.to(self.device)
            self.agg_additional_losses = OrderedDict(additional) if additional else None
            factor = step.gradients.finish(factor)
            self.clock.begin(Activity.OPTIMIZER, self.stages[0].index, None)
            self.global_samples += (num_micro_batches - self.micro_batches) * self.micro_batch_size * self.dp_world_size
            with norm.whole_model_norm(self, factor), step.gradients.around_update():
                customisations.optimizer_step(self)
        self.timers("train_batch").stop()

        self.clock.begin(Activity.WAIT, self.stages[0].index, None)
        errors = self._consensus.after_update(interrupt)
        self.clock.end_step(keep=True)
        reporting.after_training(self)
        if errors:
            self._consensus.raise_on_all(errors)

    def _summary(self, losses: LossAccumulator, own: Means, mean: Means) -> tuple[Any, ...]:
        """This replica's loss, all replicas' losses, and the factor that a ``LossSum``'s gradients still lack."""
        factor = 1.0 if mean.targets is None else 1 / (losses.scale * (mean.targets.item() or 1))
        return own.loss() if self.is_data_parallel else None, mean.loss(), mean.additional, factor

    def _typical_count(self, count: float) -> float:
        """Of the largest first micro-batch on any replica. One without targets gives way to the batch size."""
        return self._wiring.stage_peers.max(int(count))[0] or self.micro_batch_size * 1024

    def _program(self, name: str, num_micro_batches: int) -> RoutedProgram:
        gathers = self.zero_optimization_partition_weights()
        once = self._sharded is not None and self.reduce_mode == "step"
        options = PlanOptions(self._settings.overlap, split_backward=once or not gathers, gather_once=once)
        return routed_program(name, self._wiring.placement, num_micro_batches, self.stage_id, options)

    def _feed(self, data: Any, num_micro_batches: int, batch_fn: Any) -> Feed:
        ends = {Part.INPUTS: 0, Part.LABELS: self._wiring.placement.stages - 1}
        wanted = {part for part, stage in ends.items() if stage in self._wiring.stages}
        return Feed(data, num_micro_batches, wanted, batch_fn, self._loader, not self.pipelined.takes_whole_batch)

    def _step(
        self,
        training: bool,
        feed: Feed,
        objective: Objective | None,
        losses: LossAccumulator,
        interrupt: DeferredInterrupt,
    ) -> Step:
        gradients = WholeGradients(self)
        if self._sharded is not None:
            kind = StepReduction if self.reduce_mode == "step" else MicroBatchReduction
            gradients = kind(self, self._sharded, training)
        call_stage = functools.partial(self._call_stage, self.pipelined, training)
        # Replicas whose layers communicate must take the same path through them, so they draw alike if seeded alike.
        draw_alike = self._wiring.pass_peers is self._wiring.stage_peers
        seeds = StepSeeds(self.device, 0 if draw_alike else self.grid.data_parallel_id)
        return Step(training, feed, objective, losses, gradients, interrupt, seeds, call_stage)

    def _call_stage(
        self, module: Pipelined, training: bool, stage: Stage, forward: Callable[[Any], Any], inputs: Any
    ) -> Any:
        """Through the module, for its hooks, but not through ``DeepSpeedEngine.forward``, which scales gradients."""
        if training and self.budget is not None:
            self.budget.before_forward(stage, inputs)
        if stage.probe is not None:
            forward = functools.partial(stage.probe.run_pass, forward)
        with autocast_if_enabled(self):
            return module.call(forward, inputs)

    def _run(self, step: Step, summarise: Summarise, shares: bool) -> tuple[Any, Any]:
        """Run the micro-batches and agree on the outcome. Returns the summary, and the logits.

        Both arise on the loss stage's rank. With ``shares``, the rest of its pipeline gets the summary too.
        """
        wiring = self._wiring
        executor, has_loss = Executor(wiring, step), wiring.placement.stages - 1 in wiring.stages
        name = self.schedule_name if step.training else schedules.EVALUATION
        releases_weights = self.zero_optimization_partition_weights() and self.reduce_mode != "step"
        with saved_tensors.unpacked_once(), nullcontext() if releases_weights else split.plain_linear():
            executor.run(self._program(name, step.losses.num_micro_batches))
        self._loader.finish()
        own, logits, digest = None, None, 0
        try:
            if not executor.dropped:
                if step.training:
                    step.gradients.check()
                if has_loss:
                    own, logits = step.losses.close()
                    digest = own.layout_digest() if shares else 0
                if step.interrupt.is_pending:
                    raise KeyboardInterrupt
        except (Exception, KeyboardInterrupt) as error:
            executor.fail(error)

        # Before the vote, since the loss stage usually has the time while earlier stages finish their passes.
        self.clock.begin(Activity.WAIT, self.stages[0].index, None)
        mean = own
        if has_loss and step.losses.averages and self.is_data_parallel:
            mean = self._mean_over_replicas(executor, own, digest)
        summary = summarise(own, mean) if own and mean and not executor.dropped else None
        if shares:
            summary = wiring.share(summary)
        if not (errors := self._consensus.after_passes(executor.failure, step.seeds)):
            return summary, logits

        del own, mean, summary, logits
        executor.failure = None
        step.feed.skip_rest()
        if step.feed.ran_out and step.feed.data is self.data_iterator:
            self.data_iterator = iter(())
        if step.training:
            step.gradients.drop()
        self._consensus.raise_on_all(errors)

    def _mean_over_replicas(self, executor: Executor, own: Means | None, digest: int) -> Means | None:
        """None if the step has failed on a replica."""
        dropped, highest, lowest = self._wiring.stage_peers.max(int(executor.dropped), digest, -digest)
        if not dropped and highest + lowest:
            self.clock.begin_loss()
            executor.fail(ZeroExtError(results.UNLIKE_LOSSES))
        if dropped or executor.dropped:
            return None
        return results.mean_over(self.grid.get_data_parallel_group(), own, self.device)

    @contextmanager
    def _one_step(self) -> Iterator[DeferredInterrupt]:
        if self.is_destroyed:
            raise ZeroExtError("This engine has been destroyed, or its model has been given to a newer engine.")
        try:
            with self._consensus.step() as interrupt:
                yield interrupt
        except BaseException:
            stock.stop_timers(self)
            raise


class DualPipeVEngine(PipelineEngine, stock.DualPipeVEngine):
    """The engine for a V-shaped placement. It is also an instance of DeepSpeed's ``DualPipeVEngine``."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # The constructor's trial transfers take the last rank for the last stage. Afterwards it is rank 0.
        with overridden(self, is_last_stage=functools.partial(stock.PipelineEngine.is_last_stage, self)):
            self._active_phase = None
            super().__init__(*args, **kwargs)
