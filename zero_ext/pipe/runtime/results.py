"""Sums a step's losses where they arise, and gives every rank the same result."""

import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils import _pytree as pytree

from zero_ext.errors import ZeroExtError
from zero_ext.pipe.loss import LossSum
from zero_ext.pipe.runtime import boundary, wire
from zero_ext.tensors import tensors_in

_OWNER = "The loss stage"
UNLIKE_LOSSES = (
    "The replicas' losses cannot be averaged, since they differ in shape, in the names of the additional "
    "losses, or in being a LossSum."
)


class Means(NamedTuple):
    """Means over micro-batches. With a ``LossSum``, ``value`` is that of the totals, ``targets`` of the counts."""

    value: Any
    additional: dict[str, torch.Tensor] | None
    targets: torch.Tensor | None

    def loss(self) -> Any:
        return self.value if self.targets is None else _ratio(self.value, self.targets)

    def layout_digest(self) -> int:
        """Equal on replicas whose results can be averaged. Raises for a result that cannot be sent."""
        description, tensors = boundary.take_apart(tuple(self), _OWNER, "the loss")
        return zlib.crc32(repr((description, [tensor.shape for tensor in tensors])).encode())


class LossAccumulator:
    """What the loss stage keeps of a step: running sums or each micro-batch's value, and logits if asked."""

    def __init__(
        self,
        num_micro_batches: int,
        *,
        additional_losses: Callable[[], Mapping[str, Any] | None] = lambda: None,
        typical_count: Callable[[float], float] | None = None,
        computes_loss: bool = True,
        average: bool = True,
        keep_logits: bool | str = False,
    ) -> None:
        """``typical_count`` turns this rank's first count into one that all replicas share. It is for fp16."""
        self.num_micro_batches, self.computes_loss = num_micro_batches, computes_loss
        self.keeps_logits, self._joins_logits = bool(keep_logits), keep_logits != "list"
        self._additional_losses, self._typical_count, self.averages = additional_losses, typical_count, average
        self._count: torch.Tensor | None = None
        self.scale = 1.0  # of the backward passes
        self.discard()

    def add(self, value: Any, logits: Any, metrics: Mapping[str, Any] | None = None) -> None:
        if self.keeps_logits:
            self._logits.append(logits)
        if self._values and self.averages and isinstance(value, LossSum) != (self._count is not None):
            raise ZeroExtError("loss_fn returned a LossSum for some micro-batches only. Return one for all of them.")
        if isinstance(value, LossSum):
            total, count = _widened(value.total), _widened(value.count)
            if total.numel() != 1 or count.numel() != 1:
                raise ZeroExtError("A LossSum holds one total and one count. Sum each of them over the micro-batch.")
            total, count = total.reshape(()), count.reshape(()).to(total, non_blocking=True)
            if self.averages:
                value, self._count = total, count if self._count is None else self._count + count
            else:
                value = _ratio(total, count)
        value = list(value) if type(value) is tuple else value
        if not self.averages:
            self._values.append(value)
        elif self._values:
            pytree.tree_map(_add_into, self._values[0], value)
        else:
            self._values.append(pytree.tree_map(_widened, value))
        for name, loss in (metrics or self._additional_losses() or {}).items():
            self._additional[name] = _widened(loss) + self._additional.get(name, 0)

    def settle_scale(self) -> None:
        """Before each backward pass of the loss stage, whether or not the step has failed.

        The step's count is known only at its end, so gradients are divided by it then. Until then
        they would overflow fp16, unless divided by about as much. A power of two changes no bit.
        """
        if self._typical_count is not None:
            agree, self._typical_count = self._typical_count, None
            typical = agree(0.0 if self._count is None else self._count.item())
            if self._count is not None:
                self.scale = 2.0 ** -max(math.frexp(typical)[1] - 1, 0)

    def close(self) -> tuple[Means, Any]:
        """The step's result, and its logits."""
        value = pytree.tree_map(self._mean, self._values[0]) if self.averages else self._values
        additional = {name: self._mean(total) for name, total in self._additional.items()}
        means = Means(value, additional or None, self._mean(self._count))
        logits = None if not self.keeps_logits else _concatenated(self._logits) if self._joins_logits else self._logits
        self.discard()
        return means, logits

    def discard(self) -> None:
        self._values: list[Any] = []
        self._additional: dict[str, torch.Tensor] = {}
        self._logits: list[Any] = []
        self._count = None

    def _mean(self, total: Any) -> Any:
        return total if total is None else total.div_(self.num_micro_batches)


def _ratio(total: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    return total / torch.where(count > 0, count, 1)


def _widened(value: Any) -> Any:
    """A copy to sum into. Half precision would round a long sum away."""
    if value is None:
        return None
    tensor = torch.as_tensor(value).detach()
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True)


def _add_into(total: Any, value: Any) -> None:
    if total is None:
        return
    value = torch.as_tensor(value).detach()
    if value.shape != total.shape:
        raise ZeroExtError(
            f"Results of shapes {tuple(total.shape)} and {tuple(value.shape)} cannot be averaged over micro-batches. "
            "Pass reduce_output=None to eval_batch to get each micro-batch's result."
        )
    total.add_(value)


def _concatenated(outputs: list[Any]) -> Any:
    """The outputs joined along dimension 0, or the list itself where their shapes forbid that."""
    leaves, specs = zip(*map(pytree.tree_flatten, outputs), strict=True)
    if any(spec != specs[0] for spec in specs):
        return list(outputs)
    columns = list(zip(*leaves, strict=True))
    for column in columns:
        tensors = all(isinstance(leaf, torch.Tensor) and leaf.dim() > 0 for leaf in column)
        if not (all(leaf is None for leaf in column) or (tensors and len({leaf.shape[1:] for leaf in column}) == 1)):
            return list(outputs)
    return pytree.tree_unflatten([None if column[0] is None else torch.cat(column) for column in columns], specs[0])


def mean_over(group: Any, value: Any, device: torch.device) -> Any:
    """The mean of ``value`` over data-parallel replicas."""
    if not (tensors := tensors_in(value)):
        return value
    flat = torch.cat([tensor.flatten().to(device) for tensor in tensors])
    dist.all_reduce(flat, group=group)
    parts = iter(flat.div_(group.size()).split([tensor.numel() for tensor in tensors]))
    return pytree.tree_map_only(
        torch.Tensor, lambda tensor: next(parts).view(tensor.shape).to(tensor, copy=True), value
    )


def share(value: Any, source: int, pipeline: Any, group: Any, device: torch.device) -> Any:
    """Carry ``value`` from the loss stage's rank to the rest of its pipeline.

    ``pipeline`` is their side channel, and ``group`` their process group for what lies on a device.
    """
    if group.size() == 1:
        return value
    is_source, head, buffers = dist.get_rank() == source, b"", []
    if is_source:
        packed = wire.pack_value(value, device, _OWNER)
        head, buffers = wire.head_of(packed), packed.buffers
    sizes, header = wire.read_head(pipeline.broadcast(head, source))
    if sizes:
        flat = torch.cat(buffers) if is_source else torch.empty(sum(sizes), dtype=torch.uint8, device=device)
        dist.broadcast(flat, source, group)
        buffers = [part.clone() for part in flat.split(sizes)]
    return value if is_source else wire.unpack_value(wire.PackedMessage(header, buffers), device)
