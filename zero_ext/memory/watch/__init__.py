"""The leak watch: a cheap sample on each step, and a census of who holds the tensors once memory keeps growing."""
