"""The engine that a script gets under the ring. To the script, every rank is data-parallel and holds the model."""

import functools
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.torch_autocast import autocast_if_enabled

from zero_ext import comm
from zero_ext.checkpoint.scheduler import loaded_groups
from zero_ext.errors import CheckpointError, ZeroExtError
from zero_ext.hf import experts
from zero_ext.hf.pieces import base_of, within
from zero_ext.hf.ring import generation
from zero_ext.hf.ring.budget import ledger
from zero_ext.hf.ring.calls import Ring
from zero_ext.hf.ring.core import RingCore
from zero_ext.patching import patches_of
from zero_ext.pipe.chunked_loss.head import ChunkedHead
from zero_ext.pipe.optim.gradients import WholeGradients
from zero_ext.pipe.runtime.interrupts import DeferredInterrupt


class RingEngine(deepspeed.DeepSpeedEngine):
    """A front with no state but the count of micro-batches. What it does not define is ``core``'s."""

    def __init__(self, core: RingCore, config: Mapping[str, Any]) -> None:
        torch.nn.Module.__init__(self)
        model, layout, size = core.module.model, core.module.layout, dist.get_world_size()
        self._modules["module"], base = model, base_of(within(model))
        head = base.get_output_embeddings()
        vars(self).update(  # type: ignore[attr-defined]
            core=core,
            ring=Ring(core, model, layout.stacks, layout.owners),
            config=config,
            mpu=None,
            dp_world_size=size,
            seq_dp_world_size=size,
            mp_world_size=1,
            data_parallel_group=dist.group.WORLD,
            pipeline_parallelism=False,
            training_dataloader=None,
            _head=head and ChunkedHead.of(head),
            _boundary=None,
            _backward_kinds=set(),
        )
        patches = patches_of(core)
        self.ring.attach(patches)
        experts.adapt(model, patches)
        if self._head:
            patches.wrap(base, "forward", functools.partial(_with_lazy_logits, self._head))
        if base.can_generate():
            patches.wrap(base, "generate", functools.partial(generation.generate, self.ring, base))

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        self._check_alive()
        if self.fp16_auto_cast():
            inputs, kwargs = self._cast_inputs_half(inputs), self._cast_inputs_half(kwargs)
        with autocast_if_enabled(self):
            return self.module(*inputs, **kwargs)

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """For a script that calls ``backward`` on the result itself."""
        self._backward_kinds.add("scaled")
        return WholeGradients(self.core).scaled(loss)

    def backward(self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> torch.Tensor:
        self._check_can_train()
        ring, waves = self.ring, self.ring.backward_waves
        loss = loss / self.gradient_accumulation_steps() if scale_wrt_gas else loss
        try:
            with DeferredInterrupt():
                WholeGradients(self.core).scaled(loss).backward(retain_graph=retain_graph)
        except Exception as error:
            if ring.wave is not None and not isinstance(error, comm.CommError):
                ring.end_wave(error)
            raise
        finally:
            ring.backward_waves = min(ring.backward_waves, waves)
        self._backward_kinds.add("engine")
        ledger.end_pass_if_over()
        if self.monitor.enabled:
            self.core.losses = loss.detach().float() + (0 if self.core.losses is None else self.core.losses)
        return loss

    def step(self, lr_kwargs: Any = None) -> None:
        self._check_can_train()
        core = self.core
        core._step_applied = False
        ledger.end_pass_if_over()
        if self.is_gradient_accumulation_boundary():
            with DeferredInterrupt():
                self.ring.agree("engine.step")
                with comm.Failures(self.ring.world, "engine.step").together():
                    core.check_can_update()
                    factor = self._factor()
                if self.ring.budget is not None:
                    self.ring.budget.before_update()
                if self._head:
                    self._head.make_whole()  # logits that the script still holds are those of the old weights
                if core.losses is not None and core.global_rank == 0:
                    self.monitor.write_events([("Train/Samples/train_loss", core.losses.item(), core.global_samples)])
                core.update(factor, lr_kwargs)
        core.micro_steps += 1

    def is_gradient_accumulation_boundary(self) -> bool:
        if self._boundary is not None:
            return self._boundary
        return not self.config.get("managed_gradient_accumulation", True) or (
            (self.core.micro_steps + 1) % self.gradient_accumulation_steps() == 0
        )

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        self._boundary = is_boundary

    def gradient_accumulation_steps(self) -> int:
        return self.core.micro_batches // self.core.num_stages

    def get_batch_info(self) -> tuple[int, int, int]:
        return self.train_batch_size(), self.train_micro_batch_size_per_gpu(), self.gradient_accumulation_steps()

    def set_train_batch_size(self, train_batch_size: int) -> None:
        if train_batch_size % (self.train_micro_batch_size_per_gpu() * self.dp_world_size):
            raise ValueError("The train batch size must be a multiple of the micro-batch size times the ranks.")
        self.core.set_train_batch_size(train_batch_size)

    def no_sync(self) -> Any:
        """Ranks exchange no gradients before the step anyway."""
        return nullcontext()

    def train(self, mode: bool = True) -> "RingEngine":
        self.training = mode
        self.core.train(mode)
        return self

    def eval(self) -> "RingEngine":
        return self.train(False)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.module.zero_grad()

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        if self.load_universal_checkpoint():
            raise CheckpointError("A ring loads any layout's own checkpoint. Remove checkpoint.load_universal.")
        self.core.check_not_lending("load a checkpoint")
        if self._head:
            self._head.make_whole()
        result = self.core.load_checkpoint(*args, **kwargs)
        loaded_groups[self] = loaded_groups.get(self.core, [])
        self.core.publish_outer_weights()
        return result

    def compile(self, *args: Any, **kwargs: Any) -> None:
        raise ZeroExtError("torch.compile does not work under the ring schedule. Switch it off.")

    deepspeed_io = deepspeed.DeepSpeedEngine.deepspeed_io  # which so deals the data to all ranks

    def __getattr__(self, name: str) -> Any:
        if name == "module":
            return self._modules[name]
        if name == "core" or name.startswith("__"):
            raise AttributeError(name)
        try:
            return object.__getattribute__(self.core, name)
        except AttributeError:
            return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self) and name in vars(self.core):
            setattr(self.core, name, value)
        else:
            super().__setattr__(name, value)

    def __del__(self) -> None:
        """The model may outlive this front, and still be called."""

    def _factor(self) -> float:
        """A backward pass that did not go through ``backward`` has not been divided by the number of micro-batches."""
        kinds, direct, self.ring.backward_waves = set(self._backward_kinds), self.ring.backward_waves, 0
        self._backward_kinds.clear()
        if direct and "engine" in kinds:
            raise ZeroExtError("One step has both engine.backward(loss) and loss.backward(). Use one of the two.")
        if direct and "scaled" not in kinds and self._scales_the_loss():
            raise ZeroExtError("With loss scaling, call engine.backward(loss) or engine.scale(loss).backward().")
        return 1 / self.gradient_accumulation_steps() if direct else 1.0

    def _scales_the_loss(self) -> bool:
        return bool(WholeGradients(self.core).scaled(torch.ones((), device=self.device, requires_grad=True) * 1) != 1)

    def _check_alive(self) -> None:
        if self.core.is_destroyed:
            raise ZeroExtError("This engine has been destroyed, or its model has been given to a newer engine.")

    def _check_can_train(self) -> None:
        self._check_alive()
        if self.core.basic_optimizer is None:
            raise ZeroExtError("This engine has no optimizer. Pass one to initialize, or name one in the config.")


def _with_lazy_logits(head: ChunkedHead, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """With labels, the logits are computed only if the script reads more of them than the model's loss does."""
    with nullcontext() if kwargs.get("labels") is None else head.deferred():
        return stock(*args, **kwargs)


class _OfCore:
    """One of DeepSpeed's methods, which must see the core's module and change the core's counters."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, engine: RingEngine | None, kind: Any = None) -> Any:
        return getattr(RingCore if engine is None else engine.core, self._name)


for _name in vars(deepspeed.DeepSpeedEngine).keys() - vars(RingEngine).keys():
    if not _name.startswith("__"):
        setattr(RingEngine, _name, _OfCore(_name))
