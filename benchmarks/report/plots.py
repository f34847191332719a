"""The results as pictures."""

import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.report.tables import heading, where
from benchmarks.suites import Row

COLOURS = {"zero_ext": "#1d6fb8", "ring": "#1f9d8b", "stock": "#8a8f98", "torch": "#e08a2e", "fsdp": "#e08a2e"}
_OTHER_COLOUR = "#c4c8ce"
_MEGABYTES = 1e-6

# For each suite, a panel for each of: the field, the axis's label, and the factor from one to the other.
_PEAK, _STEP = ("peak_bytes", "peak (MB)", _MEGABYTES), ("ms", "step (ms)", 1)
_PANELS = {
    "speed": [("over_limit", "step time / ideal", 1)],
    "memory": [_PEAK],
    "depth": [_PEAK],
    "zero": [("state_bytes", "parameters, gradients and optimizer state (MB)", _MEGABYTES), _PEAK, _STEP],
    "hugging_face": [_PEAK, _STEP],
    "post_training": [_PEAK, ("sent_bytes", "sent in a step (MB)", _MEGABYTES), _STEP],
    "moving": [_PEAK, ("sent_bytes", "sent in a step (MB)", _MEGABYTES), _STEP],
    "streaming": [_PEAK, ("uploaded_bytes", "uploaded in a step (MB)", _MEGABYTES)],
    "experts": [_PEAK, ("sent_bytes", "sent in a step (MB)", _MEGABYTES), _STEP],
    "long_rows": [("tokens", "tokens in the longest row", 1)],
    "resume": [("peak_bytes", "peak host memory (MB)", _MEGABYTES)],
    "chunked_loss": [_PEAK, _STEP],
    "weights": [("peak_bytes", "rise of host memory (MB)", _MEGABYTES)],
    "gather": [("ms", "entry and exit (ms)", 1)],
    "step_hook": [_STEP, ("held_bytes", "memory between steps (MB)", _MEGABYTES)],
    "simulated": [("over_limit", "step time / ideal", 1), ("peak_activations", "peak activations", 1)],
}


def draw(folder: Path, suites: dict[str, Any]) -> None:
    """A picture for each suite that has rows, and one that sums up the pipeline."""
    measured = {name: result for name, result in suites.items() if result["rows"]}
    for name in suites:
        (folder / f"{name}.png").unlink(missing_ok=True)  # it may show an earlier run
    for name, result in measured.items():
        if name == "fine_tuning":
            figure = _time_against_memory(result)
        else:
            figure = _soak(result["rows"]) if name == "soak" else _suite(name, result["rows"])
        figure.suptitle(heading(name, result))
        figure.savefig(folder / f"{name}.png", dpi=100)
    if {"speed", "memory"} <= measured.keys():
        _overview(measured["memory"], measured["speed"]).savefig(folder / "pipeline.png", dpi=100)
    elif {"speed", "memory"} <= suites.keys():
        (folder / "pipeline.png").unlink(missing_ok=True)


