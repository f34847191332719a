"""Keeps a moving average of a ZeRO-3 model, as for an EMA teacher or a reference model, under a memory budget.

deepspeed --num_accelerators 2 examples/ema_update.py
"""

import argparse

import deepspeed
import torch
from torch import nn

from zero_ext import GatheredParameters, iter_gathered

CONFIG = {
    "train_micro_batch_size_per_gpu": 8,
    "optimizer": {"type": "Adam", "params": {"lr": 1e-2, "torch_adam": True}},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 100_000},
}


@torch.no_grad()
def update_average(average: nn.Module, model: nn.Module, decay: float, max_bytes: int | str = "256MiB") -> None:
    """``average = decay * average + (1 - decay) * model``, with at most ``max_bytes`` of each whole at a time.

    ``average`` may be sharded or not, and on any device. A decay of 0 copies the model.
    """
    live = dict(model.named_parameters())
    for batch in iter_gathered(average, max_bytes, modifier_rank=0):
        with GatheredParameters([live[name] for name, _ in batch]):
            for name, param in batch:
                param.lerp_(live[name].to(param), 1 - decay)


def build_model() -> nn.Module:
    with deepspeed.zero.Init(config_dict_or_path=CONFIG, dtype=torch.float32):
        return nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--local_rank", type=int, help=argparse.SUPPRESS)
    steps = parser.parse_args().steps

    deepspeed.init_distributed()
    model, average = build_model(), build_model()
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=CONFIG)[0]
    update_average(average, model, decay=0, max_bytes="20KiB")
    for _ in range(steps):
        x = torch.randn(8, 16, device=engine.device)
        engine.backward((engine(x) - x.mean(1, keepdim=True)).square().mean())
        engine.step()
        update_average(average, model, decay=0.8, max_bytes="20KiB")

    x = torch.randn(256, 16, device=engine.device)
    with GatheredParameters(average), torch.no_grad():
        loss = (average(x) - x.mean(1, keepdim=True)).square().mean()
    if engine.global_rank == 0:
        print(f"loss of the average after {steps} steps: {loss:.4f}")


if __name__ == "__main__":
    main()
