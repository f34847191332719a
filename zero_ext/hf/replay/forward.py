"""One stage's part of the model's own forward pass: replay what earlier stages did, compute, and stop at the cut."""

import functools
import os
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import overrides
from transformers.utils import output_capturing

from zero_ext.hf.replay.absent import METADATA, running_on
from zero_ext.hf.replay.anatomy import SplitError
from zero_ext.hf.replay.leftovers import BlockStates, Leftovers
from zero_ext.hf.replay.tape import Slot, Tape
from zero_ext.hf.replay.values import Arguments
from zero_ext.patching import overridden
from zero_ext.tensors import function_name

Batch = dict[str, Any]
ModelCall = Callable[[Any, Batch], Any]
BlockRunner = Callable[[str, Callable[..., Any], tuple, dict[str, Any]], Any]

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_RANDOM_WITHOUT_TAG = ("dropout", "gumbel_softmax", "fractional_max_pool", "multi_head_attention_forward")
_ALWAYS_SENT_ELEMENTS = 1024


@dataclass
class Dataflow:
    """What the survey learned about the glue. It only saves traffic: a mistake here gives an error, not a number."""

    last_read: dict[Hashable, int] = field(default_factory=dict)  # by a slot's key
    head_blocks: set[str] = field(default_factory=set)  # those that run only after the last layer


class _Cut(BaseException):
    """Leaves the model's forward pass, past any ``except Exception`` in it."""


def call_model(model: Any, batch: Batch) -> Any:
    return model(**batch)


