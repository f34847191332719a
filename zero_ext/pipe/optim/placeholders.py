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
    module, config = arguments["model"], arguments["config_class"]
    stale = {module._parameters.pop(name) for name in list(module._parameters) if name.startswith(PLACEHOLDER)}
    if arguments["optimizer"] is None and not config.optimizer_name:
        return
    groups = parameter_groups(arguments, module, is_for_whole_model)
    state = getattr(arguments["optimizer"], "state", {})
    for weight in [weight for weight in state if _is_elsewhere(weight, stale)]:
        del state[weight]

    # What the user left empty goes, as in stock, so that a run has the same groups with and without a pipeline.
    is_scheduled = arguments["lr_scheduler"] is not None or any("initial_lr" in group for group in groups)
    if not (is_for_whole_model and is_scheduled):
        groups[:] = [group for group in groups if group["params"]] or groups[:1]
    is_named = any(isinstance(entry, tuple) for group in groups for entry in group["params"])
    for number, group in enumerate(groups):
        weights = _keep_own(group, stale)
        needs_one = config.zero_enabled or config.bfloat16_config.enabled or (is_for_whole_model and not weights)
        if needs_one and not any(weight.requires_grad for weight in weights):
            name = f"{PLACEHOLDER}{number}"
            placeholder = torch.nn.Parameter(torch.zeros(1, dtype=engine_dtype(config), device=accelerator_device()))
            placeholder.use_muon = False  # type: ignore[attr-defined]  # DeepSpeed has already marked the others
            module.register_parameter(name, placeholder)
            group["params"].append((name, placeholder) if is_named else placeholder)
            group.get("param_names", []).append(name)


def parameter_groups(arguments: dict[str, Any], model: torch.nn.Module, builds_optimizer: bool) -> list[dict[str, Any]]:
    """Changes to their lists reach the engine through ``arguments``.

    ``builds_optimizer`` calls a function that makes the optimizer now, since it may go to the model for its parameters.
    """
    optimizer, given = arguments.get("optimizer"), arguments.get("model_parameters")
    if isinstance(optimizer, torch.optim.Optimizer):
        return optimizer.param_groups
    given = arguments["model_parameters"] = list(model.parameters() if given is None else given)
    if optimizer is not None and builds_optimizer:
        arguments["optimizer"] = optimizer(given)
        return arguments["optimizer"].param_groups
    if not (given and isinstance(given[0], dict)):
        return [{"params": given}]
    given[:] = [{**group, "params": _listed(group["params"])} for group in given]
    return given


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
