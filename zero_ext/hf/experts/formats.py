"""Folders in MXFP4 or FP8. To the rest of the loader, they hold ordinary tensors, each decoded as it is read."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import modeling_utils

from zero_ext.errors import ZeroExtError
from zero_ext.hf import quantizing
from zero_ext.hf.stored import StoredTensor
from zero_ext.patching import Patches

_METHODS = "mxfp4", "fp8"
_FP8 = torch.float8_e4m3fn, torch.float8_e5m2
_EXPONENT_BIAS = 127  # of a scale that is stored as a byte


class Encoding(NamedTuple):
    method: str
    block: tuple[int, int] | None  # the rows and columns that share a scale in FP8


def encoding_of(config: Any) -> Encoding | None:
    """``config`` is the ``quantization_config`` that a folder has, if any."""
    if not config or quantizing.method_of(config) not in _METHODS:
        return None
    block = quantizing.settings_of(config).get("weight_block_size")
    return Encoding(quantizing.method_of(config), (block[0], block[1]) if block else None)


def asks_to_dequantize(config: Any) -> bool:
    """As ``Mxfp4Config(dequantize=True)`` does."""
    return encoding_of(config) is not None and bool(quantizing.settings_of(config).get("dequantize"))


@contextmanager
def taken_for_unquantized(encoding: Encoding | None) -> Iterator[None]:
    """Within the block, Transformers builds an ordinary model, and accepts a ``quantization_config`` for it."""

    def without_stored_method(stock: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
        for part in (config, config.get_text_config(decoder=True)):
            vars(part).pop("quantization_config", None)
        return stock(config, *args, **kwargs)

    patches = Patches()
    if encoding is not None:
        patches.wrap(modeling_utils, "get_hf_quantizer", without_stored_method)
    try:
        yield
    finally:
        patches.undo()


def decoded(tensors: Mapping[str, StoredTensor], encoding: Encoding, dtype: torch.dtype) -> dict[str, StoredTensor]:
    """The tensors that the folder would hold if it were not quantized. ``dtype`` is the model's."""
    found = dict(tensors)
    for key, codes in tensors.items():
        if encoding.method == "mxfp4" and key.endswith("_blocks"):
            name = key.removesuffix("_blocks")
            found[name] = _Mxfp4.of(name, found.pop(key), _take_scales(found, key, f"{name}_scales"))
        elif codes.dtype in _FP8:
            found[key] = _Fp8.of(codes, _take_scales(found, key, f"{key}_scale_inv"), encoding.block, dtype)
        elif f"{key}_scale_inv" in tensors:
            raise ZeroExtError(f"{key} has scales, and is stored as {codes.dtype}. zero_ext decodes only FP8 there.")
        elif key.endswith("activation_scale"):  # inputs are not quantized here
            del found[key]
    return found


def _take_scales(tensors: dict[str, StoredTensor], key: str, scales: str) -> StoredTensor:
    if scales not in tensors:
        raise ZeroExtError(
            f"{key} is quantized, and the files lack its scales, {scales}. Download the model again, or dequantize it "
            "with Transformers and save that."
        )
    return tensors.pop(scales)


@dataclass(frozen=True, eq=False)
class _Mxfp4(StoredTensor):
    """A stack of experts. The files have it transposed, with two values in a byte and 32 to a scale."""

    codes: StoredTensor
    scales: StoredTensor

    @classmethod
    def of(cls, name: str, codes: StoredTensor, scales: StoredTensor) -> "_Mxfp4":
        if len(codes.shape) != 4 or codes.shape[:3] != scales.shape:
            raise ZeroExtError(
                f"{codes.key} has the shape {codes.shape}, which does not suit scales of {scales.shape}."
            )
        experts, outputs, blocks, pairs = codes.shape
        return cls(codes.file, name, torch.bfloat16, [experts, 2 * pairs * blocks, outputs], codes, scales)

    def read(self) -> torch.Tensor:
        return self.read_rows(0, self.shape[0])

    def read_rows(self, start: int, stop: int) -> torch.Tensor:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        codes = self.codes.read_rows(start, stop)
        scales = self.scales.read_rows(start, stop)
        result = torch.empty(len(codes), *self.shape[1:], dtype=self.dtype)
        for expert in range(len(codes)):  # decoding takes several times the memory of its result
            result[expert] = convert_moe_packed_tensors(codes[expert, None], scales[expert, None])[0]
        return result


@dataclass(frozen=True, eq=False)
class _Fp8(StoredTensor):
    """A matrix or a stack of them, with a scale for each block. The last blocks may be cut short."""

    codes: StoredTensor
    scales: StoredTensor
    grid: tuple[int, int]
    block: tuple[int, int]

    @classmethod
    def of(cls, codes: StoredTensor, scales: StoredTensor, block: tuple[int, int] | None, dtype: torch.dtype) -> "_Fp8":
        *stack, rows, columns = codes.shape
        count = math.prod(scales.shape) // math.prod(stack)
        if count == 1:
            block = rows, columns
        grid = block and (math.ceil(rows / block[0]), math.ceil(columns / block[1]))
        if not block or not grid or (count > 1 and scales.shape != [*stack, *grid]):
            raise ZeroExtError(
                f"{codes.key} has the shape {codes.shape}, and scales of {scales.shape} do not cover it in blocks of "
                f"{block}, the config's weight_block_size."
            )
        return cls(codes.file, codes.key, dtype, codes.shape, codes, scales, grid, block)

    def read(self) -> torch.Tensor:
        return self._scaled(self.codes.read(), self._all_scales())

    def read_rows(self, start: int, stop: int) -> torch.Tensor:
        if len(self.shape) == 2:
            return self.read()[start:stop]
        return self._scaled(self.codes.read_rows(start, stop), self._all_scales()[start:stop])

    def _all_scales(self) -> torch.Tensor:
        scales = self.scales.read().view(*self.shape[:-2], *self.grid)
        return (scales.float() - _EXPONENT_BIAS).exp2() if scales.dtype == torch.uint8 else scales.float()

    def _scaled(self, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        result = torch.empty(codes.shape, dtype=self.dtype)
        rows, columns = codes.shape[-2:]
        matrices = zip(result.view(-1, rows, columns), codes.view(-1, rows, columns), strict=True)
        for (out, matrix), grid in zip(matrices, scales.reshape(-1, *self.grid), strict=True):
            factors = grid.repeat_interleave(self.block[0], 0).repeat_interleave(self.block[1], 1)
            out.copy_(matrix.float().mul_(factors[:rows, :columns]))
        return result
