"""A weight that stays in its file until something needs its values.

It has the shape, dtype and device of the loaded weight, and every operation on it runs on the values. They stay in
memory if the operation may write to them or returns a view of them, or if they are used often. Only detaching,
casting, moving and deep copies need no values, so they give another deferred tensor.
"""

import copy
import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from zero_ext.tensors import become

aten = torch.ops.aten
# DoRA looks at each weight once. A model that is being run should not go to its files for every token.
_USES_WITHOUT_KEEPING = 2
# These pass over a meta tensor in silence, as ``torch.nn.init.trunc_normal_`` does, which would lose a write.
_SKIP_META_TENSORS = ("torch", "transformers", "peft", "accelerate", "deepspeed", "zero_ext")


@dataclasses.dataclass(eq=False)
class _Values:
    """What a deferred tensor shares with its aliases, such as its entry in a ``state_dict``."""

    load: Callable[[], torch.Tensor]
    casts: tuple[torch.dtype, ...]  # every dtype that the weight has had, since each may round it
    device: torch.device
    kept: torch.Tensor | None = None
    uses: int = 0

    @torch.inference_mode(False)
    def read(self) -> torch.Tensor:
        value = self.load()
        for dtype in self.casts[:-1]:
            if torch.promote_types(value.dtype, dtype) != dtype:
                value = value.to(dtype)
        # The copy owns its memory. What was loaded is the reader's buffer, or a slice of a fused tensor.
        return value.to(self.device, self.casts[-1], copy=True, memory_format=torch.contiguous_format)

    def keep(self) -> torch.Tensor:
        if self.kept is None:
            self.kept = self.read()
        return self.kept

    def use(self, only_reads: bool) -> torch.Tensor:
        self.uses += 1
        if not only_reads or self.uses > _USES_WITHOUT_KEEPING or (self.kept is not None and _is_shared(self.kept)):
            return self.keep()
        stored = self.read()
        # Whoever took ``.data`` or a view has dropped it again, perhaps without writing.
        if self.kept is not None and torch.equal(self.kept, stored):
            self.kept = None
        return stored if self.kept is None else self.kept

    def cast(self, device: torch.device | str, dtype: torch.dtype) -> "_Values":
        return _Values(self.load, (*self.casts, dtype), torch.empty(0, device=device).device)


def _on_values(method: str) -> Callable[..., Any]:
    """For the methods of a tensor that go to its memory directly, and not through torch's operators."""
    return lambda self, *args, **kwargs: getattr(self.loaded(), method)(*args, **kwargs)


