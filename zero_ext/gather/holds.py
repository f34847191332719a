"""The working copy of each gathered parameter, which all the blocks that list it share.

A block always works on a fresh copy of what the shards hold. So dropping that copy undoes any write,
and what the engine has resident, which may be rounded or quantized, is neither read nor disturbed.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch

from zero_ext.comm import accelerator_device
from zero_ext.gather import buckets
from zero_ext.gather.shard_group import ShardGroup
from zero_ext.zero3 import params as zero3
from zero_ext.zero3 import storage as zero3_storage
from zero_ext.zero3.params import Sharded

if TYPE_CHECKING:
    from zero_ext.gather.transaction import Transaction

_NOTHING = torch.Tensor()
_held: dict[int, "Hold"] = {}


class Hold:
    __slots__ = ("blocks", "flat", "loan", "param", "whole")

    def __init__(self, param: Sharded) -> None:
        self.param = param
        self.blocks: list[Transaction] = []  # outermost first
        self.flat = self.whole = _NOTHING

    def borrow(self) -> None:
        self.loan = zero3.Loan(self.param)
        _held[id(self.param)] = self

    def fill(self, flat: torch.Tensor) -> None:
        shape = self.param.ds_shape
        self.flat, self.whole = flat, flat if len(shape) == 1 else flat.view(shape)
        self.loan.show(self.whole)

    def give_back(self) -> None:
        """Return the parameter to its engine, but keep the working copy."""
        if _held.get(id(self.param)) is self:
            del _held[id(self.param)]
            self.loan.give_back(None if self.whole is _NOTHING else self.whole)

    def drop_copy(self) -> None:
        self.flat = self.whole = _NOTHING

    def absorb_replacement(self) -> str:
        """Treat ``param.data = new`` as a write of ``new``. Says what is wrong if ``new`` does not fit."""
        param, whole = self.param, self.whole
        if param.dtype is whole.dtype and param.is_set_to(whole):
            return ""
        new = param.data
        if new.shape != whole.shape:
            return (
                f"replaced the data of a parameter of shape {tuple(whole.shape)} by a tensor of shape "
                f"{tuple(new.shape)}. Shards cannot change shape: make a new parameter."
            )
        overlaps = new.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr()
        with torch.inference_mode():
            whole.copy_(new.clone() if overlaps else new)
        param.data = whole
        return ""


def held(param: Sharded) -> Hold | None:
    return _held.get(id(param))


def reserve(params: Sequence[Sharded], group: ShardGroup) -> dict[int, torch.Tensor]:
    """Allocate the large working copies, so that a rank which lacks the memory can tell the others in time.

    Those that are resident must wait until the ranks have agreed, and the engine's cached copy is gone.
    """
    device, rooms = accelerator_device(), {}
    for param in params:
        large = param.ds_numel * param.ds_tensor.itemsize >= buckets.LARGE_BYTES
        if large and zero3.is_absent(param) and (shard := zero3_storage.plain_shard(param)) is not None:
            rooms[id(param)] = buckets.reserve(shard, param.ds_numel, group.size, device)
    return rooms


def load(holds: Sequence[Hold], group: ShardGroup, ceiling: int, rooms: Mapping[int, torch.Tensor]) -> None:
    """Fill borrowed ``holds`` from the shards. Collective."""
    plain, pieces = [], []
    for hold in holds:
        param = hold.param
        if (shard := zero3_storage.plain_shard(param)) is None:
            hold.fill(zero3_storage.read_through_deepspeed(hold.loan))
        else:
            plain.append(hold)
            pieces.append(buckets.Piece(shard, param.ds_numel, rooms.get(id(param))))
    for hold, flat in zip(
        plain, buckets.gather(pieces, group.process_group, accelerator_device(), ceiling), strict=True
    ):
        hold.fill(flat)
