"""Takes other ranks' parameters out of the user's optimizer, however that is given."""

from typing import Any

import torch

from zero_ext.comm import accelerator_device
from zero_ext.hf.split.absent import AbsentParameter
from zero_ext.pipe.optim.frozen import PLACEHOLDER


def for_this_rank(module: torch.nn.Module, optimizer: Any, parameters: Any) -> dict[str, Any]:
    """The ``optimizer`` and ``model_parameters`` to give to DeepSpeed."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        given = list(module.parameters() if parameters is None else parameters)
        is_grouped = bool(given) and isinstance(given[0], dict)
        groups = [dict(group) for group in given] if is_grouped else [{"params": given}]
        _prune_groups(module, groups)
        parameters = groups if is_grouped else groups[0]["params"]
        if not callable(optimizer):
            return {"model_parameters": parameters}
        optimizer = optimizer(parameters)  # here, since it may go to the model for its parameters
    _prune_groups(module, optimizer.param_groups)
    for parameter in [parameter for parameter in optimizer.state if isinstance(parameter, AbsentParameter)]:
        del optimizer.state[parameter]
    return {"optimizer": optimizer, "model_parameters": None}


def _prune_groups(module: torch.nn.Module, groups: list[dict[str, Any]]) -> None:
    """DeepSpeed drops a group that is empty, and a scheduler counts on it, so such a group gets an unused parameter."""
    for index, group in enumerate(groups):
        entries = [group["params"]] if isinstance(group["params"], torch.Tensor) else list(group["params"])
        weights = [entry[1] if isinstance(entry, tuple) else entry for entry in entries]
        kept = [number for number, weight in enumerate(weights) if not isinstance(weight, AbsentParameter)]
        group["params"] = [entries[number] for number in kept]
        if "param_names" in group:
            group["param_names"] = [group["param_names"][number] for number in kept]
        if not any(weights[number].requires_grad for number in kept):
            name = f"{PLACEHOLDER}{index}"
            if not hasattr(module, name):
                module.register_parameter(name, torch.nn.Parameter(torch.zeros(1, device=accelerator_device())))
            is_named = bool(entries) and isinstance(entries[0], tuple)
            group["params"].append((name, getattr(module, name)) if is_named else getattr(module, name))
            group.get("param_names", []).append(name)
