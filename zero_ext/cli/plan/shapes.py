"""A model without values, built from its config, with the shapes of the adapters that it would get."""

from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from zero_ext.budget.estimate import Architecture, expert_stacks_of
from zero_ext.errors import ConfigError
from zero_ext.hf.budget import architecture_of
from zero_ext.hf.replay.anatomy import Anatomy


class Shapes(NamedTuple):
    architecture: Architecture
    weights: int  # elements, without adapters
    active: int  # of those, the ones that a token passes through
    trained: int
    has_expert_stacks: bool

    @staticmethod
    def of(name: str, lora_rank: int | None, freezes_experts: bool) -> "Shapes":
        model = _empty_model(name)
        layers = Anatomy(model).layers
        architecture = architecture_of(model, layers)
        weights = sum(weight.numel() for weight in model.parameters())
        routed = sum(weight.numel() for path, weight in layers.named_parameters() if "experts" in path.split("."))
        active = weights - round(routed * (1 - (architecture.active_experts or 1)))
        has_stacks = any(expert_stacks_of(layer) for layer in layers)
        if freezes_experts and not has_stacks:
            raise ConfigError("this model keeps no experts in stacks, so there are none to freeze.")
        if lora_rank:
            model.requires_grad_(False)
            for layer in layers:
                _adapt_linear_layers(layer, lora_rank)
                if not freezes_experts:
                    _adapt_experts(layer, lora_rank)
        trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        return Shapes(architecture, weights, active, trained, has_stacks)


def _empty_model(name: str) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        kind = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
        with torch.device("meta"):
            return kind.from_config(config)
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"cannot build a language model from {name!r}: {str(error).splitlines()[0]}") from None


def _adapt_linear_layers(layer: nn.Module, rank: int) -> None:
    """Only the shapes, under PEFT's names. PEFT itself would take longer than all the planning."""
    for name, module in list(layer.named_modules()):
        if isinstance(module, nn.Linear | transformers.pytorch_utils.Conv1D):
            outputs, inputs = module.weight.shape[:: 1 if isinstance(module, nn.Linear) else -1]
            down = nn.Linear(inputs, rank, False, "meta")
            up = nn.Linear(rank, outputs, False, "meta")
            layer.set_submodule(name, nn.ModuleDict({"base_layer": module, "lora_A": down, "lora_B": up}))


def _adapt_experts(layer: nn.Module, rank: int) -> None:
    """As with PEFT's "all-linear", each expert gets factors of its own, and two fused matrices get twice the rank."""
    for module, name in expert_stacks_of(layer):
        experts, rows, columns = module.get_parameter(name).shape
        own_rank = 2 * rank if "gate_up" in name else rank
        factors = {
            "first": nn.Parameter(torch.empty(experts, own_rank, columns, device="meta")),
            "second": nn.Parameter(torch.empty(experts, rows, own_rank, device="meta")),
        }
        module.add_module(f"lora_{name}", nn.ParameterDict(factors))
