"""Teaches a chat model to prefer short answers by DPO. The policy and the reference model are both split.

deepspeed --num_accelerators 2 examples/dpo.py

It is an ordinary TRL script that imports nothing of zero_ext. The last key of ds_ring.json makes it a pipeline.
"""

import argparse
import os
from pathlib import Path

from accelerate import PartialState
from datasets import Dataset
from deepspeed.accelerator import get_accelerator
from trl import DPOConfig, DPOTrainer

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Kenya": "Nairobi",
    "Peru": "Lima",
    "Norway": "Oslo",
    "Egypt": "Cairo",
    "Canada": "Ottawa",
    "Spain": "Madrid",
}


def preferences() -> Dataset:
    return Dataset.from_list(
        [
            {
                "prompt": [{"role": "user", "content": f"What is the capital of {country}?"}],
                "chosen": [{"role": "assistant", "content": f"{city}."}],
                "rejected": [{"role": "assistant", "content": f"The capital of {country} is the city of {city}."}],
            }
            for country, city in CAPITALS.items()
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--output", default="out/dpo")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--local_rank", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()

    on_gpu = get_accelerator().device_name() != "cpu"
    if not on_gpu:  # Accelerate would pick no backend, and every rank would believe that it is alone
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        PartialState(backend="gloo")
    settings = DPOConfig(
        output_dir=args.output,
        deepspeed=str(Path(__file__).with_name("ds_ring.json")),
        accelerator_config={"use_configured_state": not on_gpu},
        bf16=on_gpu,
        dataloader_pin_memory=on_gpu,
        gradient_checkpointing=False,
        max_steps=args.steps,
        per_device_train_batch_size=1,
        learning_rate=1e-5,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = DPOTrainer(args.model, args=settings, train_dataset=preferences())
    trainer.train()
    trainer.save_model()
    trainer.save_state()


if __name__ == "__main__":
    main()
