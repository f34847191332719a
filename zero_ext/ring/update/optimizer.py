"""The optimizer that a script gets. It makes the update of the config's ZeRO stage, for every dtype and offload."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from deepspeed.runtime.fp16.loss_scaler import LossScalerBase
from torch import nn

from zero_ext.errors import ZeroExtError
from zero_ext.ring.update import algorithms
from zero_ext.ring.update.gradients import Gradients
from zero_ext.ring.update.masters import Masters, Piece
from zero_ext.ring.weights.flat import Flat
from zero_ext.ring.weights.lanes import Lane, Transfer, on_lane
from zero_ext.ring.weights.store import Store

_HOST = torch.device("cpu")


class Rules(NamedTuple):
    zero_stage: int
    clipping: float
    scaler: LossScalerBase
    prefers_cpu_adam: bool


class NoOptimizer:
    """What ZeRO-3 gives an engine that only evaluates. TRL takes ZeRO-3's hooks off through it, and a ring has none."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.forward_hooks: list[object] = []
        self.backward_hooks: list[object] = []

    def _register_deepspeed_module(self, module: nn.Module) -> None:
        """TRL's way to put the hooks back."""


class RingOptimizer(NoOptimizer):
    """``optimizer`` is the user's."""

    def __init__(
        self,
        module: nn.Module,
        optimizer: torch.optim.Optimizer,
        store: Store,
        gradients: Gradients,
        rules: Rules,
        is_on_host: bool,
    ) -> None:
        super().__init__(module)
        self.optimizer = optimizer
        self.loss_scaler = rules.scaler
        self.clip_grad = rules.clipping
        self.overflow = False
        self._global_grad_norm: torch.Tensor | None = None
        self._store = store
        self._rules = rules
        self._gradients = gradients
        self._updater = optimizer
        self._device = store.grid.device
        self.masters = Masters(store, optimizer, _HOST if is_on_host else self._device)
        self._offloaded: set[str] = set()
        if is_on_host:
            self.move_to_host()

    @property
    def param_groups(self) -> list[dict[str, object]]:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, object]]) -> None:
        self.optimizer.param_groups = groups

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @property
    def defaults(self) -> dict[str, object]:
        return self.optimizer.defaults

    @property
    def loss_scale(self) -> float:
        return self.loss_scaler.cur_scale

    cur_scale = loss_scale

    @property
    def dynamic_loss_scale(self) -> bool:
        return bool(self.loss_scaler.dynamic)

    def move_to_host(self) -> None:
        """The master weights, the state and the gradients' sums, for good."""
        self.masters.move_weights(_HOST)
        self.masters.move_state(_HOST)
        if self._device != _HOST:
            self._gradients.keep_on_host(True)
            self._updater = algorithms.for_the_host(self.optimizer, self._rules.prefers_cpu_adam)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """ZeRO-2 keeps what it has reduced, so a script may call this after every micro-batch."""
        if self._rules.zero_stage != 2:
            self._gradients.drop()

    def finalize_gradient_accumulation_boundary(self) -> None:
        """DeepSpeed's engine calls this before a step, and the ring's has settled the gradients by then."""

    def state_dict(self) -> dict[str, object]:
        """This rank's part."""
        shares = [piece.parameter.detach() for piece in self.masters.pieces.values()]
        return {"optimizer_state_dict": self.optimizer.state_dict(), "masters": shares, **self.scale_state()}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Collective. Takes this rank's own ``state_dict``."""
        self.optimizer.load_state_dict(state["optimizer_state_dict"])
        for piece, share in zip(self.masters.pieces.values(), state["masters"], strict=True):
            piece.parameter.copy_(share)
        vars(self.loss_scaler).update({key: state[key] for key in self.scale_state() if key in vars(self.loss_scaler)})
        self._publish_all(self.masters.by_flat)

    def scale_state(self) -> dict[str, object]:
        counters = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
        state = {key: vars(self.loss_scaler)[key] for key in counters if key in vars(self.loss_scaler)}
        return {"dynamic_loss_scale": self.dynamic_loss_scale, **state}

    @torch.no_grad()
    def step(self, closure: Callable[[], object] | None = None) -> None:
        """Collective, once the gradients have settled. A gradient that is not finite skips the update."""
        flats = list(self.masters.by_flat)
        scale = self.loss_scale
        norm = self._norm(total for total in map(self._gradients.sum_of, flats) if total is not None) / scale
        self.overflow = not math.isfinite(norm)
        self.loss_scaler.update_scale(self.overflow)
        if self.overflow:
            norm = math.inf
        elif algorithms.is_deepspeeds_muon(self.optimizer) and self._rules.zero_stage:
            norm = self._update_by_muon(flats, 1 / scale)
        else:
            batches = [[flat] for flat in flats] if algorithms.is_elementwise(self.optimizer) else [flats]
            self._publish_all(self._updated(batches or [[]], self._clipping(norm) / scale))
        self._global_grad_norm = torch.tensor(norm, device="cpu")
        self._gradients.drop()

    def offload_states(self, include: Collection[object] | None = None, **_: object) -> None:
        """Until ``reload_states``. The names are those of DeepSpeed's ``OffloadStateTypeEnum``."""
        kinds = {"optim_states", "hp_params", "lp_params"}
        kinds = kinds if include is None else kinds & {getattr(kind, "value", kind) for kind in include}
        if self.masters.device == _HOST:
            kinds -= {"optim_states", "hp_params"}
        self._move(kinds, _HOST)
        self._offloaded |= kinds

    def reload_states(self, **_: object) -> None:
        self._move(self._offloaded, self._device)
        self._offloaded = set()

    def check_can_step(self) -> None:
        if self._offloaded and self._device != _HOST:
            raise ZeroExtError("The optimizer's states are offloaded. Call engine.reload_states() before the step.")

    def destroy(self) -> None:
        """The pieces stay in the user's optimizer, but take no memory."""
        for piece in self.masters.pieces.values():
            piece.parameter.data = torch.empty(0, device="cpu")
        self.masters.shares.clear()
        self.optimizer.state.clear()

    def _move(self, kinds: set[str], device: torch.device) -> None:
        for flat in self._store.flats if "lp_params" in kinds else ():
            self._store.move(flat, on_host=device != self._device)
        self.masters.move_weights(device if "hp_params" in kinds else self.masters.device)
        if "optim_states" in kinds:
            self.masters.move_state(device)

    def _clipping(self, norm: float) -> float:
        return min(self.clip_grad / (norm + 1e-6), 1.0) if self.clip_grad > 0 else 1.0

    def _norm(self, gradients: Iterable[torch.Tensor]) -> float:
        squares = torch.zeros(1, device=self._device)
        for gradient in gradients:
            wide = torch.promote_types(gradient.dtype, torch.float32)
            squares += torch.linalg.vector_norm(gradient, dtype=wide).square().to(squares)
        if self._store.grid.world.size > 1:
            dist.all_reduce(squares)
        return math.sqrt(squares.item())

    def _give_gradients(self, flats: Sequence[Flat], factor: float) -> list[Piece]:
        """A weight that no rank used gets zeros. Without ZeRO, one that has been frozen since gets none."""
        pieces = []
        for flat in flats:
            master, total = self.masters.shares[flat], self._gradients.sum_of(flat)
            gradient = torch.zeros_like(master) if total is None else total.to(master).mul_(factor)
            del total
            self._gradients.release(flat)
            for piece in self.masters.by_flat[flat]:
                if self._rules.zero_stage or piece.slot.tensor.requires_grad:
                    piece.parameter.grad = piece.of_share(gradient)
                    pieces.append(piece)
        return pieces

    def _updated(self, batches: Sequence[Sequence[Flat]], factor: float) -> Iterable[Flat]:
        """One batch's gradient is in fp32 at a time, and its weights are on their way while the next is updated."""
        for flats in batches:
            self._apply(self._give_gradients(flats, factor))
            yield from flats

    def _apply(self, pieces: Sequence[Piece]) -> None:
        try:
            with algorithms.narrowed(self.optimizer, pieces):
                self._updater.step()
        finally:
            for piece in pieces:
                piece.parameter.grad = None

    def _update_by_muon(self, flats: Sequence[Flat], factor: float) -> float:
        pieces = self._give_gradients(flats, factor)
        algorithms.orthogonalize(self.optimizer, pieces)
        gradients = [piece.parameter.grad for piece in pieces if piece.parameter.grad is not None]
        norm = self._norm(gradients)
        for gradient in gradients:
            gradient.mul_(self._clipping(norm))
        del gradients
        self._apply(pieces)
        self.masters.move_weights(self.masters.device)  # which gives the matrices their shapes back
        self._publish_all(flats)
        return norm

    def _publish_all(self, flats: Iterable[Flat]) -> None:
        """Collective. The weights get the masters' values, on all their holders."""
        transfers = [self._publish(flat) for flat in flats]
        for transfer in transfers:
            transfer.wait()

    def _publish(self, flat: Flat) -> Transfer:
        grid, master = self._store.grid, self.masters.shares[flat]
        is_uploaded = not flat.is_on_host and master.device != flat.device
        if not (is_uploaded or self.masters.is_own_master(flat)):
            flat.stored_share.copy_(master)
        is_whole = flat.team.size > 1 and not flat.is_sharded
        assert flat.stored is not None
        whole = flat.stored.to(flat.device) if is_whole else flat.stored
        with on_lane(Lane.WEIGHTS, grid.device) as transfer:
            if is_uploaded:
                flat.stored_share.copy_(master.to(flat.dtype), non_blocking=master.dtype == flat.dtype)
            if is_whole:
                flat.all_gather(whole, transfer)
                grid.count(flat.nbytes, flat.team)
        if whole is not flat.stored:
            transfer.wait()
            flat.stored.copy_(whole)
        return transfer
