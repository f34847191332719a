"""Turns the name that a tensor has on one rank into the names that it has in every layout."""

import re
from collections.abc import Mapping, Sequence

# The parameter that lets a pipeline stage with nothing to train have an optimizer. It is no part of the model.
PLACEHOLDER = "frozen_stage_placeholder"
EXPERT = re.compile(r"(?P<layer>.*deepspeed_moe\.experts\.deepspeed_experts\.)(?P<number>\d+)(?P<rest>\..*)")
# In a ring's checkpoint without a ring index, the optimizer holds these elements of a flattened weight.
SLICE = re.compile(r"(?P<whole>.*)\[(?P<start>\d+):(?P<stop>\d+)\]")

# For a submodule's own name, its names in the whole model. A tied layer has one for each of its uses on the rank.
LayerNames = Mapping[str, Sequence[str]]


def whole_model_names(name: str | None, layer_names: LayerNames) -> list[str]:
    if name is None or name.startswith(PLACEHOLDER):
        return []
    for own, others in layer_names.items():
        if name.startswith(f"{own}."):
            return [other + name[len(own) :] for other in others]
    return [name]


def with_global_expert(name: str, first_experts: Mapping[str, int]) -> str:
    """Each rank numbers its experts from 0. ``first_experts`` has the true number of the first in each MoE layer."""
    if (match := EXPERT.fullmatch(name)) and match["layer"] in first_experts:
        return f"{match['layer']}{first_experts[match['layer']] + int(match['number'])}{match['rest']}"
    return name
