import pytest

from benchmarks import ring_at_scale as study
from tests.harness import ROOT
from zero_ext.budget.planner.costs import Link


def test_zero_3_sends_the_model_three_times_and_the_ring_is_level_with_it_on_a_free_link():
    case = study.Case(study.LLAMA_8B, 8, Link(), 4096)
    zero, ring = study.zero_3_step(case), study.ring_step(case)
    assert zero.sent == pytest.approx(study.ACCUMULATION * 3 * 2 * 8.03e9 * 7 / 8, rel=0.01)
    assert ring.seconds == pytest.approx(zero.seconds)


@pytest.mark.parametrize(("gpus", "model"), [(8, study.LLAMA_8B), (64, study.LLAMA_70B), (8, study.QWEN_30B)])
def test_the_automatic_ring_is_never_much_slower_than_zero_3(gpus, model):
    worst = 1.17 if model.expert_weights else 1.10  # as its page says
    for link in study.LINKS.values():
        for tokens in range(512, 32768, 128):
            case = study.Case(model, gpus, link, tokens)
            assert study.ring_step(case).seconds < worst * study.zero_3_step(case).seconds, (link, tokens)


def test_its_page_has_today_s_tables():
    page = (ROOT / "benchmarks" / "ring_at_scale.md").read_text()
    assert all(table in page for _, table in study.tables())
