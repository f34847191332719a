"""Refuses a gradient hook on a tied weight unless the pipeline can apply it exactly.

In an unsplit model the hook sees the gradient of all uses at once. Here each stage's copy sees only its own,
which gives the same sum only if the hook is linear, as scaling and masking are.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from zero_ext.errors import ZeroExtError

_FACTOR = -(2.0**21)  # takes a small probe beyond any likely threshold, and keeps it within fp16's range


class TiedHookCheck:
    def __init__(self) -> None:
        self._linear: set[int] = set()  # the ids of hooks' handles

    @contextmanager
    def watching(self, weights: Iterable[torch.Tensor]) -> Iterator[None]:
        """A hook that only looks at the gradient is never called more often than it would be anyway."""
        tables: list[Any] = [weight._backward_hooks for weight in weights if weight._backward_hooks]
        unchecked = [(table, key, hook) for table in tables for key, hook in table.items() if key not in self._linear]
        for table, key, hook in unchecked:
            table[key] = functools.partial(self._call, key, hook)
        try:
            yield
        finally:
            for table, key, hook in unchecked:
                if key in table:
                    table[key] = hook

    def _call(self, key: int, hook: Callable[[torch.Tensor], Any], gradient: torch.Tensor) -> Any:
        version, result = gradient._version, hook(gradient)
        changes = (result is not None and result is not gradient) or gradient._version != version
        if changes and key not in self._linear:
            if not _is_linear(hook, gradient):
                raise ZeroExtError(
                    "A gradient hook on a tied weight is not linear, and each stage sees only its own part of that "
                    "gradient. Scale or mask it in the hook, and clip with gradient_clipping."
                )
            self._linear.add(key)
        return result


def _is_linear(hook: Callable[[torch.Tensor], Any], like: torch.Tensor) -> bool:
    def applied(gradient: torch.Tensor) -> torch.Tensor:
        result = hook(gradient := gradient.clone())
        return (gradient if result is None else result).float()

    probe = torch.arange(like.numel(), device=like.device).view(like.shape).remainder(7).sub(3).to(like.dtype) / 1024
    small, large = applied(probe) * _FACTOR, applied((probe.float() * _FACTOR).to(like.dtype))
    return bool((small - large).norm() <= 0.02 * large.norm()) or not large.isfinite().all()
