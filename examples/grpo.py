"""Teaches a chat model by GRPO to answer a sum with the number alone. No rank holds all layers, even to generate.

deepspeed --num_accelerators 2 examples/grpo.py

It is an ordinary TRL script that imports nothing of zero_ext. The last key of ds_ring.json makes it a pipeline.
"""

import argparse
import os
import re
import statistics
from pathlib import Path
from typing import Any

from accelerate import PartialState
from datasets import Dataset
from deepspeed.accelerator import get_accelerator
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer


def sums() -> Dataset:
    pairs = [(first, second) for first in range(1, 9) for second in range(1, 10 - first)]
    return Dataset.from_list(
        [{"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": str(a + b)} for a, b in pairs]
    )


def right_and_short(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """Half for ending on the right number, and half for having few other characters."""
    texts = [completion[0]["content"] for completion in completions]
    return [
        (re.findall(r"\d+", text)[-1:] == [right]) / 2 + max(0.0, 1 - abs(len(text) - len(right)) / 50) / 2
        for text, right in zip(texts, answer, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--output", default="out/grpo")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--local_rank", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()

    on_gpu = get_accelerator().device_name() != "cpu"
    if not on_gpu:  # Accelerate would pick no backend, and every rank would believe that it is alone
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        PartialState(backend="gloo")
    settings = GRPOConfig(
        output_dir=args.output,
        deepspeed=str(Path(__file__).with_name("ds_ring.json")),
        accelerator_config={"use_configured_state": not on_gpu},
        bf16=on_gpu,
        dataloader_pin_memory=on_gpu,
        gradient_checkpointing=False,
        max_steps=args.steps,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=12,
        learning_rate=1e-3,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = GRPOTrainer(args.model, right_and_short, settings, sums(), peft_config=lora)
    trainer.train()
    trainer.save_model()
    trainer.save_state()
    if trainer.is_world_process_zero():
        rewards = [log["reward"] for log in trainer.state.log_history if "reward" in log]
        first, last = statistics.mean(rewards[:3]), statistics.mean(rewards[-3:])
        print(f"Mean reward: {first:.2f} in the first three steps, and {last:.2f} in the last three.")


if __name__ == "__main__":
    main()
