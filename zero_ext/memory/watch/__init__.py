"""The leak watch: a cheap sample on each step, and a census of who holds the tensors once memory keeps growing."""

from zero_ext.memory.watch.watch import watch_for

__all__ = ["watch_for"]
