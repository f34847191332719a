"""Grouped matrix products, in which each expert multiplies its own run of rows."""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from zero_ext.expert_stacks import Stack

_ALIGNMENT = 16  # bytes, of the addresses and strides that torch's kernel takes
_KERNEL_DTYPES = torch.bfloat16, torch.float16, torch.float32
_OLDEST_CUDA = (8, 0)


class Groups:
    """``ends`` has, for each expert, the number of the row after its last."""

    def __init__(self, ends: torch.Tensor) -> None:
        self.ends = ends

    @functools.cached_property
    def bounds(self) -> list[int]:
        """Expert ``e`` has the rows from ``bounds[e]`` to ``bounds[e + 1]``. To read this waits for the device."""
        return [0, *self.ends.tolist()]


class LowRank(NamedTuple):
    """An adapter, which adds ``scale * first[e] @ second[e]`` to what expert ``e`` multiplies its rows by."""

    first: torch.Tensor  # experts, inputs, rank
    second: torch.Tensor  # experts, rank, outputs
    scale: float


def grouped(rows: torch.Tensor, matrices: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """``matrices`` has the shape (experts, inputs, outputs)."""
    if _suits_kernel(rows, matrices):
        return F.grouped_mm(rows, matrices, offs=ends)
    runs = rows.tensor_split(ends[:-1].tolist())
    with torch.autocast(rows.device.type, enabled=False):
        return torch.cat([run @ matrix for run, matrix in zip(runs, matrices, strict=True)])


def packed_product(rows: torch.Tensor, stack: Stack, is_transposed: bool, groups: Groups) -> torch.Tensor:
    """A stack that ``is_transposed`` has the shape (experts, inputs, outputs)."""
    return _PackedProduct.apply(rows, stack, is_transposed, groups)


def low_rank_product(rows: torch.Tensor, adapter: LowRank, groups: Groups) -> torch.Tensor:
    return _LowRankProduct.apply(rows, adapter.first, adapter.second, adapter.scale, groups.ends)


class _PackedProduct(torch.autograd.Function):
    """Autograd would keep every unpacked piece for the backward pass. This unpacks them again."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, stack: Stack, is_transposed: bool, groups: Groups) -> torch.Tensor:
        ctx.arguments = stack, not is_transposed, groups
        return _piece_by_piece(rows, stack, is_transposed, groups)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return _PackedProduct.apply(gradient.contiguous(), *ctx.arguments), None, None, None


def _piece_by_piece(rows: torch.Tensor, stack: Stack, is_transposed: bool, groups: Groups) -> torch.Tensor:
    """Experts without rows stay packed, and in decoding those are nearly all."""
    bounds = groups.bounds
    result = rows.new_empty(len(rows), stack.shape[2 if is_transposed else 1])
    chosen = (expert for expert in range(stack.shape[0]) if bounds[expert] < bounds[expert + 1])
    for start, stop, matrices in stack.unpacked(chosen, rows.dtype):
        own = slice(bounds[start], bounds[stop])
        matrices = matrices if is_transposed else matrices.mT
        if stop - start == 1:
            torch.mm(rows[own], matrices[0], out=result[own])
        else:
            result[own] = grouped(rows[own], matrices, groups.ends[start:stop] - own.start)
        del matrices
    return result


class _LowRankProduct(torch.autograd.Function):
    """The kernel needs the factors in another layout than PEFT's. Autograd would keep those copies for each call."""

    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, first: torch.Tensor, second: torch.Tensor, scale: float, ends: torch.Tensor
    ) -> torch.Tensor:
        narrow = grouped(rows, _by_rank(first.mT, rows.dtype).mT, ends).mul_(scale)
        ctx.save_for_backward(rows, first, second, narrow, ends)
        ctx.scale = scale
        return grouped(narrow, _by_rank(second, rows.dtype), ends)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows, first, second, narrow, ends = ctx.saved_tensors
        gradient = gradient.contiguous()
        rank = second.shape[1]
        of_narrow = grouped(gradient, _by_rank(second, rows.dtype).mT, ends).mul_(ctx.scale)
        of_rows = of_first = of_second = None
        if ctx.needs_input_grad[0]:
            of_rows = grouped(of_narrow, _by_rank(first.mT, rows.dtype), ends)
        if ctx.needs_input_grad[1]:
            of_first = _summed_over_rows(of_narrow, rows, ends)[:, :rank].mT
        if ctx.needs_input_grad[2]:
            of_second = _summed_over_rows(narrow, gradient, ends)[:, :rank]
        return of_rows, of_first, of_second, None, None


def _by_rank(factor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A factor of the shape (experts, rank, width), contiguous and with zeros up to a rank that is aligned."""
    experts, rank, width = factor.shape
    multiple = _ALIGNMENT // dtype.itemsize
    padding = -rank % multiple
    if factor.dtype == dtype and factor.is_contiguous() and not (padding or factor.storage_offset() % multiple):
        return factor
    result = factor.new_empty((experts, rank + padding, width), dtype=dtype)
    result[:, :rank] = factor
    result[:, rank:] = 0
    return result


def _summed_over_rows(left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """For each expert, ``left.T @ right`` over its rows."""
    if _suits_kernel(left, right):
        return F.grouped_mm(left.T, right, offs=ends)
    cuts = ends[:-1].tolist()
    runs = zip(left.tensor_split(cuts), right.tensor_split(cuts), strict=True)
    with torch.autocast(left.device.type, enabled=False):
        return torch.stack([one.T @ other for one, other in runs])


def _suits_kernel(rows: torch.Tensor, other: torch.Tensor) -> bool:
    if rows.dtype not in _KERNEL_DTYPES or (rows.is_cuda and not _has_kernel(rows.device)):
        return False
    multiple = _ALIGNMENT // rows.dtype.itemsize
    widths = (rows.shape[1], *other.shape[1:], rows.storage_offset(), other.storage_offset())
    return not any(width % multiple for width in widths)


@functools.cache
def _has_kernel(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= _OLDEST_CUDA
