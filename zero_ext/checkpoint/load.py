"""``load_checkpoint``: every rank checks its part, all agree, and only then does anything change.

Either route runs inside stock's ``load_checkpoint``, which readies ZeRO-3 before and after.
"""

import copy
import functools
import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist

from zero_ext import comm
from zero_ext.checkpoint import scheduler
from zero_ext.checkpoint.failures import Failures, listed, ranks
from zero_ext.checkpoint.optimizer_state import OptimizerStateLoad, SavedGroup, saved_groups
from zero_ext.checkpoint.route import LoadOptions, Route
from zero_ext.checkpoint.save import finish_pending_save
from zero_ext.checkpoint.saved import records
from zero_ext.checkpoint.saved.checkpoint import SavedCheckpoint
from zero_ext.checkpoint.saved.files import Files, header_name, latest_tag, naming_file
from zero_ext.checkpoint.view import ModelView
from zero_ext.checkpoint.weights import MasterWeightsLoad, WeightsLoad
from zero_ext.errors import CheckpointError, warn
from zero_ext.patching import overridden

_UNCHANGED = "Nothing has been changed."
_TORCH_FORMAT_WRITERS = ("TorchCheckpointEngine", "FastCheckpointEngine", "DecoupledCheckpointEngine")
_PROGRESS = ("skipped_steps", "global_steps", "dp_world_size", "mp_world_size", "data_sampler", "random_ltd")

Replacements = dict[str, Callable[..., Any]]  # for the engine's own methods, during the call


def load_checkpoint(
    view: ModelView, stock: Callable[..., Any], load_dir: Any, tag: Any = None, *args: Any, **kwargs: Any
) -> Any:
    engine, options = view.engine, LoadOptions(*args, **kwargs)
    finish_pending_save(engine)
    failures = Failures(f"Loading the checkpoint in {load_dir}")
    replacements: Replacements = {}
    with ExitStack() as stack:
        if not engine.load_universal_checkpoint():
            if (tag := _agreed_tag(load_dir, failures) if tag is None else str(tag)) is None:
                return stock(load_dir, None, **options._asdict())  # it warns, and returns no path
            replacements = _prepare(view, os.path.join(load_dir, tag), options, failures, stack)
        for name, otherwise in (("_load_checkpoint", (None, None)), ("_load_zero_checkpoint", True)):
            replacements[name] = failures.holding(replacements.get(name, getattr(engine, name)), otherwise)
        if engine.zero_nvme_offload_optimizer():
            stack.enter_context(overridden(shutil, copytree=failures.holding(shutil.copytree)))
        with overridden(engine, **replacements):
            path, client_state = stock(load_dir, tag, **options._asdict())
    failures.raise_together("The engine may hold part of it, so load a checkpoint again before you train.")
    return path, client_state and {key: value for key, value in client_state.items() if key not in records.KEYS}


def _agreed_tag(folder: Any, failures: Failures) -> str | None:
    tag = failures.holding(latest_tag)(folder)
    tags = ranks().distinct((tag or "").encode())
    failures.raise_together(_UNCHANGED)
    if len(tags) > 1:
        seen = (f"{text.decode() or 'no such file'} on {comm.named_ranks(givers)}" for text, givers in tags.items())
        raise CheckpointError(
            f"The ranks disagree on {os.path.join(folder, 'latest')}: they find {listed(seen)}. {_UNCHANGED} "
            "Put the checkpoint on storage that all nodes share, or pass the tag."
        )
    return tag


def _prepare(view: ModelView, folder: str, options: LoadOptions, failures: Failures, stack: ExitStack) -> Replacements:
    """All ranks take one route, since DeepSpeed's has collectives in it."""
    load: _Load = failures.holding(_Load)(view, folder, options)
    failures.raise_together(_UNCHANGED)
    route = load.route
    route.weights_obstacle = max(ranks().distinct(route.weights_obstacle.encode())).decode()
    route.state_obstacle = max(ranks().distinct(route.state_obstacle.encode())).decode()
    (by_name,) = ranks().max(not failures.holding(route.suits_deepspeed, True)())
    replacements = failures.holding(load.by_name if by_name else functools.partial(load.by_deepspeed, stack))()
    failures.raise_together(_UNCHANGED)
    return replacements


