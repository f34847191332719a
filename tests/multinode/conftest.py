from contextlib import ExitStack

import pytest

from benchmarks import BenchmarkError
from benchmarks.launch.clusters import emulated


@pytest.fixture
def two_nodes():
    with ExitStack() as stack:
        try:
            cluster = stack.enter_context(emulated(2, "1gbit"))
        except BenchmarkError as error:
            pytest.skip(str(error))
        yield cluster
