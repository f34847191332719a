"""Remembers how a model was split, so that it can be given to ``initialize`` again, as for a second training."""

import weakref
from typing import Any, NamedTuple

from torch import nn

from zero_ext.engine_view import Engine
from zero_ext.errors import ConfigError
from zero_ext.plan.schedules import Placement

_SPLIT = "_zero_ext_split"
_engines: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Engine]] = weakref.WeakKeyDictionary()


class Split(NamedTuple):
    survey: Any  # what the trial of the model has found
    schedule: str
    placement: Placement
    partition: tuple[int, ...]
    shapes: dict[str, tuple[int, ...]]


def remember(model: nn.Module, survey: Any, schedule: str, placement: Placement, partition: tuple[int, ...]) -> None:
    vars(model)[_SPLIT] = Split(survey, schedule, placement, partition, _shapes(model))


def remember_engine(model: nn.Module, engine: Engine) -> None:
    _engines[model] = weakref.ref(engine)


def was_split(model: nn.Module) -> bool:
    return _SPLIT in vars(model)


def take_back(model: nn.Module, stages: int, partition: tuple[int, ...] | None) -> Split | None:
    """How ``model`` was split, if it was. Its layers cannot move, and its last engine must let go of them."""
    if (split := vars(model).get(_SPLIT)) is None:
        return None
    if stages != split.placement.ranks or partition not in (None, split.partition):
        raise ConfigError(
            f"This model has already been split over {split.placement.ranks} ranks, as {list(split.partition)} for "
            f"{split.schedule}, and lacks the other ranks' weights. Keep those settings, or save and reload it."
        )
    if changed := sorted({name for name, _ in _shapes(model).items() ^ split.shapes.items()}):
        raise ConfigError(
            f"This model has already been split, and {changed[0]} has been added, removed or resized since. "
            "Save the model, load it again, and make the change before initialize."
        )
    if model in _engines and (engine := _engines.pop(model)()) is not None:
        engine.destroy()
    for weight in model.parameters():
        if not (weight.requires_grad or weight.is_meta) and weight.untyped_storage().nbytes() > weight.nbytes > 0:
            weight.data = weight.data.clone()  # or it would keep the last optimizer's flat buffer
    return split


def _shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(getattr(weight, "ds_shape", weight.shape)) for name, weight in model.named_parameters()}