def call_block(name: str, block: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    return block(*args, **kwargs)


class ForwardPass(overrides.TorchFunctionMode):
    """Runs one micro-batch through ``positions``. As a mode it sees the glue's operations, and none inside a block."""

    def __init__(
        self,
        states: BlockStates,
        flow: Dataflow,
        positions: range,
        device: torch.device,
        runner: BlockRunner = call_block,
    ) -> None:
        super().__init__()
        self._states, self._anatomy = states, states.anatomy
        self._flow, self._positions, self._device = flow, positions, device
        self._runner, self._is_last = runner, positions.stop > self._anatomy.head_position
        self._is_training = torch.is_grad_enabled()
        self._replayed: list[str] = []
        self._lacks_graph: list[str] | None = None  # after a cut with autograd off: the blocks that it leaves out
        self.position = 0
        self.block: str | None = None  # the one that is running
        self.batch: Batch = {}
        self._occurrences: Counter[Hashable] = Counter()
        self._inputs: set[Slot] = set()
        self._outside_model: set[Slot] = set()
        self._outside_decoder: set[Slot] = set()
        self._message: dict[str, Any] = {}

    def run(self, inputs: Mapping[str, Any], call: ModelCall = call_model) -> Any:
        """The message for the next stage or, on the last, what ``call`` returns. The first stage takes the batch."""
        is_first = self._positions.start == 0
        self.tape = Tape(self._device, None if is_first else dict(inputs))
        self._leftovers = Leftovers(self._states, self._device, None if is_first else inputs["left"])
        # Floats, such as pixels, may be large and of no use later, so they travel only on demand.
        floats = {k: v for k, v in inputs.items() if is_first and torch.is_tensor(v) and v.is_floating_point()}
        exact = {key: value for key, value in inputs.items() if key not in floats} if is_first else inputs["batch"]
        floats = self._event("the batch", "batch", Arguments(), lambda: floats, always=True)
        self._inputs, self.batch = set(self.tape.slots), {**exact, **floats}
        # Every stage repeats the glue's changes to these, so each must start from the originals.
        copies = {key: value.clone() for key, value in exact.items() if torch.is_tensor(value)}
        try:
            with self._leftovers, self._intercepting():
                output = call(self._anatomy.model, {**self.batch, **copies})
        except _Cut:
            message, self._message = self._message, {}
            return {**message, "batch": exact, "left": self._leftovers.message()}
        if not self._is_last or self.tape.replaying:
            raise SplitError("The model's forward pass returned without reaching the layers of every stage.")
        self.tape.check_aliases()
        return output

    def _intercepting(self) -> ExitStack:
        stack = ExitStack()
        wrappers: list[Any] = [
            (block, functools.partial(self._block, name)) for name, block in self._anatomy.blocks.items()
        ]
        for module, wrapper in [*wrappers, (self._anatomy.decoder, self._decoder), (self._anatomy.model, self._model)]:
            # Module.__call__ looks here first, so the module's hooks count as part of the call.
            call = module._compiled_call_impl or module._call_impl
            stack.enter_context(overridden(module, _compiled_call_impl=functools.partial(wrapper, call)))
        stack.enter_context(running_on(self._device))
        stack.enter_context(self)
        return stack

    @property
    def _records(self) -> bool:
        return not self._is_last

    @property
    def _records_graph(self) -> bool:
        """False where the glue has switched autograd off in a pass that needs it."""
        return torch.is_grad_enabled() or not self._is_training

    def _event(
        self, name: str, site: Hashable, arguments: Arguments, call: Callable[[], Any], always: bool = False
    ) -> Any:
        self._occurrences[site, self.position] += 1
        key = site, self.position, self._occurrences[site, self.position]
        self.note_read(arguments.tensors)
        if self.tape.replaying:
            return self.tape.replay(name, key, arguments)
        return self.tape.record(name, key, arguments, call) if self._records or always else call()

    def note_read(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            if slot := self.tape.slot_of(tensor):
                slot.last_read = self.position

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = functools.partial(function, *args, **(kwargs or {}))
        if self.block is not None or not (self._records or self.tape.replaying):
            return call()
        if (name := function_name(function)) in METADATA:
            return call()
        arguments = Arguments(args, kwargs)
        if not (any(map(self.tape.depends_on_weights, arguments.tensors)) or _is_random(name)):
            return call()
        if name == "data_ptr":
            self.tape.forbid_cut("The model hands a tensor's address to a kernel outside its layers")
        return self._event(name, _calling_line(), arguments, call)

    def _model(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._outside_model = self._slots_not_in(args, kwargs)  # a loss function has kept these for itself
        return call(*args, **{**kwargs, **self._anatomy.fixed_arguments})

    def _decoder(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.block is None:
            self._outside_decoder = self._slots_not_in(args, kwargs)
        return call(*args, **kwargs)

    def _slots_not_in(self, *values: Any) -> set[Slot]:
        return set(self.tape.slots) - {self.tape.slot_of(tensor) for tensor in Arguments(*values).tensors}

    def _block(self, name: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.block is not None:
            return call(*args, **kwargs)
        self.block = name
        on_top = overrides._get_current_function_mode() is self
        try:
            with overrides._pop_mode_temporarily() if on_top else nullcontext():
                return self._run_block(name, call, args, kwargs)
        finally:
            self.block = None

    def _run_block(self, name: str, call: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        self._advance(name)
        if self.tape.replaying and self.tape.at_end:
            self.tape.resume()
        if self._replayed and not self.tape.replaying:  # the first block after the cut
            self._lacks_graph, self._replayed = None if self._records_graph else self._replayed, []
        if self._lacks_graph is not None:
            self._check_graph(name, self._lacks_graph)
        run = functools.partial(self._runner, name, call, args, kwargs)
        if not (self._records or self.tape.replaying):
            return run()
        # Hooks inside the block add router logits and the like to this collector of Transformers'.
        arguments = Arguments(args, kwargs, output_capturing._active_collector.get())
        if arguments.tensors and (slot := self.tape.slot_of(arguments.tensors[0])):
            slot.keys += [("input", name)] * (name in self._anatomy.layer_numbers)  # a name that images do not change
        if self.position >= self._positions.stop:
            self.tape.check_aliases()
            self.note_read(arguments.tensors)
            self._message = self.tape.message(filter(self._is_needed_later, self.tape.slots))
            raise _Cut
        if not self.tape.replaying:
            return self._event(name, name, arguments, functools.partial(self._noting_leftovers, name, run))
        result = self._event(name, name, arguments, run)
        self._leftovers.replay(name)
        self._replayed.append(name)
        if self.tape.at_end and self._records_graph:  # now, since a checkpoint around the next layer saves its input
            self.tape.resume()
        return result

    def _noting_leftovers(self, name: str, run: Callable[[], Any]) -> Any:
        return self._leftovers.record(name, run)

    def _check_graph(self, name: str, earlier: list[str]) -> None:
        """A reentrant checkpoint around a cut is given a stand-in, and so builds no graph. Nor do those after it."""
        blocks = self._anatomy.blocks
        trained = [block for block in (*earlier, name) if any(p.requires_grad for p in blocks[block].parameters())]
        if trained and not self._records_graph:
            raise SplitError(
                f"{trained[0]} would get no gradient: a stage begins where autograd is off, inside a reentrant "
                "checkpoint or torch.no_grad(). Use model.gradient_checkpointing_enable(), or pass "
                "use_reentrant=False to your checkpoint. Freeze what is not to train with requires_grad_(False)."
            )
        self._lacks_graph = None if trained else []

    def _advance(self, name: str) -> None:
        if (number := self._anatomy.layer_numbers.get(name)) is not None:
            if number + 1 < self.position:
                raise SplitError(f"It goes back to {name} after later layers, and a pipeline passes each stage once.")
            self.position = number + 1
        elif name in self._flow.head_blocks:
            self.position = self._anatomy.head_position

    def _is_needed_later(self, slot: Slot) -> bool:
        if slot.last_read == self.position or slot in self._outside_model:
            return True
        if surveyed := [self._flow.last_read[key] for key in slot.keys if key in self._flow.last_read]:
            return max(surveyed) >= self._positions.stop
        # The survey never saw it, as with all that comes from images. Send it if the decoder can reach it.
        if slot not in self._outside_decoder or (slot in self._inputs and slot.last_read < 0):
            return True
        return (tensor := slot.tensor()) is not None and tensor.numel() <= _ALWAYS_SENT_ELEMENTS


@functools.cache
def _is_random(name: str) -> bool:
    if any(word in name for word in _RANDOM_WITHOUT_TAG):
        return True
    packet: Any = getattr(torch.ops.aten, name, None) if name.isidentifier() and name[0] != "_" else None
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if hasattr(packet, "overloads") else []
    return any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)


def _calling_line() -> Hashable:
    frame = sys._getframe(2)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_TORCH_FOLDER):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno
