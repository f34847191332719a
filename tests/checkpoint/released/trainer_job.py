"""The job that wrote ``lora_trainer``, by calling ``write`` on two ranks, with zero_ext 0.1.0 and DeepSpeed 0.20.4.

That release kept the Trainer's empty group of parameters without weight decay, and gave it a placeholder.
"""

import json
import shutil

import torch.distributed as dist

from tests.hf.pretrained import build, with_lora
from tests.hf.test_trainer import history, trainer_of


def model():
    return with_lora(build(hidden_size=8, intermediate_size=8, num_hidden_layers=2), target_modules=["q_proj"])


def trainer(folder, stages, **changes):
    return trainer_of(folder, stages, model, lr_scheduler_type="cosine", adam_epsilon=1e-4, **changes)


def write(folder):
    (run := trainer(folder, 2, save_strategy="steps", save_steps=2)).train()
    if dist.get_rank() == 0:
        (folder / "logs.json").write_text(json.dumps(history(run)[:4], indent=2) + "\n")
        shutil.rmtree(folder / "checkpoint-4")
        for unread in ("README.md", "training_args.bin", "rng_state_*"):
            for path in folder.rglob(unread):
                path.unlink()
