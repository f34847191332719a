"""Runs a scratch copy of the model before anything is placed, to learn where each weight and activation is used."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from zero_ext.budget.randomness import RandomState, seeded
from zero_ext.budget.snapshot import leaving_no_trace
from zero_ext.hf.replay.absent import METADATA
from zero_ext.hf.replay.anatomy import Anatomy, SplitError, positions_of
from zero_ext.hf.replay.forward import Batch, Dataflow, ForwardPass
from zero_ext.hf.replay.glue import PrivateGlue
from zero_ext.hf.replay.leftovers import BlockStates
from zero_ext.hf.replay.scratch import scratch_copy, text_batch
from zero_ext.hf.replay.values import Arguments
from zero_ext.tensors import function_name

_LENGTHS = (12, 10)
_BOOKKEEPING = ("_version", "_base", "is_inference", "untyped_storage")  # what our own code asks of a tensor
_TOLERANCE = 16  # units in the last place, for kernels that add in no fixed order


class Survey:
    """Every rank makes the same survey, and comes to the same verdict."""

    def __init__(
        self, model: Any, device: torch.device, dtype: torch.dtype | None, autocast: torch.dtype | None
    ) -> None:
        self._model, self._device, self._dtype, self._autocast = model, device, dtype, autocast
        try:
            with self._trial():
                self._explore(token_types=False)
        except SplitError:
            raise
        except Exception as error:
            try:  # some vision-language models train only with token types
                with self._trial():
                    self._explore(token_types=True)
            except Exception as second:
                raise second if isinstance(second, SplitError) else error from None

    @contextmanager
    def _trial(self) -> Iterator[None]:
        """The copy shares its hooks and its globals with the model. Autocast's cache would hold every weight."""
        autocast = torch.autocast(self._device.type, self._autocast, self._autocast is not None, cache_enabled=False)
        with leaving_no_trace(self._model), autocast:
            yield

    def _explore(self, token_types: bool) -> None:
        anatomy = self._copy()
        self._batches = [text_batch(anatomy.base, length, self._device, token_types) for length in _LENGTHS]
        self._watch(anatomy, len(anatomy.layers), evaluate=False)
        if not anatomy.layer_numbers.keys() <= self.calls.keys():
            # LayerDrop skips layers in training, and layers that attend to images skip plain text.
            self._watch(self._copy(), len(anatomy.layers), evaluate=True)
            called = [number + 1 for name, number in anatomy.layer_numbers.items() if name in self.calls]
            if 2 * len(called) < len(anatomy.layers):
                raise SplitError(f"Its forward pass calls only {len(called)} of the modules in {anatomy.layers_name}.")
            if max(called) < len(anatomy.layers):
                self._watch(self._copy(), max(called), evaluate=True)
        for name, number in anatomy.layer_numbers.items():
            self.calls[name].add(number + 1)

    def _watch(self, anatomy: Anatomy, last_layer: int, evaluate: bool) -> None:
        """``last_layer`` is the position after which a new block counts as part of the head."""
        self.flow = Dataflow()
        self.calls: dict[str, set[int]] = defaultdict(set)  # the positions at which each block runs
        self.reads: dict[str, set[tuple[int, str | None]]] = defaultdict(set)  # by weight or buffer: position, block
        self.shifts_labels = True
        self._side_effects: dict[tuple[int, int], str] = {}  # by the positions of writer and reader
        watcher = _Watcher(self, anatomy, last_layer)
        if evaluate:
            anatomy.model.eval()
            watcher.watch(self._batches[0])
            anatomy.model.train()
        # The second pass shows what one leaves for the next.
        self._expected = [watcher.watch(batch) for batch in self._batches]

    def _copy(self) -> Anatomy:
        return Anatomy(scratch_copy(self._model, self._device, self._dtype).train())

    def rehearse(self, partition: tuple[int, ...]) -> None:
        """Run all the stages of a copy in turn, and raise unless they give the unsplit result. Call it once."""
        stages = positions_of(partition)
        for (writer, reader), problem in self._side_effects.items():
            if not any(writer in positions and reader in positions for positions in stages):
                raise SplitError(problem)
        with self._trial(), torch.no_grad():
            outputs = self._run_stages(self._copy(), stages)
        results, self._expected, self._model = self._expected, [], None  # the model keeps its survey
        for got, expected in zip(itertools.chain(*map(_results, outputs)), itertools.chain(*results), strict=True):
            room = _TOLERANCE * torch.finfo(self._autocast or self._dtype or expected.dtype).eps
            room *= float(expected.nan_to_num().abs().max())
            if got.shape != expected.shape or not torch.allclose(got, expected, 0, room, equal_nan=True):
                raise SplitError(
                    "A trial of the stages gave another result than the whole model. Its layers share state "
                    "other than through their arguments and results, or it keeps state between forward passes."
                )

    def _run_stages(self, anatomy: Anatomy, stages: list[range]) -> list[Any]:
        """Each stage takes both batches, so that the next does not find what the first has left in the process."""
        messages: list[Any] = list(self._batches)
        with seeded(0):
            generators = [RandomState()] * len(messages)
        for positions in stages:
            states = BlockStates(anatomy)
            with nullcontext() if positions is stages[-1] else PrivateGlue(anatomy).in_place():
                for number, generator in enumerate(generators):
                    with generator.replayed():
                        messages[number] = ForwardPass(states, self.flow, positions, self._device).run(messages[number])
                        generators[number] = RandomState()
        return messages


