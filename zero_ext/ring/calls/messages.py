"""All that the ranks of a ring tell each other over the side channel, and its one codec."""

import enum
import io
import pickle
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from zero_ext.errors import ZeroExtError

Code = Any  # a value in which each tensor and object has been replaced by one of the records below
Spec = tuple[tuple[int, ...], str]  # a tensor's shape, and the name of its dtype
RandomStates = dict[str, bytes]  # by generator

_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


def dtype_named(name: str) -> torch.dtype:
    if name not in _DTYPES:
        raise ZeroExtError(f"Another rank names the dtype {name!r}, which this rank's torch does not have.")
    return _DTYPES[name]


def spec_of(tensor: torch.Tensor) -> Spec:
    return tuple(tensor.shape), str(tensor.dtype)


@dataclass(frozen=True)
class Given:
    """The tensor at this position among those that travel with the message."""

    position: int


@dataclass(frozen=True)
class Same:
    """In a result: the tensor that was ``Given`` at this position. The hidden state has -1."""

    position: int


class Inline(NamedTuple):
    """A small tensor in host memory, such as a list of lengths."""

    spec: Spec
    values: bytes


class Cached(NamedTuple):
    """A cache's tensor that stays with the owner, under this number. With None, nobody has kept it."""

    number: int | None
    spec: Spec | None  # which only the caller needs
    operations: Code = ()  # that the caller has applied since


class Shared(NamedTuple):
    """One of the model's modules or configs, which every rank has."""

    number: int


class Named(NamedTuple):
    """A dtype, a device, a size, a slice or a class."""

    kind: str
    value: Code


class Copied(NamedTuple):
    module: str
    name: str
    attributes: Code


class Wish(enum.IntEnum):
    FAILURE = 0
    OPEN = 1  # a stack
    VISIT = 2
    CHAIN = 3
    BACK_THROUGH_VISIT = 4
    BACK_THROUGH_CHAIN = 5
    END = 6  # of the call, the backward pass or whatever else the ranks are in


class Opening(NamedTuple):
    """What decides how a pass through a stack runs."""

    settings: tuple[int, ...]  # a digest for each layer
    hidden_bytes: int
    tokens: int
    trains: bool
    seconds_per_token: float  # of one layer's forward pass, or 0 until that has been measured
    has_room: bool  # for other ranks' layers, within the memory budget
    is_broken_up: bool  # its chains were short last time, so most ranks would wait most of the time


class Want(NamedTuple):
    wish: int
    place: str
    target: int = 0  # a stack, a layer, or for a failure its urgency
    order: int = 0  # the lowest wins: the earliest layer in a forward pass, and the latest round in a backward pass
    layers: tuple[int, ...] = ()  # those of a chain, or the layer that is likely to be visited next
    settling: tuple[tuple[int, bool], ...] = ()  # see ``Gradients.ready``
    opening: Opening | None = None
    has_gradients: bool = False


class Mode(NamedTuple):
    has_gradients: bool
    autocast: str | None
    collects: tuple[str, ...]


class Call(NamedTuple):
    """A layer's arguments apart from the hidden state, which goes first or under ``hidden_key``."""

    args: Code
    kwargs: Code
    hidden_key: str | None
    caches: tuple[int | str, ...]  # where they are among the arguments
    tensors: tuple[int, ...]  # for each of its ``Given``, the position in the request


class Request(NamedTuple):
    """One caller's chain. Tuples that begin with ``of_layers`` have an entry for each layer."""

    layers: tuple[int, ...]
    mode: Mode
    is_predicted: bool  # each layer's result is like its hidden state. Otherwise the chain has one layer.
    is_trial: bool
    calls: tuple[Call, ...]
    of_layers_call: tuple[int, ...]
    of_layers_entries: tuple[bytes, ...]  # the layer's entries in the caches, packed for its owner alone to read
    of_layers_tensors: tuple[tuple[int, ...], ...]  # the positions that those entries name
    first_with_gradient: int  # the position of the first layer whose hidden state needs one
    of_layers_result: tuple[int, ...]  # the number of its form among ``results``
    results: tuple[Code, ...]
    tensors: tuple[Spec, ...]  # the first is the hidden state
    with_gradient: tuple[int, ...]
    taps: tuple[int, ...]  # the layers whose hidden state the caller still holds
    checkpointed: tuple[int, ...]
    offloads: bool
    random: RandomStates
    released: tuple[tuple[int, int], ...]  # the owner and the number of cached tensors that the caller has let go
    consumed: tuple[tuple[int, int], ...]  # and of those that this chain reads for the last time


class Answer(NamedTuple):
    """What a layer has to tell its caller, beside the hidden state."""

    result: Code  # only if it was not predicted
    entries: Code
    collected: Code
    tensors: tuple[Spec, ...]
    with_gradient: tuple[int, ...]
    draws: tuple[str, ...] = ()  # the generators that it has drawn from
    refusal: str = ""  # why it must run on its caller


class Reply(NamedTuple):
    has_failed: bool
    answers: dict[int, bytes]  # for each caller, its answers by layer, packed
    sizes: dict[int, tuple[Spec, ...]]  # for each caller, the tensors that go with them
    random: dict[int, RandomStates]
    drew_unasked: tuple[str, ...]


class BackwardRequest(NamedTuple):
    layers: tuple[int, ...]  # those that the gradient passes, from the last to the first
    hidden: Spec
    taps: tuple[int, ...]  # the layers whose hidden state has a gradient from the caller
    extras: tuple[tuple[int, int, Spec], ...]  # the layer and position of each other result that has one
    wants_hidden: bool  # the gradient of the first layer's
    wanted: tuple[tuple[int, int, Spec], ...]  # the owner and position of each other argument that needs one
    retains_graph: bool


_VALUES = (Given, Same, Inline, Cached, Shared, Named, Copied)
_MESSAGES = (Opening, Want, Mode, Call, Request, Answer, Reply, BackwardRequest)
_RECORDS = {kind.__name__: kind for kind in (*_VALUES, *_MESSAGES)}


class _Reader(pickle.Unpickler):
    """It builds the records above and Python's plain values, and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if module != __name__ or name not in _RECORDS:
            raise ZeroExtError(f"Another rank has sent a {module}.{name}, which is no message of the ring.")
        return _RECORDS[name]


pack = pickle.dumps


def unpack(message: bytes) -> Any:
    return _Reader(io.BytesIO(message)).load()
