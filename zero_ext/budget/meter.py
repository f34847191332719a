"""Counts the bytes of the tensors that are made while it is on."""

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack, _pop_mode, _push_mode

from zero_ext.tensors import StorageKey, bytes_by_storage


class ByteMeter(TorchDispatchMode):
    """Unlike the profiler, it sees what gloo frees on its own threads, but not the scratch space of a kernel."""

    def __init__(self) -> None:
        super().__init__()
        self._sizes: dict[StorageKey, int] = {}
        self.peak = self._at_most = 0

    def start(self) -> "ByteMeter":
        """In place of ``with``, for a span that a script's own modes may begin or end in. It goes below them all."""
        _set_modes([self, *_get_current_dispatch_mode_stack()])
        return self

    def stop(self) -> None:
        _set_modes([mode for mode in _get_current_dispatch_mode_stack() if mode is not self])

    @property
    def live(self) -> int:
        return sum(self.alive().values())

    def alive(self) -> dict[StorageKey, int]:
        self._sizes = {key: storage.nbytes() for key in self._sizes if (storage := key()) is not None}
        self._at_most = sum(self._sizes.values())
        return dict(self._sizes)

    def ignore(self, tensors: Any) -> None:
        for key in bytes_by_storage(tensors):
            self._sizes.pop(key, None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.count(result, (args, kwargs))
        return result

    def count(self, result: Any, given: Any = ()) -> None:
        """A storage that has grown in place, as FSDP's do, is noticed when it is next used."""
        old = bytes_by_storage(given)
        for key, size in (old | bytes_by_storage(result)).items():
            if key in self._sizes or key not in old:
                self._at_most += size - self._sizes.get(key, 0)
                self._sizes[key] = size
        if self._at_most > self.peak:
            self.peak = max(self.peak, self.live)


def _set_modes(modes: list[TorchDispatchMode]) -> None:
    for _ in _get_current_dispatch_mode_stack():
        _pop_mode()
    for mode in modes:
        _push_mode(mode)
