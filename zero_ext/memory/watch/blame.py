"""Compares two censuses and names the holders that have grown.

A big holder is no evidence of a leak: a data set is big too. Only tensors that have come or gone
count, each for the deepest part of its path that the earlier census already had.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from zero_ext.memory.watch.census import Census, Entry, Unseen
from zero_ext.memory.watch.paths import Link, Path
from zero_ext.memory.watch.trend import LEAST_NEW_TENSORS

HARMLESS_BYTES_A_STEP = 256
"""A list of detached losses grows, but would take years to matter."""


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
    arrivals: list[Entry] = field(default_factory=list)

    def add(self, entry: Entry, sign: int) -> None:
        self.tensors += sign
        self.size += sign * entry.size
        self.graph_nodes += sign * entry.graph_nodes
        if sign > 0:
            self.arrivals.append(entry)


def growing_holders(before: Census, after: Census, steps: int, least_bytes: float | None = None) -> list[Holder]:
    """The worst first. With ``least_bytes``, a single tensor that has grown by that much is named too."""
    tree = _changes(before, after)
    tests: list[Callable[[_Node], bool]] = [
        lambda node: node.tensors >= LEAST_NEW_TENSORS,
        # total += loss: always one tensor, with an ever longer graph
        lambda node: node.graph_nodes >= 2 * steps and _is_mostly_old_graph(node),
    ]
    if least_bytes is not None:
        tests.append(lambda node: node.size >= least_bytes)
    for grows in tests:
        holders = [
            _holder(nodes, after)
            for root in tree.children.values()
            if grows(root)
            for nodes in _narrow([root], grows)
            if nodes[-1].size > HARMLESS_BYTES_A_STEP * steps and not any(node.link.bounded for node in nodes)
        ]
        # A kept graph also keeps tensors from within native code. They are the same leak.
        named = [holder for holder in holders if holder.path[0].kind is not Unseen]
        if holders:
            return sorted(named or holders, key=lambda holder: -holder.growth)
    return []


def _is_mostly_old_graph(node: _Node) -> bool:
    return node.graph_nodes < sum(entry.graph_nodes for entry in node.arrivals)


def _changes(before: Census, after: Census) -> _Node:
    tree = _Node(Link("", object))
    for key, entry in before.entries.items():
        node = tree
        for link in entry.path:
            node = node.children.setdefault(link.label, _Node(link))
            if key not in after.entries:
                node.add(entry, -1)
    for key, entry in after.entries.items():
        if key not in before.entries:
            node = tree
            for link in entry.path:
                if link.label not in node.children:
                    break
                node = node.children[link.label]
                node.add(entry, +1)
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
