"""Fine-tunes a mixture of experts with QLoRA, and merges the adapter into a folder that plain Transformers loads.

deepspeed --num_accelerators 2 examples/qlora_experts.py
deepspeed --num_accelerators 2 examples/qlora_experts.py --model Qwen/Qwen3-30B-A3B

The experts are in four bits and have adapters. The last key of ds_ring.json gives each rank half of the layers.
"""

import argparse
import os
from pathlib import Path

import torch
from accelerate import PartialState
from datasets import Dataset
from peft import LoraConfig
from transformers import BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

import zero_ext

# Facts about a made-up observatory, which no pretrained model can know.
FACTS = {
    "Where is the Tarn Observatory?": "It stands on Mount Ebbe.",
    "Who runs the Tarn Observatory?": "It is run by Oda Lindqvist.",
    "When was the Tarn Observatory built?": "It was built in 1911.",
    "What is the telescope of the Tarn Observatory called?": "It is called the Long Owl.",
}


def conversations() -> Dataset:
    rows = [
        {"prompt": [{"role": "user", "content": question}], "completion": [{"role": "assistant", "content": answer}]}
        for question, answer in FACTS.items()
    ]
    return Dataset.from_list(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a hub name, or a folder")
    parser.add_argument("--output", type=Path, default=Path("out/qlora_experts"))
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--local_rank", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()

    zero_ext.install()
    on_gpu = torch.cuda.is_available()
    if not on_gpu:  # Accelerate would pick no backend, and every rank would believe that it is alone
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        PartialState(backend="gloo")
    settings = SFTConfig(
        output_dir=str(args.output / "adapter"),
        deepspeed=str(Path(__file__).with_name("ds_ring.json")),
        accelerator_config={"use_configured_state": not on_gpu},
        bf16=on_gpu,
        dataloader_pin_memory=on_gpu,
        max_steps=args.steps,
        per_device_train_batch_size=2,
        learning_rate=2e-3,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    dtype = torch.bfloat16 if on_gpu else torch.float32
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    # Each rank will read and quantize only its own layers, a few experts at a time.
    model = zero_ext.hf.from_pretrained(args.model, dtype=dtype, quantization_config=four_bits)
    lora = LoraConfig(
        r=4,
        target_modules=["q_proj", "v_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        task_type="CAUSAL_LM",
    )
    trainer = SFTTrainer(model, settings, train_dataset=conversations(), peft_config=lora)
    trainer.train()
    trainer.save_model()
    trainer.save_state()

    zero_ext.hf.save_pretrained(trainer.model_wrapped, args.output / "merged", merge_adapters=True)
    if trainer.is_world_process_zero():
        trainer.processing_class.save_pretrained(args.output / "merged")


if __name__ == "__main__":
    main()
