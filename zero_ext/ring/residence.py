"""The budget's last resorts: what lies in host memory because it does not fit on the device. Bytes alone decide."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import psutil
import torch

from zero_ext import comm
from zero_ext.budget.planner.ring_outlook import SHARE_AT_REST, SMALL_STATE
from zero_ext.budget.planner.state import OptimizerCost
from zero_ext.config.sizes import format_bytes
from zero_ext.errors import ConfigError
from zero_ext.memory.host import HostMemory
from zero_ext.ring.grid import Grid
from zero_ext.ring.weights.flat import Flat
from zero_ext.ring.weights.placing import Weight

_SMALL_FLAT = 1 / 8  # of its layer, as with adapters and scales
_FP32 = 4


class Level(enum.IntEnum):
    """Each also has in host memory what those before it have."""

    DEVICE = 0
    STATE = 1  # the master weights, the optimizer's state and the gradients
    LAYERS = 2
    OUTER = 3  # the embedding and the head


class Sizes(NamedTuple):
    """This rank's bytes."""

    layers: float
    outer: float
    large_outer: float  # of those
    gradients: float
    masters: float
    state: float
    largest_layer: float
    largest_gradient: float  # of a layer
    outer_gradient: float
    in_update: float  # the largest flat's gradient in fp32, with the optimizer's temporaries

    @property
    def in_transit(self) -> float:
        """When the weights move: two layers, each with its gradient."""
        return 2 * (self.largest_layer + self.largest_gradient)

    def at_rest(self, level: Level, moves_state: bool) -> float:
        """On the device, with what is on its way to or from it, but without the optimizer's state."""
        layers = 2 * self.largest_layer if level >= Level.LAYERS else self.layers
        outer = self.outer - self.large_outer / 2 * (level >= Level.OUTER)
        if level >= Level.STATE and moves_state:
            return layers + outer + 2 * self.largest_gradient + self.outer_gradient
        return layers + outer + self.gradients + self.masters


class Residence(NamedTuple):
    level: Level
    has_state_on_host: bool

    def is_on_host(self, flat: Flat, unit_bytes: int, is_layer: bool) -> bool:
        if is_layer:
            is_small = flat.is_trained and not self.has_state_on_host and flat.nbytes < unit_bytes * _SMALL_FLAT
            return self.level >= Level.LAYERS and not is_small
        return self.level >= Level.OUTER and len(flat.slots) == 1 and len(flat.slots[0].shape) == 2


def sizes_of(
    units: Sequence[Sequence[Weight]],
    owners: Sequence[int],
    grid: Grid,
    zero_stage: int,
    cost: OptimizerCost,
    width: int,
) -> Sizes:
    """``width`` is the bytes of an accumulated gradient's element, or 0 for those of the weight's own."""

    def gradient(weights: Sequence[Weight]) -> float:
        return sum(w.shape.numel() * max(width, w.dtype.itemsize) for w in weights if w.is_trained)

    def size(weights: Sequence[Weight]) -> float:
        return sum(weight.nbytes for weight in weights)

    own = [unit for unit, owner in zip(units, owners, strict=False) if owner == grid.stage]
    outer = units[len(owners) :]
    shares = [(unit, grid.replicas) for unit in own] + [(unit, grid.world.size) for unit in outer]
    trained = [(sum(w.shape.numel() for w in unit if w.is_trained) / holders) for unit, holders in shares]
    narrow = [
        w.shape.numel() / holders for unit, holders in shares for w in unit if w.is_trained and w.dtype.itemsize < 4
    ]
    temporaries = 1 + cost.temporaries + cost.temporaries_per_tensor
    return Sizes(
        layers=sum(map(size, own)) / (grid.replicas if zero_stage == 3 else 1),
        outer=sum(map(size, outer)),
        large_outer=sum(map(size, outer[:-1])),
        gradients=sum(map(gradient, own)) / (grid.replicas if zero_stage >= 2 else 1) + sum(map(gradient, outer)),
        masters=_FP32 * sum(narrow),
        state=_FP32 * cost.state * sum(trained),
        largest_layer=max(map(size, units[: len(owners)])),
        largest_gradient=max(map(gradient, own), default=0),
        outer_gradient=max(map(gradient, outer)),
        in_update=_FP32 * temporaries * max(trained),
    )


def least_level(sizes: Sizes, usable: float) -> Residence:
    """For this rank alone."""
    moves_state = sizes.gradients + sizes.masters + sizes.state > usable * SMALL_STATE
    for level in Level:
        at_rest = sizes.at_rest(level, moves_state)
        in_update = 0 if level >= Level.STATE and moves_state else sizes.state + sizes.in_update
        if at_rest <= usable * SHARE_AT_REST and at_rest + in_update <= usable:
            break
    return Residence(level, level >= Level.STATE and moves_state)


def agreed(own: Residence, world: comm.Group) -> Residence:
    """Collective."""
    level, has_state_on_host = world.max(own.level, own.has_state_on_host)
    return Residence(Level(level), bool(has_state_on_host))


def check_host_memory(sizes: Sizes, residence: Residence, world: comm.Group, held: float = 0) -> None:
    """Collective. ``held`` is what this rank has there already, of weights that it is about to let go."""
    needed = sizes.layers * (residence.level >= Level.LAYERS) + sizes.large_outer * (residence.level >= Level.OUTER)
    needed += (sizes.gradients + sizes.masters + sizes.state + sizes.largest_gradient) * residence.has_state_on_host
    nodes = world.nodes()
    heard = map(int, world.all_gather(str(int(max(needed - held, 0))).encode()))
    on_node = sum(size for size, node in zip(heard, nodes, strict=True) if node == nodes[world.ranks.index(world.rank)])
    free, total = HostMemory().headroom()
    with comm.Failures(world, "Placing the model in host memory", ConfigError).together():
        if on_node > free:
            limit = "its control group allows" if total < psutil.virtual_memory().total else "it has"
            raise ConfigError(
                f"The ranks of this node would keep {format_bytes(on_node)} in host memory, and {format_bytes(free)} "
                f"are free of the {format_bytes(total)} that {limit}. Use more nodes, train fewer weights as with "
                "LoRA, load the model in four bits, or raise zero_ext.pipeline.memory_budget."
            )


def has_host(device: torch.device) -> bool:
    """On a CPU there is nowhere else to go."""
    return device.type != "cpu"
