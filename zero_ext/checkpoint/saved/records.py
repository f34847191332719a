"""The plain, versioned records that zero_ext adds to a header."""

from typing import Any

from zero_ext.errors import CheckpointError

# Without ZeRO, DeepSpeed does not name the optimizer's parameters. "groups" lists [name, size] for each, in order.
PARAMETER_INDEX = "pipeline_parameter_index"
# "tensor_parallel" is [rank, size]. "layer_names" gives the names by which a submodule is known in every layout,
# where they differ from its own. "weights" holds what belongs to no layer, and so to no layer file.
STAGE_INDEX = "pipeline_stage_index"
# A ring's ranks hold unequal parts. "parts" has each weight's [rank, start, stop] for every rank that has saved some of
# it, "pieces" its [group, number] in the optimizer, and "values" the rank whose file has each quantized tensor.
RING_INDEX = "ring_index"
KEYS = (PARAMETER_INDEX, STAGE_INDEX, RING_INDEX)
VERSION = 1


def versioned(**contents: Any) -> dict[str, Any]:
    return {"version": VERSION, **contents}


def checked(record: dict[str, Any] | None, what: str) -> dict[str, Any]:
    """The record, or an empty one where it is absent."""
    if record and record["version"] != VERSION:
        raise CheckpointError(f"the checkpoint's {what} has version {record['version']}. Upgrade zero_ext to load it.")
    return record or {}
