"""Saves that either finish on every rank, or raise on every rank and leave the last good checkpoint as it was."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from zero_ext.checkpoint.failures import Failures, listed, ranks
from zero_ext.checkpoint.masters import LiveOptimizer
from zero_ext.checkpoint.saved import records
from zero_ext.checkpoint.saved.files import RANK_FILE, naming_file
from zero_ext.checkpoint.view import ModelView
from zero_ext.errors import CheckpointError
from zero_ext.patching import overridden

_PENDING = "_zero_ext_pending_save"
_WRITING_METHODS = ("_save_checkpoint", "_save_moe_checkpoint", "_save_zero_checkpoint")


class Writes:
    """The files that this rank writes in one save. A file that exists is replaced only when all ranks have finished."""

    def __init__(self, engine: Any, action: str, consequence: str) -> None:
        self.failures, self._consequence = Failures(action), consequence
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
        writer = self._writer
        with self.failures.held(), naming_file("finish writing", listed(self.paths) or info.save_dir):
            self._stock_commit(info)
        if getattr(writer, "ckpt_process", None) is not None and writer.get_commit_info() is not None:
            # The decoupled writer raised ahead of a collective of its own, in which the other ranks now wait.
            with overridden(writer, ckpt_process=None):
                self._stock_commit(info)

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
    finish_pending_save(engine)
    save = _Save(engine, save_dir, f"global_step{engine.global_steps}" if tag is None else str(tag), save_latest)
    writes, holding = save.writes, save.writes.failures.holding
    added = {**_parameter_index(engine), **holding(view.added_records, {})(exclude_frozen_parameters)}
    with contextlib.ExitStack() as stack:
        stack.enter_context(writes.intercepted())
        stack.enter_context(torch.no_grad())  # or the decoupled writer refuses ZeRO's views of its master weights
        stack.enter_context(overridden(engine, **{name: holding(getattr(engine, name)) for name in _WRITING_METHODS}))
        if engine.zero_nvme_offload_optimizer():
            copying = {"copytree": holding(shutil.copytree), "disk_usage": holding(shutil.disk_usage, (0, 0, 0))}
            stack.enter_context(overridden(shutil, **copying))
        result = stock(save_dir, save.tag, {**(client_state or {}), **added}, False, exclude_frozen_parameters)
    for name, state in view.added_files().items():
        writes.write(torch.save, state, os.path.join(save.path, name))
    if engine.checkpoint_engine.get_commit_info() is None:
        save.finish()
    else:
        vars(engine)[_PENDING] = save
        if ranks().max(writes.failures.any_here)[0]:
            finish_pending_save(engine)
    return result


def save_16bit_model(view: ModelView, stock: Callable[..., bool], save_dir: Any, *args: Any, **kwargs: Any) -> bool:
    engine = view.engine
    finish_pending_save(engine)
    gathers = engine.zero_optimization_partition_weights() and engine.zero_gather_16bit_weights_on_model_save()
    if not (gathers or view.is_pipeline):
        return stock(save_dir, *args, **kwargs)  # it involves no other rank, and scripts call it on rank 0 alone
    writes = Writes(engine, f"Saving the model in {save_dir}", "No file has been changed.")
    with writes.intercepted():
        saved = stock(save_dir, *args, **kwargs)
    writes.publish()
    return saved


@contextlib.contextmanager
def pending_save_first(engine: Any) -> Iterator[None]:
    """The block runs even if that save has failed, so that a step or a teardown is not left half done."""
    try:
        finish_pending_save(engine)
    finally:
        yield


def finish_pending_save(engine: Any) -> None:
    """The decoupled writer works in the background, from the live tensors. Call this before they change."""
    if (save := vars(engine).pop(_PENDING, None)) is not None and dist.is_initialized():
        save.writes.commit(engine.checkpoint_engine.get_commit_info())
        save.finish()


def _parameter_index(engine: Any) -> dict[str, Any]:
    """With ZeRO, DeepSpeed records the names itself."""
    if engine.zero_optimization() or (live := LiveOptimizer.of(engine)) is None:
        return {}
    return {records.PARAMETER_INDEX: records.versioned(groups=[list(map(list, group)) for group in live.groups])}


class _Save:
    def __init__(self, engine: Any, folder: Any, tag: str, save_latest: bool) -> None:
        self._folder, self.tag, self.path = folder, tag, os.path.join(folder or "", tag)
        self.writes = Writes(engine, f"Saving the checkpoint {self.path}", 'The file "latest" has not been changed.')
        self._leads = (engine.local_rank if engine.use_node_local_storage() else dist.get_rank()) == 0
        self._save_latest = save_latest
        self._earlier_files: list[str] = []
        with contextlib.suppress(OSError):
            self._earlier_files = list(filter(RANK_FILE.fullmatch, os.listdir(self.path))) if self._leads else []

    def finish(self) -> None:
        failures = self.writes.failures
        self.writes.publish()
        if ranks().max(len(self._earlier_files))[0]:
            written = b"/".join(ranks().all_gather(os.fsencode("/".join(map(os.path.basename, self.writes.paths)))))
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
        temporary = f"{path}.{dist.get_rank()}.incomplete"
        with naming_file("write", path):
            with open(temporary, "w") as file:
                file.write(self.tag)
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, path)
