"""Rearranges a learning-rate scheduler's state, which lists some values by parameter group, for this rank's groups."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from zero_ext.engine_view import Engine

# Lists with these names are always by group. Their lengths prove nothing, since DeepSpeed drops empty groups.
_BY_GROUP = {"base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums"}
_NESTED = "_schedulers"  # in SequentialLR and ChainedScheduler


class Source(NamedTuple):
    """The scheduler state of a saved stage, and which of that stage's ``groups`` is wanted."""

    state: dict[str, Any]
    group: int
    groups: int


# For an engine whose last load went by name, the saved group of each of its groups. They have no scheduler state.
loaded_groups: WeakKeyDictionary[Engine, list[Source | None]] = WeakKeyDictionary()


def fitted_to(engine: Engine, own: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """For a scheduler that the engine does not hold, and that was saved beside the checkpoint that it last loaded."""
    if not (sources := loaded_groups.get(engine)):
        return saved
    return rearranged(own, saved, [source and source._replace(state=saved) for source in sources])


def rearranged(own: dict[str, Any], saved: dict[str, Any], sources: Sequence[Source | None]) -> dict[str, Any]:
    """``sources`` has an entry for each of this rank's groups. ``saved`` supplies what is not by group."""
    state = {}
    for key, value in saved.items():
        if key == _NESTED and key in own:
            state[key] = [
                rearranged(mine, theirs, [s and s._replace(state=s.state[_NESTED][number]) for s in sources])
                for number, (mine, theirs) in enumerate(zip(own[key], value, strict=True))
            ]
        elif isinstance(value, list) and value and _is_by_group(key, own.get(key), sources):
            state[key] = list(own.get(key) or value[:1] * len(sources))
            for number, source in enumerate(sources[: len(state[key])]):
                if source and source.group < len(source.state[key]):
                    state[key][number] = copy.deepcopy(source.state[key][source.group])
        else:
            state[key] = copy.deepcopy(value)
    return state


def _is_by_group(key: str, own: Any, sources: Sequence[Source | None]) -> bool:
    if key in _BY_GROUP:
        return True
    lists = [(source.state.get(key), source.groups) for source in sources if source]
    if not isinstance(own, list) or len(own) != len(sources):
        return False
    # One that is as it was, such as a list of milestones, is right whatever it means.
    unchanged = all(values == own for values, _ in lists)
    return not unchanged and all(isinstance(values, list) and len(values) == count for values, count in lists)
