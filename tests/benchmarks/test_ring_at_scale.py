import pytest

from benchmarks import ring_at_scale as study
from tests.harness import ROOT
from zero_ext.plan.ring import RingPlacement, owners_of
from zero_ext.plan.simulator import simulate_wave


@pytest.mark.parametrize(("ranks", "layers"), [(2, 6), (4, 8), (8, 32)])
def test_a_wave_has_the_ring_s_bubble_and_sends_each_remote_layer_s_input_and_output(ranks, layers):
    placement = RingPlacement(ranks, owners_of([1] * layers, ranks))
    free, slow = simulate_wave(placement, 1, 0), simulate_wave(placement, 0, 1)
    assert (free.time, free.transfers) == (layers + ranks - 1, 2 * layers * (ranks - 1))
    assert free.transfers / ranks <= slow.time <= free.transfers  # between all links busy, and one at a time
    assert free.time < simulate_wave(placement, 1, 1).time <= free.time + slow.time + layers


def test_zero_3_sends_the_model_three_times_and_wins_on_a_free_link():
    model, free = study.JOBS[8], study.Link("free", 1e30, 0)
    zero, ring = (step(model, 8, free, 4096) for step in (study.zero_3_step, study.ring_step))
    assert zero.sent == pytest.approx(study.ACCUMULATION * 3 * 2 * 8.03e9 * 7 / 8, rel=0.01)
    assert 1.15 < ring.seconds / zero.seconds < 1.4


def test_the_manual_has_today_s_table():
    assert "\n".join(study.table()) in (ROOT / "docs" / "benchmarks.md").read_text()
