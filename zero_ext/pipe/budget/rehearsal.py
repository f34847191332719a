"""Measures a rank's stages on one micro-batch, in tiles and whole, without leaving the budget to do so."""

from collections.abc import Container
from contextlib import ExitStack
from typing import Any

from zero_ext import comm
from zero_ext.budget.planner.costs import StageCost
from zero_ext.patching import overridden
from zero_ext.pipe.budget import setting
from zero_ext.pipe.budget.probe import StageProbe
from zero_ext.pipe.loss import Objective
from zero_ext.pipe.protocol import SteppingEngine


def measure_stages(
    engine: SteppingEngine, batch: tuple[Any, Any], objective: Objective | None, usable: float, world: comm.Group
) -> dict[int, StageCost]:
    """Collective. Tiles come first, and show whether there is room to run a layer whole."""

    def rehearse(tiled: Container[int]) -> dict[int, StageProbe]:
        with ExitStack() as stack:
            probes = {}
            for stage in engine.stages:
                stack.enter_context(overridden(stage, is_tiled=stage.index in tiled))
                probes[stage.index] = stack.enter_context(StageProbe(stage, engine.module, engine.pipelined))
            engine.rehearse(*batch, objective)
        return probes

    first = rehearse([stage.index for stage in engine.stages] if _may_tile(engine) else ())
    costs = {index: probe.bound_without_tiles() for index, probe in first.items()}
    tiled = {index for index, probe in first.items() if probe.has_tiled}
    room = usable - setting.resident_bytes(engine) if tiled else 0
    fitting = {index for index in tiled if _peak_of_one_layer(costs[index]) <= room}
    if world.max(bool(fitting))[0]:
        second = rehearse(tiled - fitting)
        costs |= {index: _cost_of(second[index]) for index in fitting}
    return costs | {index: _with_tiles(costs[index], _cost_of(first[index])) for index in tiled}


def _may_tile(engine: SteppingEngine) -> bool:
    """Not where a layer has collectives of its own, or is compiled."""
    is_compiled = any(module._compiled_call_impl for module in engine.pipelined.model.modules())
    return not (is_compiled or engine.has_moe_layers or engine.grid.slice_parallel_size > 1)


def _cost_of(probe: StageProbe) -> StageCost:
    assert probe.cost is not None
    return probe.cost


def _peak_of_one_layer(cost: StageCost) -> float:
    return cost.blocks[0].saved + max(block.peak for block in cost.blocks) + 2 * max(cost.input, cost.output)


def _with_tiles(whole: StageCost, tiled: StageCost) -> StageCost:
    front, *layers, back = whole.blocks
    pairs = zip(layers, tiled.blocks[1:-1], strict=True)
    return whole._replace(blocks=(front, *(block._replace(tiled=other) for block, other in pairs), back))
