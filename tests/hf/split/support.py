"""Compares a split model's training with that of the same model, whole, in one process."""

from contextlib import contextmanager

import torch
import torch.distributed as dist

import zero_ext
from tests.hf.split.tiny_models import micro_batches
from tests.pipe.trial import master, whole

MICRO_BATCHES, RATE = 4, 0.5


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=RATE)


def config_for(config=None, **pipeline):
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_ext": {"pipeline": {"stages": 2, **pipeline}},
        **(config or {}),
    }


def split(model, config=None, **pipeline):
    return zero_ext.initialize(model=model, optimizer=sgd(model), config=config_for(config, **pipeline))[0]


def zero(stage, **more):
    sizes = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"], 20_000)
    return {"zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0, **sizes}, **more}


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def weights_of(model, engine=None):
    """With an ``engine``, its fp32 master weights."""
    held = {name: weight for name, weight in model.named_parameters() if not weight.is_meta}
    return {name: master(engine, weight) if engine else whole(weight) for name, weight in held.items()}


def whole_loss(model, batches):
    counts = [int((batch["labels"][:, 1:] != -100).sum()) for batch in batches]
    copies = [{key: value.clone() for key, value in batch.items()} for batch in batches]
    losses = [
        model(**batch, use_cache=False).loss * count for batch, count in zip(copies, counts, strict=True) if count
    ]
    return sum(losses) / sum(counts)


def assert_trains_alike(make, config=None, data=micro_batches, steps=1, tolerance=1e-3, model=None, **pipeline):
    """Each tensor's update must match, relative to its own size. Returns the engine."""
    unsplit, model = make(), make() if model is None else model
    engine, optimizer = split(model, config, **pipeline), sgd(unsplit)
    before, replicas = weights_of(model, engine), engine.dp_world_size
    start = weights_of(unsplit)
    for step in range(steps):
        batches = data(MICRO_BATCHES * replicas, step)
        expected = whole_loss(unsplit, batches)
        expected.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss = engine.train_batch(iter(batches[engine.grid.data_parallel_id :: replicas]))
        torch.testing.assert_close(loss.cpu(), expected.detach(), rtol=tolerance / 10, atol=0)
    wanted = {name: weight - start[name] for name, weight in weights_of(unsplit).items()}
    noise = max(update.norm() for update in wanted.values()) * tolerance
    errors = {
        name: float((weight - before[name] - wanted[name]).norm() / (wanted[name].norm() + noise))
        for name, weight in weights_of(model, engine).items()
    }
    by_rank = everyones(errors)
    assert set().union(*by_rank) == set(wanted)
    assert engine.num_stages == 1 or all(len(held) < len(wanted) for held in by_rank)
    wrong = {name: error for held in by_rank for name, error in held.items() if not error < tolerance}
    assert not wrong, wrong
    return engine


@contextmanager
def case(name):
    """Several checks share one start of the ranks. This names the one that fails."""
    try:
        yield
    except Exception as error:
        raise AssertionError(f"in the case {name}") from error
