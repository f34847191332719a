"""Reads report files, also those that a crash or a full disk has cut short."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from zero_ext.errors import ZeroExtError
from zero_ext.memory.records import FORMAT, VERSION
from zero_ext.wording import listed

FIGURES = {
    "device_live_bytes": "Live on the device",
    "device_cached_bytes": "Device cache",
    "heap_live_bytes": "Live on the host heap",
    "heap_cached_bytes": "Host heap cache",
    "pinned_live_bytes": "Live pinned memory",
    "pinned_cached_bytes": "Pinned cache",
    "process_bytes": "Process memory",
    "tensors_added": "Tensors added",
}


class Clear(NamedTuple):
    step: int
    reason: str
    released_bytes: int


class Event(NamedTuple):
    step: int
    kind: str
    message: str


@dataclass
class Rank:
    number: int
    host: str
    steps: int = 0
    series: dict[str, list[tuple[int, int]]] = field(default_factory=dict)
    """For each figure, its (step, value) pairs."""
    clears: list[Clear] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)


@dataclass
class Run:
    name: str
    world_size: int
    ranks: dict[int, Rank] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """What was wrong with the files."""


def read_runs(place: Path) -> list[Run]:
    """The runs in a folder, or in one rank's file, oldest first."""
    if not place.exists():
        raise ZeroExtError(f"{place} does not exist.")
    runs: dict[str, Run] = {}
    unread = []
    for path in sorted(place.glob("*.jsonl")) if place.is_dir() else [place]:
        try:
            if not _read_file(path, runs):
                unread.append(f"{path.name} has no start record of {FORMAT} in UTF-8, and was left out.")
        except OSError as error:
            raise ZeroExtError(f"cannot read {path}: {error.strerror}.") from None
    if not runs:
        advice = 'A run writes one when its zero_ext section has "watch": true.'
        raise ZeroExtError(" ".join([f"{place} holds no memory report.", *unread, advice]))
    for run in runs.values():
        run.ranks = dict(sorted(run.ranks.items()))
        run.notes += unread
        if len(run.ranks) < run.world_size:
            run.notes.append(
                f"Only {len(run.ranks)} of {run.world_size} ranks are here. Each node writes its own ranks' files."
            )
    return sorted(runs.values(), key=lambda run: run.name)


def _read_file(path: Path, runs: dict[str, Run]) -> bool:
    """Whether the file is a report."""
    run, rank, early = None, None, 0
    damaged: dict[str, list[int]] = {}
    for number, line in enumerate(path.read_text(encoding="utf-8-sig", errors="replace").split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
            if record["type"] == "start" and record["format"] == FORMAT:
                run, rank = _start(record, runs, path)
            elif rank is None:
                early += 1
            else:
                _add(record, rank)
        except (ValueError, KeyError, TypeError, RecursionError):
            if run is None:
                early += 1
            else:
                damaged.setdefault(run.name, []).append(number)
    for name, numbers in damaged.items():
        runs[name].notes.append(f"{path.name}: skipped line {listed(map(str, numbers), 1)}, cut short or damaged.")
    if run is not None and early:
        run.notes.append(f"{path.name}: skipped {early} line{'s' * (early > 1)} before the first start record.")
    return run is not None


def _start(record: dict[str, Any], runs: dict[str, Run], path: Path) -> tuple[Run, Rank]:
    if record["version"] != VERSION:
        raise ZeroExtError(
            f"{path} is in version {record['version']!r} of the report format, and this zero_ext reads "
            f"version {VERSION}. Use the release that wrote it."
        )
    name, number, world_size = str(record["run"]), _whole(record["rank"]), _whole(record["world_size"])
    rank = Rank(number, str(record["host"]))
    run = runs.setdefault(name, Run(name, world_size))
    return run, run.ranks.setdefault(number, rank)  # a file starts again after a failed write


def _add(record: dict[str, Any], rank: Rank) -> None:
    """Unknown fields are passed over: they may be added within a version."""
    kind = record["type"]
    if kind == "sample":
        step = _whole(record["step"])
        values = {name: _whole(record[name]) for name in FIGURES if name in record}
        if step > rank.steps:  # a copy of a file in the same folder must not count twice
            rank.steps = step
            for name, value in values.items():
                rank.series.setdefault(name, []).append((step, value))
    elif kind == "clear":
        clear = Clear(_whole(record["step"]), str(record["reason"]), _whole(record["released_bytes"]))
        if clear.step >= rank.steps and clear not in rank.clears[-1:]:
            rank.clears.append(clear)
    elif kind in ("finding", "out_of_memory"):
        event = Event(_whole(record["step"]), kind, str(record["message"]))
        if event not in rank.events:
            rank.events.append(event)
    else:
        raise ValueError(kind)


def _whole(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 2**63 or value % 1:
        raise ValueError(value)
    return int(value)
