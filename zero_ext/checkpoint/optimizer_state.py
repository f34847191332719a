"""Matches the optimizer's state and group options with the saved ones by parameter name, and then loads them."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from zero_ext.checkpoint.masters import LiveOptimizer, Master, Slot, size_of
from zero_ext.checkpoint.saved.checkpoint import SavedModel
from zero_ext.checkpoint.saved.optimizer import Fragment, SavedMaster
from zero_ext.checkpoint.saved.stage import SavedStage
from zero_ext.checkpoint.view import ModelView
from zero_ext.errors import CheckpointError
from zero_ext.wording import listed

WITHOUT_STATE = "Pass load_optimizer_states=False to load the weights and start the optimizer afresh."
# What a group holds, and how this optimizer runs on this device. The rest of a group says how to train.
_OWN_OPTIONS = {"params", "param_names", "name", "moe", "foreach", "fused", "capturable", "differentiable"}
# Implementations of one algorithm differ in whether they have these.
_OPTIONAL_OPTIONS = {"amsgrad", "bias_correction", "decoupled_weight_decay", "maximize"}
# Beside a parameter that has one element, these look like state for each element.
_SCALARS = {"step", "mu_product", "eta", "mu"}
_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class SavedGroup(NamedTuple):
    stage: SavedStage
    number: int
    options: dict[str, Any]


def saved_groups(view: ModelView, saved: SavedModel, live: LiveOptimizer) -> list[dict[str, SavedGroup]]:
    """For each of this rank's parameter groups, the saved group of each of its parameters."""
    groups: list[dict[str, SavedGroup]] = [{} for _ in live.inner.param_groups]
    for master in live.masters:
        for slot in master.slots:
            if found := saved.trained(view.names_of(slot.parameter)):
                number, options = found.optimizer.group_of(found.name), found.optimizer.param_groups
                groups[master.group][found.name] = SavedGroup(found.stage, number, options[number])
    # A group with nothing to train on this rank still reports a learning rate, and takes that of a like group.
    for found_here, group in zip(groups, live.inner.param_groups, strict=True):
        if not found_here:
            alike = (each for each in _all_groups(saved) if each.options.get("initial_lr") == group.get("initial_lr"))
            if "initial_lr" in group and (like := next(alike, None)):
                found_here[""] = like
    return groups


def _all_groups(saved: SavedModel) -> Iterator[SavedGroup]:
    for stage in saved.stages:
        for number, options in enumerate(stage.optimizer.param_groups if stage.optimizer else ()):
            yield SavedGroup(stage, number, options)


class _Part(NamedTuple):
    """A saved fragment, and its offset in one of this rank's masters."""

    name: str
    fragment: Fragment
    offset: int
    is_flat: bool


