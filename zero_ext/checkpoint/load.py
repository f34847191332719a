"""``load_checkpoint``: every rank checks its part, all agree, and only then does anything change."""

import copy
import functools
import os
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist

from zero_ext import comm, quantized
from zero_ext.checkpoint import scheduler
from zero_ext.checkpoint.optimizer_state import OptimizerStateLoad, SavedGroup, saved_groups
from zero_ext.checkpoint.route import LoadOptions, Route
from zero_ext.checkpoint.save import finish_pending_save, is_pending, ranks
from zero_ext.checkpoint.saved import records
from zero_ext.checkpoint.saved.checkpoint import SavedCheckpoint
from zero_ext.checkpoint.saved.files import Files, header_name, latest_tag, naming_file
from zero_ext.checkpoint.view import ModelView
from zero_ext.checkpoint.weights import MasterWeightsLoad, WeightsLoad
from zero_ext.engine_view import Engine
from zero_ext.errors import CheckpointError, warn
from zero_ext.patching import overridden
from zero_ext.wording import listed, named_ranks

_UNCHANGED = "Nothing has been changed."
_TORCH_FORMAT_WRITERS = ("TorchCheckpointEngine", "FastCheckpointEngine", "DecoupledCheckpointEngine")
_PROGRESS = ("skipped_steps", "global_steps", "dp_world_size", "mp_world_size", "data_sampler", "random_ltd")

Loaded = tuple[str | None, dict[str, Any] | None]  # the header's path, and the client state


def load_checkpoint(view: ModelView, stock: Callable[..., Loaded], /, *args: Any, **kwargs: Any) -> Loaded:
    with quantized.loading_scales(view.module):
        return _load(view, stock, *args, **kwargs)


def _load(
    view: ModelView, stock: Callable[..., Loaded], load_dir: Any, tag: Any = None, *args: Any, **kwargs: Any
) -> Loaded:
    engine, options, group = view.engine, LoadOptions(*args, **kwargs), _loading_ranks(view)
    finish_pending_save(engine.checkpoint_engine)
    failures = comm.Failures(group, f"Loading the checkpoint in {load_dir}", CheckpointError)
    scheduler.loaded_groups.pop(engine, None)
    if engine.load_universal_checkpoint():
        load: Callable[[], Loaded] = functools.partial(stock, load_dir, tag, **options.for_stock())
    elif (tag := _agreed_tag(load_dir, group, failures) if tag is None else str(tag)) is None:
        return stock(load_dir, None, **options.for_stock())  # it warns, and returns no path
    else:
        stock = functools.partial(stock, load_dir, tag)
        load = _prepare(view, stock, os.path.join(load_dir, tag), options, group, failures)
    path, client_state = failures.holding(load, (None, None))()
    if failures.any_here:
        failures.holding(_tell_optimizer)(engine, "checkpoint_event_epilogue")  # the other ranks wait in its gather
    failures.raise_together("The engine may hold part of it, so load a checkpoint again before you train.")
    return path, client_state and {key: value for key, value in client_state.items() if key not in records.KEYS}


def _tell_optimizer(engine: Engine, method: str) -> None:
    """Only some have each method. ZeRO-3 partitions its parameters before a load, and gathers some after it."""
    getattr(engine.optimizer, method, lambda: None)()


def _loading_ranks(view: ModelView) -> comm.Group:
    """A rank that holds the whole model loads it alone if the others do not come, as stock lets it."""
    engine = view.engine
    try:
        comm.roll_call("engine.load_checkpoint")
    except comm.CommError:
        is_collective = engine.zero_optimization_partition_weights() or engine.load_universal_checkpoint()
        if is_collective or view.is_pipeline or is_pending(engine.checkpoint_engine):
            raise
        warn(f"rank {engine.global_rank} loads a checkpoint alone, since not every rank called load_checkpoint.")
        return comm.group([engine.global_rank], "a checkpoint")
    return ranks()


def _agreed_tag(folder: Any, group: comm.Group, failures: comm.Failures) -> str | None:
    tag = failures.holding(latest_tag)(folder)
    tags = group.distinct((tag or "").encode())
    failures.raise_together(_UNCHANGED)
    if len(tags) > 1:
        seen = (f"{text.decode() or 'no such file'} on {named_ranks(givers)}" for text, givers in tags.items())
        raise CheckpointError(
            f"The ranks disagree on {os.path.join(folder, 'latest')}: they find {listed(seen)}. {_UNCHANGED} "
            "Put the checkpoint on storage that all nodes share, or pass the tag."
        )
    return tag


