"""Real ranks for tests, and ways to count their bytes."""

from tests.harness.launcher import ROOT, free_port, launch
from tests.harness.memory import Storages, allocations
from tests.harness.ranks import RankFailure, device, on_ranks, run_ranks

__all__ = ["ROOT", "RankFailure", "Storages", "allocations", "device", "free_port", "launch", "on_ranks", "run_ranks"]
