"""``zero-ext plan``: what it answers for a large model, and its peaks against those of real training."""

import argparse
import json
import re

import deepspeed
import pytest
import torch
import transformers
from deepspeed.utils import groups

import zero_ext
from benchmarks.measure import everyones
from tests.budget.measuring import PeakMeter
from tests.harness import on_ranks
from tests.hf.pretrained import build, stored, with_lora
from zero_ext import cli, hf
from zero_ext.cli import plan as command
from zero_ext.cli.plan.answer import config_of
from zero_ext.cli.plan.ways import POOLED, RING, ZERO_3, Planner, Way
from zero_ext.config.settings import parse_section
from zero_ext.hf.loading import read_whole
from zero_ext.patching import overridden


@pytest.fixture
def plan_70b(tmp_path, capsys):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(vocab_size=128256, num_hidden_layers=80, max_position_embeddings=8192, **sizes)
    config.save_pretrained(tmp_path)

    def plan(words, model=tmp_path):
        status, output = cli.main(["plan", str(model), *words.split()]), capsys.readouterr()
        configs = [json.loads(line) for line in output.out.splitlines() if line.startswith("{")]
        rows = [
            re.split(r"\s{2,}", line) for line in output.out.splitlines() if re.match("pipeline,|ring |stock", line)
        ]
        return status, output.out + output.err, configs, {(row[0].partition(",")[0], row[2]): row for row in rows}

    return plan


def test_a_model_that_is_trained_whole(plan_70b, tmp_path):
    status, text, (ring, own_loop, trainer), _ = plan_70b("--ranks 64 --memory 80GB --stages 8 --tokens 4096")
    assert status == 0 and "70.55 billion" in text
    assert sum(parse_section(trainer["zero_ext"]).pipeline.partition) == 80
    assert parse_section(ring["zero_ext"]).pipeline.schedule == "ring"
    assert own_loop["gradient_accumulation_steps"] == 32 and "256 sequences a step" in text
    assert trainer["gradient_accumulation_steps"] == "auto" and "gradient_accumulation_steps=4," in text
    assert "ZeRO-3 fits too" not in text
    assert "ZeRO-3 fits too" in plan_70b("--ranks 64 --memory 80GB --stages 8 --tokens 4096 --link 400GB")[1]

    status, text, *_ = plan_70b("--ranks 4 --memory 80GB --tokens 4096")
    assert status == 1 and "The smallest budget that can is 3" in text  # 16 bytes a weight, and a little more
    status, _, configs, _ = plan_70b("--ranks 8 --stages 8 --memory 80GB --tokens 4096 --offload-optimizer")
    assert status == 0 and all("offload_optimizer" in config["zero_optimization"] for config in configs)
    for words, message in [("--bits 4", "Give --lora"), ("--offload-optimizer --zero 0", "a ZeRO stage of 1")]:
        assert message in plan_70b(f"--ranks 4 --memory 80GB {words}")[1]
    assert "cannot build a language model" in plan_70b("--ranks 4 --memory 80GB", tmp_path / "no" / "config.json")[1]


def test_qlora_on_four_small_cards_and_its_longest_row(plan_70b):
    job = "--ranks 4 --stages 4 --memory 24GB --lora 16"
    status, text, configs, rows = plan_70b(f"{job} --bits 4")
    assert status == 0 and len(configs) == 3 and "207.1 million" in text and "only 8,192 positions" in text
    assert rows["stock ZeRO-3", "-"][5] == "no"  # each of its ranks first loads the whole model
    longest = int(rows["ring", "4"][-1].replace(",", ""))
    fits = [plan_70b(f"{job} --bits 4 --tokens {n}")[3]["ring", "4"][5] for n in (longest, int(1.07 * longest))]
    assert fits == ["yes", "no"] and plan_70b(job)[0] == 1
    _, _, configs, rows = plan_70b(f"{job} --bits 4 --tokens 1024 --reference")
    assert len(configs) == 1 and [kind for kind, _ in rows] == ["ring", "stock ZeRO-3"]


def predicted_and_measured(folder, kind, words):
    command.configure(parser := argparse.ArgumentParser())
    args = parser.parse_args([str(folder), "--ranks", "2", "--device", "cpu", "--batch-size", "4", *words.split()])
    answer = Planner(args).at(Way(kind, 1 if kind == ZERO_3 else 2), args.tokens)
    assert answer.fits
    layout = {"schedule": "ring"}
    if kind == POOLED:
        layout = {"schedule": answer.layout.plan.mode.schedule, "partition": answer.layout.partition}
    config, meter, engines = config_of(args, answer, **layout), PeakMeter(with_collectives=True), []
    if kind == ZERO_3:
        del config["zero_ext"]
        config["zero_optimization"] |= {"stage": 3, "stage3_prefetch_bucket_size": answer.job.training.bucket}

    for trains in [True] + [False] * (args.reference and not args.lora):
        bits = {
            f"load_in_{args.bits}bit": True,
            "bnb_4bit_use_double_quant": True,
            "bnb_4bit_compute_dtype": "bfloat16",
        }
        model = hf.from_pretrained(folder, quantization_config=args.bits and transformers.BitsAndBytesConfig(**bits))
        model = (with_lora(model, r=args.lora) if args.lora else model).train(trains)
        if kind == ZERO_3 and answer.choices[0].recomputed:
            model.gradient_checkpointing_enable()
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(weights, fused=True) if trains else None
        if kind == ZERO_3:
            read_whole(model)
        initialize = deepspeed.initialize if kind == ZERO_3 else zero_ext.initialize
        with overridden(groups, mpu=None):
            engines.append(initialize(model=model, optimizer=optimizer, config=config)[0])
    ids = torch.randint(96, (1, args.tokens))
    batch, engine = {"input_ids": ids, "labels": ids, "use_cache": False}, engines[0]

    def loss():
        if not args.reference:
            return engine(**batch).loss
        with torch.no_grad():
            before = engines[-1](**batch).loss
        return torch.nn.functional.cross_entropy(engine(ids, use_cache=False).logits[0].float(), ids[0]) - before

    def step():
        if kind == POOLED:
            return engine.train_batch(iter([batch] * 4))
        for _ in range(2):
            engine.backward(loss())
            engine.step()

    with overridden(groups, mpu=groups.mpu if kind != ZERO_3 else None):
        step()
        peak = max(everyones(meter.peak_of(step)))
    for each in engines:
        each.destroy()
    return answer.peak, peak


@on_ranks(2, timeout=400)
def test_its_peaks_are_within_a_tenth_of_measured_ones(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 448, "num_attention_heads": 4, "num_hidden_layers": 4}
    folder = stored(tmp_path, build(vocab_size=1024, **sizes))
    for words, kinds in {
        "--tokens 256 --memory 1GB": [POOLED, RING, ZERO_3],
        "--tokens 256 --memory 1GB --lora 8 --bits 4": [POOLED, RING],
        "--tokens 256 --memory 1GB --dtype fp32 --reference": [RING, ZERO_3],
        "--tokens 512 --memory 17MB --dtype fp32": [POOLED],
    }.items():
        for kind in kinds:
            predicted, measured = predicted_and_measured(folder, kind, words)
            assert predicted == pytest.approx(measured, rel=0.1), (kind, words)
