"""Compares two censuses and names the holders that have grown.

A big holder is no evidence of a leak: a data set is big too. Only tensors that have come or gone
count, each for the deepest part of its path that also leads to an older tensor.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from zero_ext.memory.watch.census import Census, Entry
from zero_ext.memory.watch.paths import Link, Path, Role
from zero_ext.memory.watch.trend import LEAST_NEW_TENSORS

SCALAR_BYTES = 16
"""A list of detached losses grows, but so slowly that it does no harm."""


class Holder(NamedTuple):
    path: Path
    entries: list[Entry]
    """All that it holds now."""
    example: Entry
    """The largest of the new ones."""
    growth: int


@dataclass
class _Node:
    """One step of a path, with the net change of everything below it."""

    link: Link
    children: dict[str, "_Node"] = field(default_factory=dict)
    tensors: int = 0
    size: int = 0
    graph_nodes: int = 0
    lost_graph_nodes: int = 0
    arrivals: list[Entry] = field(default_factory=list)
    new_places: set[tuple[str, ...]] = field(default_factory=set)
    """The paths, cut after their first new label, under which the arrivals are held."""

    @property
    def has_more_items(self) -> bool:
        """False for one new attribute, however big: that is a data set that was loaded, not a leak."""
        return len(self.new_places) >= LEAST_NEW_TENSORS or any(place[-1][0] == "[" for place in self.new_places)

    def add(self, entry: Entry, new_place: tuple[str, ...] | None) -> None:
        self.tensors += 1
        self.size += entry.size
        self.graph_nodes += entry.graph_nodes
        self.arrivals.append(entry)
        if new_place:
            self.new_places.add(new_place)

    def remove(self, entry: Entry) -> None:
        self.tensors -= 1
        self.size -= entry.size
        self.graph_nodes -= entry.graph_nodes
        self.lost_graph_nodes += entry.graph_nodes


def growing_holders(before: Census, after: Census, steps: int, least_bytes: float | None = None) -> list[Holder]:
    """The worst first. With ``least_bytes``, a single tensor that has grown by that much is named too."""
    tree = _changes(before, after)

    def search(grows: Callable[[_Node], bool]) -> list[Holder]:
        return [
            _holder(nodes, after)
            for root in tree.children.values()
            if grows(root)
            for nodes in _narrow([root], grows)
            if nodes[-1].size > SCALAR_BYTES * max(nodes[-1].tensors, 1)
            and nodes[-1].link.role is not Role.ROOT  # new variables, made once
            and all(node.link.role is not Role.BOUNDED for node in nodes)
        ]

    holders = search(lambda node: node.tensors >= LEAST_NEW_TENSORS and node.has_more_items)
    # total += loss is always one tensor, with an ever longer graph.
    holders = holders or search(lambda node: node.graph_nodes >= 2 * steps and node.lost_graph_nodes > 0)
    if least_bytes is not None:
        holders = holders or search(lambda node: node.size >= least_bytes)
    # A kept graph also keeps tensors from within native code. They are the same leak.
    named = [holder for holder in holders if holder.path[0].role is not Role.UNSEEN]
    return sorted(named or holders, key=lambda holder: -holder.growth)


def _changes(before: Census, after: Census) -> _Node:
    tree = _Node(Link("", ""))
    for key, entry in before.entries.items():
        # A shorter way to an old tensor may have opened since. Its new neighbours are then found that way too.
        node = tree
        for link in after.entries.get(key, entry).path:
            if link.label not in node.children:
                node.children[link.label] = _Node(link)
            node = node.children[link.label]
            if key not in after.entries:
                node.remove(entry)
    for key, entry in after.entries.items():
        if key not in before.entries:
            nodes = [tree]
            for link in entry.path:
                if link.label not in nodes[-1].children:
                    break
                nodes.append(nodes[-1].children[link.label])
            place = tuple(link.label for link in entry.path[: len(nodes)])
            for node in nodes[1:]:
                node.add(entry, place if len(nodes) <= len(entry.path) else None)
    return tree


def _narrow(nodes: list[_Node], grows: Callable[[_Node], bool]) -> Iterator[list[_Node]]:
    """Follow the growth down for as long as it stays together."""
    growing = [child for child in nodes[-1].children.values() if grows(child)]
    alike = len({child.link.kind for child in growing}) == 1
    if not growing or (len(nodes) > 1 and len(growing) > 2 and alike):  # such as one list for each layer
        yield nodes
    else:
        for child in growing:
            yield from _narrow([*nodes, child], grows)


def _holder(nodes: list[_Node], census: Census) -> Holder:
    labels = [node.link.label for node in nodes]
    held = [entry for entry in census.entries.values() if [link.label for link in entry.path[: len(nodes)]] == labels]
    example = max(nodes[-1].arrivals, key=lambda entry: entry.size)
    return Holder(example.path[: len(nodes)], held, example, nodes[-1].size)