class Deferred(torch.Tensor):
    """It is built on a meta tensor, so that torch raises where it cannot ask for the values, and invents none."""

    @staticmethod
    @torch.inference_mode(False)
    def of(values: _Values, like: torch.Tensor) -> "Deferred":
        strides = torch.empty(like.shape, device="meta").stride() if values.kept is None else values.kept.stride()
        meta = torch.empty_strided(like.shape, strides, dtype=values.casts[-1], device="meta")
        # On the storage, they follow ``tensor.data = other``, go with ``become``, and are not among the attributes.
        meta.untyped_storage().values = values  # type: ignore[attr-defined]
        return torch.Tensor._make_subclass(Deferred, meta, dispatch_device=True)

    @property
    def held(self) -> _Values:
        return super().untyped_storage().values  # type: ignore[attr-defined]

    @property
    def is_meta(self) -> bool:  # type: ignore[override]
        """Tells a script that the values are still in the file. The libraries must take the weight for a loaded one."""
        asker = sys._getframe(1).f_globals.get("__name__", "")
        return self.held.kept is None and asker.partition(".")[0] not in _SKIP_META_TENSORS

    def loaded(self) -> torch.Tensor:
        """An ordinary parameter or tensor in the same memory."""
        self.held.uses += _USES_WITHOUT_KEEPING  # the caller may hold on to a bare address
        twin = _dressed_as(self, self.data)
        vars(twin).update({name: value for name, value in vars(self).items() if name != "_is_param"})
        return twin

    @property
    def data(self) -> torch.Tensor:
        return self.held.keep().data

    @data.setter
    def data(self, other: torch.Tensor) -> None:
        if not isinstance(other, Deferred):
            other = Deferred.of(_Values(other.data.detach, (other.dtype,), other.device, kept=other.data), other)
        torch.Tensor.data.__set__(self, other)  # type: ignore[attr-defined]

    untyped_storage, data_ptr, const_data_ptr = map(_on_values, ["untyped_storage", "data_ptr", "const_data_ptr"])
    numpy, tolist, __dlpack__, as_subclass = map(_on_values, ["numpy", "tolist", "__dlpack__", "as_subclass"])
    new, new_tensor, apply_, map_, map2_ = map(_on_values, ["new", "new_tensor", "apply_", "map_", "map2_"])
    __reduce_ex__, __repr__ = map(_on_values, ["__reduce_ex__", "__repr__"])  # type: ignore[assignment]

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        if self.held.kept is not None:
            return copy.deepcopy(self.loaded(), memo)
        return _dressed_as(self, Deferred.of(self.held.cast(self.device, self.dtype), self))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch._has_compatible_shallow_copy_type and isinstance(args[0], Deferred):
            return not args[1].is_meta  # or else Module.to would make new parameters, without ties and hooks
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if function is torch.ops.prim.device.default:
            return first.held.device
        if function is aten.detach.default:
            return Deferred.of(first.held, first)
        if function is aten._to_copy.default and _is_cast_later(first.held, kwargs):
            first.held.uses += 1
            target = kwargs.get("device") or first.device, kwargs.get("dtype") or first.dtype
            return Deferred.of(first.held.cast(*target), first)
        if torch.Tag.inplace_view in function.tags and isinstance(first, Deferred):
            first.data = function(first.data, *args[1:], **kwargs)  # the shape may change, as in ``set_``
            return first
        # Operators of other libraries, and collectives too, write to arguments without declaring it.
        only_reads = function.namespace == "aten" and not (function.is_view or function._schema.is_mutable)
        args, kwargs = tree_map_only(Deferred, lambda tensor: tensor.held.use(only_reads), (args, kwargs))
        return function(*args, **kwargs)


def unread(shape: tuple[int, ...], dtype: torch.dtype, load: Callable[[], torch.Tensor]) -> Deferred:
    """A tensor on the CPU whose values ``load`` gives, in any dtype."""
    return Deferred.of(_Values(load, (dtype,), torch.device("cpu")), torch.empty(shape, device="meta"))


def defer(param: nn.Parameter, load: Callable[[], torch.Tensor]) -> None:
    """Make a meta parameter an unread one."""
    become(param, unread(param.shape, param.dtype, load).requires_grad_(param.requires_grad))
    param._is_param = True  # torch's mark for a parameter of another class


def settle(tensor: Deferred, device: torch.device | str, dtype: torch.dtype) -> None:
    """Make it an ordinary parameter or tensor. Unread values go straight to ``device``, as ``dtype``."""
    values, gradient = tensor.held, tensor.grad
    if values.kept is None and (torch.device(device), dtype) != (tensor.device, tensor.dtype):
        values = values.cast(device, dtype)
    become(tensor, _dressed_as(tensor, values.keep().data.to(device, dtype)))
    vars(tensor).pop("_is_param", None)
    tensor.grad = None if gradient is None else gradient.to(device, dtype)


def _dressed_as(like: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    if isinstance(like, nn.Parameter):
        return nn.Parameter(value, like.requires_grad)
    return value.requires_grad_(like.requires_grad)


def _is_shared(tensor: torch.Tensor) -> bool:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2  # the tensor and the storage's object


def _is_cast_later(values: _Values, options: dict[str, Any]) -> bool:
    is_plain = options.get("memory_format") in (None, torch.preserve_format) and not options.get("pin_memory")
    stays_real = options.get("device") != torch.device("meta")
    return is_plain and stays_real and values.kept is None and values.uses < _USES_WITHOUT_KEEPING
