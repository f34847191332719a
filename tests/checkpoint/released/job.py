"""The job that wrote the checkpoints in this folder, by calling ``write`` on four ranks.

They come from zero_ext 0.1.0 and DeepSpeed 0.20.3. ``losses.json`` holds the losses with which each run went on
after its save.
"""

import json

import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed.pipe import TiedLayerSpec
from torch import nn

import zero_ext

RUNS = {
    "zero0_interleaved": {"zero": 0, "stages_per_rank": 2},
    "zero0_fp16": {"zero": 0, "fp16": {"enabled": True, "initial_scale_power": 4}},
    "zero1": {"zero": 1},
    "zero3": {"zero": 3},
}


def project(embedding, hidden):
    return F.linear(hidden, embedding.weight)


def build(zero, seed, stages=2, stages_per_rank=1, **keys):
    torch.manual_seed(seed)
    first, last = (TiedLayerSpec("words", nn.Embedding, 7, 3, forward_fn=use) for use in (None, project))
    module = zero_ext.PipelineModule(
        [first, nn.Linear(3, 3), nn.Linear(3, 3), last],
        loss_fn=lambda logits, labels: F.cross_entropy(logits.float(), labels),
        num_stages=stages,
        stages_per_rank=stages_per_rank,
        partition_method="uniform",
    )
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 4,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": zero, "reduce_bucket_size": 500},
        **keys,
    }
    optimizer = torch.optim.Adam(module.parameters(), lr=0.05, eps=1e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return zero_ext.initialize(model=module, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]


def train(engine, steps):
    """All replicas get the same data, so that every layout gives the same losses."""
    losses = []
    for _ in range(steps):
        start = torch.arange(32).view(4, 2, 4) + engine.global_steps
        losses.append(engine.train_batch(iter(map(tuple, start * start // 3 % 7))).item())
    return losses


def write(folder):
    losses = {}
    for name, options in RUNS.items():
        engine = build(seed=0, **options)
        train(engine, 2)
        engine.save_checkpoint(str(folder), name, {"epoch": 3}, save_latest=False)
        losses[name] = train(engine, 3)
    if dist.get_rank() == 0:
        (folder / "losses.json").write_text(json.dumps(losses, indent=2) + "\n")
        for script in folder.glob("zero_to_*.py"):
            script.unlink()
