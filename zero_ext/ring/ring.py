"""One model's ring: its parts, and the patches through which the model's own code reaches them."""

import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import nn

from zero_ext.errors import ZeroExtError
from zero_ext.patching import Patches
from zero_ext.ring.calls.cached import Keeper
from zero_ext.ring.calls.chain import Tools
from zero_ext.ring.calls.choice import Chooser
from zero_ext.ring.calls.conductor import Conductor
from zero_ext.ring.calls.knowledge import Knowledge, Known
from zero_ext.ring.calls.passes import Passes
from zero_ext.ring.calls.rounds import Rounds
from zero_ext.ring.calls.values import Values
from zero_ext.ring.calls.waves import Parts
from zero_ext.ring.clock import StepClock
from zero_ext.ring.layers import Layer, Stack, enclosing_modules
from zero_ext.ring.library import Library
from zero_ext.ring.update.gradients import Gradients
from zero_ext.ring.weights import remote
from zero_ext.ring.weights.store import Store
from zero_ext.ring.weights.supply import Supply

_numbers = itertools.count()


class Ring:
    """The model keeps it, and so can still be called and read when its engine is gone."""

    def __init__(
        self,
        model: nn.Module,
        layers: list[Layer],
        library: Library,
        store: Store,
        gradients: Gradients,
        chooser: Chooser,
    ) -> None:
        self.model = model
        self.layers = layers
        self.library = library
        self.store = store
        self.grid = store.grid
        self.gradients = gradients
        self.stacks = list(dict.fromkeys(layer.stack for layer in layers))
        self.supply = Supply(store, len(layers))
        self.clock = StepClock(self.grid.device, self.grid.stage)
        self.patches = Patches()
        self.patches_of_engine = Patches()  # which end with the engine, and not with the model
        self.attachments: dict[str, object] = {}  # that others find through weak references
        self.own_room = 0.0  # bytes of its own layers that a rank keeps gathered until the step
        self.has_reuse_limits = False  # of the user's own
        self.is_whole = False  # every rank has gathered all weights, so a call without gradients needs no other rank
        self.is_dissolved = False
        self.before_write: list[Callable[[], None]] = []  # for whatever has put off reading a weight
        self.name = f"{type(model).__name__} (model {next(_numbers)})"
        forwards = self._patch_model()
        tools = Tools(Values(model, library, self.grid.device), library, Keeper(store), self.grid.device)
        rounds = Rounds(self.name, store, gradients, self.clock)
        self._knowledge = Knowledge(model, layers, library, store)
        parts = Parts(layers, store, self.supply, gradients, rounds, self._knowledge, tools, self.clock)
        self.conductor = Conductor(parts, model, chooser, forwards)
        self._passes = Passes(self.conductor, self.stacks)

    @property
    def runs_alone(self) -> bool:
        """Whether a call that begins now is an ordinary one."""
        conductor = self.conductor
        return (
            conductor.waves.is_serving or conductor.visits.depth > 0 or (self.is_whole and not torch.is_grad_enabled())
        )

    def tensors(self) -> dict[str, list[torch.Tensor]]:
        """What this rank holds, by kind."""
        stored = [flat.stored for flat in self.store.flats if flat.stored is not None]
        caches = self.conductor.parts.tools.keeper.tensors.values()
        return {
            "parameters": stored,
            "gathered_parameters": self.supply.tensors(),
            "gradients": self.gradients.tensors(),
            "buffers": [*self.model.buffers(), self.conductor.waves.courier.buffer, *caches],
        }

    def release_memory(self) -> None:
        """On all ranks, between calls."""
        self.supply.release_all()
        self.conductor.waves.courier.release()

    def dissolve(self) -> None:
        """On this rank alone. The model becomes an ordinary one, which its engine can train no more.

        A layer comes to the device only when it is called or moved, so that a large model can still be saved.
        """
        if self.is_dissolved:
            return
        self.store.dissolve()
        self.detach()
        for layer, unit in zip(self.layers, self.store.units, strict=False):
            tensors = [slot.tensor for flat in unit.flats for slot in flat.slots]
            self.patches.wrap(layer.module, "forward", functools.partial(remote.once_local, tensors))
            self.patches.wrap(layer.module, "_apply", functools.partial(remote.once_local, tensors))
        outer = (flat for unit in self.store.units if unit.owner is None for flat in unit.flats)
        remote.make_all_local(slot.tensor for flat in outer for slot in flat.slots)

    def detach(self) -> None:
        self.is_dissolved = True
        self.patches_of_engine.undo()
        self.patches.undo()
        self.gradients.close()
        self.release_memory()

    def check_attached(self) -> None:
        if self.is_dissolved:
            raise ZeroExtError("This engine's model has been made whole, or given to a newer engine.")

    def _patch_model(self) -> list[Callable[..., object]]:
        """Returns what an owner calls for each layer, whatever a script wraps around that later."""
        for layer in self.layers:
            self.patches.wrap(layer.module, "forward", functools.partial(self._call_layer, layer.number))
        for module in (self.model, *(layer.module for layer in self.layers)):
            self.patches.wrap(module, "_apply", remote.moving)
        enclosing = (module for stack in self.stacks for module in enclosing_modules(self.model, stack.name))
        for module in dict.fromkeys([*enclosing, *(stack.caller for stack in self.stacks)]):
            own = [stack for stack in self.stacks if stack.caller is module]
            self.patches.wrap(module, "forward", functools.partial(self._call_enclosing, own))
        return [layer.module.forward for layer in self.layers]

    def _call_enclosing(
        self, stacks: Sequence[Stack], stock: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        if self.runs_alone:
            return stock(*args, **kwargs)
        with self.conductor.forward(dict(enumerate(args)) | kwargs), ExitStack() as passes:
            for stack in stacks:
                passes.enter_context(self._passes.through(stack))
            return stock(*args, **kwargs)

    def _call_layer(self, number: int, stock: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        if self.runs_alone:
            return stock(*args, **kwargs)
        known: Known = self._knowledge.layers[number]
        return self._passes.call_layer(known, stock, *args, **kwargs)
