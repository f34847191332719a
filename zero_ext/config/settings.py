"""The keys of the section, their defaults, and errors that say how to mend a bad one."""

import difflib
import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WrapValidator, model_validator

from zero_ext.config.sizes import parse_bytes
from zero_ext.errors import ConfigError
from zero_ext.plan.schedules import RING, SCHEDULES


def letters_of(name: str) -> str:
    return re.sub(r"[\s_.-]", "", name).lower()


def parse_name(value: Any, allowed: Iterable[str]) -> str:
    """The allowed name that ``value`` spells, whatever its case, spaces, dashes and underscores."""
    for name in allowed:
        if isinstance(value, str) and letters_of(value) == letters_of(name):
            return name
    raise ValueError(f"the allowed values are {', '.join(allowed)}")


def _one_of(names: Iterable[str]) -> BeforeValidator:
    return BeforeValidator(lambda value: parse_name(value, names))


def _advice(text: str) -> WrapValidator:
    """Says how to mend a value, in place of pydantic's account of each rule that it breaks."""

    def validate(value: Any, handler: Any) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(text) from None

    return WrapValidator(validate)


_NO_FLAG = BeforeValidator(str)  # pydantic would take true for 1
Flag = Annotated[bool, _advice("the allowed values are true and false")]
Count = Annotated[int, Field(ge=1), _NO_FLAG, _advice("give a whole number, 1 or more")]
Seconds = Annotated[float, Field(gt=0, lt=1e8), _NO_FLAG, _advice("give a positive number of seconds")]
Bytes = Annotated[int, BeforeValidator(parse_bytes)]
Budget = Annotated[
    Bytes | Annotated[tuple[Bytes, ...], Field(min_length=1)],
    _advice('give a positive size, such as "22GiB", or a list with one for each rank of a pipeline'),
]
Partition = Annotated[
    tuple[Annotated[int, Field(ge=0), _NO_FLAG], ...],  # a stage may hold only the embedding or the head
    Field(min_length=1),
    _advice("give a list with the number of layers in each stage, such as [7, 5]"),
]
Stages = Annotated[
    Count | Annotated[Literal["auto"], _one_of(["auto"])], _advice('give a whole number, 1 or more, or "auto"')
]
LayerNames = Annotated[
    tuple[str, ...],
    Field(min_length=1),
    BeforeValidator(lambda names: [names] if isinstance(names, str) else names),
    _advice('give the names of the lists of layers, such as ["encoder.blocks"]'),
]
Move = Literal["auto", "activations", "weights"]
ReduceMode = Literal["micro_batch", "step"]
WritePolicy = Literal["warn", "error", "ignore"]
CachePolicy = Literal["pressure", "interval", "off"]