class _Load:
    """``by_deepspeed`` and ``by_name`` check what they can, and change nothing."""

    def __init__(self, view: ModelView, folder: str, options: LoadOptions) -> None:
        self._view, self._options, self._engine, writer = view, options, view.engine, view.engine.checkpoint_engine
        self._is_torch_format = type(writer).__name__ in _TORCH_FORMAT_WRITERS
        self._files = Files(folder, None if self._is_torch_format else lambda path: writer.load(path, "cpu"))
        self._replica = dist.get_rank(view.engine.seq_data_parallel_group)
        self._checkpoint = SavedCheckpoint(self._files, view.label, self._replica)
        self._header = self._checkpoint.home.header
        self.route = Route(view, self._checkpoint, options)
        wanted = options.load_lr_scheduler_states and not options.load_module_only
        self._with_scheduler = wanted and view.engine.lr_scheduler is not None
        if self._with_scheduler and self._header.get("lr_scheduler") is None:
            raise CheckpointError(f"{folder} has no scheduler. Pass load_lr_scheduler_states=False.")

    def by_deepspeed(self, stack: ExitStack) -> Replacements:
        engine, options, view, with_state = self._engine, self._options, self._view, self.route.with_state
        replacements: Replacements = {}
        if self._checkpoint.stage_count == engine.mp_world_size:
            if self._checkpoint.home.is_zero3 and engine.zero_optimization_partition_weights():
                self._files.open(header_name(view.label, self._replica))
            if with_state and (optimizer := self._checkpoint.home.optimizer):
                optimizer.open_part(self._replica)
            if self._is_torch_format:
                stack.enter_context(overridden(engine.checkpoint_engine, load=self._read_for_deepspeed))
        if not self.route.weights_obstacle:
            saved = view.saved_model(self._checkpoint)
            weights = WeightsLoad(view, saved, options.load_module_strict, reads_masters=False)
            if view.is_pipeline:  # stock's layer files leave some weights out
                replacements["load_module_state_dict"] = lambda *_, **__: weights.apply()
        restore_added = view.prepare_added_files(self._files) if with_state else lambda: None
        stock = engine._load_checkpoint

        def load(*args: Any, **kwargs: Any) -> Any:
            result = stock(*args, **kwargs)
            restore_added()
            stale = not (with_state or options.load_module_only or engine.zero_optimization())
            if stale and hasattr(engine.optimizer, "refresh_fp32_params"):
                engine.optimizer.refresh_fp32_params()  # or the next step would bring the old weights back
            return result

        return {**replacements, "_load_checkpoint": load}

    def _read_for_deepspeed(self, path: str, map_location: Any = None) -> Any:
        """Every rank reads the first stage's header only to count the stages. What a rank keeps must not be mapped."""
        name = os.path.basename(path)
        if self._view.label and name.endswith(header_name(0)):
            return self._files.open(name)
        with naming_file("read", path):
            return torch.load(path, map_location, weights_only=False)

    def by_name(self) -> Replacements:
        view, route, options, folder = self._view, self.route, self._options, self._files.folder
        if obstacle := route.weights_obstacle or route.state_obstacle:
            raise CheckpointError(
                f"{folder} was saved in another layout, and loading by parameter name does not work with {obstacle}. "
                "Resume with the ranks, partition and ZeRO stage that saved it."
            )
        saved = view.saved_model(self._checkpoint)
        weights = WeightsLoad(view, saved, options.load_module_strict, reads_masters=True)
        if trained := [name for name in weights.missing if getattr(weights.own[name], "requires_grad", False)]:
            warn(f"{folder} lacks {listed(trained)}, which are trained and keep their present values.")
        steps = [weights.apply]
        groups: list[dict[str, SavedGroup]] = []
        if live := route.live:
            masters = MasterWeightsLoad(view, saved, live, reads_masters=not options.load_module_only)
            steps = [live.wait_for_offload, weights.apply, masters.apply]
            groups = saved_groups(view, saved, live) if route.with_state or self._with_scheduler else []
            if route.with_state:
                steps += [OptimizerStateLoad(view, saved, live, groups).apply, view.prepare_added_files(self._files)]
        if self._with_scheduler:
            steps.append(functools.partial(self._engine.lr_scheduler.load_state_dict, self._scheduler_state(groups)))

        def load(*_: Any, **__: Any) -> tuple[str, dict[str, Any]]:
            for step in steps:
                step()
            return self._files.path(self._checkpoint.home.name), self._load_progress()

        return {"_load_checkpoint": load, "_load_zero_checkpoint": lambda *_, **__: True}

    def _scheduler_state(self, groups: list[dict[str, SavedGroup]]) -> dict[str, Any]:
        def source(group: SavedGroup) -> scheduler.Source:
            optimizer: Any = group.stage.optimizer
            return scheduler.Source(group.stage.header["lr_scheduler"], group.number, len(optimizer.param_groups))

        sources = [next(map(source, group.values()), None) for group in groups]
        return scheduler.rearranged(self._engine.lr_scheduler.state_dict(), self._header["lr_scheduler"], sources)

    def _load_progress(self) -> dict[str, Any]:
        """Restore the counters, and return the client state."""
        engine, header = self._engine, self._header
        engine.loaded_checkpoint_dp_world_size = header.get("dp_world_size")
        taken = {"module", "optimizer", "frozen_param_fragments", *records.KEYS}
        if not self._options.load_module_only:
            engine.loaded_checkpoint_mp_world_size = header["mp_world_size"]
            engine.global_steps, engine.skipped_steps = header["global_steps"], header["skipped_steps"]
            engine.global_samples = header.get("global_samples", engine.global_steps * engine.train_batch_size())
            has_sampler = engine.training_dataloader is not None and engine.curriculum_learning_enabled()
            if has_sampler and header.get("data_sampler"):
                engine.training_dataloader.data_sampler.load_state_dict(copy.deepcopy(header["data_sampler"]))
            taken.update(_PROGRESS)
        if self._options.load_lr_scheduler_states:
            taken.add("lr_scheduler")
        return copy.deepcopy({key: value for key, value in header.items() if key not in taken})