class OptimizerStateLoad:
    """The constructor checks everything and changes nothing."""

    def __init__(
        self, view: ModelView, saved: SavedModel, live: LiveOptimizer, groups: list[dict[str, SavedGroup]]
    ) -> None:
        self._view, self._saved, self._live = view, saved, live
        self._require_every_parameter()
        self._options = [self._options_of(group) for group in groups]
        self._parts = [[part for slot in master.slots for part in self._parts_of(slot)] for master in live.masters]
        for master, parts in zip(live.masters, self._parts, strict=True):
            if not self._moves_whole(master, parts):
                _check_mergeable(parts)

    def _require_every_parameter(self) -> None:
        saved, folder, absent = self._saved, self._saved.files.folder, []
        for parameter in (slot.parameter for master in self._live.masters for slot in master.slots):
            if parameter not in self._view.engine.param_names:
                raise CheckpointError(f"the optimizer has a parameter that is not in the model. {WITHOUT_STATE}")
            names = self._view.names_of(parameter)
            if found := saved.trained(names):
                if found.size != (size := size_of(parameter)):
                    raise CheckpointError(f"{found.name} has {found.size} elements there and {size} here.")
            elif names and parameter.requires_grad and size_of(parameter):
                absent.append(names[0])
        for stage in saved.stages if absent else ():
            stage.require_shards()
        if absent and any(stage.optimizer and stage.optimizer.groups is None for stage in saved.stages):
            raise CheckpointError(
                f"{folder} has another layout, and does not name its optimizer's parameters, as DeepSpeed does not "
                f"without ZeRO. Load it in its own layout and save it again with zero_ext. Or: {WITHOUT_STATE}"
            )
        if absent:
            raise CheckpointError(f"{folder} has no optimizer state for {listed(absent)}. {WITHOUT_STATE}")

    def _options_of(self, sources: dict[str, SavedGroup]) -> dict[str, Any]:
        if not sources:
            return {}
        (first_name, first), *others = sources.items()
        options = {key: value for key, value in first.options.items() if key not in _OWN_OPTIONS}
        for name, other in others:
            if differing := [key for key, value in options.items() if not _equal(value, other.options.get(key, value))]:
                raise CheckpointError(
                    f"{first_name} and {name} are in one parameter group, but were saved in groups that differ in "
                    f"{listed(differing)}. Group the parameters as they were. Or: {WITHOUT_STATE}"
                )
        optimizer: Any = first.stage.optimizer
        lacking = set(getattr(self._live.inner, "defaults", ())) - set(options) - _OWN_OPTIONS - _OPTIONAL_OPTIONS
        if lacking and not optimizer.is_elastic:  # an elastic checkpoint has no options at all
            raise CheckpointError(
                f"the saved optimizer is no {type(self._live.inner).__name__}: it lacks {listed(sorted(lacking))}. "
                + WITHOUT_STATE
            )
        if options.get("use_muon") and (optimizer.storage.is_flat or self._live.storage.is_flat):
            raise CheckpointError(f"Muon's sharded state loads only in the layout that saved it. {WITHOUT_STATE}")
        return copy.deepcopy(options)

    def _parts_of(self, slot: Slot) -> Iterator[_Part]:
        if found := self._saved.trained(self._view.names_of(slot.parameter)):
            offset = slot.offset
            for fragment in found.fragments(slot.start, slot.size):
                yield _Part(found.name, fragment, offset, found.optimizer.storage.is_flat)
                offset += fragment.size

    def _moves_whole(self, master: Master, parts: list[_Part]) -> bool:
        """Whether one saved master had the same elements in the same places, so that any kind of state fits."""
        if not parts or parts[0].is_flat != self._live.storage.is_flat:
            return False
        source = parts[0].fragment.master
        in_place = all(part.fragment.master is source and part.fragment.offset == part.offset for part in parts)
        return in_place and master.tensor.numel() in source.sizes

    @torch.no_grad()
    def apply(self) -> None:
        live, states = self._live, []
        for master, parts in zip(live.masters, self._parts, strict=True):
            if not parts:
                states.append(live.inner.state.get(master.tensor, {}))
                continue
            live.inner.state.pop(master.tensor, None)  # before its replacement takes memory
            states.append(self._state_of(master, parts))
        live.load_state(states, self._options)
        self._load_loss_scale()

    def _state_of(self, master: Master, parts: list[_Part]) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for _, fragment, offset, _ in parts:
            for key, value in fragment.master.state.items():
                if _is_elementwise(key, value, fragment.master) and self._takes_shape_of(master, value, parts):
                    if key not in state:
                        state[key] = torch.zeros(master.tensor.shape, dtype=value.dtype, device=master.tensor.device)
                    self._saved.files.copy([fragment.part_of(value)], state[key].view(-1)[offset:])
                elif key not in state:
                    state[key] = copy.deepcopy(value)
        if torch.is_tensor(state.get("step")) and type(self._live.inner).__module__.startswith("deepspeed.ops."):
            state["step"] = int(state["step"])
        return state

    def _takes_shape_of(self, master: Master, value: torch.Tensor, parts: list[_Part]) -> bool:
        """A factored statistic of a one-column matrix has as many elements as the matrix, but not its shape."""
        is_cut = self._live.storage.is_flat or parts[0].is_flat or value.numel() != master.tensor.numel()
        return is_cut or value.shape == master.tensor.shape

    def _load_loss_scale(self) -> None:
        """A static scale is a setting, and stays as the config has it."""
        source = next((stage.optimizer.sample for stage in self._saved.stages if stage.optimizer), {})
        wrapper = self._live.wrapper
        scaler = getattr(wrapper, "loss_scaler", None) or getattr(wrapper, "loss_scale_config", None)
        values = vars(source["loss_scaler"]) if "loss_scaler" in source else source
        if source.get("dynamic_loss_scale") and any(getattr(o, "dynamic_loss_scale", False) for o in (wrapper, scaler)):
            for key in set(_LOSS_SCALE) & set(values):
                setattr(scaler, key, values[key])


def _is_elementwise(key: str, value: Any, master: SavedMaster) -> bool:
    return torch.is_tensor(value) and value.numel() in master.sizes and (value.dim() > 0 or key not in _SCALARS)


def _check_mergeable(parts: list[_Part]) -> None:
    """State that is not kept for each element must be a number that all the parts share, such as a step count."""
    shared: dict[str, tuple[str, Any]] = {}
    for name, fragment, _, _ in parts:
        for key, value in fragment.master.state.items():
            if _is_elementwise(key, value, fragment.master):
                continue
            if torch.is_tensor(value) and value.numel() > 1:
                raise CheckpointError(
                    f"the optimizer's {key} of {name} is not kept for each element, and so cannot be cut or joined "
                    f"for this layout. {WITHOUT_STATE}"
                )
            first_name, first = shared.setdefault(key, (name, value))
            if not _equal(first, value):
                raise CheckpointError(
                    f"this layout keeps one {key} for {first_name} and {name}, but the optimizer saved {first} and "
                    f"{value}. {WITHOUT_STATE}"
                )


def _equal(first: Any, second: Any) -> bool:
    outcome = first == second
    return bool(outcome.all() if torch.is_tensor(outcome) else outcome)