class Section(BaseModel):
    """A group of keys. ``true`` stands for its defaults and ``false`` switches it off."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        if isinstance(value, bool):
            return cls._switched(value)
        if not isinstance(value, Mapping):
            raise ValueError("give an object with keys, true or false")
        return cls._completed(dict(value))

    @classmethod
    def _switched(cls, on: bool) -> dict[str, Any]:
        return {"enabled": on}

    @classmethod
    def _completed(cls, keys: dict[str, Any]) -> dict[str, Any]:
        return keys


class GatherSettings(Section):
    enabled: Flag = True
    bucket_size: Bytes = 64 * 2**20
    check_ranks: Flag = True
    undeclared_writes: Annotated[WritePolicy, _one_of(get_args(WritePolicy))] = "warn"


class PipelineSettings(Section):
    enabled: Flag = True
    schedule: Annotated[str, _one_of(ChainMap(SCHEDULES, {RING: None}))] | None = None
    overlap: Flag = False
    stages: Stages | None = None
    move: Annotated[Move, _one_of(get_args(Move))] = "auto"
    layers: LayerNames | None = None
    partition: Partition | None = None
    memory_budget: Budget | None = None
    reduce: Annotated[ReduceMode, _one_of(get_args(ReduceMode))] | None = None

    @property
    def needs_ring(self) -> bool:
        return self.stages == "auto" or self.move != "auto" or self.layers is not None

    @property
    def stage_count(self) -> int:
        """For the schedules other than the ring, which take no "auto"."""
        return self.stages if isinstance(self.stages, int) else 1

    @model_validator(mode="after")
    def _keys_suit_the_ring(self) -> "PipelineSettings":
        if (self.schedule == RING or self.needs_ring) and self.stages is None:
            raise ValueError('the ring schedule splits a model, and needs "stages": the number of ranks, or "auto"')
        if self.needs_ring and self.schedule not in (None, RING):
            raise ValueError(f'"stages": "auto", "move" and "layers" are for the ring, and not for {self.schedule}')
        if self.schedule == RING and self.overlap:
            raise ValueError('"overlap" has no effect under the ring schedule; remove it')
        return self


class CheckpointSettings(Section):
    enabled: Flag = True


class CacheSettings(Section):
    policy: Annotated[CachePolicy, _one_of(get_args(CachePolicy))] = "pressure"
    every: Count | None = None
    gc_every: Count | None = None

    @classmethod
    def _switched(cls, on: bool) -> dict[str, Any]:
        return {} if on else {"policy": "off"}

    @classmethod
    def _completed(cls, keys: dict[str, Any]) -> dict[str, Any]:
        return keys if keys.get("every") is None else {"policy": "interval", **keys}

    @model_validator(mode="after")
    def _every_goes_with_interval(self) -> "CacheSettings":
        if self.policy == "interval" and self.every is None:
            raise ValueError('the interval policy needs "every", the number of steps between clears')
        if self.policy != "interval" and self.every is not None:
            raise ValueError(f'"every" has no effect under the policy {self.policy}; remove one of the two')
        return self


class WatchSettings(Section):
    enabled: Flag = False
    report_dir: Annotated[str, Field(min_length=1)] = "zero_ext_report"


class Settings(Section):
    enabled: Flag = True
    timeout: Seconds | None = None
    startup_timeout: Seconds = 60.0
    slow_rank_warning: Seconds | None = 60.0
    gather: GatherSettings = GatherSettings()
    pipeline: PipelineSettings = PipelineSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    cache: CacheSettings = CacheSettings()
    watch: WatchSettings = WatchSettings()


def parse_section(section: Any) -> Settings:
    """Check the value of the ``"zero_ext"`` key. The error lists every problem, one to a line."""
    try:
        return Settings.model_validate(section)
    except ValidationError as error:
        raise ConfigError("\n".join(_explain(problem) for problem in error.errors())) from None


def _explain(problem: Mapping[str, Any]) -> str:
    location = tuple(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        return f"{_dotted(location)}: unknown key. {_suggestion(location)}"
    reason = problem["msg"].removeprefix("Value error, ")
    return f"{_dotted(location)}: {problem['input']!r} is not valid: {reason}."


def _suggestion(location: tuple[str, ...]) -> str:
    def likeness(path: tuple[str, ...]) -> float:
        ratio = difflib.SequenceMatcher(None, letters_of(location[-1]), letters_of(path[-1])).ratio()
        # A key of another section wins only when it is plainly the one meant.
        return ratio if path in siblings else ratio - 0.01 if ratio > 0.85 else 0

    paths = list(_paths(Settings))
    siblings = [path for path in paths if path[:-1] == location[:-1]]
    keys = ", ".join(path[-1] for path in siblings)
    return f"Did you mean {_dotted(max(paths, key=likeness))}? The keys of {_dotted(location[:-1])} are {keys}."


def _paths(section: type[Section]) -> Iterator[tuple[str, ...]]:
    for name, field in section.model_fields.items():
        yield (name,)
        if isinstance(field.default, Section):
            yield from ((name, *path) for path in _paths(type(field.default)))


def _dotted(location: tuple[str, ...]) -> str:
    return ".".join(("zero_ext", *location))
