"""Turns what one stage hands to another into a header and flat bytes, and back."""

import ctypes
import functools
import json
import struct
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from zero_ext.pipe.runtime.boundary import ONE_TENSOR, BoundaryError

# Small tensors in host memory travel in the header. That saves a message, and a trip through the device.
INLINE_BYTES = 65_536
_MAX_TEXT_BYTES = 65_000
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)
_ONE_TENSOR = _ENCODER.encode(ONE_TENSOR).encode()
_WHOLE, _SHARED, _INLINE = range(3)
_NO_BUFFERS = struct.pack("<i", 0)
_HOST = torch.device("cpu")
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
    if not message.buffers:
        return _NO_BUFFERS + message.header
    sizes = [buffer.numel() for buffer in message.buffers]
    return struct.pack(f"<i{len(sizes)}q", len(sizes), *sizes) + message.header


def read_head(head: bytes) -> tuple[tuple[int, ...], bytes]:
    if head.startswith(_NO_BUFFERS):
        return (), head[4:]
    (count,) = struct.unpack_from("<i", head)
    return struct.unpack_from(f"<{count}q", head, 4), head[4 + 8 * count :]


def encode(value: Any) -> bytes:
    return _ENCODER.encode(value).encode()


def name_of(dtype: torch.dtype) -> str:
    return _NAMES[dtype]


def dtype_named(name: str) -> torch.dtype:
    return _DTYPES[name]


def pack(values: StageIO, device: torch.device, group: Any, owner: str) -> PackedMessage:
    """The header is a line for the description, a line for the tensors' layouts, and the bytes of small tensors.

    With a tensor-parallel ``group``, whose ranks all hold the same first tensor, each sends a share of it.
    """
    layouts: list[Any] = []
    buffers, inline = [], b""
    for tensor in values.tensors:
        if tensor is None:
            layouts.append(None)
            continue
        on_host, size = tensor.is_cpu, tensor.nbytes
        if group is not None and not layouts:
            route = _SHARED
            buffers.append(_share_of(_flat(tensor.to(device)), group).view(torch.uint8))
        elif not size or (on_host and len(inline) + size <= INLINE_BYTES):
            route = _INLINE
            inline += _bytes_of(tensor) if size else b""
        else:
            route = _WHOLE
            buffers.append(_flat(tensor.to(device)).view(torch.uint8))
        layouts.append((tensor.dtype, tensor.shape, on_host, route))
    description = values.description
    first = b"null" if description is None else _ONE_TENSOR if description == ONE_TENSOR else encode(description)
    second = _encoded_layouts(tuple(layouts), tuple(values.needs_gradient))
    if (length := len(first) + len(second)) + 8 * len(buffers) >= _MAX_TEXT_BYTES:
        raise BoundaryError(
            f"{owner}: the keys, strings, scalars and shapes of the output take {length} bytes, "
            f"and the limit is about {_MAX_TEXT_BYTES}. Pass bulky data as tensors."
        )
    return PackedMessage(b"\n".join((first, second, inline)), buffers)


def unpack(message: PackedMessage, device: torch.device, group: Any) -> StageIO:
    first, second, inline = message.header.split(b"\n", 2)
    description, layouts, needs_gradient = _decoded(first, second)
    buffers, start = iter(message.buffers), 0
    tensors: list[Any] = []
    for layout in layouts:
        if layout is None:
            tensors.append(None)
            continue
        dtype, shape, on_host, route = layout
        home = _HOST if on_host else device
        if route == _INLINE:
            tensors.append(tensor := torch.empty(shape, dtype=dtype, device=home))
            if on_host and (content := inline[start : start + tensor.nbytes]):
                ctypes.memmove(tensor.data_ptr(), content, len(content))
                start += len(content)
            continue
        buffer = _joined(next(buffers).to(device), group) if route == _SHARED else next(buffers)
        # Not a view of the buffer: autograd forbids in-place work on some views.
        tensors.append(torch.empty(0, dtype=dtype, device=home).set_(buffer.to(home).untyped_storage(), 0, shape, ()))
    return StageIO(description, tensors, needs_gradient)


# Most micro-batches repeat an earlier one's layouts.
@functools.lru_cache(maxsize=64)
def _encoded_layouts(layouts: tuple[Any, ...], needs_gradient: tuple[bool, ...]) -> bytes:
    return encode([[layout and [name_of(layout[0]), *layout[1:]] for layout in layouts], needs_gradient])


@functools.lru_cache(maxsize=64)
def _decoded(description: bytes, layouts: bytes) -> tuple[Any, list[Any], list[bool]]:
    """Callers share the result, and only read it."""
    named, needs_gradient = json.loads(layouts)
    typed = [layout and (dtype_named(layout[0]), *layout[1:]) for layout in named]
    return json.loads(description), typed, needs_gradient


def _bytes_of(tensor: torch.Tensor) -> bytes:
    """Of a tensor in host memory. The way through NumPy takes three of torch's operations, and this one none."""
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        tensor = _flat(tensor)
    # Autograd's all-zero tensors have no memory.
    return ctypes.string_at(address, tensor.nbytes) if (address := tensor.data_ptr()) else bytes(tensor.nbytes)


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
