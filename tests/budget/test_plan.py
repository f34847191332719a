"""The cost model and the search, on made-up costs."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zero_ext.budget.planner import report, search
from zero_ext.budget.planner.costs import Block, Ladder, Link, StageCost
from zero_ext.budget.planner.layouts import Layout, Layouts
from zero_ext.budget.planner.partition import ModelCost, Part, best_partition, plan_of
from zero_ext.budget.planner.search import Job, Mode
from zero_ext.budget.planner.sizes import Measurements, Size
from zero_ext.budget.planner.state import Training, Weights
from zero_ext.config.settings import PipelineSettings
from zero_ext.config.sizes import parse_bytes
from zero_ext.plan.schedules import SCHEDULES, Placement, placement_for
from zero_ext.plan.simulator import simulate

MB = 10**6
LAYER = Block(1.0, 1.0, 1.0, input=MB, saved=20 * MB, peak=25 * MB, deferred=15 * MB, may_recompute=True)
ONE_F_ONE_B = Mode("1f1b", None)


def model(layers=12, head_seconds=0.0, weights=MB):
    own = Weights(weights, largest=weights // 4, unit_bytes=4 * weights)
    layer, head = Part(LAYER._replace(gradients=4 * weights), own), Part(Block(head_seconds), Weights())
    return ModelCost(Part(Block(), Weights()), (layer,) * layers, head, Weights(), MB)


def job(budgets, count=8, **training):
    return Job(Training(**training), count, tuple(budgets))


@pytest.mark.parametrize("name", SCHEDULES)
def test_equal_stages_take_the_simulators_time_and_memory(name):
    placement = placement_for(name, 4)
    figures, stage = (
        simulate(name, placement, 16),
        StageCost((Block(1, 1, 1, saved=1, peak=1, deferred=1),), 0, 0, True),
    )
    plan = search.plan_for(
        Mode(name, None), placement, [stage] * placement.stages, [Weights()] * 4, job([math.inf] * 4, 16)
    )
    assert figures.ticks <= plan.seconds <= figures.ticks * 1.04  # a weight pass on its own costs a little more
    assert [rank.peak for rank in plan.ranks] == figures.stages_in_flight


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.sampled_from(list(SCHEDULES)), st.integers(2, 3), st.integers(50, 900))
def test_a_plan_fits_with_the_fewest_recomputed_layers_or_names_a_budget_that_does(name, ranks, megabytes):
    placement, mode = placement_for(name, ranks), Mode(name, None)
    partition = (12 // placement.stages,) * placement.stages

    def plan_within(budget):
        return plan_of(model(), partition, mode, placement, job([budget] * ranks, 12))

    plan = plan_within(megabytes * MB)
    if plan.fits:
        assert max(rank.peak for rank in plan.ranks) < megabytes * MB
        assert plan_within(megabytes * MB * 1.5).seconds <= plan.seconds * 1.05
    else:
        smallest = parse_bytes(report.budgets_text(report.budgets_for(plan.peaks, (megabytes * MB,) * ranks)))
        assert plan_within(smallest).fits and not plan_within(smallest * 0.99).fits


def test_early_stages_recompute_more_and_early_layers_first():
    plan = plan_of(model(), (4, 4, 4), ONE_F_ONE_B, Placement(3), job([170 * MB] * 3))
    assert [sorted(plan.choice_of(stage).recomputed) for stage in range(3)] == [[1, 2, 3], [0, 1], []]


def test_layers_that_are_cheap_to_recompute_go_first_and_the_users_choice_stands():
    blocks = LAYER._replace(forward=9.0), LAYER, LAYER._replace(may_recompute=False), LAYER._replace(may_keep=False)
    ladder = Ladder(StageCost(blocks, 0, 0, True))
    assert [sorted(ladder.at(rung).recomputed) for rung in range(ladder.top + 1)] == [[3], [1, 3], [0, 1, 3]]


def test_stages_are_balanced_by_time_and_then_by_each_ranks_budget():
    def partition(cost, budgets):
        return best_partition(cost, ONE_F_ONE_B, Placement(len(budgets)), job(budgets))

    assert partition(model(), [math.inf] * 3) == (4, 4, 4)
    assert partition(model(head_seconds=9.0), [math.inf] * 3) == (5, 5, 2)
    assert partition(model(3, head_seconds=9.0), [math.inf] * 2) == (3, 0)
    assert partition(model(weights=10 * MB), [2000 * MB, 600 * MB]) == (9, 3)


def test_the_budget_that_a_refusal_names_suffices_for_the_layout_that_it_chooses():
    real = model(head_seconds=12.0)
    light = Part(Block(1.0, 1.0, 1.0, may_recompute=True), real.layers[0].weights)
    estimated = real._replace(layers=(light,) * 12)
    layouts = Layouts(estimated, estimated, PipelineSettings(schedule="1f1b"), job([MB] * 2))

    def plan_within(budgets):
        return plan_of(real, layouts.best(budgets).partition, ONE_F_ONE_B, Placement(2), job(budgets))

    now, ends = Layout(plan_within((MB, MB)), layouts.best().partition), (real.embedding.block, real.head.block)
    stages = [StageCost((ends[0], *[real.layers[0].block] * count, ends[1]), MB, MB, True) for count in now.partition]
    as_placed = report.budgets_for(now.plan.peaks, (MB, MB))
    enough = layouts.enough(as_placed, lambda other: layouts.least_peaks(now, stages, layouts.job, other))
    assert not plan_within(as_placed).fits and 0.9 < plan_within(enough).load <= 1


def test_a_guess_that_cannot_fit_gives_way_to_shorter_rows():
    short = model(weights=10 * MB)
    long = short._replace(layers=tuple(part._replace(block=LAYER._replace(input=900 * MB)) for part in short.layers))
    long = long._replace(head=Part(Block(peak=9000 * MB), Weights()))
    layouts = Layouts(long, long, PipelineSettings(schedule="1f1b"), job([1100 * MB] * 2))
    assert layouts.best().partition[0] > 6 and layouts._replace(shorter=(short,)).best().partition == (6, 6)


def test_one_reduction_a_step_wins_on_a_slow_link_if_it_fits():
    def best(megabytes):
        setting = job([megabytes * MB] * 2, zero_stage=3, replicas=8)._replace(link=Link(100 * MB))
        cost, modes = model(weights=20 * MB), search.modes(["1f1b", "zb1p"], 3, None)
        assert Mode("zb1p", "micro_batch") not in modes
        return search.best(plan_of(cost, (6, 6), mode, Placement(2), setting) for mode in modes)

    assert best(2000).mode.reduce == "step"
    assert best(700).mode.reduce == "micro_batch" and best(700).fits


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(1, 1060))
def test_costs_between_measured_sizes_are_upper_bounds_and_close(length):
    def true(length):
        return 5000 + 100 * length + 0.05 * length**2

    known = Measurements()
    for each in (400, 1000):
        known.measured[Size(each, 0, each)] = (StageCost((Block(saved=true(each)),), 0, 0, True),)
    assert known.covers(Size(length, 0, length)) and not known.covers(Size(length, 0, length, kind=1))
    assert true(length) <= known.at(Size(length, 0, length))[0].blocks[0].saved <= 1.15 * true(max(length, 400))
