"""Writes safetensors one tensor at a time, in the sharded layout that Transformers loads.

The safetensors library writes a file's tensors all at once. Here each tensor goes to disk as it arrives.
"""

import itertools
import json
import os
import re
import shutil
from collections import Counter
from pathlib import Path
from types import TracebackType
from typing import Any, BinaryIO

import torch

from zero_ext.config.sizes import size_argument
from zero_ext.errors import ZeroExtError, warn
from zero_ext.staging import Staging
from zero_ext.tensors import host_memory

DEFAULT_SHARD_SIZE = "5GB"
ADAPTER = "adapter_model"

_CONFIGS = {"model": ("config.json", "generation_config.json"), ADAPTER: ("adapter_config.json",)}
_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_HEADER_ROOM = 256 * 2**10  # enough for about 2,000 tensors
_ALIGNMENT = 8
_HOST_COPY_BYTES = 2 * 2**20


def weight_files(folder: Path, stem: str) -> set[str]:
    """Those of a model or an adapter, in either of Transformers' formats."""
    pattern = rf"(pytorch_)?{re.escape(stem)}(-\d{{5}}-of-\d{{5}})?\.(safetensors|bin)(\.index\.json)?"
    return {path.name for path in folder.glob("*") if re.fullmatch(pattern, path.name) and path.exists()}


class ShardedWriter:
    """Writes ``model.safetensors``, or ``model-00001-of-0000N.safetensors`` files with their index, to ``folder``.

    Use it in a ``with`` block. Everything goes to the hidden folder ``staging``, where the caller may put other files
    too, such as a config. When the block ends without an error, it all replaces an earlier save in one step.
    ``max_shard_size=None`` asks for a single file.

    Transformers adds an adapter to the model that lies beside it. So a save of the other kind moves to a subfolder,
    unless ``onto_base`` says that the folder's model is the one that the new adapter belongs to.
    """

    def __init__(
        self,
        folder: str | os.PathLike,
        max_shard_size: int | str | None = DEFAULT_SHARD_SIZE,
        stem: str = "model",
        onto_base: bool = False,
    ) -> None:
        self._limit = None if max_shard_size is None else size_argument("max_shard_size", max_shard_size)
        self.folder, self._stem = Path(folder), stem
        self._displaced = ADAPTER if stem != ADAPTER else None if onto_base else "model"
        self._shards: list[_Shard] = []
        self._shard_of: dict[str, int] = {}
        self.sizes: Counter[torch.dtype] = Counter()  # the bytes that have been added

    def __enter__(self) -> "ShardedWriter":
        self._staging = Staging(self.folder)
        self.staging = self._staging.new
        self._start_shard()
        return self

    def add(self, name: str, tensor: torch.Tensor) -> None:
        """Write ``tensor``, from any device. The caller may change or free it afterwards."""
        if name in self._shard_of:
            raise ZeroExtError(f"two tensors are named {name}.")
        if tensor.is_meta or tensor.dtype not in _DTYPE_NAMES:
            raise ZeroExtError(f"{name} cannot be stored: it is a {tensor.dtype} tensor on the {tensor.device} device.")
        shard = self._shards[-1]
        if self._limit is not None and shard.size and shard.size + tensor.nbytes > self._limit:
            shard.finish()
            self._start_shard()
        self._shards[-1].add(name, tensor.detach())
        self._shard_of[name] = len(self._shards) - 1
        self.sizes[tensor.dtype] += tensor.nbytes

    @property
    def usual_dtype(self) -> torch.dtype:
        return next((kind for kind, _ in self.sizes.most_common() if kind.is_floating_point), torch.float32)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if error is None:
                self._shards[-1].finish()
                self._name_files()
                with self._staging.exclusive():
                    self._publish()
        finally:
            self._shards[-1].abandon()
            self._staging.close()

    def _start_shard(self) -> None:
        self._shards.append(_Shard(self.staging / f"{len(self._shards)}.part"))

    def _name_files(self) -> None:
        count, single = len(self._shards), f"{self._stem}.safetensors"
        names = [f"{self._stem}-{number:05d}-of-{count:05d}.safetensors" for number in range(1, count + 1)]
        for shard, name in zip(self._shards, names if count > 1 else [single], strict=True):
            shard.path.rename(self.staging / name)
        if count == 1:
            return
        index = {
            "metadata": {"total_size": self.sizes.total()},
            "weight_map": {name: names[number] for name, number in sorted(self._shard_of.items())},
        }
        (self.staging / f"{single}.index.json").write_text(json.dumps(index, indent=2) + "\n")

    def _publish(self) -> None:
        obsolete = {name for name in weight_files(self.folder, self._stem) if ".safetensors" in name}
        if self._displaced and (displaced := weight_files(self.folder, self._displaced)):
            displaced.update(name for name in _CONFIGS[self._displaced] if (self.folder / name).exists())
            self._set_aside(displaced, f"earlier_{self._displaced}")
            obsolete |= displaced
        marker, ends = _CONFIGS[ADAPTER][0], (".safetensors", ".safetensors.index.json")
        entries = [marker, "pytorch_model.bin", "pytorch_model.bin.index.json"]
        self._staging.publish(
            obsolete, entries + [stem + end for stem in (self._stem, "model") for end in ends], marker
        )

    def _set_aside(self, names: set[str], prefix: str) -> None:
        subfolder = next(name for n in itertools.count(1) if not (self.folder / (name := f"{prefix}_{n}")).exists())
        warn(f"Transformers would mix the new save in {self.folder} with the earlier one, which moves to {subfolder}.")
        (self.staging / subfolder).mkdir()
        for name in names:
            try:
                (self.staging / subfolder / name).hardlink_to((self.folder / name).resolve())
            except OSError:
                shutil.copyfile(self.folder / name, self.staging / subfolder / name)


