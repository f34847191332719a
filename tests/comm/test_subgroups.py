"""Engines that follow each other in one process: their process groups, time-outs and grids."""

import copy
import gc
from datetime import timedelta

import deepspeed
import psutil
import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import groups
from torch import nn

import zero_ext
from tests.harness import on_ranks
from tests.hf.pretrained import build
from tests.pipe.trial import Trial
from zero_ext import comm
from zero_ext.comm.backend import process_groups

CONFIG = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 1}


def split_engine(stages):
    model = build(tie_word_embeddings=True)
    config = {**CONFIG, "zero_ext": {"pipeline": {"stages": stages}}}
    engine = zero_ext.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), config=config)[0]
    ids = torch.arange(8).view(2, 4)
    engine.train_batch(iter([{"input_ids": ids, "labels": ids}]))
    return engine


def resources():
    gc.collect()
    dist.barrier()
    return len(process_groups()), psutil.Process().num_fds(), psutil.Process().num_threads()


@on_ranks(3)
def test_engines_that_are_dropped_or_destroyed_leave_no_groups_threads_or_descriptors():
    pytest.importorskip("transformers")
    kept, counts = Trial(tied=True), []
    for turn in range(3):
        engines = [split_engine(3), Trial(tied=True).engine]
        for engine in engines if turn % 2 else ():
            engine.destroy()
        del engines
        counts.append(resources())
    assert counts[0] == counts[1] == counts[2]

    first, second = Trial(tied=True), Trial(tied=True, seed=1)
    grid = second.engine.grid
    assert len({grid.pp_proc_group, grid.ds_model_proc_group, second.engine.module.world_group}) == 3
    for trial in (first, second, kept, first):
        trial.step()
    if dist.get_rank() == 1:  # a group of this rank alone
        dist.destroy_process_group(grid.dp_proc_group)
    Trial(tied=True).step()


@on_ranks(2)
def test_subgroups_get_the_jobs_timeout_unless_they_were_given_one():
    own = dist.new_group(timeout=timedelta(seconds=77))
    for _ in range(2):  # the first module is built before the plugin starts
        Trial(tied=True)
        seconds = {comm.group_timeout(group).total_seconds() for group in process_groups() if group is not own}
        assert seconds == {100}
    assert comm.group_timeout(own).total_seconds() == 77


def plain_engine(initialize=None):
    torch.manual_seed(0)
    model = nn.Linear(2, 1, bias=False)
    config = {**CONFIG, "gradient_clipping": 0}
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    return (initialize or deepspeed.initialize)(model=model, optimizer=optimizer, config=config)[0]


def assert_averages_over_all_ranks(engine):
    before = copy.deepcopy(engine.module.weight)
    engine.backward(engine(torch.full((1, 2), 2.0 * dist.get_rank())).sum())
    engine.step()
    torch.testing.assert_close(engine.module.weight, before - 1)


@on_ranks(2)
def test_stock_engines_before_and_after_a_pipeline_keep_their_own_groups(tmp_path):
    pytest.importorskip("transformers")
    earlier, trial = plain_engine(), Trial()
    assert_averages_over_all_ranks(earlier)
    later = plain_engine()
    assert_averages_over_all_ranks(later)
    later.save_checkpoint(tmp_path)
    trial.step()

    split_engine(2)
    zero_ext.uninstall()
    assert_averages_over_all_ranks(plain_engine())


@on_ranks(2)
def test_an_engine_with_the_plugin_follows_a_pipeline_that_stock_built():
    Trial(stock=True)
    assert groups.mpu is not None
    assert_averages_over_all_ranks(plain_engine(zero_ext.initialize))
