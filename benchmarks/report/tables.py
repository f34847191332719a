"""The results as Markdown."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from benchmarks.suites import SUITES, Row


class Column(NamedTuple):
    """A row without ``field`` gets an empty cell."""

    title: str
    field: str
    show: Callable[[Any], str] = str

    def cell(self, row: Row) -> str:
        if row.get(self.field) is None:
            return ""
        quartiles = row.get(f"{self.field}_quartiles")
        return self.show(row[self.field]) + (f" ({'-'.join(map(self.show, quartiles))})" if quartiles else "")


def _megabytes(count: float) -> str:
    return f"{count / 1e6:.1f}"


def _milliseconds(time: float) -> str:
    return f"{time:.{0 if time >= 100 else 1 if time >= 10 else 2}f}"


_ratio, _percent = "{:.2f}".format, "{:.2%}".format
_WHO = (Column("Workload", "workload"), Column("Contender", "contender"))
_COUNT = Column("Micro-batches", "micro_batches")
_STEP = Column("Step (ms)", "ms", _milliseconds)
_TIME = (_STEP, Column("Time / first", "time_ratio", _ratio))
_LIMIT = Column("Time / ideal", "over_limit", _ratio)
_PEAK = (Column("Peak (MB)", "peak_bytes", _megabytes), Column("Peak / first", "peak_ratio", _ratio))
_HELD = Column("Held (MB)", "held_bytes", _megabytes)
_SENT = Column("Sent (MB)", "sent_bytes", _megabytes)
COLUMNS = {
    "speed": (*_WHO, _COUNT, *_TIME, _LIMIT),
    "memory": (*_WHO, _COUNT, *_PEAK, _HELD, Column("Peak at 10x micro-batches", "tenfold_ratio", "{:.3f}".format)),
    "depth": (*_WHO, _COUNT, *_PEAK),
    "zero": (
        *_WHO,
        Column("State (MB)", "state_bytes", _megabytes),
        Column("State / first", "state_ratio", "{:.3f}".format),
        *_PEAK,
        *_TIME,
        Column("Bytes sent with 4x the micro-batches", "traffic_ratio", _ratio),
    ),
    "hugging_face": (*_WHO, _COUNT, *_PEAK, _HELD, *_TIME),
    "fine_tuning": (*_WHO, *_PEAK, *_TIME),
    "post_training": (
        *_WHO,
        *_PEAK,
        _SENT,
        *_TIME,
        Column("Time / scaled ZeRO-3", "over_scaled", _ratio),
        Column("Tokens a second", "tokens_per_second", "{:.0f}".format),
    ),
    "moving": (*_WHO, _PEAK[0], _SENT, *_TIME, Column("Time / better way", "over_better_way", _ratio)),
    "streaming": (
        *_WHO,
        _PEAK[0],
        Column("Uploaded (MB)", "uploaded_bytes", _megabytes),
        Column("Downloaded (MB)", "downloaded_bytes", _megabytes),
        Column("Blocking (MB)", "blocking_bytes", _megabytes),
        *_TIME,
        Column("Simulated (ms)", "simulated_ms", _milliseconds),
    ),
    "experts": (*_WHO, *_PEAK, _SENT, *_TIME),
    "long_rows": (
        *_WHO,
        Column("Tokens in a row", "tokens"),
        Column("Tokens / first", "tokens_ratio", _ratio),
        _PEAK[0],
        *_TIME,
    ),
    "chunked_loss": (*_WHO, *_PEAK, *_TIME),
    "weights": (
        *_WHO,
        Column("Rise of host memory (MB)", "peak_bytes", _megabytes),
        Column("The rank's share, or a file (MB)", "unit_bytes", _megabytes),
        Column("Ratio", "units", _ratio),
    ),
    "resume": (
        Column("Saved as", "workload"),
        Column("Then", "contender"),
        Column("Peak host memory (MB)", "peak_bytes", _megabytes),
        Column("Own state, or the exported model (MB)", "state_bytes", _megabytes),
        Column("Ratio", "state_ratio", _ratio),
    ),
    "gather": (
        Column("Parameters", "workload"),
        Column("Mode", "mode"),
        Column("Contender", "contender"),
        Column("Time (ms)", "ms", _milliseconds),
        Column("Stock / this", "speedup", _ratio),
        Column("Peak / gathered", "peak_ratio", _ratio),
    ),
    "step_hook": (
        Column("Contender", "contender"),
        *_TIME,
        Column("Time inside the hook", "hook_share", _percent),
        Column("Between steps (MB)", "held_bytes", _megabytes),
        Column("Between steps / first", "held_ratio", _ratio),
        Column("Clears a step", "clears_per_step", _ratio),
    ),
    "simulated": (
        Column("Schedule", "schedule"),
        _COUNT,
        _LIMIT._replace(show="{:.3f}".format),
        Column("Bubble", "bubble", "{:.1%}".format),
        Column("Peak activations", "peak_activations", "{:g}".format),
    ),
    "soak": (
        Column("Workload", "workload"),
        *(
            Column(name.capitalize(), name)
            for name in ("steps", "evaluations", "gathers", "saves", "loads", "failures")
        ),
        Column("Loss, first and last cycle", "losses", lambda losses: ", ".join(f"{loss:.3f}" for loss in losses)),
        Column("Growth of live bytes", "live_growth_bytes"),
        Column("Growth of RSS", "resident_growth", _percent),
    ),
}


def table(suite: str, rows: Iterable[Row]) -> str:
    """A column that no row fills is left out."""
    rows = list(rows)
    return _grid([column for column in COLUMNS[suite] if any(map(column.cell, rows))], rows)


def page(suites: dict[str, Any]) -> str:
    legend = (
        "Times are medians over the rounds, with quartiles in brackets. Every figure is the worst rank's. "
        '"First" is the first row of the same workload, and ratios of times are paired by round.'
    )
    return "\n\n".join(["# Benchmark results", legend, *(section(name, result) for name, result in suites.items())])


def section(suite: str, result: dict[str, Any]) -> str:
    parts = [f"## {heading(suite, result)}"]
    if "ranks" in result["setting"]:
        parts.append(_text(f"{where(result['setting'])} {_versions(result['setting'])}"))
    if result["reason"]:
        parts.append(f"**{result['status'].capitalize()}.** {_text(result['reason'])}")
    if result["rows"]:
        parts.append(table(suite, result["rows"]))
    return "\n\n".join([*parts, *map(_text, result["notes"])])


def heading(suite: str, result: dict[str, Any]) -> str:
    labels = [*result["setting"].get("labels", []), *["quick"] * result["quick"]]
    return SUITES[suite].title + (f" ({', '.join(labels)})" if labels else "")


def where(setting: dict[str, Any]) -> str:
    nodes = f" on {setting['nodes']} nodes" if setting["nodes"] > 1 else ""
    link = f" with {setting['link']} links" if setting["link"] else ""
    ranks = f"{setting['ranks']} {setting['device'].upper()} ranks{nodes}{link}, over {setting['backend']}"
    return f"{ranks}. {' and '.join(setting['hardware'])}."


def _versions(setting: dict[str, Any]) -> str:
    return ", ".join(f"{name} {version}" for name, version in setting["versions"].items()) + "."


def _grid(columns: Sequence[Column], rows: Iterable[Row]) -> str:
    cells = [[column.title for column in columns], *([_text(column.cell(row)) for column in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)


def _text(text: str) -> str:
    """A model's name or an error must not become markup. An underscore within a word is none."""
    return re.sub(r"[\\`*|<>\[\]&#~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
