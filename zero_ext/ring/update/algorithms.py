"""Whether the user's optimizer can update part of a weight, and how it runs on the host."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.ops.op_builder import CPUAdamBuilder

from zero_ext.ring.update.masters import Piece

# They update each element by itself, and keep their state for each parameter.
_ELEMENTWISE = {
    *(f"torch.{name}" for name in ("Adam", "AdamW", "Adamax", "NAdam", "RAdam", "SGD", "ASGD")),
    *(f"torch.{name}" for name in ("RMSprop", "Rprop", "Adagrad", "Adadelta")),
    *(f"deepspeed.{name}" for name in ("FusedAdam", "DeepSpeedCPUAdam", "DeepSpeedCPUAdagrad")),
    *(f"deepspeed.{name}" for name in ("FusedLion", "DeepSpeedCPULion")),
}


def is_elementwise(optimizer: torch.optim.Optimizer) -> bool:
    """Any other gets whole weights, and all of a rank's in one step."""
    home = next(kind for kind in type(optimizer).__mro__ if "step" in vars(kind))
    return f"{home.__module__.partition('.')[0]}.{home.__name__}" in _ELEMENTWISE


def is_deepspeeds_muon(optimizer: torch.optim.Optimizer) -> bool:
    return type(optimizer).__name__ == "MuonWithAuxAdam" and type(optimizer).__module__.startswith("deepspeed.")


def runs_on_host(optimizer: torch.optim.Optimizer) -> bool:
    """Itself, or through ``for_the_host``."""
    is_portable = type(optimizer).__module__.partition(".")[0] in ("torch", "transformers")
    is_capturable = any(group.get("capturable") for group in optimizer.param_groups)
    return (is_portable and not is_capturable) or isinstance(optimizer, FusedAdam) or "CPU" in type(optimizer).__name__


def for_the_host(optimizer: torch.optim.Optimizer, prefers_cpu_adam: bool) -> torch.optim.Optimizer:
    """DeepSpeed's CPU Adam where it computes the same. It works on the groups and the state of ``optimizer``."""
    groups = optimizer.param_groups
    if isinstance(optimizer, FusedAdam):
        decouples = bool(optimizer.adam_w_mode)
    elif type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and prefers_cpu_adam:
        decays = {bool(group.get("decoupled_weight_decay")) for group in groups}
        is_plain = not any(group["amsgrad"] or group["maximize"] or torch.is_tensor(group["lr"]) for group in groups)
        if not (is_plain and len(decays) == 1 and CPUAdamBuilder().is_compatible()):
            return optimizer
        decouples = decays.pop()
    else:
        return optimizer
    return _CpuAdamFor(optimizer, decouples)


class _CpuAdamFor(DeepSpeedCPUAdam):
    def __init__(self, optimizer: torch.optim.Optimizer, decouples: bool) -> None:
        super().__init__([torch.nn.Parameter(torch.zeros(1, device="cpu"))], adamw_mode=decouples)
        self._optimizer = optimizer

    def step(self) -> None:
        """The state keeps the form of the user's optimizer, so that a checkpoint resumes on the device too."""
        self.param_groups = [{"bias_correction": True, **group} for group in self._optimizer.param_groups]
        self.state = self._optimizer.state
        states = [self.state[weight] for group in self.param_groups for weight in group["params"]]
        for state in filter(None, states):
            state["step"] = int(state["step"])
        super().step()
        for state in () if isinstance(self._optimizer, FusedAdam) else filter(None, states):
            state["step"] = torch.tensor(float(state["step"]), device="cpu")
        vars(self._optimizer)["_opt_called"] = True  # or torch's schedulers would warn


@contextmanager
def narrowed(optimizer: torch.optim.Optimizer, pieces: Sequence[Piece]) -> Iterator[None]:
    """Within the block, the optimizer's groups hold only these."""
    groups: list[dict[str, object]] = optimizer.param_groups
    before = [group["params"] for group in groups]
    for number, group in enumerate(groups):
        group["params"] = [piece.parameter for piece in pieces if piece.group == number]
    try:
        yield
    finally:
        for group, parameters in zip(groups, before, strict=True):
            group["params"] = parameters


def orthogonalize(optimizer: torch.optim.Optimizer, pieces: Sequence[Piece]) -> None:
    """Under ZeRO, Muon's update takes the place of the gradient before the norm is taken, and so is what is clipped.

    The pieces become vectors, to which DeepSpeed's Muon adds their gradient as it is.
    """
    from deepspeed.runtime.zero.muon.original_muon import muon_update  # importing it takes seconds

    for piece in pieces:
        group, weight = optimizer.param_groups[piece.group], piece.parameter
        if not group["use_muon"]:
            continue
        state = optimizer.state[weight]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        options = {"ns_method": group.get("ns_method"), "num_heads": vars(weight).get("muon_num_heads")}
        options = {key: value for key, value in options.items() if value is not None}
        gradient = weight.grad
        assert gradient is not None
        gradient.copy_(muon_update(gradient, state["momentum_buffer"], group["momentum"], **options).view_as(gradient))
        weight.grad = None
        weight.data = weight.data.view(-1)
        weight.grad = gradient.view(-1)
