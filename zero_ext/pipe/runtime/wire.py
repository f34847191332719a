"""Turns what one stage hands to another into a header and flat bytes, and back."""

import io
import json
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from zero_ext.pipe.runtime.boundary import BoundaryError

# Small tensors in host memory travel in the header. That saves a message, and a trip through the device.
INLINE_BYTES = 65_536
_MAX_TEXT_BYTES = 65_000
MAX_HEADER_BYTES = _MAX_TEXT_BYTES + INLINE_BYTES
_WHOLE, _SHARED, _INLINE = range(3)
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class Bundle(NamedTuple):
    """A stage's output or its inputs' gradients, cut off from any graph. A gradient may be None."""

    description: Any
    tensors: list[Any]
    needs_gradient: list[bool]


class Parcel(NamedTuple):
    header: bytes
    buffers: list[torch.Tensor]


def encode(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def name_of(dtype: torch.dtype) -> str:
    return _NAMES[dtype]


def dtype_named(name: str) -> torch.dtype:
    return _DTYPES[name]


def pack(bundle: Bundle, device: torch.device, slices: Any, owner: str) -> Parcel:
    """With a group of ``slices``, which all hold the same first tensor, each sends only its share of that."""
    layouts: list[Any] = []
    buffers, inline = [], b""
    for tensor in bundle.tensors:
        if tensor is None:
            layouts.append(None)
            continue
        if slices is not None and not layouts and tensor.is_floating_point() and tensor.numel():
            route = _SHARED
            buffers.append(_share_of(_flat(tensor.to(device)), slices).view(torch.uint8))
        elif not tensor.numel() or (tensor.is_cpu and len(inline) + tensor.nbytes <= INLINE_BYTES):
            route = _INLINE
            inline += _flat(tensor).view(torch.uint8).numpy().tobytes() if tensor.numel() else b""
        else:
            route = _WHOLE
            buffers.append(_flat(tensor.to(device)).view(torch.uint8))
        layouts.append([name_of(tensor.dtype), list(tensor.shape), tensor.is_cpu, route])
    text = encode([bundle.description, layouts, bundle.needs_gradient])
    if len(text) + 8 * len(buffers) >= _MAX_TEXT_BYTES:
        raise BoundaryError(
            f"{owner}: the keys, strings, scalars and shapes of the output take {len(text)} bytes, "
            f"and the limit is about {_MAX_TEXT_BYTES}. Pass bulky data as tensors."
        )
    return Parcel(b"%b\n%b" % (text, inline), buffers)


def unpack(parcel: Parcel, device: torch.device, slices: Any) -> Bundle:
    header, buffers = io.BytesIO(parcel.header), iter(parcel.buffers)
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
        buffer = _joined(next(buffers).to(device), slices) if route == _SHARED else next(buffers)
        # Not a view of the buffer: autograd forbids in-place work on some views.
        tensors.append(torch.empty(0, dtype=dtype, device=home).set_(buffer.to(home).untyped_storage(), 0, shape, ()))
    return Bundle(description, tensors, needs_gradient)


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    # A tensor of one element counts as contiguous whatever its stride.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,))


def _share_of(flat: torch.Tensor, slices: Any) -> torch.Tensor:
    size = -(-flat.numel() // slices.size())
    share = flat.new_zeros(size)
    mine = flat[slices.rank() * size :][:size]
    share[: mine.numel()] = mine
    return share


def _joined(share: torch.Tensor, slices: Any) -> torch.Tensor:
    whole = share.new_empty(share.numel() * slices.size())
    dist.all_gather(list(whole.chunk(slices.size())), share, group=slices)
    return whole
