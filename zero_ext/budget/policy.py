"""How every engine saves memory. Bytes alone decide, so the same input always gets the same choice.

The leanest pass recomputes every layer, in tiles, with its input in host memory. Room above that goes first to keeping
the inputs on the device, then to running layers whole, and what is left to keeping their activations.
"""

from typing import NamedTuple


class Need(NamedTuple):
    """The bytes of a pass in which every layer is recomputed."""

    rise: float  # in tiles, and with the layers' inputs in host memory
    for_inputs: float  # on top of that, to keep those inputs on the device
    for_whole_layers: float  # and to do without tiles


class Choice(NamedTuple):
    is_offloaded: bool  # the inputs of recomputed layers wait in host memory
    is_tiled: bool
    rise: float  # if every layer is recomputed. The rest of the room may keep activations.


def choose(need: Need, room: float) -> Choice:
    """The leanest choice if none fits, whose ``rise`` then exceeds ``room``."""
    rise = need.rise
    is_offloaded = rise + need.for_inputs > room
    if not is_offloaded:
        rise += need.for_inputs
    is_tiled = rise + need.for_whole_layers > room
    if not is_tiled:
        rise += need.for_whole_layers
    return Choice(is_offloaded, is_tiled, rise)
