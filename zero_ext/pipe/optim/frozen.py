"""Lets a stage that trains nothing run under ZeRO and bf16, whose optimizers fail on a group with nothing to train."""

from typing import Any

import torch

from zero_ext.comm import accelerator_device

PLACEHOLDER = "frozen_stage_placeholder"


def fill_empty_groups(arguments: dict[str, Any]) -> None:
    """Add an unused parameter to each such group. ``arguments`` are those of the engine's constructor."""
    module, optimizer, config = arguments["model"], arguments["optimizer"], arguments["config_class"]
    if not (config.zero_enabled or config.bfloat16_config.enabled):
        return
    if isinstance(optimizer, torch.optim.Optimizer):
        groups = optimizer.param_groups
    elif optimizer is not None or config.optimizer_name:
        given = list(module.parameters() if arguments["model_parameters"] is None else arguments["model_parameters"])
        grouped = given and isinstance(given[0], dict)
        groups = [{**group, "params": _listed(group["params"])} for group in given] if grouped else [{"params": given}]
        arguments["model_parameters"] = groups if grouped else given
    else:
        return
    # DeepSpeed drops groups that are empty, as long as one remains.
    for index, group in enumerate([group for group in groups if group["params"]] or groups[:1]):
        if not any(parameter.requires_grad for parameter in group["params"]):
            placeholder = torch.nn.Parameter(torch.zeros(1, device=accelerator_device()))
            module.register_parameter(f"{PLACEHOLDER}{index}", placeholder)
            group["params"].append(placeholder)


def _listed(parameters: Any) -> list[Any]:
    return [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
