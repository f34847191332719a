"""Two walks over a module's tree that every step makes. Torch's own build a name for each member, which is slow."""

from operator import attrgetter
from typing import Any

import torch

_training, _children, _parameters = attrgetter("training"), attrgetter("_modules"), attrgetter("_parameters")


class ModuleTree:
    """Lists the modules once, and again only when some module's children have changed."""

    def __init__(self) -> None:
        self._members: list[torch.nn.Module] = []
        self._children: list[dict[str, Any]] = []

    def set_training(self, root: torch.nn.Module) -> None:
        """``root.train()``, unless that would change nothing. A ``train`` of the user's own is always called."""
        members = self._members_of(root)
        kinds: set[Any] = set(map(type, members))
        is_plain = all(kind.train is torch.nn.Module.train for kind in kinds)
        if not (is_plain and all(map(_training, members))) or [own for own in map(vars, members) if "train" in own]:
            root.train()

    def clear_gradients(self, root: torch.nn.Module) -> None:
        for parameters in filter(None, map(_parameters, self._members_of(root))):
            for parameter in parameters.values():
                if parameter is not None:
                    parameter.grad = None

    def _members_of(self, root: torch.nn.Module) -> list[Any]:
        if self._members[:1] != [root] or list(map(_children, self._members)) != self._children:
            self._members = list(root.modules())
            self._children = [dict(member._modules.items()) for member in self._members]
        return self._members
