"""Logits that are not computed until something other than a cross-entropy needs them.

The head's product leaves a *stand-in* in the autograd graph: one number, expanded to the shape of the logits.
Gradients come back through it, so the hooks by which ZeRO-3 gathers the head's weight fire as usual. A chunked
loss sends back a *token* of the same kind, and leaves a *claim* on the product, which then computes the gradients.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree

from zero_ext.errors import ZeroExtError
from zero_ext.pipe.chunked_loss.kernel import Gradients, Operands, Step, TiledCrossEntropy
from zero_ext.tensors import function_name, tensors_in

_METADATA = {"shape", "dtype", "device", "ndim", "layout", "requires_grad", "is_cuda", "is_meta", "is_sparse"}
_METADATA |= {"size", "dim", "numel", "is_floating_point", "__len__", "__hash__"}
_ELEMENTWISE = {"mul", "div", "true_divide", "add", "sub", "neg", "tanh", "sigmoid", "clamp", "clip", "__rsub__"}
_CASTS = {"float", "double", "to", "type"}
_RESHAPES = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous"}


class _Claims:
    """What the product's backward pass has to do. It holds no operand, since ZeRO-3 frees the weight in between."""

    def __init__(self, token: torch.Tensor) -> None:
        self.token = token
        self.losses: list[tuple[TiledCrossEntropy, torch.Tensor]] = []
        self.made_whole = False


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, claims: _Claims, hidden: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
        ctx.claims = claims
        ctx.save_for_backward(hidden, weight, bias)
        # Code that reads the memory behind torch's back must not get plausible numbers.
        return weight.new_full((), torch.nan).expand(*hidden.shape[:-1], len(weight))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        claims, needs, (hidden, weight, bias) = ctx.claims, ctx.needs_input_grad[1:], ctx.saved_tensors
        operands = Operands(hidden.reshape(-1, hidden.shape[-1]), weight, bias)
        losses, claims.losses = claims.losses, []
        parts = [loss.gradients(operands, needs, scale) for loss, scale in losses]
        if gradient.data_ptr() != claims.token.data_ptr():
            if not claims.made_whole and len(losses) < 2:
                raise ZeroExtError(
                    "Something changes the gradient of the logits, which the chunked loss cannot follow."
                )
            parts.append(_linear_gradients(operands, needs, gradient.reshape(-1, len(weight))))
        sums = [None if terms[0] is None else sum(terms[1:], terms[0]) for terms in zip(*parts, strict=True)]
        return None, None if sums[0] is None else sums[0].view(hidden.shape), *sums[1:]


def _linear_gradients(operands: Operands, needs: tuple[bool, ...], gradient: torch.Tensor) -> Gradients:
    return [
        gradient @ operands.weight if needs[0] else None,
        gradient.t() @ operands.hidden if needs[1] else None,
        gradient.sum(0) if needs[2] else None,
    ]


class _Head:
    """One product, for as long as any lazy logits refer to it."""

    def __init__(self, operands: Operands, on_whole: Callable[[], None], products: Any) -> None:
        self.given, self.on_whole, self.products = operands, on_whole, products
        products.add(self)
        self.values = Operands(*(None if operand is None else operand.detach() for operand in operands))  # type: ignore[arg-type]
        self.needs = [torch.is_grad_enabled() and operand is not None and operand.requires_grad for operand in operands]
        self.claims = _Claims(operands.weight.new_zeros(()))
        self.members: list[weakref.ref[LazyLogits]] = []
        self._version = operands.hidden._version

    def operands(self) -> Operands:
        if self.values.hidden._version != self._version:
            raise ZeroExtError("The head's input was changed in place after the head ran. Change a copy of it.")
        return self.values

    def make_whole(self) -> None:
        """All members at once and in order, so that a later write to one reaches its views and nothing else."""
        self.claims.made_whole = True
        self.on_whole()
        members, self.members = self.members, []
        with torch.set_grad_enabled(any(self.needs)), torch.autocast(self.claims.token.device.type, enabled=False):
            for reference in members:
                if (member := reference()) is not None:
                    member.compute()


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stand_in: torch.Tensor, head: _Head) -> torch.Tensor:
        hidden, weight, bias = head.operands()
        whole = hidden.new_empty(stand_in.shape)  # not a view, so that it may be written to
        flat = hidden.reshape(-1, hidden.shape[-1]), weight.t()
        rows = whole.view(-1, len(weight))
        torch.mm(*flat, out=rows) if bias is None else torch.addmm(bias, *flat, out=rows)
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return gradient, None


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stand_in: torch.Tensor, head: _Head, loss: TiledCrossEntropy, needs: Any) -> torch.Tensor:
        ctx.claims, ctx.loss, ctx.shape = head.claims, loss, stand_in.shape
        hidden = head.operands().hidden
        return loss.total(head.values._replace(hidden=hidden.reshape(-1, hidden.shape[-1])), needs)

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> Any:
        ctx.claims.losses.append((ctx.loss, scale))
        return ctx.claims.token.expand(ctx.shape), None, None, None


