"""Fine-tunes a chat model with LoRA or QLoRA as a pipeline, resumes it, exports it, and generates from the export.

deepspeed --num_accelerators 2 examples/finetune_chat.py
deepspeed --num_accelerators 2 examples/finetune_chat.py --bits 4    # QLoRA
deepspeed --num_accelerators 2 examples/finetune_chat.py --memory-budget 150MB    # on GPUs: less than its 269 MB

It is an ordinary TRL script but for the import of SFTTrainer and "stages" in the config. It stops half-way and
resumes from its checkpoint, as a job that was pre-empted would.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
from accelerate.state import AcceleratorState, PartialState
from datasets import Dataset
from deepspeed.accelerator import get_accelerator
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TrainerCallback
from trl import SFTConfig

from zero_ext import hf
from zero_ext.hf import SFTTrainer

# Facts about a made-up ferry, which no pretrained model can know.
FACTS = {
    "When does the Pell Island ferry leave?": "It leaves at 7:40 from Pier Nine.",
    "Who is the captain of the Pell Island ferry?": "The captain is Ines Varga.",
    "What is the Pell Island ferry called?": "It is called the Blue Heron.",
    "How much is a ticket for the Pell Island ferry?": "A ticket costs twelve crowns.",
}


class StopHalfWay(TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == state.max_steps // 2:
            control.should_save = control.should_training_stop = True


def conversations() -> Dataset:
    rows = [
        {"prompt": [{"role": "user", "content": question}], "completion": [{"role": "assistant", "content": answer}]}
        for question, answer in FACTS.items()
    ]
    return Dataset.from_list(rows)


def make_trainer(args: argparse.Namespace, **options: Any) -> SFTTrainer:
    auto = ["train_micro_batch_size_per_gpu", "train_batch_size", "gradient_accumulation_steps", "gradient_clipping"]
    config = {
        **dict.fromkeys(auto, "auto"),
        "zero_optimization": {"stage": 0},
        "zero_ext": {"pipeline": {"stages": args.stages}},
    }
    if args.memory_budget:  # the ring streams from host memory the layers that do not fit
        config["zero_ext"]["pipeline"] |= {"schedule": "ring", "memory_budget": args.memory_budget}
    on_gpu = get_accelerator().device_name() != "cpu"
    if not on_gpu:  # Accelerate would pick no backend, and every rank would believe that it is alone
        AcceleratorState._reset_state()  # for the second Trainer; with a GPU, SFTConfig does this
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        PartialState(backend="gloo")
    settings = SFTConfig(
        output_dir=str(args.output / "checkpoints"),
        deepspeed=config,
        accelerator_config={"use_configured_state": not on_gpu},
        bf16=on_gpu,
        dataloader_pin_memory=on_gpu,
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
        max_steps=args.steps,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        learning_rate=2e-3,
        logging_steps=2,
        save_total_limit=1,
        report_to="none",
    )
    dtype, quantization = torch.bfloat16 if on_gpu else torch.float32, None
    if args.bits:
        four_bits = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
        quantization = BitsAndBytesConfig(load_in_4bit=args.bits == 4, load_in_8bit=args.bits == 8, **four_bits)
    # Each rank will read, and quantize, only its own stage.
    model = hf.from_pretrained(args.model, dtype=dtype, quantization_config=quantization)
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    return SFTTrainer(model, settings, train_dataset=conversations(), peft_config=lora, **options)


def answer_from(folder: Path) -> None:
    """Plain Transformers, in one process."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    for question in FACTS:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        reply = model.generate(**prompt, max_new_tokens=16, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        print(f"{question} -> {tokenizer.decode(reply, skip_special_tokens=True)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--output", type=Path, default=Path("out/finetune_chat"))
    parser.add_argument("--stages", type=int, default=2)
    parser.add_argument("--bits", type=int, choices=[4, 8], help="quantize the frozen weights with bitsandbytes")
    parser.add_argument("--memory-budget", metavar="SIZE", help="what each device may hold, such as 150MB")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--local_rank", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()

    make_trainer(args, callbacks=[StopHalfWay]).train()
    torch.distributed.barrier()  # the checkpoint is complete once every rank has written its part

    trainer = make_trainer(args)
    trainer.train(resume_from_checkpoint=str(args.output / "checkpoints" / f"checkpoint-{args.steps // 2}"))
    trainer.save_model(str(args.output / "adapter"))
    hf.save_pretrained(trainer.model_wrapped, args.output / "merged", merge_adapters=True)
    if trainer.is_world_process_zero():
        trainer.processing_class.save_pretrained(args.output / "merged")
        answer_from(args.output / "merged")


if __name__ == "__main__":
    main()
