"""Compares a ring's training with that of the whole model on every rank, whose gradients are averaged."""

from contextlib import contextmanager

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param

import zero_ext
from tests.harness import device
from tests.hf.split.support import case, sgd, zero
from tests.hf.split.tiny_models import micro_batches
from zero_ext.patching import overridden

ACCUMULATION = 2
USUAL = zero(3, bf16={"enabled": True})  # as users train
BF16_TOLERANCE = 0.06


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
    weights = dict(model.named_parameters())
    with zero_ext.GatheredParameters(list(weights.values())):
        return {name: weight.detach().float().cpu().clone() for name, weight in weights.items()}


def masters_of(model):
    """A frozen weight has none, and stands for itself."""
    masters = {name: safe_get_full_fp32_param(weight) for name, weight in model.named_parameters()}
    return weights_of(model) | {name: master.cpu() for name, master in masters.items() if master is not None}


@contextmanager
def counted_runs(model):
    """The numbers of the layers that run on this rank. A hook would make them run on their callers."""
    attentions = {layer.self_attn: number for number, layer in enumerate(model.get_decoder().layers)}
    kind, runs = type(next(iter(attentions))), []
    stock = kind.forward

    def forward(module, *args, **kwargs):
        runs.extend([attentions[module]] if module in attentions else [])
        return stock(module, *args, **kwargs)

    with overridden(kind, forward=forward):
        yield runs


def step_whole(model, optimizer, batches, loss_of=own_loss, clip=0.0, masters=None):
    """``masters`` is the model in fp32 that the optimizer updates, if the one that computes is in 16 bits."""
    losses, masters = [], masters or model
    for batch in batches:
        losses.append((loss := loss_of(model, dict(batch))).item())
        (loss / len(batches)).backward()
    for weight, master in zip(model.parameters(), masters.parameters(), strict=True):
        if weight.requires_grad:
            gradient, weight.grad = weight.grad, None
            master.grad = torch.zeros_like(master) if gradient is None else gradient.to(master.dtype)
            dist.all_reduce(master.grad.div_(dist.get_world_size()))
    norm = torch.nn.utils.clip_grad_norm_(masters.parameters(), clip or torch.inf).item()
    optimizer.step()
    optimizer.zero_grad()
    for weight, master in zip(model.parameters(), masters.parameters(), strict=True):
        weight.data.copy_(master.data)
    return losses, norm


def step_ring(engine, batches, loss_of=own_loss):
    losses = []
    for batch in batches:
        losses.append((loss := loss_of(engine, dict(batch))).item())
        engine.backward(loss)
        engine.step()
    return losses, float(engine.get_global_grad_norm())


def assert_trains_alike(
    make, config=None, data=micro_batches, loss_of=own_loss, optimizer=sgd, tolerance=None, steps=2, **pipeline
):
    """With the same random numbers. Each tensor's update must match, relative to its own size."""
    engine = ring(model := make(), config, optimizer, **pipeline)
    dtype = engine.get_data_types()[0]
    tolerance = tolerance or (1e-3 if dtype is torch.float32 else BF16_TOLERANCE)
    whole = masters = make().to(device())
    if dtype is not torch.float32:
        whole = make().to(device(), dtype)
        for weight, master in zip(whole.parameters(), masters.parameters(), strict=True):
            master.data.copy_(weight.data)
    before, start, stepper = masters_of(model), weights_of(masters), optimizer(masters)
    for step in range(steps):
        torch.manual_seed(seed := 10 * step + dist.get_rank())
        expected = step_whole(whole, stepper, own_batches(step, data), loss_of, engine.gradient_clipping(), masters)
        torch.manual_seed(seed)
        found = step_ring(engine, own_batches(step, data), loss_of)
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=0)
    wanted = {name: weight - start[name] for name, weight in weights_of(masters).items()}
    noise = max(update.norm() for update in wanted.values()) * tolerance
    errors = {
        name: float((weight - before[name] - wanted[name]).norm() / (wanted[name].norm() + noise))
        for name, weight in masters_of(model).items()
    }
    wrong = {name: error for name, error in errors.items() if not error < tolerance}
    assert errors.keys() == wanted.keys() and not wrong, wrong
    return engine


def assert_trains_alike_both_ways(make, moves=("activations", "weights"), config=None, **options):
    """As users train, and then in fp32 for exactness."""
    forms = [("bf16", USUAL, moves[0]), ("fp32", zero(3), moves[0]), ("fp32", zero(1), moves[-1])]
    if device().type not in ("cpu", "cuda"):  # the stand-in is slow, and CPU ranks check this form
        del forms[1]
    for name, form, move in forms:
        with case(f"{name}, {move}"):
            engine = assert_trains_alike(make, form | (config or {}), move=move, **options)
    return engine
