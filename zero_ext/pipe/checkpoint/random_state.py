"""Each rank's random generators, so that dropout goes on after a resume as it would have without one."""

from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.activation_checkpointing import checkpointing

from zero_ext.checkpoint.saved import records


def capture(layout: list[Any]) -> dict[str, Any]:
    on_device = get_accelerator().device_name() != "cpu"
    return records.versioned(
        layout=layout,
        host=torch.get_rng_state(),
        device=get_accelerator().get_rng_state() if on_device else None,
        tensor_parallel=checkpointing.get_cuda_rng_tracker().get_states(),
    )


def restore(layout: list[Any], saved: dict[str, Any]) -> None:
    """On another grid a rank has another role. Ranks that must draw alike, or apart, then keep the user's seeding."""
    if saved.get("layout") != layout:
        return
    torch.set_rng_state(saved["host"].clone())
    if saved["device"] is not None:
        get_accelerator().set_rng_state(saved["device"].clone())
    if tracked := saved["tensor_parallel"]:
        checkpointing.get_cuda_rng_tracker().set_states({name: state.clone() for name, state in tracked.items()})


def layout_of(grid: Any) -> list[Any]:
    topology = grid.topology()
    return [get_accelerator().device_name(), *([axis, topology.get_dim(axis)] for axis in topology.get_axis_names())]