def _prepare(
    view: ModelView,
    stock: Callable[..., Loaded],
    folder: str,
    options: LoadOptions,
    group: comm.Group,
    failures: comm.Failures,
) -> Callable[[], Loaded]:
    """All ranks take one route, since DeepSpeed's has collectives in it."""
    view.survey(group)
    load: _Load = failures.holding(_Load)(view, folder, options)
    failures.raise_together(_UNCHANGED)
    route = load.route
    route.weights_obstacle = max(group.distinct(route.weights_obstacle.encode())).decode()
    route.state_obstacle = max(group.distinct(route.state_obstacle.encode())).decode()
    (by_name,) = group.max(not failures.holding(route.suits_deepspeed, True)())
    checked = failures.holding(load.by_name if by_name else functools.partial(load.by_deepspeed, stock))()
    failures.raise_together(_UNCHANGED)
    return checked


class _Load:
    """``by_deepspeed`` and ``by_name`` check what they can, change nothing, and return what loads."""

    def __init__(self, view: ModelView, folder: str, options: LoadOptions) -> None:
        self._view, self._options, self._engine, writer = view, options, view.engine, view.engine.checkpoint_engine
        # Under ZeRO-3, an engine without an optimizer has no writer.
        self._is_torch_format = writer is None or type(writer).__name__ in _TORCH_FORMAT_WRITERS
        self._files = Files(folder, None if self._is_torch_format else lambda path: writer.load(path, "cpu"))
        self._replica = dist.get_rank(view.engine.seq_data_parallel_group)
        self._checkpoint = SavedCheckpoint(self._files, view.label, self._replica)
        self._header = self._checkpoint.home.header
        self.route = Route(view, self._checkpoint, options)
        wanted = options.load_lr_scheduler_states and not options.load_module_only
        self._with_scheduler = wanted and view.engine.lr_scheduler is not None
        if self._with_scheduler and self._header.get("lr_scheduler") is None:
            raise CheckpointError(f"{folder} has no scheduler. Pass load_lr_scheduler_states=False.")

    def by_deepspeed(self, stock: Callable[..., Loaded]) -> Callable[[], Loaded]:
        engine, options, view, with_state = self._engine, self._options, self._view, self.route.with_state
        if has_own_files := self._checkpoint.stage_count == engine.mp_world_size:
            if self._checkpoint.home.is_zero3 and engine.zero_optimization_partition_weights():
                self._files.open(header_name(view.label, self._replica))
            if with_state and (optimizer := self._checkpoint.home.optimizer):
                optimizer.open_part(self._replica)
        if not self.route.weights_obstacle:
            saved = view.saved_model(self._checkpoint)
            weights = WeightsLoad(view, saved, options.load_module_strict, reads_masters=False)
            if view.is_pipeline:  # stock's layer files leave some weights out
                options = options._replace(custom_load_fn=weights)
        restore_added = view.prepare_added_files(self._files) if with_state else lambda: None

        def load() -> Loaded:
            reading = overridden(engine.checkpoint_engine, load=self._read_for_deepspeed)
            with reading if has_own_files and self._is_torch_format else nullcontext():
                result = stock(**options.for_stock())
            restore_added()
            if not (with_state or options.load_module_only or engine.zero_optimization()):
                _tell_optimizer(engine, "refresh_fp32_params")  # or the next step would bring the old weights back
            return result

        return load

    def _read_for_deepspeed(self, path: str, map_location: Any = None) -> Any:
        """Every rank reads the first stage's header only to count the stages. What a rank keeps must not be mapped."""
        name = os.path.basename(path)
        if self._view.label and name.endswith(header_name(0)):
            return self._files.open(name)
        with naming_file("read", path):
            return torch.load(path, map_location, weights_only=False)

    def by_name(self) -> Callable[[], Loaded]:
        view, route, options, folder = self._view, self.route, self._options, self._files.folder
        if route.weights_obstacle and not view.has_stock_layout:
            raise CheckpointError(
                f"No rank of a ring holds the whole model, so a checkpoint cannot be loaded with "
                f"{route.weights_obstacle}. Do without that, or load the weights before initialize."
            )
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
        firsts = [next(iter(group.values()), None) for group in groups]
        if self._with_scheduler:
            own = self._engine.lr_scheduler
            sources = [first and _source(first.stage.header["lr_scheduler"], first) for first in firsts]
            state = scheduler.rearranged(own.state_dict(), self._header["lr_scheduler"], sources)
            steps.append(functools.partial(own.load_state_dict, state))

        def load() -> Loaded:
            _tell_optimizer(self._engine, "checkpoint_event_prologue")
            for step in steps:
                step()
            scheduler.loaded_groups[self._engine] = [first and _source({}, first) for first in firsts]
            client_state = self._load_progress()
            _tell_optimizer(self._engine, "checkpoint_event_epilogue")
            return self._files.path(self._checkpoint.home.name), client_state

        return load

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


def _source(state: dict[str, Any], group: SavedGroup) -> scheduler.Source:
    optimizer: Any = group.stage.optimizer
    return scheduler.Source(state, group.number, len(optimizer.param_groups))
