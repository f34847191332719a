"""Which stages need each parameter and buffer. One that several ranks need is tied across them."""

import itertools
from collections import defaultdict

import torch

from zero_ext.hf.replay.anatomy import Anatomy, positions_of
from zero_ext.hf.replay.survey import Survey


class Ownership:
    def __init__(self, anatomy: Anatomy, survey: Survey, partition: tuple[int, ...]) -> None:
        self.anatomy, self.survey, self.partition = anatomy, survey, partition
        self.positions = positions_of(partition)
        stage_at = {position: stage for stage, positions in enumerate(self.positions) for position in positions}
        model = anatomy.model
        self.names = {t: name for name, t in itertools.chain(model.named_parameters(), model.named_buffers())}
        self._users: dict[torch.Tensor, set[tuple[int, str | None]]] = defaultdict(set)  # position, block
        in_blocks = set()
        for name, block in anatomy.blocks.items():
            for tensor in itertools.chain(block.parameters(), block.buffers()):
                in_blocks.add(tensor)
                self._users[tensor].update((position, name) for position in survey.calls.get(name, ()))
        self.stages: dict[torch.Tensor, set[int]] = {}
        for tensor, name in self.names.items():
            self._users[tensor].update(survey.reads.get(name, ()))
            # What plain text does not use, such as a vision tower, comes before the layers.
            self.stages[tensor] = {stage_at[position] for position, _ in self._users[tensor]} or {0}
            in_glue = tensor not in in_blocks or any(block is None for _, block in self._users[tensor])
            if in_glue and not isinstance(tensor, torch.nn.Parameter):  # every stage runs the glue
                self.stages[tensor] = set(range(len(partition)))

    def parameters_of(self, stage: int) -> list[torch.nn.Parameter]:
        return [weight for weight in self.anatomy.model.parameters() if stage in self.stages[weight]]

    def private_parameters(self, number: int) -> list[torch.nn.Parameter]:
        """Those of a layer that are used only while it runs."""
        name = list(self.anatomy.layer_numbers)[number]
        return [p for p in self.anatomy.layers[number].parameters() if self._users[p] == {(number + 1, name)}]
