"""Puts what the watch has found into words."""

from typing import NamedTuple

from zero_ext.config.sizes import format_bytes
from zero_ext.memory.watch.blame import Holder
from zero_ext.memory.watch.paths import Path, Role

_LONGEST_PATH = 160
_ENGINE_ADVICE = "An engine is freed once nothing refers to it, its model, its optimizer or a loss from it."


class Finding(NamedTuple):
    holder: str
    bytes_per_step: int
    text: str
    """Goes on from "rank N"."""


def of_holder(holder: Holder, rate: float) -> Finding:
    name, last, count = _spelled(holder.path), holder.path[-1], len(holder.entries)
    graphs = any(entry.has_graph for entry in holder.entries)
    what = f"{count} tensors{' with their graphs' * graphs}" if count > 1 else f"1 tensor{' with its graph' * graphs}"
    if last.role is Role.CYCLE:
        text = f'{name} hold {what} until the garbage collector runs. Break the cycles, or set "gc_every".'
    elif last.role is Role.UNSEEN:
        text = f"{name} holds {what}."
    else:
        example = f", such as {_spelled(holder.example.path)}" if holder.example.path != holder.path else ""
        text = f"{name} ({last.kind}) holds {what}{example}.{_advice(holder)}"
    return Finding(name, round(rate), f"grows {format_bytes(rate)} a step: {text}")


def of_no_holder(figure: str, rate: float) -> Finding:
    places = {
        "device_live_bytes": "live device memory that no Python tensor accounts for. A graph or a library holds it",
        "heap_live_bytes": "live host memory outside tensors, such as arrays, strings or a library's own caches",
        "process_bytes": "process memory outside tensors, such as Python objects, mapped files or a fragmented heap",
    }
    return Finding(figure, round(rate), f"grows {format_bytes(rate)} a step in {places[figure]}.")


def of_idle_engine(path: Path | None, size: int, steps: int) -> Finding:
    if path is None:
        name = "reference cycles"
        text = f"{name} hold it until the garbage collector runs. Call release_memory(engine)."
    else:
        name = _spelled(path)
        text = f"{name} ({path[-1].kind}) holds it. {_ENGINE_ADVICE}"
    return Finding(name, 0, f"keeps {format_bytes(size)} in an earlier engine, unused for {steps} steps: {text}")


def _advice(holder: Holder) -> str:
    roles = [link.role for link in holder.example.path[len(holder.path) :]]
    if Role.EXCEPTION in roles:
        return " A kept exception holds the variables of every function that it passed through; keep its text instead."
    if Role.ENGINE in roles:
        return f" {_ENGINE_ADVICE}"
    return " Keep .item() or .detach() instead." if holder.example.has_graph else ""


def _spelled(path: Path) -> str:
    text = "".join(link.label for link in path)
    half = _LONGEST_PATH // 2
    return text if len(text) <= _LONGEST_PATH else f"{text[:half]} ... {text[-half:]}"