class _Shard:
    """One file. Its header comes first but is known last, so room is left for it."""

    def __init__(self, path: Path) -> None:
        self.path, self.size = path, 0
        self._header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        self._unaligned: list[tuple[str, torch.Tensor]] = []
        self._file = path.open("w+b")
        self._file.seek(_HEADER_ROOM)

    def add(self, name: str, tensor: torch.Tensor) -> None:
        self.size += tensor.nbytes
        # The format allows no gaps, and readers map tensors in place. Those that would misalign the rest go last.
        if tensor.nbytes % _ALIGNMENT:
            self._unaligned.append((name, tensor.to("cpu", copy=True)))
        else:
            self._write(name, tensor)

    def _write(self, name: str, tensor: torch.Tensor) -> None:
        start = self._file.tell() - _HEADER_ROOM
        offsets = [start, start + tensor.nbytes]
        self._header[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
        for piece in tensor.contiguous().view(-1).split(_HOST_COPY_BYTES // tensor.itemsize) if tensor.nbytes else ():
            piece = piece.cpu()
            self._file.write(host_memory(piece))

    def finish(self) -> None:
        for name, tensor in sorted(self._unaligned, key=lambda item: -item[1].itemsize):
            self._write(name, tensor)
        self._unaligned.clear()
        header = json.dumps(self._header, separators=(",", ":")).encode()
        with self._file as file:
            if len(header) + 8 <= _HEADER_ROOM <= self.size // 100:
                file.seek(0)
                _write_header(file, header, _HEADER_ROOM - 8)
                return
            # The room is too small, or too much padding for so small a file.
            self.path = self.path.with_suffix(".exact")
            with self.path.open("wb") as exact:
                _write_header(exact, header, len(header) + -len(header) % _ALIGNMENT)
                file.seek(_HEADER_ROOM)
                shutil.copyfileobj(file, exact)
        self.path.with_suffix(".part").unlink()

    def abandon(self) -> None:
        self._file.raw.close()  # without a flush, which would fail again on a full disk


def _write_header(file: BinaryIO, header: bytes, length: int) -> None:
    file.write(length.to_bytes(8, "little") + header.ljust(length))
