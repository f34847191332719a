"""The keys of the section, their defaults, and errors that say how to mend a bad one."""

import difflib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from zero_ext.config.values import (
    letters_of,
    parse_budget,
    parse_bytes,
    parse_count,
    parse_flag,
    parse_name,
    parse_partition,
    parse_seconds,
)
from zero_ext.errors import ConfigError
from zero_ext.pipe.plan.schedules import SCHEDULES

Flag = Annotated[bool, BeforeValidator(parse_flag)]
Count = Annotated[int, BeforeValidator(parse_count)]
Bytes = Annotated[int, BeforeValidator(parse_bytes)]
Seconds = Annotated[float, BeforeValidator(parse_seconds)]

ReduceMode = Literal["micro_batch", "step"]
WritePolicy = Literal["warn", "error", "ignore"]
CachePolicy = Literal["pressure", "interval", "off"]


def one_of(names: Any) -> BeforeValidator:
    return BeforeValidator(partial(parse_name, allowed=get_args(names)))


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
    undeclared_writes: Annotated[WritePolicy, one_of(WritePolicy)] = "warn"


class PipelineSettings(Section):
    enabled: Flag = True
    schedule: Annotated[str, BeforeValidator(lambda name: parse_name(name, list(SCHEDULES)))] | None = None
    overlap: Flag = False
    stages: Count | None = None
    partition: Annotated[tuple[int, ...], BeforeValidator(parse_partition)] | None = None
    memory_budget: Annotated[int | tuple[int, ...], BeforeValidator(parse_budget)] | None = None
    reduce: Annotated[ReduceMode, one_of(ReduceMode)] | None = None


class CheckpointSettings(Section):
    enabled: Flag = True


class CacheSettings(Section):
    policy: Annotated[CachePolicy, one_of(CachePolicy)] = "pressure"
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
