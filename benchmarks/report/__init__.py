"""Writes the results as JSON, as tables and as plots."""

import json
from pathlib import Path
from typing import Any

from benchmarks import BenchmarkError
from benchmarks.report.tables import page
from benchmarks.suites import SUITES

FORMAT = "zero_ext-benchmarks"
VERSION = 2


def load(folder: Path) -> dict[str, Any]:
    """The suites that the folder already holds. A new run replaces only those that it repeats."""
    path = folder / "results.json"
    if not path.exists():
        return {}
    try:
        results = json.loads(path.read_text(encoding="utf-8"))
        if results["format"] == FORMAT and results["version"] in (1, VERSION):  # version 1 only has more fields
            return dict(results["suites"])
    except (OSError, ValueError, KeyError, TypeError):
        pass
    raise BenchmarkError(
        f"{path} does not hold benchmark results of version {VERSION} or earlier. Choose another --out."
    )


def save(folder: Path, suites: dict[str, Any]) -> None:
    suites = {name: suites[name] for name in SUITES if name in suites}
    results = {"format": FORMAT, "version": VERSION, "suites": suites}
    for name, text in (("results.json", json.dumps(results, indent=1)), ("results.md", page(suites))):
        draft = folder / f"{name}.partial"  # an interrupted write must not lose the earlier suites
        draft.write_text(text + "\n", encoding="utf-8")
        draft.replace(folder / name)
