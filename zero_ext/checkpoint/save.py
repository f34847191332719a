"""Saves that either finish on every rank, or raise on every rank and leave the last good checkpoint as it was."""

import atexit
import contextlib
import multiprocessing.util
import os
import shutil
import sys
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import deepspeed.comm
import torch
import torch.distributed as dist

from zero_ext import comm
from zero_ext.checkpoint.saved import records
from zero_ext.checkpoint.saved.files import RANK_FILE, naming_file
from zero_ext.checkpoint.view import ModelView
from zero_ext.engine_view import Engine
from zero_ext.errors import CheckpointError, warn
from zero_ext.patching import overridden
from zero_ext.wording import listed

_pending: dict[Any, "_Save"] = {}  # by the decoupled writer that works on each
_SECONDS_AFTER_A_CRASH = 30
_under_way: ContextVar[comm.Failures] = ContextVar("the failures of the save that is under way")


def ranks() -> comm.Group:
    return comm.world("a checkpoint")


class Writes:
    """The files that this rank writes in one save. A file that exists is replaced only when all ranks have finished."""

    def __init__(self, engine: Engine, action: str, consequence: str) -> None:
        self.ranks, self._consequence = ranks(), consequence
        self.failures = comm.Failures(self.ranks, action, CheckpointError)
        self._writer = engine.checkpoint_engine
        self._is_python_writer = (engine._config.checkpoint_config["writer"] or {}).get("type") == "PYTHON"
        self._stock_commit = self._writer.commit
        self.paths: dict[str, str] = {}  # where each file belongs, and where it is written

    @contextlib.contextmanager
    def intercepted(self) -> Iterator[None]:
        """Within the block, DeepSpeed's writer holds its errors back."""
        writer, holding = self._writer, self.failures.holding
        stock = writer.save

        def save(state_dict: Any, path: str) -> None:
            self.write(stock, state_dict, path)

        with overridden(writer, save=save, makedirs=holding(writer.makedirs), commit=self.commit):
            yield

    def write(self, save: Callable[[Any, str], None], state: Any, path: Any) -> None:
        if self.failures.any_here:
            return
        path = os.fspath(path)
        # With the Python writer every replica writes the same header, and their writes would mix in one file.
        # The fast writer chooses the final name itself.
        aside = self._is_python_writer or (
            type(self._writer).__name__ == "TorchCheckpointEngine" and os.path.isfile(path)
        )
        self.paths[path] = f"{path}.{dist.get_rank()}.incomplete" if aside else path
        with self.failures.held(), naming_file("write", path):
            save(state, self.paths[path])

    def commit(self, info: Any) -> None:
        with self.failures.held(), naming_file("finish writing", listed(self.paths) or info.save_dir):
            if not self._writer.is_decoupled():
                return self._stock_commit(info)
            # Its collectives serve a log line. A rank that fails would skip them, and at exit there may be no group.
            with overridden(deepspeed.comm, barrier=lambda: None, reduce=lambda **_: None):
                try:
                    self._stock_commit(info)
                finally:
                    self._writer.commit_info = None

    def publish(self) -> None:
        """Collective. After a failure anywhere it removes what was written, which also makes room for a retry."""
        try:
            self.failures.raise_together(self._consequence)
        except CheckpointError:
            for written in self.paths.values():
                with contextlib.suppress(OSError):
                    os.remove(written)
            raise
        for path, written in self.paths.items():
            if written != path:
                with self.failures.held(), naming_file("replace", path):
                    os.replace(written, path)
        self.failures.raise_together("Some of the files are new and some are old.")


def save_checkpoint(
    view: ModelView,
    stock: Callable[..., Any],
    save_dir: Any,
    tag: Any = None,
    client_state: dict[str, Any] | None = None,
    save_latest: bool = True,
    exclude_frozen_parameters: bool = False,
) -> Any:
    engine = view.engine
    comm.roll_call("engine.save_checkpoint")
    finish_pending_save(engine.checkpoint_engine)
    save = _Save(engine, save_dir, f"global_step{engine.global_steps}" if tag is None else str(tag), save_latest)
    writes, holding = save.writes, save.writes.failures.holding
    added = {**_parameter_index(view), **holding(view.added_records, {})(exclude_frozen_parameters)}
    with contextlib.ExitStack() as stack:
        stack.enter_context(writes.intercepted())
        stack.enter_context(torch.no_grad())  # or the decoupled writer refuses ZeRO's views of its master weights
        stack.callback(_under_way.reset, _under_way.set(writes.failures))
        if engine.zero_nvme_offload_optimizer():
            copying = {"copytree": holding(shutil.copytree), "disk_usage": holding(shutil.disk_usage, (0, 0, 0))}
            stack.enter_context(overridden(shutil, **copying))
        result = stock(save_dir, save.tag, {**(client_state or {}), **added}, False, exclude_frozen_parameters)
    for name, state in view.added_files().items():
        writes.write(torch.save, state, os.path.join(save.path, name))
    if engine.checkpoint_engine.get_commit_info() is None:
        save.finish()
    else:
        _pending[engine.checkpoint_engine] = save
        if ranks().max(writes.failures.any_here)[0]:
            finish_pending_save(engine.checkpoint_engine)
    return result


