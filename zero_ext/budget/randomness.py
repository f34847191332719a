"""The random numbers of a step: each forward pass has its own, and the script's generators stay alike on all ranks."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.activation_checkpointing import checkpointing


class RandomState:
    """The generators' states at this moment, those of tensor-parallel dropout included."""

    def __init__(self) -> None:
        self.device_type: str = get_accelerator().device_name()
        self._states, self._tracked = _states(), checkpointing.get_cuda_rng_tracker().get_states()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RandomState) and all(map(torch.equal, self._states, other._states))

    def _restore(self) -> None:
        _set_states(self._states)
        checkpointing.get_cuda_rng_tracker().set_states(self._tracked)

    @contextmanager
    def replayed(self) -> Iterator[None]:
        now = RandomState()
        self._restore()
        try:
            yield
        finally:
            now._restore()


@contextmanager
def same_random_state_after() -> Iterator[None]:
    """For the generators of Python and NumPy too."""
    host = random.getstate(), np.random.get_state()
    try:
        with RandomState().replayed():
            yield
    finally:
        random.setstate(host[0])
        np.random.set_state(host[1])


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Torch's generators start from ``seed`` within the block, and then go on as if it had not run."""
    before = _states()
    torch.default_generator.manual_seed(seed)
    if len(before) > 1:
        get_accelerator().manual_seed(seed)
    try:
        yield
    finally:
        _set_states(before)


class StepSeeds:
    """Seeds that follow from the state of the device's generator at the start of a step.

    They have no state of their own, so whatever seeds, saves or restores that generator does the same for them.
    """

    def __init__(self, device: torch.device, replica: int) -> None:
        self._device, self._replica = device, replica
        self._source = int.from_bytes(hashlib.blake2b(_states()[-1].numpy().data, digest_size=7).digest(), "big")
        self.were_used = False

    @contextmanager
    def of_pass(self, stage: int, micro_batch: int) -> Iterator[None]:
        with seeded(abs(hash((self._source, self._replica, stage, micro_batch)))):
            start = [] if self.were_used else _states()
            yield
            self.were_used = self.were_used or not all(map(torch.equal, start, _states()))

    def advance(self) -> None:
        """On every rank, if any has used its seeds. A model that draws nothing leaves a collator's numbers alone."""
        torch.rand(1, device=self._device)


def _states() -> list[torch.Tensor]:
    """The host's, and then the accelerator's if there is one."""
    accelerator = get_accelerator()
    return [torch.get_rng_state(), *([] if accelerator.device_name() == "cpu" else [accelerator.get_rng_state()])]


def _set_states(states: list[torch.Tensor]) -> None:
    torch.set_rng_state(states[0])
    if len(states) > 1:
        get_accelerator().set_rng_state(states[1])
