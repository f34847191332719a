"""Brings every stage's weights to rank 0, one tensor at a time."""

import io
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from zero_ext import comm
from zero_ext.checkpoint.save import ranks
from zero_ext.checkpoint.saved.names import EXPERT
from zero_ext.checkpoint.view import names_by_tensor
from zero_ext.errors import CheckpointError
from zero_ext.pipe.checkpoint.views import PipelineView, host_copy, without_frozen
from zero_ext.zero3.params import is_sharded


def state_on_rank_0(view: PipelineView, exclude_frozen: bool) -> dict[str, Any] | None:
    """Collective. The other ranks get None."""
    if view.slices > 1:
        raise CheckpointError(
            "A pipeline with tensor parallelism cannot be saved as one state dict, because the engine does not know "
            "how to join the slices. Use save_checkpoint."
        )
    comm.roll_call("what gathers a pipeline's weights, such as engine.module_state_dict")
    group, entries = ranks(), _entries_to_send(view, exclude_frozen)
    if dist.get_rank() != 0:
        for entry in entries:
            torch.save(entry, message := io.BytesIO())
            group.recv(0)  # a send never waits, so without this every rank's whole stage would queue up
            group.send(message.getvalue(), 0)
        group.recv(0)
        group.send(b"", 0)
        return None
    state: dict[str, Any] = OrderedDict()
    for names, value in entries:
        state.update(dict.fromkeys(names, value))
    for rank in group.ranks[1:]:
        while received := _ask(group, rank):
            names, value = torch.load(io.BytesIO(received), weights_only=False)
            state.update(dict.fromkeys(names, state.get(names[0], value)))
    return state


def _ask(group: comm.Group, rank: int) -> bytes:
    group.send(b"", rank)
    return group.recv(rank)


def _entries_to_send(view: PipelineView, exclude_frozen: bool) -> Iterator[tuple[list[str], Any]]:
    """The first replica sends its stages. Of the others, those that are the first to hold an expert send that."""
    state, replica = without_frozen(view.stored_state(), exclude_frozen), view.engine.grid.data_parallel_id
    for names in names_by_tensor(state):
        value = state[names[0]]
        expert = EXPERT.fullmatch(names[0])
        sends = replica == 0 or (expert is not None and view.is_first_holder(expert["layer"]))
        if sends or is_sharded(value):
            value = host_copy(value)
        if sends:
            yield view.saved_names(names), value
