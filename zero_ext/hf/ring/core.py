"""The pipeline engine behind a ring. It holds the optimizer, and turns the ranks' gradients into one update."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from zero_ext.config.settings import PipelineSettings
from zero_ext.errors import ZeroExtError
from zero_ext.gather import GatherError
from zero_ext.hf.ring.serving import OwnLayer
from zero_ext.pipe.engine import PipelineEngine
from zero_ext.pipe.optim import norm
from zero_ext.pipe.optim.gradients import WholeGradients
from zero_ext.pipe.optim.sharded_gradients import StepReduction
from zero_ext.pipe.optim.sharded_state import GradientStash
from zero_ext.pipe.runtime.clock import Activity
from zero_ext.pipe.runtime.wiring import Wiring
from zero_ext.plan.schedules import RING


class RingCore(PipelineEngine):
    """Gradients collect in a stash until the step, so that ``.grad`` is None, as it is under ZeRO-3."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.measures_gradient_norm = True
        self.weights_version = 0  # rises with each update, load and commit
        self._open_gathers: list[bool] = []  # whether each writes
        self.settings: PipelineSettings = kwargs["settings"]
        self.own_layers = {stage.index: stage for stage in self.stages if isinstance(stage, OwnLayer)}
        self._outer, self._stash = self.module.outer, GradientStash(self.get_data_types()[1])
        layers = self.own_layers.values() if self._sharded is None and self.basic_optimizer is not None else ()
        self._whole = [weight for layer in layers for weight in layer.parameters() if weight.requires_grad]
        for handle in getattr(self.optimizer, "_grad_acc_hooks", ()):
            handle.remove()
        take = functools.partial(self._stash.take_from, "A weight")
        stashed = dict.fromkeys([*self._whole, *(part.weight for part in self._outer.slices)])
        self._stash_hooks = [weight.register_post_accumulate_grad_hook(take) for weight in stashed]
        self.publish_outer_weights()
        self.clock.start_step()

    @property
    def wiring(self) -> Wiring:
        return self._wiring

    def stashed_gradients(self) -> list[torch.Tensor]:
        return [*self._stash.sums.values(), *(self._sharded.stash.sums.values() if self._sharded else ())]

    def set_schedule(self, name: str, reduce: str | None = None) -> None:
        if "schedule_name" in vars(self):
            raise ZeroExtError("An engine cannot change between the ring and another schedule.")
        self.schedule_name, self.reduce_mode = RING, reduce or ("step" if self._sharded is None else "micro_batch")

    def gradients_of_wave(self, kind: Activity) -> WholeGradients:
        return self._gradients(reduces=kind is Activity.BACKWARD and self.reduce_mode == "micro_batch")

    @contextmanager
    def lending(self, writes: bool) -> Iterator[None]:
        """Around a gather that all ranks have entered. Its copies would miss an update, or overwrite it."""
        self._open_gathers.append(writes)
        try:
            yield
        finally:
            self._open_gathers.pop()

    def check_not_lending(self, action: str) -> None:
        if self._open_gathers:
            raise GatherError(f"a ring cannot {action} while its weights are gathered. Leave that block first.")

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        if any(self._open_gathers):  # each rank would save its own uncommitted copies
            self.check_not_lending("save a checkpoint")
        return super().save_checkpoint(*args, **kwargs)

    def check_can_update(self) -> None:
        self.check_not_lending("take an optimizer step")
        for name, weight in self.module.model.named_parameters():
            if not weight.is_meta and weight.grad is not None:
                raise ZeroExtError(
                    f"{name} was frozen at initialize and unfrozen later, so it would never be updated. No weight has "
                    "changed. Freeze it again, or give the model to initialize again with a new optimizer."
                )

    def update(self, factor: float, lr_kwargs: Any) -> None:
        """Collective over the job. The gradients are multiplied by ``factor``, and averaged over all ranks."""
        self.clock.begin(Activity.REDUCTION, self.stages[-1].index, None)
        gradients, take = self._gradients(reduces=True), functools.partial(self._stash.pop, device=self.device)
        of_slices = self._outer.summed_gradients(take)
        if self._sharded is None:
            gradients.backward(lambda _: self._hand_over(of_slices), 1.0)
        else:
            self._sharded.stash.sums.update((id(weight), of_slices.pop(weight)) for weight in list(of_slices))
            for stage in self.stages if self.reduce_mode == "step" else self.stages[-1:]:
                gradients.reduce(stage.index)  # type: ignore[attr-defined]
        factor = gradients.finish(factor / self.num_stages)
        self.clock.begin(Activity.OPTIMIZER, self.stages[-1].index, None)
        with norm.whole_model_norm(self, factor), gradients.around_update():
            self._exec_optimizer_step(lr_kwargs)
        self.clock.begin(Activity.GATHER, self.stages[-1].index, None)
        self.publish_outer_weights()
        self.clock.end_step(keep=True)
        self.clock.start_step()

    def drop_gradients(self) -> None:
        self._stash.sums.clear()
        if self.basic_optimizer is not None:
            self._gradients(reduces=True).drop()
        self.micro_steps -= self.micro_steps % (self.micro_batches // self.num_stages)

    def publish_outer_weights(self) -> None:
        gradients = self._gradients(reduces=False)
        self.weights_version += 1
        with gradients.whole_step():
            if gradients.is_sharded:
                gradients.gather(self.stages[-1].index)  # type: ignore[attr-defined]
            self._outer.publish()

    def destroy(self) -> None:
        for handle in self.__dict__.pop("_stash_hooks", ()):
            handle.remove()
        super().destroy()

    def _gradients(self, reduces: bool) -> WholeGradients:
        return WholeGradients(self) if self._sharded is None else StepReduction(self, self._sharded, reduces)

    @torch.no_grad()
    def _hand_over(self, of_slices: dict[Any, torch.Tensor]) -> None:
        """A weight that no rank used gets zeros, as it does among data-parallel ranks."""
        for weight in [*self._whole, *of_slices]:
            gradient = of_slices.pop(weight) if weight in of_slices else self._stash.pop(weight, self.device)
            weight.grad = gradient.to(weight.dtype) if weight.requires_grad else None
