"""``load_checkpoint``: every rank checks its part, all agree, and only then does anything change.

A full resume in the layout that saved is left to DeepSpeed's loader, which knows every optimizer. Any other load goes
by parameter name. Both run inside stock's ``load_checkpoint``, which readies ZeRO-3 before and after.
"""

import copy
import functools
import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from zero_ext import comm
from zero_ext.checkpoint import scheduler
from zero_ext.checkpoint.failures import Failures, listed, ranks
from zero_ext.checkpoint.masters import LiveOptimizer
from zero_ext.checkpoint.optimizer_state import OptimizerStateLoad, SavedGroup, saved_groups
from zero_ext.checkpoint.save import finish_pending_save
from zero_ext.checkpoint.saved import records
from zero_ext.checkpoint.saved.checkpoint import SavedCheckpoint
from zero_ext.checkpoint.saved.files import Files, header_name, latest_tag, naming_file
from zero_ext.checkpoint.saved.optimizer import Storage
from zero_ext.checkpoint.view import ModelView
from zero_ext.checkpoint.weights import MasterWeightsLoad, WeightsLoad
from zero_ext.errors import CheckpointError, warn
from zero_ext.patching import overridden

_UNCHANGED = "Nothing has been changed."
_TORCH_FORMAT_WRITERS = ("TorchCheckpointEngine", "FastCheckpointEngine", "DecoupledCheckpointEngine")
_PROGRESS = ("skipped_steps", "global_steps", "dp_world_size", "mp_world_size", "data_sampler", "random_ltd")


class LoadOptions(NamedTuple):
    """The arguments of stock's ``load_checkpoint`` that follow the tag."""

    load_module_strict: bool = True
    load_optimizer_states: bool = True
    load_lr_scheduler_states: bool = True
    load_module_only: bool = False
    custom_load_fn: Any = None


def load_checkpoint(
    view: ModelView, stock: Callable[..., Any], load_dir: Any, tag: Any = None, *args: Any, **kwargs: Any
) -> Any:
    engine, options = view.engine, LoadOptions(*args, **kwargs)
    finish_pending_save(engine)
    failures = Failures(f"Loading the checkpoint in {load_dir}")
    replacements: dict[str, Any] = {}
    with ExitStack() as stack:
        if not engine.load_universal_checkpoint():
            if (tag := _agreed_tag(load_dir, failures) if tag is None else str(tag)) is None:
                return stock(load_dir, None, **options._asdict())  # it warns, and returns no path
            load = failures.holding(_Load)(view, os.path.join(load_dir, tag), options)
            (by_name,) = ranks().max(bool(load and not load.suits_deepspeed))
            if load:
                with failures.held():
                    replacements = load.by_name() if by_name else load.by_deepspeed(stack)
            failures.raise_together(_UNCHANGED)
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


