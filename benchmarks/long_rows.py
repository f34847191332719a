"""The longest row that fits a fixed budget, under ZeRO-3 with checkpointing, with DeepSpeed's own tiling, and ours."""

import functools
import importlib.util
import re
import types
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

import zero_ext
from benchmarks import Skipped, events
from benchmarks.fine_tuning import contenders
from benchmarks.fine_tuning.contenders import Contender, Step
from benchmarks.fine_tuning.workload import Batch, Shape, Workload
from benchmarks.measure import check_losses, on_gpu, take_turns, worst
from benchmarks.meters import Footprint
from benchmarks.pipeline import compare
from benchmarks.suites import Row
from zero_ext.config.sizes import parse_bytes

# The length is that at which the search starts, and at which tiles are timed.
FULL, QUICK = Shape(layers=6, width=128, words=2048, length=1024), Shape(layers=6, width=64, words=512, length=256)
ON_GPU = Shape(layers=12, width=1536, words=49152, length=8192)
WIDER = FULL._replace(width=384)  # tiles cost a fixed time each, which a narrow model overstates
BUDGET = 4.0  # in multiples of a rank's even share of the weights, their gradients and Adam's state
_TILES = 16
CHECKPOINTED = Contender("stock", 3, checkpointing=True, scaled=True)


def run(quick: bool, rounds: int | None = None) -> Iterator[Row]:
    if importlib.util.find_spec("transformers") is None:
        raise Skipped("It needs Transformers. Install the extra: pip install -e '.[bench]'")
    if dist.get_world_size() < 2:
        raise Skipped("A pipeline needs 2 ranks or more.")
    workload = Workload(QUICK if quick else ON_GPU if on_gpu() else FULL)
    budget = int(float(f"{BUDGET * 16 * workload.weights / workload.stages:.2g}"))
    rows = []
    for contender in CHECKPOINTED, CHECKPOINTED._replace(tiled=True), *(Contender(e) for e in ("ring", "zero_ext")):
        events.tell("progress", f"the longest row under {contender.name}")
        figures = _longest_row(contender, workload, budget)
        rows.append({"workload": f"{workload.name}, in {budget / 1e6:g} MB", **contender.fields(), **figures})
    check_losses({row["contender"]: row["losses"] for row in rows}, compare.TOLERANCE)
    yield from ({**row, "budget": budget, "tokens_ratio": row["tokens"] / rows[0]["tokens"]} for row in rows)
    for timed in (workload, Workload(WIDER)) if workload.shape is FULL else (workload,):
        yield from _time_of_tiles(timed, rounds or (2 if quick else 5))


def _longest_row(contender: Contender, workload: Workload, budget: int) -> Row:
    """Two short rows give a line, which says where to try. The answer is a row that has run within the budget."""
    short, step = workload.shape.length // 2, workload.shape.length // 8
    first, second = (_bytes_for(contender, workload, tokens, 1)[0] for tokens in (short, 2 * short))
    slope, tokens, need, too_long = (second - first) / short, 2 * short, second, None
    best: Row = {}
    while True:
        aim = (tokens + int((budget - need) / slope)) // step * step
        if (aim := min(aim, too_long - step if too_long else aim)) <= best.get("tokens", 0):
            if not best:
                raise Skipped(f"Under {contender.name}, no row fits {budget} bytes.")
            return best
        tokens, (need, losses) = aim, _bytes_for(contender, workload, aim, budget)
        if need > budget:
            too_long = tokens
        else:
            best = {"tokens": tokens, "peak_bytes": need, "losses": losses}


def _bytes_for(contender: Contender, workload: Workload, tokens: int, budget: int) -> tuple[int, list[float]]:
    """A step's peak, or the budget that a refusal asks for. The losses are those of the short step before it."""
    footprint, is_ours = Footprint(), contender.engine != "stock"
    step = _build(contender._replace(budget=budget if is_ours else None), workload)
    try:
        losses = [] if budget == 1 and is_ours else worst([step(_rows(workload, _TILES))])
        return worst([footprint.peak_of(lambda: step(_rows(workload, tokens)))])[0], losses
    except zero_ext.ConfigError as refusal:
        return parse_bytes(re.findall(r"budget that can is (.*?B)\.", str(refusal))[0]), []
    finally:
        contenders.destroy_engines()


def _rows(workload: Workload, tokens: int) -> list[Batch]:
    ids = torch.randint(workload.shape.words, (1, tokens), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": ids, "labels": ids}] * len(workload.batches)


def _build(contender: Contender, workload: Workload) -> Step:
    return contenders.build(contender, workload, _tile_as_deepspeed_does if contender.tiled else lambda model: None)


def _tile_as_deepspeed_does(model: Any) -> None:
    """Its recipe for long sequences: tiles for each MLP, and for the head with the loss."""
    from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledMLP, sequence_tiled_compute

    def tiled_mlp(mlp: Any, hidden: torch.Tensor) -> torch.Tensor:
        return TiledMLP.apply(type(mlp).forward, mlp, hidden, _TILES, list(mlp.parameters()))

    def summed_loss(hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(model.lm_head(hidden)[0], targets[0], reduction="sum")

    def forward(input_ids: torch.Tensor, labels: torch.Tensor, num_items_in_batch: int) -> Any:
        tensors = {"hidden": model.model(input_ids).last_hidden_state, "targets": F.pad(labels, (-1, 1), value=-100)}
        options = {"compute_params": [model.lm_head.weight], "output_unshard_dimension": 0, "output_reduction": "sum"}
        total = sequence_tiled_compute(summed_loss, labels.shape[1], _TILES, tensors, {}, "hidden", **options)
        return types.SimpleNamespace(loss=total / num_items_in_batch)

    for layer in model.model.layers:
        layer.mlp.forward = types.MethodType(tiled_mlp, layer.mlp)
    model.forward = forward


def _time_of_tiles(workload: Workload, rounds: int) -> Iterator[Row]:
    """One engine recomputes every layer, and takes turns with and without tiles."""
    tokens = 2 * workload.shape.length
    step = contenders.build(Contender("zero_ext", checkpointing=True), workload)
    engine, batches = contenders.engines.pop(), _rows(workload, tokens)

    def timed(is_tiled: bool) -> None:
        for stage in engine.stages:
            stage.is_tiled = is_tiled
        step(batches)

    ways = {"zero_ext pipeline, recomputing": False, "zero_ext pipeline, recomputing in tiles": True}
    steps = {name: functools.partial(timed, is_tiled) for name, is_tiled in ways.items()}
    timed(True)  # its trials
    seconds = take_turns(steps, rounds, "tiles")
    for name in steps:
        yield {"workload": workload.name, "contender": name, "tokens": tokens, **compare.timing(name, seconds)}
