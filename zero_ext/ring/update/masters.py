"""The fp32 master weights. The optimizer gets a *piece* in place of each weight: this rank's share, or nothing."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from zero_ext.ring.weights.flat import Flat, Slot
from zero_ext.ring.weights.lanes import host_tensor
from zero_ext.ring.weights.store import Store

_TAGS = ("use_muon", "muon_num_heads", "muon_head_dim", "is_expert_group")


@dataclass(eq=False)
class Piece:
    """The elements from ``start`` to ``stop`` of a flattened weight. A whole one has the weight's shape."""

    slot: Slot
    group: int
    start: int
    stop: int
    parameter: nn.Parameter

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == self.slot.size

    def of_share(self, share: torch.Tensor) -> torch.Tensor:
        """Its part of a tensor that has a value for each element of this rank's share of the flat."""
        offset = max(self.slot.start + self.start - self.slot.flat.share.start, 0)
        part = share[offset : offset + self.stop - self.start]
        return part.view(self.slot.shape) if self.is_whole else part

    def of_weight(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.view(self.slot.shape) if self.is_whole else whole.reshape(-1)[self.start : self.stop]


class Masters:
    def __init__(self, store: Store, optimizer: torch.optim.Optimizer, device: torch.device) -> None:
        self._store = store
        self._optimizer = optimizer
        self.device = device
        self.shares: dict[Flat, torch.Tensor] = {}
        self._separate: set[Flat] = set()
        self.pieces: dict[Slot, Piece] = {}
        self.by_flat: dict[Flat, list[Piece]] = {flat: [] for flat in store.flats if flat.is_trained and flat.is_held}
        for number, group in enumerate(optimizer.param_groups):
            slots = [store.slot_of(weight) for weight in group["params"]]
            is_trained = [slot is not None and slot.flat.is_trained for slot in slots]
            if "param_names" in group:
                group["param_names"] = [name for name, has in zip(group["param_names"], is_trained, strict=True) if has]
            pieces = [self._piece(slot, number) for slot, has in zip(slots, is_trained, strict=True) if slot and has]
            group["params"][:] = [piece.parameter for piece in pieces]
        own = {piece.parameter for piece in self.pieces.values()}
        for weight in [weight for weight in optimizer.state if weight not in own]:
            del optimizer.state[weight]
        self.move_weights(device)
        self.move_state(device)

    def states(self) -> Iterator[tuple[Piece, dict[str, torch.Tensor]]]:
        return ((piece, self._optimizer.state.get(piece.parameter, {})) for piece in self.pieces.values())

    @torch.no_grad()
    def move_weights(self, device: torch.device) -> None:
        """Weights in fp32 that are stored on ``device`` are their own masters."""
        self.device = device
        for flat, pieces in self.by_flat.items():
            stored = flat.stored_share
            share = self.shares.get(flat, stored)
            if flat.dtype.itemsize >= 4 and stored.device == device and flat not in self._separate:
                share = stored if share.data_ptr() == stored.data_ptr() else stored.copy_(share)
            elif share.data_ptr() == stored.data_ptr() or share.device != device:
                share = self._new_share(flat, device).copy_(share)
            self.shares[flat] = share
            for piece in pieces:
                piece.parameter.data = piece.of_share(share)

    def separate(self, flat: Flat) -> None:
        """Give it masters of its own, so that they can change while the weights do not."""
        if flat not in self._separate:
            self._separate.add(flat)
            self.move_weights(self.device)

    def move_state(self, device: torch.device) -> None:
        """Torch keeps a count of steps on the host, unless its kernel is fused."""
        for piece, state in self.states():
            options = self._optimizer.param_groups[piece.group]
            is_fused = options.get("fused") or options.get("capturable")
            for key, value in state.items():
                if torch.is_tensor(value) and (key != "step" or is_fused):
                    state[key] = value.to(device)

    def is_own_master(self, flat: Flat) -> bool:
        return self.shares[flat].data_ptr() == flat.stored_share.data_ptr()

    def _new_share(self, flat: Flat, device: torch.device) -> torch.Tensor:
        size = len(flat.stored_share)
        dtype = torch.promote_types(flat.dtype, torch.float32)
        if device != flat.device and dtype == flat.dtype:  # it is uploaded as it is
            return host_tensor(size, dtype, flat.device)
        return torch.empty(size, dtype=dtype, device=device)

    def _piece(self, slot: Slot, group: int) -> Piece:
        flat, weight = slot.flat, slot.tensor
        start, stop = slot.within(flat.share.start, flat.share.stop) if flat.is_held else (0, 0)
        piece = self.pieces[slot] = Piece(slot, group, start, stop, nn.Parameter(torch.empty(0, device="cpu")))
        vars(piece.parameter).update({tag: vars(weight)[tag] for tag in _TAGS if tag in vars(weight)})
        state = self._optimizer.state.pop(weight, {})
        if start < stop:
            self.by_flat[flat].append(piece)
        if start < stop and state:
            self._optimizer.state[piece.parameter] = {key: _cut(value, piece) for key, value in state.items()}
        return piece


def _cut(value: object, piece: Piece) -> object:
    if isinstance(value, torch.Tensor) and value.shape == piece.slot.shape and value.dim():
        return piece.of_weight(value).to(torch.promote_types(value.dtype, torch.float32), copy=True)
    return value
