"""Ranks that disagree, or are interrupted, stop together and can go on."""

import os
import signal
import time
import warnings

import pytest
import torch.distributed as dist

import zero_ext
from tests.harness import on_ranks
from tests.pipe.trial import Trial, token_loss


@pytest.mark.quick
@on_ranks(4)
def test_ranks_that_ask_for_different_steps():
    trial, odd = Trial(ranks=2), dist.get_rank() == 3
    engine, batches = trial.engine, trial.data()[trial.replica]
    with pytest.raises(zero_ext.ZeroExtError, match="rank 0 called train_batch and rank 3 called eval_batch"):
        (engine.eval_batch if odd else engine.train_batch)(iter(batches))
    with pytest.raises(zero_ext.ZeroExtError, match="num_micro_batches is 2 on rank 1 and 3 on rank 3"):
        engine.eval_batch(iter(batches), num_micro_batches=2 + odd)
    with pytest.raises((ValueError, zero_ext.PipelineStepError), match="whole number"):
        engine.train_batch(iter(batches), num_micro_batches=0 if odd else 4)
    engine.set_train_batch_size(8 if odd else 16)
    with pytest.raises(zero_ext.ZeroExtError, match="num_micro_batches is 4 on rank 0 and 2 on rank 3"):
        engine.train_batch(iter(batches))
    engine.set_train_batch_size(16)

    engine.module.loss_fn = lambda *pair: zero_ext.LossSum(token_loss(*pair), 1) if odd else token_loss(*pair)
    with pytest.raises(zero_ext.ZeroExtError, match="cannot be averaged"):
        engine.train_batch(iter(batches))
    engine.module.loss_fn = token_loss

    losses = engine.eval_batch(iter(batches), reduce_output=None, num_micro_batches=1 + trial.replica)
    assert len(losses) == 1 + trial.replica
    trial.step()


@on_ranks(4)
def test_a_replica_that_is_late_for_a_gather_is_named():
    sharding = {"zero_optimization": {"stage3_max_reuse_distance": 0}}
    trial = Trial(ranks=2, zero=3, config={**sharding, "zero_ext": {"slow_rank_warning": 0.5}})

    def late(batches):
        time.sleep(3 * (dist.get_rank() == 1))
        yield from batches

    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        trial.step(feed=late)
    said = " ".join(str(warning.message) for warning in seen if warning.category is zero_ext.ZeroExtWarning)
    assert dist.get_rank() == 1 or ("rank 1" in said and "trial.py" in said)


@pytest.mark.parametrize("zero", [0, 3])
@on_ranks(4)
def test_ctrl_c_on_one_rank_stops_all_and_they_can_save(zero):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    trial, armed = Trial(ranks=2, zero=zero), []

    def ctrl_c(*_):
        if armed and armed.pop():
            os.kill(os.getpid(), signal.SIGINT)

    with trial.layers[2].register_forward_hook(ctrl_c):
        armed.append(dist.get_rank() == 3)
        with pytest.raises(KeyboardInterrupt):
            trial.engine.train_batch(iter(trial.data()[trial.replica]))
    trial.check_weights()

    # Too late to stop the update, which every rank then completes.
    trial.engine.basic_optimizer.register_step_pre_hook(ctrl_c)
    armed[:], data = [dist.get_rank() == 1], trial.data()
    with pytest.raises(KeyboardInterrupt):
        trial.engine.train_batch(iter(data[trial.replica]))
    trial.step_reference(data)
    trial.check_weights()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    trial.engine.save_checkpoint("emergency")
    assert os.path.exists("emergency/latest")
    trial.step()
