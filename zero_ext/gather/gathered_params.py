"""The working copy of each gathered parameter, which all the blocks that list it share.

A block always works on a fresh copy. So dropping that copy undoes any write, and what the engine has resident is
never disturbed.
"""

from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist

from zero_ext.comm import accelerator_device
from zero_ext.gather import buckets
from zero_ext.zero3 import params as zero3
from zero_ext.zero3 import storage as zero3_storage
from zero_ext.zero3.params import Sharded

_NOTHING = torch.Tensor()
_gathered: dict[int, "GatheredParam"] = {}


class GatheredParam:
    __slots__ = ("flat", "param", "saved", "whole")

    def __init__(self, param: Sharded) -> None:
        self.param = param
        self.flat = self.whole = _NOTHING

    def take_from_engine(self) -> None:
        self.saved = zero3.SavedParamState(self.param)
        _gathered[id(self.param)] = self

    def fill(self, flat: torch.Tensor) -> None:
        shape = self.param.ds_shape
        self.flat, self.whole = flat, flat if len(shape) == 1 else flat.view(shape)
        self.saved.show(self.whole)

    def return_to_engine(self) -> None:
        """The working copy is kept."""
        if _gathered.get(id(self.param)) is self:
            del _gathered[id(self.param)]
            self.saved.restore(None if self.whole is _NOTHING else self.whole)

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


def find(param: Sharded) -> GatheredParam | None:
    return _gathered.get(id(param))


def find_all(params: Sequence[Sharded]) -> list[GatheredParam]:
    """Of those that an open block has gathered."""
    return [member for member in map(_gathered.get, map(id, params)) if member is not None] if _gathered else []


def absorb_replacements(members: Sequence[GatheredParam]) -> str:
    misfits = [misfit for member in members if (misfit := member.absorb_replacement())]
    return f"rank {dist.get_rank()} {misfits[0]}" if misfits else ""


def is_on_every_rank(param: Sharded) -> bool:
    """Whether the engine keeps ``param`` whole for good, and has it now."""
    if not param.ds_persist:
        return False
    member = find(param)
    return zero3.is_whole(param) if member is None else member.saved.resident is not None


def reserve(params: Sequence[Sharded], ranks: int) -> dict[int, torch.Tensor]:
    """Allocate the large working copies, so that a rank which lacks the memory can tell the others in time.

    Those that are resident must wait until the ranks have agreed, and the engine's cached copy is gone.
    """
    device, rooms = accelerator_device(), {}
    for param in params:
        large = param.ds_numel * param.ds_tensor.itemsize >= buckets.LARGE_BYTES
        if large and zero3.is_absent(param) and (shard := zero3_storage.plain_shard(param)) is not None:
            rooms[id(param)] = buckets.reserve(shard, param.ds_numel, ranks, device)
    return rooms


def load(
    members: Sequence[GatheredParam], process_group: dist.ProcessGroup, ceiling: int, rooms: Mapping[int, torch.Tensor]
) -> None:
    """Fill from the shards, since the engine's own copy may be rounded or quantized. Collective."""
    plain, shards = [], []
    for member in members:
        if (shard := zero3_storage.plain_shard(member.param)) is None:
            member.fill(zero3_storage.read_through_deepspeed(member.saved))
        else:
            plain.append(member)
            shards.append(shard)
    numels = [member.param.ds_numel for member in plain]
    ids = [id(member.param) for member in plain] if rooms else []
    reserved = {index: rooms[key] for index, key in enumerate(ids) if key in rooms}
    for index, flat in buckets.gather(shards, numels, reserved, process_group, ceiling):
        plain[index].fill(flat)


def load_resident(members: Sequence[GatheredParam]) -> list[GatheredParam]:
    """Fill from the engine's own copies, which involves no other rank. Returns those that have none."""
    for member in members:
        if (resident := member.saved.resident) is not None:
            member.fill(resident.clone(memory_format=torch.contiguous_format).view(-1))
    return [member for member in members if member.saved.resident is None]
