"""Turns what one stage hands to another into a header and flat bytes, and back."""

import functools
import io
import json
import struct
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from zero_ext.pipe.runtime.boundary import BoundaryError

# Small tensors in host memory travel in the header. That saves a message, and a trip through the device.
INLINE_BYTES = 65_536
_MAX_TEXT_BYTES = 65_000
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)
_WHOLE, _SHARED, _INLINE = range(3)
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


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


def encode(value: Any) -> bytes:
    return _ENCODER.encode(value).encode()


@functools.lru_cache(maxsize=64)
def _decoded(text: bytes) -> Any:
    """Most micro-batches repeat an earlier one's description. Callers share the result, and only read it."""
    return json.loads(text)


def name_of(dtype: torch.dtype) -> str:
    return _NAMES[dtype]


def dtype_named(name: str) -> torch.dtype:
    return _DTYPES[name]


def pack(values: StageIO, device: torch.device, group: Any, owner: str) -> PackedMessage:
    """With a tensor-parallel ``group``, whose ranks all hold the same first tensor, each sends a share of it."""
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
            inline += _flat(tensor).view(torch.uint8).numpy().tobytes() if tensor.numel() else b""
        else:
            route = _WHOLE
            buffers.append(_flat(tensor.to(device)).view(torch.uint8))
        layouts.append([name_of(tensor.dtype), list(tensor.shape), tensor.is_cpu, route])
    text = encode([values.description, layouts, values.needs_gradient])
    if len(text) + 8 * len(buffers) >= _MAX_TEXT_BYTES:
        raise BoundaryError(
            f"{owner}: the keys, strings, scalars and shapes of the output take {len(text)} bytes, "
            f"and the limit is about {_MAX_TEXT_BYTES}. Pass bulky data as tensors."
        )
    return PackedMessage(b"%b\n%b" % (text, inline), buffers)


def unpack(message: PackedMessage, device: torch.device, group: Any) -> StageIO:
    header, buffers = io.BytesIO(message.header), iter(message.buffers)
    description, layouts, needs_gradient = _decoded(header.readline())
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


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    # A tensor of one element counts as contiguous whatever its stride.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,))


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
