"""Turns what one stage hands to another into a header and flat bytes, and back."""

import io
import json
import struct
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from zero_ext.pipe.runtime import boundary
from zero_ext.tensors import host_memory

# Small tensors in host memory travel in the header. That saves a message, and a trip through the device.
INLINE_BYTES = 65_536
_MAX_TEXT_BYTES = 65_000
_WHOLE, _SHARED, _INLINE = range(3)
_DTYPES = {str(kind).removeprefix("torch."): kind for kind in vars(torch).values() if isinstance(kind, torch.dtype)}


class StageIO(NamedTuple):
    """A stage's output or its inputs' gradients, cut off from any graph. A gradient may be None."""

    description: Any
    tensors: list[Any]
    needs_gradient: list[bool]


class PackedMessage(NamedTuple):
    header: bytes
    buffers: list[torch.Tensor]


def head_of(message: PackedMessage) -> bytes:
    """What goes over the side channel: the sizes of the buffers, and the header."""
    sizes = [buffer.numel() for buffer in message.buffers]
    return struct.pack(f"<i{len(sizes)}q", len(sizes), *sizes) + message.header


def read_head(head: bytes) -> tuple[tuple[int, ...], bytes]:
    (count,) = struct.unpack_from("<i", head)
    return struct.unpack_from(f"<{count}q", head, 4), head[4 + 8 * count :]


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    """From a table, so that a peer's word reaches nothing else in torch."""
    if name not in _DTYPES:
        raise boundary.BoundaryError(f"Another rank sent a tensor of the dtype {name!r}, which this torch lacks.")
    return _DTYPES[name]


def pack(values: StageIO, device: torch.device, group: Any, owner: str) -> PackedMessage:
    """The header is a line for the description and the tensors' layouts, and then the bytes of small tensors.

    With a tensor-parallel ``group``, whose ranks all hold the same first tensor, each sends a share of it.
    """
    layouts: list[Any] = []
    buffers, inline = [], b""
    for tensor in values.tensors:
        if tensor is None:
            layouts.append(None)
            continue
        if group is not None and not layouts:
            route = _SHARED
            buffers.append(_share_of(_flat(tensor.to(device)), group).view(torch.uint8))
        elif not tensor.numel() or (tensor.is_cpu and len(inline) + tensor.nbytes <= INLINE_BYTES):
            route = _INLINE
            inline += _bytes_of(tensor) if tensor.numel() else b""
        else:
            route = _WHOLE
            buffers.append(_flat(tensor.to(device)).view(torch.uint8))
        layouts.append([name_of(tensor.dtype), tensor.shape, tensor.is_cpu, route])
    text = json.dumps([values.description, layouts, values.needs_gradient], separators=(",", ":")).encode()
    if len(text) + 8 * len(buffers) >= _MAX_TEXT_BYTES:
        raise boundary.BoundaryError(
            f"{owner}: the keys, strings, scalars and shapes of the output take {len(text)} bytes, "
            f"and the limit is about {_MAX_TEXT_BYTES}. Pass bulky data as tensors."
        )
    return PackedMessage(text + b"\n" + inline, buffers)


def unpack(message: PackedMessage, device: torch.device, group: Any) -> StageIO:
    header, buffers = io.BytesIO(message.header), iter(message.buffers)
    description, layouts, needs_gradient = json.loads(header.readline())
    tensors: list[Any] = []
    for layout in layouts:
        if layout is None:
            tensors.append(None)
            continue
        name, shape, on_host, route = layout
        dtype, home = dtype_named(name), torch.device("cpu") if on_host else device
        if route == _INLINE:
            tensors.append(tensor := torch.empty(shape, dtype=dtype, device=home))
            if tensor.numel():
                header.readinto(_flat(tensor).view(torch.uint8).numpy().data)
            continue
        buffer = _joined(next(buffers).to(device), group) if route == _SHARED else next(buffers)
        # Not a view of the buffer: autograd forbids in-place work on some views.
        tensors.append(torch.empty(0, dtype=dtype, device=home).set_(buffer.to(home).untyped_storage(), 0, shape, ()))
    return StageIO(description, tensors, needs_gradient)


def pack_value(value: Any, device: torch.device, owner: str, root: str = "output") -> PackedMessage:
    return pack(StageIO(*boundary.take_apart(value, owner, root), []), device, None, owner)


def unpack_value(message: PackedMessage, device: torch.device) -> Any:
    return boundary.put_together(*unpack(message, device, None)[:2])


def _bytes_of(tensor: torch.Tensor) -> bytes:
    if tensor._is_zerotensor():  # autograd's all-zero tensors have no memory
        return bytes(tensor.nbytes)
    flat = _flat(tensor)
    return host_memory(flat).raw


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    # A tensor of one element counts as contiguous whatever its stride.
    return tensor.resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))


def _share_of(flat: torch.Tensor, group: Any) -> torch.Tensor:
    size = -(-flat.numel() // group.size())
    share = flat.new_zeros(size)
    mine = flat[group.rank() * size :][:size]
    share[: mine.numel()] = mine
    return share


def _joined(share: torch.Tensor, group: Any) -> torch.Tensor:
    whole = share.new_empty(share.numel() * group.size())
    dist.all_gather(list(whole.chunk(group.size())), share, group=group)
    return whole
