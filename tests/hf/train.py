"""A Trainer script with no DeepSpeed file of its own unless one is named. Each rank saves under its working folder."""

import json
import os
import sys

import deepspeed
import transformers
from accelerate import PartialState

from tests.hf.pretrained import build, examples, padded
from zero_ext.hf import Trainer

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # spares a long compile
os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
PartialState(backend="gloo")
args = transformers.TrainingArguments(
    "out",
    deepspeed=sys.argv[1] if sys.argv[1:] else None,
    accelerator_config={"use_configured_state": True},
    max_steps=2,
    per_device_train_batch_size=2,
    learning_rate=1e-2,
    save_strategy="no",
    dataloader_pin_memory=False,
    report_to="none",
)
trainer = Trainer(build(), args, padded, list(examples(8)))
loss = trainer.train().training_loss
trainer.save_model()
result = json.dumps({"loss": loss, "stages": trainer.model_wrapped.num_stages})
os.write(1, f"result {result}\n".encode())  # in one piece, as the ranks share a pipe
