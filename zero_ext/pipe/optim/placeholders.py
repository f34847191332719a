"""Fits the user's optimizer, however that is given, to the parameters that this rank holds.

DeepSpeed drops a group that is empty, and its ZeRO and bf16 optimizers fail on one with nothing to train. Such a
group gets a placeholder: an unused parameter of the pipeline module, which is no part of the model.
"""

from typing import Any

import torch

from zero_ext.checkpoint.saved.names import PLACEHOLDER
from zero_ext.comm import accelerator_device
from zero_ext.pipe.stock import engine_dtype


def fit_optimizer(arguments: dict[str, Any], is_for_whole_model: bool) -> None:
    """``arguments`` are those of the engine's constructor. The module may have had an engine before."""
    module, optimizer, config = arguments["model"], arguments["optimizer"], arguments["config_class"]
    stale = {module._parameters.pop(name) for name in list(module._parameters) if name.startswith(PLACEHOLDER)}
    if optimizer is None and not config.optimizer_name:
        return
    if not isinstance(optimizer, torch.optim.Optimizer):
        given = list(module.parameters() if arguments["model_parameters"] is None else arguments["model_parameters"])
        if optimizer is not None and is_for_whole_model:  # here, since it may go to the model for its parameters
            optimizer = arguments["optimizer"] = optimizer(given)
    if isinstance(optimizer, torch.optim.Optimizer):
        groups = optimizer.param_groups
        for weight in [weight for weight in optimizer.state if _is_elsewhere(weight, stale)]:
            del optimizer.state[weight]
    elif given and isinstance(given[0], dict):
        groups = arguments["model_parameters"] = [{**group, "params": _listed(group["params"])} for group in given]
    else:
        groups, arguments["model_parameters"] = [{"params": given}], given

    # What the user left empty goes, as in stock, so that a run has the same groups with and without a pipeline.
    is_scheduled = arguments["lr_scheduler"] is not None or any("initial_lr" in group for group in groups)
    if not (is_for_whole_model and is_scheduled):
        groups[:] = [group for group in groups if group["params"]] or groups[:1]
    is_named = any(isinstance(entry, tuple) for group in groups for entry in group["params"])
    for number, group in enumerate(groups):
        weights = _keep_own(group, stale)
        needs_one = config.zero_enabled or config.bfloat16_config.enabled or (is_for_whole_model and not weights)
        if needs_one and not any(weight.requires_grad for weight in weights):
            name, placeholder = (
                f"{PLACEHOLDER}{number}",
                torch.nn.Parameter(torch.zeros(1, dtype=engine_dtype(config), device=accelerator_device())),
            )
            placeholder.use_muon = False  # type: ignore[attr-defined]  # DeepSpeed has already marked the others
            module.register_parameter(name, placeholder)
            group["params"].append((name, placeholder) if is_named else placeholder)
            group.get("param_names", []).append(name)


def _is_elsewhere(weight: Any, stale: set[Any]) -> bool:
    """Other ranks' parameters are on the meta device."""
    return torch.is_tensor(weight) and (weight.is_meta or weight in stale)


def _keep_own(group: dict[str, Any], stale: set[Any]) -> list[torch.Tensor]:
    """Prunes in place. An entry may be a pair of a name and a parameter."""
    weights = [entry[1] if isinstance(entry, tuple) else entry for entry in group["params"]]
    kept = [number for number, weight in enumerate(weights) if not _is_elsewhere(weight, stale)]
    for key in group.keys() & {"params", "param_names"}:
        group[key][:] = [group[key][number] for number in kept]
    return [weights[number] for number in kept]


def _listed(parameters: Any) -> list[Any]:
    return [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
