"""The files of one checkpoint. They are memory-mapped, so only the bytes that are copied get read."""

import ctypes
import mmap
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from zero_ext.errors import CheckpointError

_COPY_BYTES = 4 * 2**20


def header_name(label: int, replica: int | None = None) -> str:
    """Under ZeRO-3 each replica has a header of its own."""
    return f"{'' if replica is None else f'zero_pp_rank_{replica}_'}mp_rank_{label:02d}_model_states.pt"


def optimizer_suffix(label: int) -> str:
    return f"mp_rank_{label:02d}_optim_states.pt"


def random_state_name(rank: int) -> str:
    return f"random_state_rank_{rank}.pt"


# The files whose number depends on the layout.
RANK_FILE = re.compile(r"(\w+_)?mp_rank_\d+_(model|optim)_states\.pt|random_state_rank_\d+\.pt")


@contextmanager
def naming_file(verb: str, path: Any) -> Iterator[None]:
    """Torch's errors seldom say which file they are about."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(f"cannot {verb} {path} ({type(error).__name__}: {error}).") from error


def latest_tag(folder: Any) -> str | None:
    path = os.path.join(folder, "latest")
    if not os.path.isfile(path):
        return None
    with naming_file("read", path), open(path) as file:
        return file.read().strip()


class Files:
    """``load`` reads a file that is not in torch's format. ``pickle_module`` is passed on to ``torch.load``."""

    def __init__(self, folder: str, load: Callable[[str], Any] | None = None, pickle_module: Any = None) -> None:
        self.folder = folder
        self._load, self._pickle_module = load or self._map, pickle_module
        with naming_file("list", folder):
            self._names = frozenset(os.listdir(folder))
        self._opened: dict[str, Any] = {}
        self._mapped: dict[int, torch.UntypedStorage] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def matching(self, pattern: str) -> list[re.Match[str]]:
        return [match for name in sorted(self._names) if (match := re.fullmatch(pattern, name))]

    def newest(self, *names: str) -> str:
        """Stock leaves an earlier save's files behind when it reuses a tag. If none exists, this is the first name."""
        present = [name for name in names if name in self] or [names[0]]
        return present[0] if len(present) == 1 else max(present, key=lambda name: os.path.getmtime(self.path(name)))

    def open(self, name: str) -> Any:
        if name not in self._opened:
            with naming_file("read", self.path(name)):
                self._opened[name] = self._load(self.path(name))
        return self._opened[name]

    def copy(self, pieces: Iterable[torch.Tensor], destination: torch.Tensor) -> None:
        """Write flat ``pieces`` end to end into the flat ``destination``, keeping little of them in memory."""
        start = 0
        for piece in pieces:
            for part in piece.split(_COPY_BYTES // piece.itemsize):
                destination[start : start + len(part)] = part
                start += len(part)
                self.release(part)

    def release(self, tensor: Any) -> None:
        """Take a tensor's pages out of this process's memory. They are read again if it is used again."""
        if not (torch.is_tensor(tensor) and tensor.layout == torch.strided and tensor.is_contiguous()):
            return
        # On memory that is not backed by a file, this advice would erase the contents.
        if tensor.numel() and tensor.untyped_storage().data_ptr() in self._mapped:
            slack = tensor.data_ptr() % mmap.PAGESIZE
            start, length = ctypes.c_void_p(tensor.data_ptr() - slack), ctypes.c_size_t(tensor.nbytes + slack)
            _LIBC.madvise(start, length, mmap.MADV_DONTNEED)

    def _map(self, path: str) -> Any:
        def keep(storage: Any, _: str) -> Any:
            if mappable:
                self._mapped[storage.data_ptr()] = storage
            return storage

        mappable = zipfile.is_zipfile(path)  # "checkpoint_serialization": false writes torch's older format
        return torch.load(path, keep, self._pickle_module, weights_only=False, mmap=mappable)


_LIBC = ctypes.CDLL(None)
