"""Tells a write from the rounding errors that a temporary change leaves behind, by a sample of the values."""

import enum

import torch

_NARROWER = (torch.bfloat16, torch.float16, torch.float32)
_COARSEST = 1 / 32  # of the values' root mean square: no rounding error is larger


class Change(enum.IntEnum):
    NONE = 0
    CAST = 1
    """The values went through a narrower dtype and back."""
    ROUNDING = 2
    """Something was added and taken away again, as when an adapter is merged and unmerged."""
    WRITE = 3


def classify(before: torch.Tensor, after: torch.Tensor) -> Change:
    """For samples of values that are known to have changed.

    Rounding errors are spread all over, so a change that the sample does not show is a write.
    """
    if not before.is_floating_point() or before.itemsize < 2 or torch.equal(before, after):
        return Change.WRITE
    narrower = [dtype for dtype in _NARROWER if dtype is not before.dtype and dtype.itemsize <= before.itemsize]
    if any(torch.equal(before.to(dtype).to(before.dtype), after) for dtype in narrower):
        return Change.CAST
    # The arithmetic may have been done during a cast.
    dtype = next((dtype for dtype in narrower if torch.equal(after.to(dtype).to(after.dtype), after)), before.dtype)
    old, new = before.double(), after.double()
    error = (new - old).abs()
    overall, worst = (error.norm() / old.norm()).item(), (error.max() / old.abs().max()).item()
    noise = torch.finfo(dtype).eps * (0.5 if dtype.itemsize == 2 else 32)
    is_noise = overall <= noise and worst <= 4 * noise
    is_snapped = overall <= _COARSEST and worst <= 4 * _COARSEST and _snapped_to_a_grid(new, error)
    return Change.ROUNDING if is_noise or is_snapped else Change.WRITE


def _snapped_to_a_grid(new: torch.Tensor, error: torch.Tensor) -> bool:
    """Adding a large number and subtracting it clears a value's low bits, and moves it by no more than those."""
    mantissa, exponent = torch.frexp(new)
    digits = (mantissa * 2.0**53).long()
    lowest_bit = torch.ldexp((digits & -digits).double(), exponent - 53)
    largest_error = error.masked_fill(new == 0, 0).max()  # zero lies on every grid, so it cannot vouch for itself
    return bool((error <= 2 * torch.where(new == 0, largest_error, lowest_bit)).all())
