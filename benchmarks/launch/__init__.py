"""Starts ranks through the ``deepspeed`` launcher: on this machine, on a cluster, or on emulated nodes."""