def _grouped(rows: list[Row], key: Callable[[Row], str]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def _case(row: Row) -> str:
    if "contender" not in row:
        return f"{row['micro_batches']} micro-batches"
    return ", ".join(row[field] for field in ("workload", "mode") if field in row)


def _suite(name: str, rows: list[Row]) -> Figure:
    panels = _PANELS[name]
    cases = _grouped([row for row in rows if name != "long_rows" or "tokens_ratio" in row], _case)
    heights = [len(group) + 3 for group in cases.values()]
    figure = Figure(figsize=(2 + 4.5 * len(panels), 0.6 + 0.27 * sum(heights)), layout="constrained")
    grid = figure.subplots(len(cases), len(panels), squeeze=False, height_ratios=heights)
    for line, (case, group) in zip(grid, cases.items(), strict=True):
        for axes, panel in zip(line, panels, strict=True):
            _bars(axes, group, *panel)
            axes.set_title(case, fontsize=10, loc="left", parse_math=False)
    return figure


def _bars(axes: Axes, rows: list[Row], field: str, label: str, factor: float) -> None:
    """Whiskers show the quartiles."""
    names = [row.get("contender") or row["schedule"] for row in rows]
    for place, (name, row) in enumerate(zip(names, rows, strict=True)):
        value = row[field] * factor
        low, high = (each * factor for each in row.get(f"{field}_quartiles", [row[field]] * 2))
        axes.barh(place, value, color=COLOURS.get(name.split()[0], _OTHER_COLOUR))
        if high > low:
            axes.hlines(place, low, high, color="black", linewidth=1)
        text = f"{value:.0f}" if value >= 100 else f"{value:.2f}"
        axes.annotate(text, (high, place), (3, 0), textcoords="offset points", va="center", fontsize=8)
    axes.set_yticks(range(len(rows)), names, fontsize=9)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set_xlabel(label, fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)


def _time_against_memory(result: dict[str, Any]) -> Figure:
    """Whiskers show the quartiles. A line joins the pipeline's budgets."""
    figure = Figure(figsize=(8.4, 5), layout="constrained")
    axes = figure.subplots()
    for engine, rows in _grouped(result["rows"], lambda row: row["engine"]).items():
        rows, ours = sorted(rows, key=lambda row: row["budget"] or float("inf")), engine == "zero_ext"
        peaks, seconds = [row["peak_bytes"] * _MEGABYTES for row in rows], [row["ms"] / 1e3 for row in rows]
        label = {"zero_ext": "zero_ext pipeline, by memory budget", "stock": "stock DeepSpeed", "fsdp": "PyTorch"}
        label["ring"] = "zero_ext, by config alone"
        axes.plot(peaks, seconds, "o-" if ours else "s", color=COLOURS[engine], label=label[engine])
        for index, (row, peak, time) in enumerate(zip(rows, peaks, seconds, strict=True)):
            axes.vlines(peak, *(each / 1e3 for each in row["ms_quartiles"]), color=COLOURS[engine], linewidth=1)
            if ours:
                name = f"{row['budget'] * _MEGABYTES:g} MB" if row["budget"] else "no budget"
                offset, place = (0, -13 if index % 2 else 13), "center"  # neighbours on the line take turns
            else:
                name, place = row["contender"].removeprefix("stock "), "left"
                offset = 7, {"stock": 8, "fsdp": -9}.get(engine, 0)  # FSDP2 lies close to the scaled ZeRO-3
            axes.annotate(name, (peak, time), offset, textcoords="offset points", ha=place, va="center", fontsize=9)
    axes.margins(x=0.15, y=0.15)
    axes.set(xlabel="peak tensor memory on the worst rank (MB)", ylabel="step time (s)", ylim=(0, None))
    axes.legend(loc="lower center", ncols=2, fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    caption = f"Lower and further left is better. {' '.join(result['notes'][:1])} {where(result['setting'])}"
    figure.supxlabel(textwrap.fill(caption, 130), fontsize=8, parse_math=False)
    return figure


def _soak(rows: list[Row]) -> Figure:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    series = {"live_bytes": "live tensors (MB)", "resident_bytes": "RSS (MB)"}
    for axes, (field, label) in zip(figure.subplots(1, 2), series.items(), strict=True):
        for row in rows:
            steps = [row["steps"] * (cycle + 1) // len(row[field]) for cycle in range(len(row[field]))]
            axes.plot(steps, [each * _MEGABYTES for each in row[field]], label=row["workload"])
        axes.set(xlabel="step", ylabel=label)
        axes.legend(frameon=False)
    return figure


def _overview(memory: dict[str, Any], speed: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(9.6, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    compared = [row for row in memory["rows"] if row["schedule"] == "1f1b" and "tenfold_ratio" not in row]
    models, engines = list(_grouped(compared, _case)), _grouped(compared, lambda row: row["engine"])
    for index, (engine, rows) in enumerate(engines.items()):
        places = [models.index(row["workload"]) + 0.27 * (index - (len(engines) - 1) / 2) for row in rows]
        peaks = [row["peak_bytes"] * _MEGABYTES for row in rows]
        left.bar_label(left.bar(places, peaks, 0.25, color=COLOURS[engine], label=engine), fmt="%.0f", fontsize=8)
    left.set_xticks(range(len(models)), models, fontsize=9)
    left.set_ylabel("peak on the worst rank (MB)", fontsize=9)
    left.margins(y=0.2)
    left.legend(frameon=False, ncols=3, fontsize=9, loc="upper center")
    left.spines[["top", "right"]].set_visible(False)
    left.set_title(f"{heading('memory', memory)}, under 1f1b", fontsize=10)

    timed = [row for row in speed["rows"] if row["workload"] == "large layers" and row["engine"] in COLOURS]
    shown = []
    for rows in _grouped(timed, lambda row: row["engine"]).values():
        best_other = sorted((row for row in rows if row["schedule"] != "1f1b"), key=lambda row: row["over_limit"])[:1]
        shown += [rows[0], *(row for row in best_other if row is not rows[0])]
    _bars(right, shown, "over_limit", "step time / ideal (no bubble, no communication)", 1)
    right.axvline(1, color="black", linewidth=0.8, linestyle=":")
    right.set_title(f"{heading('speed', speed)}: 1f1b, and the best other", fontsize=10)
    settings = dict.fromkeys(where(result["setting"]) for result in (memory, speed))
    figure.supxlabel(textwrap.fill(f"Lower is better. {' '.join(settings)}", 150), fontsize=8, parse_math=False)
    return figure
