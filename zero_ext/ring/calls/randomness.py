"""The states of torch's generators, which go along with a batch so that dropout draws what it would on the caller."""

from collections.abc import Iterable

import torch
from deepspeed.accelerator import get_accelerator

from zero_ext.ring.calls.messages import RandomStates
from zero_ext.tensors import host_memory

_HOST, _DEVICE = "host", "device"


def generators_of(device: torch.device) -> tuple[str, ...]:
    return (_HOST,) if device.type == "cpu" else (_HOST, _DEVICE)


def read(generators: Iterable[str]) -> RandomStates:
    """The states lie in host memory, so this does not wait for the device."""
    states = {
        name: torch.get_rng_state() if name == _HOST else get_accelerator().get_rng_state() for name in generators
    }
    return {name: bytes(host_memory(state)) for name, state in states.items()}


def write(states: RandomStates) -> None:
    for name, state in states.items():
        tensor = torch.frombuffer(bytearray(state), dtype=torch.uint8)
        if name == _HOST:
            torch.set_rng_state(tensor)
        else:
            get_accelerator().set_rng_state(tensor)


def changed_since(before: RandomStates) -> tuple[str, ...]:
    return tuple(name for name, state in read(before).items() if state != before[name])
