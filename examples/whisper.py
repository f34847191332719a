"""Fine-tunes Whisper, whose encoder and decoder are both split, and prints what it then hears.

deepspeed --num_accelerators 2 examples/whisper.py
deepspeed --num_accelerators 2 examples/whisper.py --data recordings

The folder holds NAME.wav, in 16-bit mono at 16 kHz and up to 30 s long, and its transcript NAME.txt. Without one, the
model learns to name made-up sounds. The script imports nothing of zero_ext. The last key of ds_ring.json splits it.
"""

import argparse
import functools
import os
import wave
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import PartialState
from deepspeed.accelerator import get_accelerator
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, WhisperForConditionalGeneration, WhisperProcessor

RATE = 16_000
Recording = tuple[np.ndarray, str]


def made_up_sounds() -> list[Recording]:
    time = np.arange(3 * RATE) / RATE
    return [
        (np.sin(2 * np.pi * 110 * time), "a low hum"),
        (np.sin(2 * np.pi * 2000 * time) * (time % 0.5 < 0.2), "short beeps"),
        (np.sin(2 * np.pi * (200 + 500 * time) * time), "a rising whistle"),
        (np.random.default_rng(0).uniform(-1, 1, time.size), "loud noise"),
    ]


def recordings_in(folder: Path) -> list[Recording]:
    recordings = []
    for path in sorted(folder.glob("*.wav")):
        with wave.open(str(path)) as file:
            if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, RATE):
                raise SystemExit(f"{path} is not 16-bit mono at 16 kHz.")
            if file.getnframes() > 30 * RATE:
                raise SystemExit(f"{path} is longer than 30 s.")
            samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
        recordings.append((samples, path.with_suffix(".txt").read_text(encoding="utf-8").strip()))
    if not recordings:
        raise SystemExit(f"{folder} holds no .wav file.")
    return recordings


def collate(processor: WhisperProcessor, recordings: list[Recording]) -> dict[str, Any]:
    sounds, texts = zip(*recordings, strict=True)
    features = processor.feature_extractor(list(sounds), sampling_rate=RATE, return_tensors="pt")
    tokens = processor.tokenizer(list(texts), padding=True, return_tensors="pt")
    labels = tokens["input_ids"].masked_fill(tokens["attention_mask"] == 0, -100)
    return {"input_features": features["input_features"], "labels": labels[:, 1:]}  # the model adds the first token


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="openai/whisper-tiny", help="a name on the hub, or a folder")
    parser.add_argument("--data", type=Path, help="a folder of recordings with their transcripts")
    parser.add_argument("--language", default="english")
    parser.add_argument("--output", default="out/whisper")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--local_rank", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    recordings = recordings_in(args.data) if args.data else made_up_sounds()

    # Before the settings, whose ZeRO-3 config would have Transformers load Whisper in shards, which it cannot do.
    processor = WhisperProcessor.from_pretrained(args.model, language=args.language, task="transcribe")
    model = WhisperForConditionalGeneration.from_pretrained(args.model)

    on_gpu = get_accelerator().device_name() != "cpu"
    if not on_gpu:  # Accelerate would pick no backend, and every rank would believe that it is alone
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        PartialState(backend="gloo")
    settings = Seq2SeqTrainingArguments(
        output_dir=args.output,
        deepspeed=str(Path(__file__).with_name("ds_ring.json")),
        accelerator_config={"use_configured_state": not on_gpu},
        bf16=on_gpu,
        dataloader_pin_memory=on_gpu,
        max_steps=args.steps,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        learning_rate=1e-4,
        predict_with_generate=True,
        generation_max_length=32,
        remove_unused_columns=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = Seq2SeqTrainer(
        model, settings, functools.partial(collate, processor), recordings, processing_class=processor
    )
    trainer.train()
    trainer.save_model()
    trainer.save_state()

    shown = recordings[:4]
    tokens = trainer.predict(shown, language=args.language, task="transcribe").predictions
    if trainer.is_world_process_zero():
        for (_, text), row in zip(shown, tokens, strict=True):
            print(f"{text} -> {processor.decode(row[row >= 0], skip_special_tokens=True).strip()}")


if __name__ == "__main__":
    main()
