"""The engine that a script gets under the ring. To the script it is data-parallel, with the config's ZeRO stage."""

import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from deepspeed.runtime.fp16.loss_scaler import CreateLossScaler, LossScalerBase
from deepspeed.runtime.torch_autocast import autocast_if_enabled
from torch import nn

from zero_ext import comm
from zero_ext.checkpoint import save
from zero_ext.config.settings import PipelineSettings
from zero_ext.errors import ZeroExtError
from zero_ext.patching import overridden
from zero_ext.pipe.runtime.clock import Activity
from zero_ext.pipe.runtime.interrupts import DeferredInterrupt
from zero_ext.plan.schedules import RING
from zero_ext.ring import build, residence
from zero_ext.ring.accessors import Accessors
from zero_ext.ring.budget import RingBudget
from zero_ext.ring.calls.rounds import State
from zero_ext.ring.gathering import Gathers
from zero_ext.ring.library import Library
from zero_ext.ring.residence import Residence
from zero_ext.ring.ring import Ring
from zero_ext.ring.saving import SavingEngine
from zero_ext.ring.scaling import Scaling
from zero_ext.ring.summary import Summary
from zero_ext.ring.update import algorithms
from zero_ext.ring.update.optimizer import NoOptimizer, RingOptimizer, Rules
from zero_ext.ring.weights import host_outer
from zero_ext.ring.weights.store import Store

_AUTOCAST_SCALE = {"init_scale": 2**16, "scale_window": 2000, "min_scale": 1, "delayed_shift": 1}  # torch's GradScaler

_engines: "weakref.WeakKeyDictionary[Ring, weakref.ref[RingEngine]]" = weakref.WeakKeyDictionary()
_rings: "weakref.WeakSet[Ring]" = weakref.WeakSet()


def ring_of(model: nn.Module) -> Ring | None:
    """The ring that stores this model's weights, or some of them."""
    weights = list(model.parameters())
    return next((ring for ring in _rings if not ring.is_dissolved and any(map(ring.store.slot_of, weights))), None)