class _WholePass(ForwardPass):
    _records = True

    def _noting_leftovers(self, name: str, run: Callable[[], Any]) -> Any:
        """The watcher would take a look at them for a read."""
        return run()


class _Watcher(TorchFunctionMode):
    """Sees every operation of a whole forward pass, those inside the blocks too."""

    def __init__(self, survey: Survey, anatomy: Anatomy, last_layer: int) -> None:
        super().__init__()
        self._survey, self._anatomy, self._last_layer = survey, anatomy, last_layer
        self._names = WeakIdKeyDictionary()
        for name, tensor in itertools.chain(anatomy.model.named_parameters(), anatomy.model.named_buffers()):
            self._names[tensor] = name
        self._writers = WeakIdKeyDictionary()  # of each tensor that depends on a weight: position, block

    def watch(self, batch: Batch) -> list[torch.Tensor]:
        survey, last = self._survey, self._anatomy.head_position
        self._pass = _WholePass(
            BlockStates(self._anatomy), survey.flow, range(last + 1), survey._device, self._run_block
        )
        self._labels = batch["labels"].numel()
        with seeded(0), torch.no_grad(), self:
            results = _results(self._pass.run(batch))
        for slot in self._pass.tape.slots:
            for key in slot.keys:
                survey.flow.last_read[key] = max(slot.last_read, survey.flow.last_read.get(key, -1))
        del self._pass
        return results

    def _run_block(self, name: str, call: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        survey, last = self._survey, self._anatomy.head_position
        after_layers = self._pass.position >= self._last_layer and name not in self._anatomy.layer_numbers
        if after_layers and name not in survey.calls:
            survey.flow.head_blocks.add(name)
            self._pass.position = last
            self._pass.note_read(Arguments(args, kwargs).tensors)
        survey.calls[name].add(self._pass.position)
        return call(*args, **kwargs)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (name := function_name(function)) in METADATA or name in _BOOKKEEPING:
            return function(*args, **kwargs)
        here, tensors = (self._pass.position, self._pass.block), Arguments(args, kwargs).tensors
        self._pass.note_read(tensors)
        for tensor in tensors:
            self._note_read(tensor, *here)
        if name in ("cross_entropy", "nll_loss") and len(tensors) > 1:
            self._survey.shifts_labels = int((tensors[1] >= 0).sum()) != self._labels
        versions = [tensor._version for tensor in tensors]
        result = function(*args, **kwargs)
        if any(isinstance(tensor, torch.nn.Parameter) or tensor in self._writers for tensor in tensors):
            made = [tensor for tensor in Arguments(result).tensors if not any(tensor is given for given in tensors)]
            changed = [tensor for tensor, version in zip(tensors, versions, strict=True) if tensor._version != version]
            for tensor in (*made, *changed, *(tensor._base for tensor in changed if tensor._base is not None)):
                self._writers[tensor] = here
        return result

    def _note_read(self, tensor: torch.Tensor, position: int, block: str | None) -> None:
        if name := self._names.get(tensor):
            self._survey.reads[name].add((position, block))
        written = self._writers.get(tensor)
        if written is None or written == (position, block) or self._pass.tape.is_carried(tensor):
            return
        problem = (
            f"{block or 'The forward pass'} reads {name or 'a tensor'} that {written[1] or 'an earlier pass'} "
            "has stored on a module or in a global, where another stage would not find it."
        )
        # All later stages repeat the glue.
        for reader in (position,) if block else (position, self._anatomy.head_position):
            self._survey._side_effects.setdefault((written[0], reader), problem)


def _results(output: Any) -> list[torch.Tensor]:
    results = [output.get(key) if isinstance(output, dict) else None for key in ("loss", "logits")]
    if not torch.is_tensor(results[0]) or results[0].numel() != 1:
        raise SplitError("It returns no loss for input_ids and labels, as a causal language model does.")
    return [result for result in results if result is not None]
