"""Where the weights lie, and the one way to bring them to a device."""
