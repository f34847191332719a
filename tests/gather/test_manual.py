"""The manual's snippets, the moving-average example and the benchmark all run."""

import contextlib
import io
import re

import pytest
import torch

from benchmarks import gather as benchmark
from examples import ema_update
from tests.gather.support import (
    Stack,
    assert_stored,
    engine_for,
    no_warning,
    on,
    plain,
    plain_step,
    run_example,
    shard,
    step,
)
from tests.harness import ROOT, allocations, on_ranks


@pytest.mark.any_device
@on_ranks(2)
def test_the_snippets_run_in_order():
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "gathering.md").read_text(), re.DOTALL)
    assert len(snippets) >= 4
    names = {}
    with no_warning():
        for snippet in snippets:
            exec(snippet, names)


@on_ranks(3)
def test_the_moving_average_matches_a_plain_one():
    reference, expected, on_host = plain(), plain(), plain()
    engine, average = engine_for(reference), shard(expected)
    for seed in range(3):
        step(engine, seed)
        plain_step(reference, seed)
        for each in (average, on_host):
            ema_update.update_average(each, engine.module, decay=0.75, max_bytes=1000)
        for mean, param in zip(expected.parameters(), reference.parameters(), strict=True):
            mean.data = 0.75 * mean + 0.25 * param
    assert_stored(average, expected, atol=1e-6)
    torch.testing.assert_close(on_host.state_dict(), expected.state_dict())

    model, average = (shard(plain(lambda: Stack(30, 64))) for _ in range(2))
    assert allocations(lambda: ema_update.update_average(average, model, 0.5, 60_000)).peak <= 2 * 1.25 * 60_000


@pytest.mark.any_device
@on_ranks(2)
def test_the_moving_average_example_learns():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        torch.manual_seed(0)
        run_example("ema_update.py", "--steps", 30)
    if on(0):
        assert float(output.getvalue().split()[-1]) < 0.04  # predicting zero gives 1/16


@on_ranks(2)
def test_the_benchmark_gives_a_row_for_each_contender():
    benchmark.WORKLOADS = (benchmark.Workload("tiny", layers=20, width=32, bias=True, rounds=3),)
    rows = benchmark.run(quick=True)
    assert [row["contender"] for row in rows] == ["stock", "zero_ext", "fsdp", "stock", "zero_ext"]
    assert all(row["peak_bytes"] >= row["gathered_bytes"] == 20 * 32 * 33 * 4 for row in rows)
    assert len(benchmark.table(rows).splitlines()) == 7