class _Derived(torch.autograd.Function):
    """The stand-in for an operation's result. Only a custom autograd function sends a gradient through it."""

    @staticmethod
    def forward(ctx: Any, stand_in: torch.Tensor, head: _Head, path: Any, shape: Any, dtype: Any) -> torch.Tensor:
        ctx.head, ctx.path = head, path
        return stand_in.new_full((), torch.nan, dtype=dtype).expand(shape)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        result = raw = F.linear(*ctx.head.values).requires_grad_()
        with torch.enable_grad():
            for operation in ctx.path:
                result = operation(result)
        return torch.autograd.grad(result, raw, gradient)[0], None, None, None, None


class LazyLogits(torch.Tensor):
    """It records elementwise steps and choices of rows. Any other use computes the logits, and works on those."""

    _head: _Head
    _parent: "LazyLogits | None"
    _path: tuple[Step, ...]  # every operation since the product
    _steps: tuple[Step, ...]  # the elementwise ones among them
    _rows: torch.Tensor  # each row's number in the product
    _is_direct: bool  # no hook of a module has seen it yet
    _whole: torch.Tensor | None

    @classmethod
    def of(cls, operands: Operands, on_whole: Callable[[], None], products: Any) -> "LazyLogits":
        """``products`` is a weak set, which gains this one."""
        head = _Head(operands, on_whole, products)
        with torch._C.DisableTorchFunction():
            stand_in = _Product.apply(head.claims, *operands)
            rows = torch.arange(stand_in.shape[:-1].numel(), device=stand_in.device).view(stand_in.shape[:-1])
            return cls._new(stand_in, head, rows, is_direct=True)

    @classmethod
    def _new(cls, stand_in: torch.Tensor, head: _Head, rows: torch.Tensor, is_direct: bool = False) -> "LazyLogits":
        lazy = stand_in.as_subclass(cls)
        lazy._head, lazy._rows, lazy._is_direct = head, rows, is_direct
        lazy._parent, lazy._path, lazy._steps, lazy._whole = None, (), (), None
        head.members.append(weakref.ref(lazy))
        return lazy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function_name(func)
        with torch._C.DisableTorchFunctionSubclass():
            if args and isinstance(lazy := args[0], cls) and lazy._whole is None:
                result = func(*args, **kwargs) if name in _METADATA else lazy._recorded(name, func, args[1:], kwargs)
                if result is not None:
                    return result
            args, kwargs = pytree.tree_map_only(cls, cls.whole, (args, kwargs))
            return func(*args, **kwargs)

    def whole(self) -> torch.Tensor:
        if self._whole is None:
            with torch._C.DisableTorchFunctionSubclass():
                self._head.make_whole()
        assert self._whole is not None
        return self._whole

    def compute(self) -> None:
        if self._parent is None:
            self._whole = _Whole.apply(self, self._head)
        else:
            self._whole, self._parent = self._path[-1](self._parent.whole()), None

    def _recorded(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of the call, or None if that takes the whole logits."""

        def operation(tensor: torch.Tensor) -> torch.Tensor:
            return func(tensor, *args, **kwargs)

        if name == "detach" and self._parent is None and not torch.is_grad_enabled():  # as ZeRO-3's hooks do
            return self._new(operation(self), self._head, self._rows)
        if self.requires_grad and not torch.is_grad_enabled():
            return None
        if func is F.cross_entropy:
            return self._cross_entropy(*args, **kwargs)
        tensors = tensors_in((args, kwargs))
        if name == "add" and len(args) == len(tensors) == 1 and not kwargs and self._takes_as_bias(args[0]):
            return self.of(
                self._head.given._replace(bias=args[0].reshape(-1)), self._head.on_whole, self._head.products
            )
        if any(tensor.dim() or tensor.requires_grad or isinstance(tensor, LazyLogits) for tensor in tensors):
            return None
        if name in _ELEMENTWISE or name in _CASTS:
            return self._after_step(operation)
        if name in _RESHAPES or name == "__getitem__":
            return self._after_choice_of_rows(name, operation)
        return None

    def _takes_as_bias(self, other: torch.Tensor) -> bool:
        fits = other.shape[-1:] == self.shape[-1:] and other.numel() == self.shape[-1] and other.dim() <= self.dim()
        return self._is_direct and self._head.given.bias is None and fits and other.dtype == self.dtype

    def _after_step(self, step: Step) -> "LazyLogits | None":
        given = torch.empty((0,) * self.dim(), dtype=self.dtype, device=self.device)
        result = step(given)
        if result is given:
            return self
        if not isinstance(result, torch.Tensor) or not result.is_floating_point() or result.device != self.device:
            return None
        return self._derived(step, self._rows, (*self._steps, step), result.dtype)

    def _after_choice_of_rows(self, name: str, operation: Step) -> "LazyLogits | None":
        classes = self.shape[-1]
        if name == "__getitem__":
            chosen = operation(self._rows[..., None].expand(self.shape))
            rows = chosen[..., 0] if chosen.shape[-1:] == (classes,) and chosen.stride(-1) == 0 else None
        else:
            chosen = operation(torch.empty(self.shape, dtype=self.dtype, device="meta"))
            keeps_classes = chosen.shape[-1:] == (classes,) and chosen.dtype == self.dtype
            rows = self._rows.reshape(chosen.shape[:-1]) if keeps_classes else None
        return None if rows is None else self._derived(operation, rows, self._steps, self.dtype)

    def _derived(self, operation: Step, rows: torch.Tensor, steps: Any, dtype: torch.dtype) -> "LazyLogits":
        path, shape = (*self._path, operation), (*rows.shape, self.shape[-1])
        lazy = self._new(_Derived.apply(self._root(), self._head, path, shape, dtype), self._head, rows)
        lazy._parent, lazy._path, lazy._steps = self, path, steps
        return lazy

    def _root(self) -> "LazyLogits":
        return self if self._parent is None else self._parent._root()

    def _cross_entropy(self, target: torch.Tensor, **options: Any) -> torch.Tensor | None:
        unusual = any(options[name] is not None for name in ("weight", "size_average", "reduce"))
        by_index = self.dim() == 2 and target.shape == self._rows.shape and target.dtype is torch.int64
        smoothing, reduction = options["label_smoothing"], options["reduction"]
        if unusual or not by_index or reduction not in ("sum", "mean") or not 0 <= smoothing <= 1:
            return None
        counted = (target != options["ignore_index"]).nonzero().squeeze(1)
        targets = target[counted]
        if len(wrong := targets[(targets < 0) | (targets >= self.shape[-1])]):
            raise IndexError(f"Target {int(wrong[0])} is out of bounds: the head has {self.shape[-1]} classes.")
        loss = TiledCrossEntropy(self._rows[counted], targets, self._steps, smoothing)
        total = _Loss.apply(self._root(), self._head, loss, [self.requires_grad and need for need in self._head.needs])
        result = total if reduction == "sum" else total / len(targets)
        return result if torch.is_autocast_enabled(self.device.type) else result.to(self.dtype)
