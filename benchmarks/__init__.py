"""Stock DeepSpeed, PyTorch and zero_ext on the same work. ``python -m benchmarks --help`` lists the suites.

The command itself imports no torch: it starts ranks, and collects what rank 0 prints.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


class BenchmarkError(Exception):
    """The run cannot start as asked, or its figures would mean nothing."""


class Skipped(Exception):
    """A suite cannot run here. All ranks raise this together, with the reason."""
