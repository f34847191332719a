"""Decides whether a load goes by parameter name or is left to DeepSpeed's loader, which goes by rank and position.

DeepSpeed's knows every optimizer and feature, so it gets a full resume in the layout that saved. It also gets a load
that cannot go by name, as long as that gives no parameter another one's values.
"""

from typing import Any, NamedTuple

from zero_ext.checkpoint.optimizer_state import WITHOUT_STATE
from zero_ext.checkpoint.saved.checkpoint import SavedCheckpoint
from zero_ext.checkpoint.saved.optimizer import SavedOptimizer, Storage
from zero_ext.checkpoint.saved.ring import SavedRing
from zero_ext.checkpoint.view import ModelView
from zero_ext.errors import CheckpointError


class LoadOptions(NamedTuple):
    """The arguments of ``load_checkpoint`` that follow the tag."""

    load_module_strict: bool = True
    load_optimizer_states: bool = True
    load_lr_scheduler_states: bool = True
    load_module_only: bool = False
    custom_load_fn: Any = None
    same_placement: bool = False  # ours: the caller vouches that unnamed optimizer state is that of this rank's layers

    def for_stock(self) -> dict[str, Any]:
        return dict(zip(self._fields[:-1], self, strict=False))


class Route:
    """An obstacle is the name of something that works only through DeepSpeed's loader."""

    def __init__(self, view: ModelView, checkpoint: SavedCheckpoint, options: LoadOptions) -> None:
        self._view, self._checkpoint, self._options, self._engine = view, checkpoint, options, view.engine
        self.live = view.live_optimizer()
        self.with_state = bool(self.live and options.load_optimizer_states and not options.load_module_only)
        self.weights_obstacle, self.state_obstacle = self._weights_obstacle(), self._state_obstacle()
        self._name_unnamed_state()

    def _weights_obstacle(self) -> str:
        view, engine = self._view, self._engine
        if self._checkpoint.slices != view.slices:
            return f"a change of the tensor-parallel size from {self._checkpoint.slices} to {view.slices}"
        if getattr(engine, "_has_autoep_layers", bool)():
            return "AutoEP"
        if engine.random_ltd_enabled():
            return "random-LTD"
        loader = "custom_load_fn" if self._options.custom_load_fn else view.custom_loader()
        return f"your {loader}" if loader else ""

    def _state_obstacle(self) -> str:
        header, key = self._checkpoint.home.header, "use_data_before_expert_parallelism"
        if "num_experts" in header and isinstance(header.get("ds_config"), dict) and header["ds_config"].get(key):
            return key  # the files do not say which replica had which experts
        return (self.live and self.live.hidden_state()) or ""

    def _name_unnamed_state(self) -> None:
        """Stock names no parameters without ZeRO. Like stock, take them to be this rank's if they can be."""
        home = self._checkpoint.home
        if not self.live or self._options.load_module_only or home.header.get("param_shapes"):
            return
        saved = home.optimizer
        is_unnamed = saved and saved.groups is None and saved.storage is not Storage.PARTITIONED
        if not (saved and is_unnamed and self._view.can_be_unnamed_source(self._checkpoint)):
            return
        if not saved.fits(self.live.groups, compare_sizes=self._view.is_pipeline):
            return
        saved.name_groups(self.live.groups)
        if self._options.same_placement or self._is_surely_own(saved):
            return
        saved.name_groups(None)
        if self.with_state:
            raise CheckpointError(
                f"{self._checkpoint.files.folder} does not name its optimizer's parameters, and a PipelineModule and a "
                "DualPipeVModule of these layers would have saved state of the same sizes. If a module of this kind "
                f"and partition saved it, pass same_placement=True. Otherwise: {WITHOUT_STATE}"
            )

    def _is_surely_own(self, saved: SavedOptimizer) -> bool:
        view, checkpoint = self._view, self._checkpoint
        if saved.is_blank or not view.has_lookalike(checkpoint, by_sizes=saved.shows_sizes):
            return True
        if saved.storage is Storage.PLAIN:
            return False
        model = view.saved_model(checkpoint)  # master weights show whose they are
        pairs = ((model.master([name]), model.values[name]) for name in saved.locations if name in model.values)
        return all(master and master.read(checkpoint.files, own.dtype).equal(own) for master, own in pairs)

    def suits_deepspeed(self) -> bool:
        engine, live = self._engine, self.live
        if not self._view.has_stock_layout or isinstance(self._checkpoint.home, SavedRing):
            return False
        if self.weights_obstacle or self.state_obstacle:
            # With ZeRO, stock gives each rank its own file's master weights, whichever layers it now has.
            reads_masters = engine.zero_optimization_partition_weights() or (
                engine.zero_optimization() and not self._options.load_module_only
            )
            return not (self.with_state or (reads_masters and self._view.is_pipeline)) or self._has_same_layout()
        # Stock cannot load what its bf16 optimizer saves without ZeRO, and reads all of an elastic checkpoint.
        lacks_loader = live and live.storage is Storage.PARTITIONED and not engine.zero_optimization()
        saved = self._checkpoint.home.optimizer if self.with_state else None
        return bool(saved and not (lacks_loader or saved.is_elastic) and self._has_same_layout())

    def _has_same_layout(self) -> bool:
        engine, live, home = self._engine, self.live, self._checkpoint.home
        if not (live and (saved := home.optimizer)) or self._checkpoint.stage_count != engine.mp_world_size:
            return False
        if engine.zero_optimization() != bool(home.header.get("param_shapes") or "zero_stage" in saved.sample):
            return False
        if engine.zero_optimization() and saved.replicas != engine.seq_dp_world_size:
            return False
        # Neither an optimizer that saves in a form of its own nor an unnamed partition can be compared further.
        if saved.groups is None and (not saved.param_groups or saved.storage is live.storage is Storage.PARTITIONED):
            return self._view.can_be_unnamed_source(self._checkpoint)
        if any(map(any, [*saved.paddings, *live.paddings])) and saved.paddings != live.paddings:
            return False
        return (saved.storage, saved.groups) == (live.storage, live.groups)