class RingEngine(SavingEngine):
    schedule_name = RING

    def __init__(self, *, settings: PipelineSettings, library: Library, **arguments: Any) -> None:
        self.settings = settings
        self.is_destroyed = False
        self.budget: RingBudget | None = None
        self._library = library
        self._model_parameters = [arguments.get("model_parameters")]
        super().__init__(**arguments)
        self.torch_autocast_z0_gradscaler = None
        self._finish_building()

    # Building. DeepSpeed's constructor calls the first five.

    def _configure_distributed_model(self, model: nn.Module) -> None:
        """The optimizer comes first, since its weights and its kind decide how the model is stored."""
        self._set_client_model(model)
        self.zenflow = False  # DeepSpeed sets it only later, and reads it to build the config's optimizer
        self.basic_optimizer = self._users_optimizer(model)
        take_over = functools.partial(_take_over, model)
        self._built = build.build(model, self.basic_optimizer, self.settings, self._config, self._library, take_over)
        self.ring = self._built.ring
        with overridden(self, _broadcast_model=lambda: None):
            super()._configure_distributed_model(model)

    def _configure_optimizer(self, client_optimizer: Any, model_parameters: Any) -> None:
        ring, stage = self.ring, int(self.zero_optimization_stage())
        rules = Rules(stage, self.gradient_clipping(), self._loss_scaler(), self.zero_force_ds_cpu_optimizer())
        is_on_host = self._built.residence.has_state_on_host
        assert self.basic_optimizer is not None
        self.optimizer = RingOptimizer(self.module, self.basic_optimizer, ring.store, ring.gradients, rules, is_on_host)

    def _configure_zero_optimizer(self, optimizer: None) -> NoOptimizer:
        return NoOptimizer(self.module)

    def _configure_bf16_optimizer(self, optimizer: None) -> NoOptimizer:
        return NoOptimizer(self.module)

    def _configure_checkpointing(self) -> None:
        """Every rank writes a file of its own, as under ZeRO-3."""
        with overridden(self, zero_optimization_partition_weights=lambda: True):
            super()._configure_checkpointing()
        save.finish_at_exit(self.checkpoint_engine)

    def _users_optimizer(self, model: nn.Module) -> torch.optim.Optimizer | None:
        given, parameters = self.client_optimizer, self._model_parameters.pop()
        if given is None and not self.optimizer_name():
            return None
        parameters = list(model.parameters() if parameters is None else parameters)
        if given is None:
            optimizer = self._configure_basic_optimizer(parameters)
        else:
            optimizer = given if hasattr(given, "param_groups") else given(parameters)
        optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
        self._check_for_duplicates(optimizer)
        self._do_optimizer_sanity_check(optimizer)
        return optimizer

    def _loss_scaler(self) -> LossScalerBase:
        if self.torch_autocast_enabled() and self.torch_autocast_dtype() == torch.float16:
            scaler = CreateLossScaler(torch.float16, 0, True, {**self.dynamic_loss_scale_args(), **_AUTOCAST_SCALE})
            scaler.raise_error_at_min_scale = False
            return scaler
        dtype = self.get_data_types()[0]
        return CreateLossScaler(dtype, self.loss_scale(), self.dynamic_loss_scale(), self.dynamic_loss_scale_args())

    def _finish_building(self) -> None:
        ring, built, stage = self.ring, self._built, int(self.zero_optimization_stage())
        optimizer = self._ring_optimizer
        masters = optimizer.masters if optimizer else None
        self.gathers = ring.attachments["gathers"] = Gathers(ring, stage == 3)
        self.gathers.masters = masters
        self._accessors = ring.attachments["accessors"] = Accessors(ring, masters, optimizer, stage == 3)
        self._accessors.attach()
        self._scaling = Scaling(ring.conductor, 1 / dist.get_world_size() if self._averages else 1.0)
        self._scaling.micro_batches = self.gradient_accumulation_steps()
        self._summary = Summary(ring, built.job)
        self._residence = built.residence
        self._frozen = [weight for weight in self.module.parameters() if not weight.requires_grad]
        ring.gradients.on_gradient = self._scaling.factor
        ring.conductor.on_dropped_gradients = _weakly(self._begin_accumulation_again)
        host_outer.attach(ring.model, ring.store, ring.patches)
        if self.settings.memory_budget is not None:
            relocate = _weakly(self._relocate)
            self.budget = RingBudget(ring, built.budgets, built.sizes, built.residence, optimizer, relocate)
            self.budget.can_move_state = optimizer is not None and algorithms.runs_on_host(optimizer.optimizer)
            ring.conductor.budget = ring.conductor.waves.budget = self.budget
        if optimizer is not None and stage < 2:  # there, the gradients lie in ``grad`` until the step
            ring.patches.wrap(self.module, "zero_grad", functools.partial(_and_discard, ring))
        if optimizer is not None and stage == 0:
            ring.patches.wrap(optimizer.optimizer, "zero_grad", functools.partial(_and_discard, ring))
        _rings.add(ring)
        _engines[ring] = weakref.ref(self)

    @property
    def _ring_optimizer(self) -> RingOptimizer | None:
        return self.optimizer if isinstance(self.optimizer, RingOptimizer) else None

    @property
    def _averages(self) -> bool:
        return bool(self.gradient_average)

    # Training

    def forward(self, *inputs: object, **kwargs: object) -> object:
        self._check_alive()
        given = dict(enumerate(inputs)) | kwargs
        with nullcontext() if self.ring.runs_alone else self.ring.conductor.forward(given), autocast_if_enabled(self):
            return self.module(*inputs, **kwargs)

    def train(self, mode: bool = True) -> "RingEngine":
        super().train(mode)
        return self

    def eval(self) -> "RingEngine":
        super().eval()
        return self

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """For a script that calls ``backward`` on the result itself."""
        self._scaling.was_scaled = True
        return loss * self._trainer().loss_scale

    def backward(self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> torch.Tensor:
        loss_scale, conductor = self._trainer().loss_scale, self.ring.conductor
        loss = loss / self.gradient_accumulation_steps() if scale_wrt_gas else loss
        if conductor.state is not State.IDLE:  # as in a training_step, whose own end serves the other ranks
            with self._scaling.by_engine():
                (loss * loss_scale).backward(retain_graph=retain_graph)
            return loss
        with DeferredInterrupt(), self._timed(self.engine_timers.backward_timers), self._scaling.by_engine():
            conductor.begin_backward(ends_by_itself=False)
            try:
                (loss if loss_scale == 1 else loss.float() * loss_scale).backward(retain_graph=retain_graph)
            except BaseException as error:
                conductor.end_backward(error)
                raise
            conductor.end_backward()
        if hasattr(self, "_unmanaged_backward_count") and not self.config.get("managed_gradient_accumulation", True):
            self._unmanaged_backward_count += 1
        if self.monitor.enabled:
            self.losses = loss.detach().float() + (0 if self.losses is None else self.losses)  # type: ignore[has-type]
        return loss

    def step(self, lr_kwargs: object = None) -> None:
        self._trainer()
        with DeferredInterrupt():
            super().step(lr_kwargs)

    def _take_model_step(self, lr_kwargs: object, *args: object, **kwargs: object) -> None:
        ring, conductor = self.ring, self.ring.conductor
        try:
            with conductor.between_calls("engine.step"):
                self._check_can_update()
                conductor.agree()
                ring.gradients.settle_all()
                if self.budget is not None:
                    self._keep_budget(self.budget)
                self.gathers.before_update()
                ring.supply.before_update()
                conductor.release_caches()
                ring.clock.begin(Activity.OPTIMIZER)
                with save.pending_save_first(self):
                    super()._take_model_step(lr_kwargs, *args, **kwargs)
                self._summary.before_step_ends()
                ring.clock.end_step()
        except BaseException:
            self._running_engine_step = False
            raise
        conductor.after_step()
        self._scaling.after_step()
        self._summary.after_step(self.gradient_accumulation_steps(), self._residence)

    def set_train_batch_size(self, train_batch_size: int) -> None:
        super().set_train_batch_size(train_batch_size)
        self._scaling.micro_batches = self.gradient_accumulation_steps()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """From ZeRO-2 on, it leaves what has been accumulated, as DeepSpeed's does."""
        self.module.zero_grad()

    def no_sync(self) -> AbstractContextManager[None]:
        """The step sums whatever has not been summed by then."""
        return nullcontext()

    coalesce_grad_reduction = no_sync

    def allreduce_gradients(self, *args: object, **kwargs: object) -> None:
        """The step does that."""

    def clip_fp32_gradients(self) -> None:
        """The optimizer does that."""

    def offload_states(
        self, include: Collection[object] | None = None, device: Any = "cpu", *args: object, **kwargs: object
    ) -> None:
        if getattr(device, "value", device) == "nvme":
            raise ValueError("The ring cannot offload its states to NVMe.")
        if getattr(device, "value", device) != "none":
            self.ring.release_memory()
            self._trainer().offload_states(include)

    def reload_states(self, non_blocking: bool = False) -> None:
        self.ring.release_memory()
        self._trainer().reload_states()

    def empty_partition_cache(self) -> None:
        self.ring.release_memory()

    def compile(self, *args: object, **kwargs: object) -> NoReturn:
        raise ZeroExtError("torch.compile does not work under the ring schedule. Switch it off.")

    def train_batch(self, *args: object, **kwargs: object) -> NoReturn:
        raise ZeroExtError(
            "Under the ring schedule, call the engine as you call a model, and then engine.backward and engine.step. "
            "For train_batch and eval_batch, set zero_ext.pipeline.schedule to another one, such as 1f1b."
        )

    eval_batch = train_batch

    def destroy(self) -> None:
        """The model keeps its weights where they are. It can still be read and saved, or given to another engine."""
        if self.is_destroyed or "ring" not in vars(self):
            return
        self.is_destroyed = True
        with save.pending_save_first(self):
            if "gathers" in vars(self):
                self.gathers.masters = None
                self.ring.attachments.pop("accessors")
            if self.budget is not None:
                self.budget.close()
            self.ring.conductor.budget = self.ring.conductor.waves.budget = None
            self.ring.patches_of_engine.undo()
            self.ring.gradients.drop()
            super().destroy()

    def __del__(self) -> None:
        """Ranks collect garbage at different times, and the model may still be called."""

    # What the plugin's other parts ask

    def held_tensors(self) -> dict[str, Sequence[object]]:
        optimizer = self._ring_optimizer
        state = [list(optimizer.masters.shares.values()), optimizer.state] if optimizer else []
        tensors: dict[str, Sequence[object]] = {**self.ring.tensors(), "optimizer_state": state}
        del tensors["buffers"]
        return tensors

    def stage_rows(self) -> list[dict[str, object]]:
        return [self._summary.row()]

    # The rest

    def _forward_prologue(self, *args: object, **kwargs: object) -> object:
        """Under ZeRO-3, DeepSpeed would make every module gather its weights."""
        with overridden(self, zero_optimization_partition_weights=lambda: False):
            return super()._forward_prologue(*args, **kwargs)

    def _forward_epilogue(self) -> None:
        with overridden(self, zero_optimization_partition_weights=lambda: False):
            super()._forward_epilogue()

    @contextmanager
    def _timed(self, timers: list[str]) -> Iterator[None]:
        self._start_timers(timers)
        try:
            yield
        finally:
            self._stop_timers(timers)

    def _trainer(self) -> RingOptimizer:
        self._check_alive()
        self.ring.check_attached()
        if (optimizer := self._ring_optimizer) is None:
            raise ZeroExtError("This engine has no optimizer. Pass one to initialize, or name one in the config.")
        return optimizer

    def _check_can_update(self) -> None:
        optimizer = self._trainer()
        optimizer.check_can_step()
        self.gathers.check_none_open("take an optimizer step")
        if optimizer.dynamic_loss_scale and self._scaling.lacks_loss_scale:
            self._scaling.after_step()
            raise ZeroExtError("With loss scaling, call engine.backward(loss) or engine.scale(loss).backward().")
        for weight in self._frozen:
            if weight.requires_grad and weight.grad is not None:
                raise ZeroExtError(
                    f"{self.param_names[weight]} was frozen at initialize and unfrozen later, so it would never be "
                    "updated. No weight has changed. Freeze it again, or give the model to initialize again with a "
                    "new optimizer."
                )

    def _keep_budget(self, budget: RingBudget) -> None:
        try:
            budget.before_update()
        except ZeroExtError:
            self.ring.conductor.drop_gradients()
            raise

    def _begin_accumulation_again(self) -> None:
        self.micro_steps -= self.micro_steps % self.gradient_accumulation_steps()
        self._scaling.after_step()

    def _relocate(self, where: Residence) -> None:
        """Collective, between the last backward pass and the update."""
        ring, optimizer = self.ring, self._trainer()
        residence.check_host_memory(self._built.sizes, where, comm.world("moving the model to host memory"))
        ring.release_memory()
        for unit in ring.store.units:
            for flat in unit.flats:
                ring.store.move(flat, where.is_on_host(flat, unit.nbytes, is_layer=unit.owner is not None))
        host_outer.attach(ring.model, ring.store, ring.patches)
        if where.has_state_on_host:
            optimizer.move_to_host()
        optimizer.masters.move_weights(optimizer.masters.device)
        self._residence = where


def _take_over(model: nn.Module) -> Store | None:
    if (ring := ring_of(model)) is None:
        return None
    if ring in _engines and (engine := _engines.pop(ring)()) is not None:
        engine.destroy()
    ring.store.adopt()
    ring.detach()
    comm.world("building the ring").max()
    return ring.store


def _and_discard(ring: Ring, stock: Callable[..., None], /, *args: object, **kwargs: object) -> None:
    stock(*args, **kwargs)
    ring.gradients.drop()


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    """The model keeps the ring, which must not keep the engine and its optimizer."""
    reference = weakref.WeakMethod(method)

    def call(*args: object) -> None:
        if (alive := reference()) is not None:
            alive(*args)

    return call
