"""The pipeline engine. It wires a plan, the data and the executor to DeepSpeed's engine."""

import functools
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.distributed as dist

from zero_ext import comm
from zero_ext.config import PipelineSettings, parse_section
from zero_ext.errors import ZeroExtError, warn
from zero_ext.pipe import interleaving, support
from zero_ext.pipe.base_engine import OpenDualPipeVEngine, OpenEngine, survey_experts
from zero_ext.pipe.data import Feed, is_spent
from zero_ext.pipe.module import placement_of
from zero_ext.pipe.plan import schedules
from zero_ext.pipe.plan.schedules import B, F, I, Pass, W
from zero_ext.pipe.plan.simulator import proven_program
from zero_ext.pipe.runtime import failure
from zero_ext.pipe.runtime.executor import Executor, Wiring
from zero_ext.pipe.runtime.recompute import checkpoint_any, checkpoint_once
from zero_ext.pipe.runtime.results import Announcement, Notice, Tally, mean_over
from zero_ext.pipe.runtime.transport import Transport

Verify = Callable[[list[int]], None]  # checks that these ranks run this plugin, before any collective of its own

_engine_numbers = itertools.count()


class PipelineEngine(OpenEngine):
    """DeepSpeed's pipeline engine on another executor. ``initialize`` builds it."""

    def __init__(
        self, *args: Any, settings: PipelineSettings | None = None, verify: Verify | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._settings = settings or parse_section(self.config.get("zero_ext", {})).pipeline
        self.schedule_name = support.schedule_for(self.module, self._settings)
        self.module.is_driven = True
        self._placement = placement_of(self.module)
        self._my_stages = self._placement.stages_of(self.stage_id)
        self._splits = not self.zero_optimization_partition_weights()
        self._step_data: Any = None
        self._fatal_error: str | None = None
        self._number = next(_engine_numbers)
        self._dropped_step = False
        if verify:
            verify(list(range(dist.get_world_size())))
        self._connect()
        if self._settings.overlap:
            # Every replica goes by the first, since ranks that share a stage must run it in one order.
            nodes, first = comm.nodes_of_ranks(self._side), self.grid.topology().get_axis_comm_lists("pipe")[0]
            self._placement = self._placement.across([nodes[rank] for rank in first])
        self._program(self.micro_batches, training=True)

    def _connect(self) -> None:
        """Open the channels between ranks. Collective over all of them."""
        grid, self._side = self.grid, comm.channel("pipeline")
        ranks, group = list(grid.pp_group), grid.get_pipe_parallel_group()
        # NCCL wants every rank of a group in the group's first operation.
        dist.all_reduce(torch.zeros(1, device=self.device), group=group)
        passes = self._collective_passes()
        mates = None
        if passes and self.num_stages < dist.get_world_size():
            stages = [grid.topology().get_axis_list("pipe", stage) for stage in range(self.num_stages)]
            mates = failure.Ballot(self._side.split(stages), 1)
        self._wiring = Wiring(
            placement=self._placement,
            rank=self.stage_id,
            device=self.device,
            transport=Transport(ranks, group, self._side, self.device, self._settings.overlap),
            slices=grid.get_slice_parallel_group() if self.is_model_parallel else None,
            shares_activations=self.is_pipe_partitioned,
            shares_gradients=self.is_grad_partitioned,
            collective_passes=passes,
            mates=mates,
        )
        self._ballot = failure.Ballot(self._side, 3)
        loss_rank = ranks[self._placement.rank_of(self._placement.stages - 1)]
        self._announcement = Announcement(loss_rank, ranks, group, self._side, self.device)

    def _collective_passes(self) -> frozenset[Pass]:
        spread_experts = max(survey_experts(self.module)[0], default=1) > 1
        if self.is_model_parallel or spread_experts or self.zero_optimization_partition_weights():
            return frozenset((F, B, I, W))
        return frozenset((B, I, W) if self.zero_optimization_partition_gradients() else ())

    def train_batch(self, data_iter: Any = None, *, data: Any = None) -> torch.Tensor:
        """Train on one batch and return its mean loss, an fp32 scalar on every rank.

        The data is an iterator, a callable, a ``WholeBatch`` or a ``SplitFetch``. Only an iterator is
        kept, for later calls that pass no data.
        """
        data = _one_of(data_iter, data)
        if self.optimizer is None:
            raise ZeroExtError("train_batch needs an optimizer. Pass one to initialize, or name one in the config.")
        if hasattr(data, "__next__"):
            self.set_dataiterator(data)
        self._step_data = self.data_iterator if data is None else data
        try:
            with self._guarded(training=True):
                return super().train_batch()
        finally:
            self._step_data = None
            if is_spent(self.data_iterator):
                self.data_iterator = iter(())

    def run_step(self) -> None:
        tally = Tally(self.micro_batches)
        notice = self._run(self._step_data, tally, self.micro_batches, training=True, loss_fn=self.module.loss_fn)
        self.take_step()
        own = tally.value, tally.additional
        results = [own, mean_over(self.grid.get_data_parallel_group(), own, self.device)] if notice.layout else []
        (self.dp_group_loss, _), (self.agg_train_loss, additional) = self._announcement.share(results, 2, notice)
        self.agg_additional_losses = OrderedDict(additional) if additional else None

    def eval_batch(
        self,
        data_iter: Any = None,
        return_logits: bool | str = False,
        compute_loss: bool = True,
        reduce_output: str | None = "avg",
        bcast_loss: bool = True,
        num_micro_batches: int | None = None,
        *,
        data: Any = None,
    ) -> Any:
        """Evaluate one batch, from the same kinds of data as :meth:`train_batch`.

        ``return_logits=True`` adds all micro-batches' outputs, joined along dimension 0 where their
        shapes allow, and ``"list"`` keeps them apart. Ranks other than the loss stage's get None.
        """
        count = self.micro_batches if num_micro_batches is None else num_micro_batches
        if not isinstance(count, int) or count < 1:
            raise ValueError(f"num_micro_batches must be a whole number, 1 or more, and is {count!r}.")
        if reduce_output is not None and str(reduce_output).lower() != "avg":
            raise ValueError(f"reduce_output must be 'avg' or None, and is {reduce_output!r}.")
        data, tally = _one_of(data_iter, data), Tally(count, reduce_output is not None, return_logits)
        shared = compute_loss and (bcast_loss or self.monitor.enabled)
        self.module.eval()
        with self._guarded(training=False), torch.no_grad():
            loss_fn = self.module.loss_fn if compute_loss else None
            notice = self._run(data, tally, count, training=False, loss_fn=loss_fn, shared=shared)
            result = tally.value
            if reduce_output is not None:
                result = mean_over(self.grid.get_data_parallel_group(), result, self.device)
            if shared:
                result = self._announcement.share([(result, None)], 1, notice)[0][0]
        self.end_evaluation(result if compute_loss else None)
        return (result, tally.logits) if return_logits else result

    def set_train_batch_size(self, train_batch_size: int) -> None:
        count, rest = divmod(train_batch_size, self.train_micro_batch_size_per_gpu() * self.dp_world_size)
        if not rest:
            schedules.check_fit(self.schedule_name, self._placement, count)
        super().set_train_batch_size(train_batch_size)

    def _program(self, count: int, training: bool) -> Any:
        name = self.schedule_name if training else schedules.EVALUATION
        return proven_program(name, self._placement, count, self.stage_id, self._settings.overlap, self._splits)

    def _run(self, data: Any, tally: Tally, count: int, training: bool, loss_fn: Any, shared: bool = True) -> Notice:
        """Run the micro-batches and agree on the outcome."""
        holds = {half for half, stage in enumerate((0, self._placement.stages - 1)) if stage in self._my_stages}
        feed = Feed(data, count, holds, self.batch_fn, self.device)
        executor = Executor(self, self._wiring, feed, tally, training, loss_fn)
        with self.stage_scope():
            executor.run(self._program(count, training))
        layout = None
        if 1 in holds and not executor.dropped:
            try:
                tally.close()
                layout = Announcement.layout_of((tally.value, tally.additional)) if shared else None
            except Exception as error:
                executor.fail(error)
        votes = self._announcement.votes_for(layout, tally.value)
        urgency, room, bits = self._ballot.highest(failure.urgency(executor.failure), *votes)
        if not urgency:
            return Notice(layout, room, bits)
        feed.skip_rest()
        if feed.ran_out and data is self.data_iterator:
            self.data_iterator = iter(())
        errors = [failure.error_for_this_rank(urgency, executor.failure, self._side)]
        executor.failure = None
        self.forget_step(training)
        self._dropped_step = True
        raise errors.pop()  # a name for it in this frame would make a cycle through its traceback

    @contextmanager
    def _guarded(self, training: bool) -> Iterator[None]:
        """An error that the ranks did not agree on may have left some of them inside a collective."""
        if self._fatal_error:
            raise ZeroExtError(f"This engine cannot run after the error that it met earlier: {self._fatal_error}")
        if training and not torch.is_grad_enabled():
            raise RuntimeError("train_batch() requires gradients enabled. Use eval_batch() instead.")
        self._dropped_step = False
        try:
            yield
        except BaseException as error:
            if not self._dropped_step:
                self._fatal_error = repr(error)
                if isinstance(error, Exception):
                    failure.end_job_unless_all_stop(error, f"zero_ext/stopped/{self._number}")
            raise

    def run_stage(self, stage: int, inputs: Any) -> Any:
        return self.call_module(self._my_stages.index(stage), inputs, self._checkpoint_function)

    def backward_pass(self, stage: int) -> AbstractContextManager[None]:
        return self.module_backward(self._my_stages.index(stage))

    def _checkpoint_function(self) -> Any:
        checkpoint = self.module.activation_checkpoint_func
        splits = self._splits and self.schedule_name not in ("1f1b", "interleaved")
        if splits and interleaving.only_recomputes(checkpoint):
            return functools.partial(checkpoint_any, checkpoint_once, False)
        if self.zero_optimization_partition_weights() and not interleaving.is_reentrant(checkpoint):
            warn("use_reentrant false does not work under ZeRO-3, so the layers are checkpointed reentrantly.")
            checkpoint = interleaving.reentrant_twin(checkpoint)
        trains = any(p.requires_grad for layer in self.module.children() for p in layer.parameters())
        return functools.partial(checkpoint_any, checkpoint, trains and interleaving.is_reentrant(checkpoint))


class DualPipeVEngine(PipelineEngine, OpenDualPipeVEngine):
    """The engine for a ``DualPipeVModule``. It is also an instance of DeepSpeed's ``DualPipeVEngine``."""


def _one_of(data_iter: Any, data: Any) -> Any:
    if data_iter is not None and data is not None:
        raise TypeError("data and data_iter are two names for one argument. Pass one of them.")
    return data if data_iter is None else data_iter
