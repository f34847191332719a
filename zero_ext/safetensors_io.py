"""Writes safetensors one tensor at a time, in the sharded layout that Transformers loads.

The safetensors library writes a file's tensors all at once. Here each tensor goes to disk as it arrives.
"""

import ctypes
import json
import os
import re
import shutil
from pathlib import Path
from types import TracebackType
from typing import Any, BinaryIO

import torch

from zero_ext.config import parse_bytes
from zero_ext.errors import ConfigError, ZeroExtError

DEFAULT_SHARD_SIZE = "5GB"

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


def size_argument(name: str, value: int | str) -> int:
    """``value`` in bytes, or an error that names the argument."""
    try:
        return parse_bytes(value)
    except ValueError as error:
        raise ConfigError(f"{name}={value!r} is not valid: {error}.") from None


class ShardedWriter:
    """Writes ``model.safetensors``, or ``model-00001-of-0000N.safetensors`` files with their index, to ``folder``.

    Use it in a ``with`` block. Everything goes to the hidden folder ``staging``, where the caller may put other files
    too, such as a config. It all moves into place when the block ends without an error, so an interrupted save leaves
    nothing that looks complete, and an earlier save in the same folder stays usable until then.
    ``max_shard_size=None`` asks for a single file.
    """

    def __init__(
        self, folder: str | os.PathLike, max_shard_size: int | str | None = DEFAULT_SHARD_SIZE, stem: str = "model"
    ) -> None:
        self._limit = None if max_shard_size is None else size_argument("max_shard_size", max_shard_size)
        self._folder, self._stem = Path(folder), stem
        self.staging = self._folder / f".{stem}.incomplete"
        self._shards: list[_Shard] = []
        self._shard_of: dict[str, int] = {}

    def __enter__(self) -> "ShardedWriter":
        shutil.rmtree(self.staging, ignore_errors=True)  # what a killed save left
        self.staging.mkdir(parents=True)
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

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if error is None:
                self._shards[-1].finish()
                self._publish(self._name_files())
        finally:
            shutil.rmtree(self.staging, ignore_errors=True)
            self._shards[-1].abandon()

    def _start_shard(self) -> None:
        self._shards.append(_Shard(self.staging / f"{len(self._shards)}.part"))

    def _name_files(self) -> str:
        """Returns the file by which a loader recognises the save."""
        count, single = len(self._shards), f"{self._stem}.safetensors"
        names = [f"{self._stem}-{number:05d}-of-{count:05d}.safetensors" for number in range(1, count + 1)]
        for shard, name in zip(self._shards, names if count > 1 else [single], strict=True):
            shard.path.rename(self.staging / name)
        if count == 1:
            return single
        index = {
            "metadata": {"total_size": sum(shard.size for shard in self._shards)},
            "weight_map": {name: names[number] for name, number in sorted(self._shard_of.items())},
        }
        (self.staging / f"{single}.index.json").write_text(json.dumps(index, indent=2) + "\n")
        return f"{single}.index.json"

    def _publish(self, entry: str) -> None:
        """The earlier save's entry file goes first and the new one comes last, so no loader sees a mixture."""
        for name in (f"{self._stem}.safetensors.index.json", f"{self._stem}.safetensors"):
            (self._folder / name).unlink(missing_ok=True)
        for path in list(self._folder.iterdir()):
            if re.fullmatch(rf"{re.escape(self._stem)}-\d{{5}}-of-\d{{5}}\.safetensors", path.name):
                path.unlink()
        staged = [path for path in self.staging.rglob("*") if path.is_file()]
        for path in sorted(staged, key=lambda path: path == self.staging / entry):
            target = self._folder / path.relative_to(self.staging)
            target.parent.mkdir(exist_ok=True, parents=True)
            path.replace(target)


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
            self._file.write(_bytes_of(piece))

    def finish(self) -> None:
        for name, tensor in sorted(self._unaligned, key=lambda item: -item[1].itemsize):
            self._write(name, tensor)
        self._unaligned.clear()
        header = json.dumps(self._header, separators=(",", ":")).encode()
        with self._file as file:
            if len(header) + 8 <= _HEADER_ROOM <= self.size // 100:
                file.seek(0)
                _write_header(file, header, _HEADER_ROOM - 8)
                _sync(file)
                return
            # The room is too small, or too much padding for so small a file.
            self.path = self.path.with_suffix(".exact")
            with self.path.open("wb") as exact:
                _write_header(exact, header, len(header) + -len(header) % _ALIGNMENT)
                file.seek(_HEADER_ROOM)
                shutil.copyfileobj(file, exact)
                _sync(exact)
        self.path.with_suffix(".part").unlink()

    def abandon(self) -> None:
        self._file.raw.close()  # without a flush, which would fail again on a full disk


def _bytes_of(piece: torch.Tensor) -> Any:
    """Not through ``numpy()``, after which a storage can no longer be resized, as DeepSpeed does to free one."""
    return (ctypes.c_char * piece.nbytes).from_address(piece.data_ptr())


def _write_header(file: BinaryIO, header: bytes, length: int) -> None:
    file.write(length.to_bytes(8, "little") + header.ljust(length))


def _sync(file: BinaryIO) -> None:
    """A file must be on disk before the rename that publishes it, or a power cut leaves a hollow one."""
    file.flush()
    os.fsync(file.fileno())
