"""Lists the live tensors, each with its size and the path by which it is held. The list holds no tensor."""

import gc
import sys
from collections.abc import Iterator
from itertools import compress
from typing import Any, NamedTuple

import torch

from zero_ext.memory.watch import roots
from zero_ext.memory.watch.paths import Link, Path, Role, Speller
from zero_ext.memory.watch.walk import Walk

MOST_TENSORS = 200_000
MOST_GRAPH_NODES = 200_000
NODE_BYTES = 600
"""About what one node of an autograd graph takes, without the tensors that it saved."""

_FEW_STRAYS = 8
_SMALL_STRAY_BYTES = 2**20


class Entry(NamedTuple):
    path: Path
    storage_bytes: int
    graph_nodes: int
    """Each storage and each node counts once, for the first tensor that has it."""
    has_graph: bool

    @property
    def size(self) -> int:
        return self.storage_bytes + NODE_BYTES * self.graph_nodes


class Census(NamedTuple):
    entries: dict[tuple[int, ...], Entry]
    """By a key that stays the same for as long as the tensor lives unchanged."""
    went_far: bool
    cut_short: bool


def tensor_count() -> int:
    """The number of live tensor objects plus a constant, at no cost: each instance refers to its class."""
    return sys.getrefcount(torch.Tensor) + sys.getrefcount(torch.nn.Parameter)


def take_census(go_far: bool = False) -> Census:
    """The walk covers the user's code, and goes on through the libraries if that leaves tensors unexplained."""
    tensor_types = set(_subclasses(torch.Tensor))
    walk, far_roots = _walk_users_code(tensor_types)
    objects = gc.get_objects()
    tensors = list(compress(objects, map(tensor_types.__contains__, map(type, objects))))
    with torch._C.DisableTorchFunction():
        strays = walk.unseen(tensors)
        go_far |= len(strays) >= _FEW_STRAYS or sum(_storage(one)[1] for one in strays) >= _SMALL_STRAY_BYTES
        if go_far:
            _walk_the_rest(walk, far_roots, strays)
            strays = walk.unseen(strays)
        speller = Speller()
        paths = [(tensor, speller.spell(*walk.path_to(tensor))) for tensor in walk.found[:MOST_TENSORS]]
        garbage = walk.unseen(objects) if go_far and strays and not walk.cut_short else []
        paths += _stray_paths(strays[:MOST_TENSORS], garbage)
        return Census(dict(_measure(paths)), go_far, walk.cut_short or len(walk.found) > MOST_TENSORS)


def holder_of(thing_id: int, kind: type) -> Path | None:
    """The path to one object, or None if no running function and no module leads to it."""
    walk, far_roots = _walk_users_code({kind})
    if thing_id not in map(id, walk.found):
        walk.enter(far_roots)
    found = [thing for thing in walk.found if id(thing) == thing_id]
    return Speller().spell(*walk.path_to(found[0])) if found else None


def _subclasses(cls: type) -> Iterator[type]:
    yield cls
    subclasses: list[type] = cls.__subclasses__()
    for subclass in subclasses:
        yield from _subclasses(subclass)


def _walk_users_code(wanted_types: set[type]) -> tuple[Walk, list[roots.Root]]:
    frames, namespaces = roots.running_frames(), roots.namespaces()
    callers, modules = list(roots.of_frames(frames)), list(roots.of_modules(namespaces))
    # Every function leads to its module's variables and every traceback to running frames: both have better names.
    walk = Walk(wanted_types, [*frames, *namespaces, *(root.variables for root in callers), sys.modules])
    walk.enter(root for root in (*callers, *modules) if root.is_users)
    walk.enter(root for root in callers if not root.is_users)
    return walk, [root for root in modules if not root.is_users]


def _walk_the_rest(walk: Walk, far_roots: list[roots.Root], strays: list[Any]) -> None:
    def enter_classes() -> None:
        while walk.classes:
            classes, walk.classes = walk.classes, []
            walk.enter(map(roots.of_class, classes))

    for stage in (enter_classes, lambda: walk.enter(far_roots), enter_classes, walk.enter_crowds):
        if walk.unseen(strays):
            stage()


def _stray_paths(strays: list[Any], garbage: list[Any]) -> Iterator[tuple[Any, Path]]:
    """``garbage`` is all that the walk did not reach. Going from referrer to referrer in it ends in a cycle, or not."""
    referrer = {id(child): parent for parent in garbage for child in gc.get_referents(parent)}
    for tensor in strays:
        chain = {id(tensor): tensor}
        thing = referrer.get(id(tensor))
        while thing is not None and id(thing) not in chain and len(chain) < 100:
            chain[id(thing)] = thing
            thing = referrer.get(id(thing))
        if thing is None:
            start = Link("native code or another thread", "", Role.UNSEEN)
        else:
            loop = list(chain.values())[list(chain).index(id(thing)) if id(thing) in chain else 0 :]
            kinds = {type(member) for member in loop}
            names = sorted(kind.__name__ for kind in ({k for k in kinds if k.__module__ != "builtins"} or kinds))
            start = Link(f"reference cycles through {', '.join(names[:3])}", "", Role.CYCLE)
        yield tensor, (start, Link(f"[{id(tensor):#x}]", type(tensor).__name__))


def _measure(paths: list[tuple[Any, Path]]) -> Iterator[tuple[tuple[int, ...], Entry]]:
    storages: set[int] = set()
    nodes: set[Any] = set()
    for tensor, path in paths:
        storage, size = _storage(tensor)
        graph = _graph_of(tensor)
        new_nodes = _visit(graph, nodes)
        entry = Entry(path, 0 if storage in storages else size, new_nodes, graph is not None)
        storages.add(storage)
        yield (id(tensor), storage, size, new_nodes), entry


def _storage(tensor: Any) -> tuple[int, int]:
    """An identity for the tensor's storage, and its bytes."""
    try:
        storage = tensor.untyped_storage()
        return storage._cdata, 0 if storage.device.type == "meta" else storage.nbytes()
    except (RuntimeError, NotImplementedError):  # sparse tensors and wrappers have none
        return 0, 0


def _graph_of(tensor: Any) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view whose base was changed in place
        return None


def _visit(start: Any, nodes: set[Any]) -> int:
    """Add the graph's nodes to ``nodes``, and return how many were new."""
    before, waiting = len(nodes), [start]
    while waiting and len(nodes) < MOST_GRAPH_NODES:
        node = waiting.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            waiting += (successor for successor, _ in node.next_functions)
    return len(nodes) - before