def holding_errors(stock: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """For the engine's methods that write. A rank that raised there would leave the others in the next barrier."""
    failures = _under_way.get(None)
    (failures.holding(stock) if failures else stock)(*args, **kwargs)


def save_16bit_model(view: ModelView, stock: Callable[..., bool], save_dir: Any, *args: Any, **kwargs: Any) -> bool:
    engine = view.engine
    gathers = engine.zero_optimization_partition_weights() and engine.zero_gather_16bit_weights_on_model_save()
    if not (gathers or view.is_pipeline or engine.checkpoint_engine.is_decoupled()):
        return stock(save_dir, *args, **kwargs)  # it involves no other rank, and scripts call it on rank 0 alone
    comm.roll_call("engine.save_16bit_model")
    finish_pending_save(engine.checkpoint_engine)
    writes = Writes(engine, f"Saving the model in {save_dir}", "No file has been changed.")
    with writes.intercepted():
        saved = stock(save_dir, *args, **kwargs)
    writes.publish()
    return saved


@contextlib.contextmanager
def pending_save_first(engine: Engine) -> Iterator[None]:
    """The block runs even if that save has failed, so that a step or a teardown is not left half done."""
    try:
        finish_pending_save(getattr(engine, "checkpoint_engine", None))  # a constructor that raised has left none
    finally:
        yield


def is_pending(writer: Any) -> bool:
    return writer in _pending


def finish_pending_save(writer: Any, patience: float | None = None) -> None:
    """The decoupled writer works in the background, from the live tensors. Call this before they change."""
    if (save := _pending.pop(writer, None)) is not None:
        save.writes.ranks.distinct(b"", patience)
        save.writes.commit(writer.get_commit_info())
        save.finish()


def finish_at_exit(writer: Any) -> None:
    """Python waits at exit for the decoupled writer's process, which would wait for more work for ever."""
    if writer is not None and writer.is_decoupled():  # a ZeRO-3 engine with no optimizer has none
        # A process that multiprocessing started runs no atexit. A Finalize runs once, and never in a forked child.
        atexit.register(multiprocessing.util.Finalize(None, _close, (weakref.ref(writer),), exitpriority=100))


def _close(reference: Callable[[], Any]) -> None:
    if (writer := reference()) is None:
        return
    try:
        # After an exception on this rank alone, the others may be waiting for it in a collective.
        finish_pending_save(writer, _SECONDS_AFTER_A_CRASH if hasattr(sys, "last_value") else None)
    except comm.CommError as error:
        warn(f'the last checkpoint was not finished, and the file "latest" has not been changed. {error}')
    finally:
        writer.commit_info = None
        writer.cleanup()


def _parameter_index(view: ModelView) -> dict[str, Any]:
    """With ZeRO, DeepSpeed records the names itself."""
    if view.engine.zero_optimization() or not view.has_stock_layout or (live := view.live_optimizer()) is None:
        return {}
    return {records.PARAMETER_INDEX: records.versioned(groups=[list(map(list, group)) for group in live.groups])}


class _Save:
    def __init__(self, engine: Engine, folder: Any, tag: str, save_latest: bool) -> None:
        self._folder, self.tag, self.path = folder, tag, os.path.join(folder or "", tag)
        self.writes = Writes(engine, f"Saving the checkpoint {self.path}", 'The file "latest" has not been changed.')
        self._leads = (engine.local_rank if engine.use_node_local_storage() else dist.get_rank()) == 0
        self._save_latest = save_latest
        self._world = dist.group.WORLD  # the side channel lasts as long, even past destroy_process_group
        self._earlier_files: list[str] = []
        with contextlib.suppress(OSError):
            self._earlier_files = list(filter(RANK_FILE.fullmatch, os.listdir(self.path))) if self._leads else []

    def finish(self) -> None:
        failures, everyone = self.writes.failures, self.writes.ranks
        self.writes.publish()
        if everyone.max(len(self._earlier_files))[0]:
            written = b"/".join(everyone.all_gather(os.fsencode("/".join(map(os.path.basename, self.writes.paths)))))
            failures.holding(self._remove_all_but)(set(os.fsdecode(written).split("/")))
        if self._leads and self._save_latest and not failures.any_here:
            failures.holding(self._write_latest)()
        failures.raise_together('Its files are complete, but the file "latest" has not been changed.')

    def _remove_all_but(self, written: set[str]) -> None:
        """A save with this tag and another layout had files of other names, which would be taken for this one's."""
        for name in set(self._earlier_files) - written:
            with contextlib.suppress(FileNotFoundError):
                os.remove(os.path.join(self.path, name))

    def _write_latest(self) -> None:
        path = os.path.join(self._folder, "latest")
        temporary = f"{path}.{self.writes.ranks.rank}.incomplete"
        with naming_file("write", path):
            with open(temporary, "w") as file:
                file.write(self.tag)
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, path)
