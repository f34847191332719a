"""What trials have shown of each layer: whether it can run on its owner, and what its result looks like."""

from collections import Counter
from collections.abc import Hashable, Sequence

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from zero_ext.ring.calls.chain import Prediction
from zero_ext.ring.calls.settings import Settings, kind_of
from zero_ext.ring.calls.trial import Finding, Trial
from zero_ext.ring.layers import Layer
from zero_ext.ring.library import Library
from zero_ext.ring.weights.store import Store
from zero_ext.tensors import bytes_by_storage

_MOST_TRIALS = 3  # of one layer, before what it changes or reads each time counts against it

Situation = tuple[bool, bool, bool]  # whether it is in training mode, has gradients on, and has a cache


class Known:
    """Of one layer."""

    def __init__(self, layer: Layer, settings: Settings, kind: int, cache_keys: tuple[int, ...]) -> None:
        self.layer = layer
        self.settings = settings
        self.kind = kind
        self.cache_keys = cache_keys
        self.problems: dict[Situation, str] = {}  # that only this layer of its kind has
        self.predictions: dict[Hashable, Prediction | None] = {}  # None where the result cannot be foreseen
        self.situation: Situation = (False, False, False)  # of its last visit
        self.trials = Counter[Situation]()
        self.outside: list[torch.Tensor] = []


class Knowledge:
    """One layer of each kind is tried on its caller, where nothing can go wrong. Its owner then tries each layer."""

    def __init__(self, model: nn.Module, layers: Sequence[Layer], library: Library, store: Store) -> None:
        self._model = model
        self._library = library
        self._store = store
        shared = library.shared_objects(model)
        kinds: dict[str, int] = {}
        self.layers = [
            Known(
                layer,
                Settings(layer.module, shared, library, store),
                kinds.setdefault(kind_of(layer.module), len(kinds)),
                library.cache_keys(layer.module),
            )
            for layer in layers
        ]
        self.verdicts: dict[tuple[int, Situation], str] = {}  # by kind, its problem or nothing
        self.call = 0  # counts the calls of the model
        self._seen = WeakIdKeyDictionary()  # for each tensor from outside, its version and the call that first read it

    def trial(self, known: Known, is_remote: bool) -> Trial:
        weights = [flat.whole for flat in self._store.flats]
        return Trial(known.settings, self._library, bytes_by_storage(weights).keys(), is_remote)

    def learn(self, known: Known, situation: Situation, finding: Finding) -> None:
        """From a trial on the caller. Many layers set themselves up in their first call, or read constant tables."""
        known.trials[situation] += 1
        is_constant = self.are_constant(finding.outside)
        for tensor in finding.outside:
            if not self.are_constant([tensor]) and not tensor.is_inference():
                self._seen[tensor] = tensor._version, self.call
        known.outside = finding.outside
        problem = finding.problem
        if any(tensor.requires_grad for tensor in finding.outside):
            problem = problem or _READS_OUTSIDE
        if not problem and (finding.changes_settings or not is_constant):
            if known.trials[situation] < _MOST_TRIALS:
                return
            problem = "it changes its own attributes" if finding.changes_settings else _READS_OUTSIDE
        self.verdicts[known.kind, situation] = problem
        for other in self.layers:
            if other.kind == known.kind:
                if other.outside and not problem:
                    other.settings.add_constants(other.outside)
                other.outside = []

    def can_run_twice(self, known: Known) -> bool:
        """Whether the budget may recompute it. A hook or a write would take effect again, or see other values."""
        situation = known.situation
        problem = self.verdicts.get((known.kind, situation)) or known.problems.get(situation)
        return not (problem or known.settings.problem)

    def refusal_in(self, finding: Finding) -> str:
        """From a trial on the owner."""
        if finding.changes_settings and not finding.problem:
            return "it changes its own attributes"
        return finding.problem or ("" if self.are_constant(finding.outside) else _READS_OUTSIDE)

    def are_constant(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether an earlier call has read the same."""
        seen = [(tensor, self._seen.get(tensor)) for tensor in tensors]
        return all(entry is not None and entry[0] == tensor._version and entry[1] < self.call for tensor, entry in seen)


_READS_OUTSIDE = "it reads a tensor that is none of its arguments"
