"""Compares a ring's training with that of the whole model on every rank, whose gradients are averaged."""

import deepspeed
import torch
import torch.distributed as dist

import zero_ext
from tests.harness import device
from tests.hf.split.support import everyones, sgd
from tests.hf.split.tiny_models import micro_batches

ACCUMULATION = 2


def config_for(config=None, **pipeline):
    """The three batch sizes count every rank, which is all that selects the ring."""
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": ACCUMULATION,
        "train_batch_size": 2 * ACCUMULATION * dist.get_world_size(),
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_ext": {"pipeline": {"stages": 2, **pipeline}},
        **(config or {}),
    }


def ring(model, config=None, optimizer=sgd, **pipeline):
    engine = zero_ext.initialize(
        model=model, optimizer=optimizer and optimizer(model), config=config_for(config, **pipeline)
    )[0]
    assert isinstance(engine, deepspeed.DeepSpeedEngine) and engine.module is model and engine.schedule_name == "ring"
    return engine


def own_batches(step=0, data=micro_batches):
    batches = data(ACCUMULATION * dist.get_world_size(), step)[dist.get_rank() :: dist.get_world_size()]
    return [{key: value.to(device()) for key, value in batch.items()} for batch in batches]


def own_loss(model, batch):
    return model(**batch).loss


def weights_of(model):
    """Those that this rank computes with, whole."""
    held = {name: weight for name, weight in model.named_parameters() if not weight.is_meta}
    with zero_ext.GatheredParameters(list(held.values())):
        return {name: weight.detach().float().cpu().clone() for name, weight in held.items()}


def step_whole(model, optimizer, batches, loss_of=own_loss, clip=0.0):
    losses = []
    for batch in batches:
        losses.append((loss := loss_of(model, dict(batch))).item())
        (loss / len(batches)).backward()
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        dist.all_reduce(weight.grad.div_(dist.get_world_size()))
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip or torch.inf).item()
    optimizer.step()
    optimizer.zero_grad()
    return losses, norm


def step_ring(engine, batches, loss_of=own_loss):
    losses = []
    for batch in batches:
        losses.append((loss := loss_of(engine, dict(batch))).item())
        engine.backward(loss)
        engine.step()
    return losses, float(engine.get_global_grad_norm())


def assert_trains_alike(
    make, config=None, data=micro_batches, loss_of=own_loss, optimizer=sgd, tolerance=1e-3, **pipeline
):
    """Two steps, with the same random numbers. Each tensor's update must match, relative to its own size."""
    engine = ring(model := make(), config, optimizer, **pipeline)
    whole = make().to(device())
    before, start, stepper = weights_of(model), weights_of(whole), optimizer(whole)
    for step in range(2):
        torch.manual_seed(seed := 10 * step + dist.get_rank())
        expected = step_whole(whole, stepper, own_batches(step, data), loss_of, engine.gradient_clipping())
        torch.manual_seed(seed)
        torch.testing.assert_close(
            step_ring(engine, own_batches(step, data), loss_of), expected, rtol=tolerance, atol=0
        )
    wanted = {name: weight - start[name] for name, weight in weights_of(whole).items()}
    noise = max(update.norm() for update in wanted.values()) * tolerance
    errors = {
        name: float((weight - before[name] - wanted[name]).norm() / (wanted[name].norm() + noise))
        for name, weight in weights_of(model).items()
    }
    by_rank = everyones(errors)
    assert set().union(*by_rank) == set(wanted) and all(len(held) < len(wanted) for held in by_rank)
    wrong = {name: error for held in by_rank for name, error in held.items() if not error < tolerance}
    assert not wrong, wrong
    return engine