class _Load:
    """Each way to load checks what it can, and returns the methods that replace the engine's own for the call."""

    def __init__(self, view: ModelView, folder: str, options: LoadOptions) -> None:
        self._view, self._options, engine = view, options, view.engine
        self._engine, writer = engine, engine.checkpoint_engine
        self._is_torch_format = type(writer).__name__ in _TORCH_FORMAT_WRITERS
        self._files = Files(folder, None if self._is_torch_format else lambda path: writer.load(path, "cpu"))
        self._replica = torch.distributed.get_rank(engine.seq_data_parallel_group)
        self._checkpoint = SavedCheckpoint(self._files, view.label, self._replica)
        self._live = LiveOptimizer.of(engine)
        self._with_state = bool(self._live and options.load_optimizer_states and not options.load_module_only)
        self._obstacle = self._find_obstacle()
        self._adopt_names()
        self.suits_deepspeed = self._suits_deepspeed()

    def _find_obstacle(self) -> str | None:
        """What keeps this load from going by name."""
        view, engine = self._view, self._engine
        if self._checkpoint.slices != view.slices:
            return f"a change of the tensor-parallel size from {self._checkpoint.slices} to {view.slices}"
        if getattr(engine, "_has_autoep_layers", bool)():
            return "AutoEP"
        if engine.has_moe_layers and engine._config.use_data_before_expert_parallel_:
            return "use_data_before_expert_parallelism"
        if engine.random_ltd_enabled():
            return "random-LTD"
        if loader := "custom_load_fn" if self._options.custom_load_fn else view.custom_loader():
            return f"your {loader}"
        return None

    def _adopt_names(self) -> None:
        if self._live and not self._options.load_module_only and not self._checkpoint.home.header.get("param_shapes"):
            saved = self._checkpoint.home.optimizer
            if saved and saved.groups is None and self._view.can_be_unnamed_source(self._checkpoint):
                saved.adopt_names(self._live.groups)

    def _suits_deepspeed(self) -> bool:
        engine, live = self._engine, self._live
        if not (self._obstacle or (live and live.hidden_state())):
            # Stock cannot load what its bf16 optimizer saves without ZeRO, and reads all of an elastic checkpoint.
            lacks_loader = live and live.storage is Storage.PARTITIONED and not engine.zero_optimization()
            saved = self._with_state and self._checkpoint.home.optimizer
            return bool(saved and not (lacks_loader or saved.is_elastic) and self._has_same_layout())
        # Stock gives each rank its own file's state and master weights, whichever layers it now has.
        masters = engine.zero_optimization_partition_weights() or (
            engine.zero_optimization() and not self._options.load_module_only
        )
        return not (self._with_state or (masters and self._view.is_pipeline)) or self._has_same_layout()

    def _has_same_layout(self) -> bool:
        engine, live, home = self._engine, self._live, self._checkpoint.home
        if not (live and (saved := home.optimizer)) or self._checkpoint.stage_count != engine.mp_world_size:
            return False
        if engine.zero_optimization() != bool(home.header.get("param_shapes")):
            return False
        if engine.zero_optimization() and saved.replicas != engine.seq_dp_world_size:
            return False
        if saved.groups is None and not saved.param_groups:  # an optimizer that saves in a form of its own
            return not self._view.is_pipeline
        paddings = [
            [padding for group in each if any(group) for padding in group] for each in (saved.paddings, live.paddings)
        ]
        return (saved.storage, saved.groups, paddings[0]) == (live.storage, live.groups, paddings[1])

    def by_deepspeed(self, stack: ExitStack) -> dict[str, Any]:
        engine, options, replacements = self._engine, self._options, {}
        if self._checkpoint.stage_count == engine.mp_world_size:
            if self._checkpoint.home.is_zero3 and engine.zero_optimization_partition_weights():
                self._files.open(header_name(self._view.label, self._replica))
            if self._with_state and (saved := self._checkpoint.home.optimizer):
                saved.open_part(self._replica)
            if self._is_torch_format:
                stack.enter_context(overridden(engine.checkpoint_engine, load=self._read_for_deepspeed))
        self._require_scheduler()
        if not self._obstacle:
            weights = self._weights(self._view.saved_model(self._checkpoint), reads_masters=False)
            if self._view.is_pipeline:
                replacements["load_module_state_dict"] = lambda *_, **__: weights.apply()
        restore = self._view.prepare_added_files(self._files) if self._with_state else lambda: None
        stock = engine._load_checkpoint

        def load(*args: Any, **kwargs: Any) -> Any:
            result = stock(*args, **kwargs)
            restore()
            stale = not (self._with_state or options.load_module_only or engine.zero_optimization())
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

    def by_name(self) -> dict[str, Any]:
        view, live, options = self._view, self._live, self._options
        if obstacle := self._obstacle or (live and live.hidden_state()):
            raise CheckpointError(
                f"{self._files.folder} was saved in another layout, and loading by parameter name does not work with "
                f"{obstacle}. Resume with the ranks, partition and ZeRO stage that saved it."
            )
        self._require_scheduler()
        saved = view.saved_model(self._checkpoint)
        weights = self._weights(saved, reads_masters=True)
        if trained := [name for name in weights.missing if getattr(weights.own[name], "requires_grad", False)]:
            warn(f"{self._files.folder} lacks {listed(trained)}, which are trained and keep their present values.")
        steps = [weights.apply]
        groups: list[dict[str, SavedGroup]] = []
        if live:
            steps = [
                live.wait_for_offload,
                *steps,
                MasterWeightsLoad(view, saved, live, not options.load_module_only).apply,
            ]
            groups = saved_groups(view, saved, live) if self._with_state or self._wants_scheduler else []
            if self._with_state:
                steps += [OptimizerStateLoad(view, saved, live, groups).apply, view.prepare_added_files(self._files)]
        if self._wants_scheduler:
            steps.append(functools.partial(self._engine.lr_scheduler.load_state_dict, self._scheduler_state(groups)))

        def load(*_: Any, **__: Any) -> tuple[str, dict[str, Any]]:
            for step in steps:
                step()
            return self._files.path(self._checkpoint.home.name), self._load_progress()

        return {"_load_checkpoint": load, "_load_zero_checkpoint": lambda *_, **__: True}

    def _weights(self, saved: Any, reads_masters: bool) -> WeightsLoad:
        return WeightsLoad(self._view, saved, self._options.load_module_strict, reads_masters)

    @property
    def _wants_scheduler(self) -> bool:
        options = self._options
        return (
            self._engine.lr_scheduler is not None and options.load_lr_scheduler_states and not options.load_module_only
        )

    def _require_scheduler(self) -> None:
        if self._wants_scheduler and self._checkpoint.home.header.get("lr_scheduler") is None:
            raise CheckpointError(f"{self._files.folder} has no scheduler. Pass load_lr_scheduler_states=False.")

    def _scheduler_state(self, groups: list[dict[str, SavedGroup]]) -> dict[str, Any]:
        def source(group: SavedGroup) -> scheduler.Source:
            optimizer: Any = group.stage.optimizer
            return scheduler.Source(group.stage.header["lr_scheduler"], group.number, len(optimizer.param_groups))

        sources = [next(map(source, group.values()), None) for group in groups]
        own, saved = self._engine.lr_scheduler.state_dict(), self._checkpoint.home.header["lr_scheduler"]
        return scheduler.rearranged(own, saved, sources)

    def _load_progress(self) -> dict[str, Any]:
        """Restore the counters, and return the client state."""
        engine, header = self._engine, self._checkpoint.home.header
        engine.loaded_checkpoint_dp_world_size = header.get("dp_world_size")
        taken = {"module", "optimizer", "frozen_param_fragments", *records.KEYS}
        if not self._options.load_module_only:
            engine.loaded_checkpoint_mp_world_size = header["mp_world_size"]
            engine.global_steps, engine.skipped_steps = header["global_steps"], header["skipped_steps"]
            engine.global_samples = header.get("global_samples", engine.global_steps * engine.train_batch_size())
            if header.get("data_sampler") and engine.training_dataloader and engine.curriculum_learning_enabled():
                engine.training_dataloader.data_sampler.load_state_dict(copy.deepcopy(header["data_sampler"]))
            taken.update(_PROGRESS)
        if self._options.load_lr_scheduler_states:
            taken.add("lr_scheduler")
        return copy.deepcopy({key: value for key, value in header.items() if key not in taken})
