"""The predictions of ``zero-ext plan`` against real training."""

import argparse
import statistics

import deepspeed
import pytest
import torch
import torch.distributed as dist
import transformers
from deepspeed.utils import groups

import zero_ext
from benchmarks.measure import everyones
from tests.budget.measuring import PeakMeter
from tests.harness import allocations, device, on_ranks
from tests.hf.pretrained import build, stored, with_lora
from zero_ext import hf
from zero_ext.cli import plan as command
from zero_ext.cli.plan.advice import config_of
from zero_ext.cli.plan.ways import POOLED, RING, STOCK, Planner, Way
from zero_ext.hf.loading import read_whole
from zero_ext.patching import overridden

PIPELINE, ZERO_2, ZERO_3 = Way(POOLED, 2, 0), Way(STOCK, 1, 2), Way(STOCK, 1, 3)
SIZES = {"vocab_size": 1024, "hidden_size": 128, "intermediate_size": 448, "num_attention_heads": 4}


def engines_for(folder, planner, answer):
    """The one that trains, and then the reference model's if that has weights of its own."""
    args, way, config = planner.args, answer.way, config_of(planner, answer)
    if way == ZERO_3:
        config["zero_optimization"]["stage3_prefetch_bucket_size"] = answer.job.training.bucket
    if way.kind == RING:
        config["zero_ext"]["pipeline"] |= {"stages": way.stages, "schedule": "ring", "move": way.move}
    bits = {f"load_in_{args.bits}bit": True, "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": "bfloat16"}
    for trains in [True] + [False] * (args.reference and not args.lora):
        model = hf.from_pretrained(folder, quantization_config=args.bits and transformers.BitsAndBytesConfig(**bits))
        targets = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]} if args.freeze_experts else {}
        model = (with_lora(model, r=args.lora, **targets) if args.lora else model).train(trains)
        if way.kind == STOCK and answer.choices[0].recomputed:
            model.gradient_checkpointing_enable()
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(weights, fused=True) if trains else None
        if way.kind == STOCK:
            read_whole(model)
        initialize = deepspeed.initialize if way.kind == STOCK else zero_ext.initialize
        with overridden(groups, mpu=None):
            engine = initialize(model=model, optimizer=optimizer, config=config)[0]
        yield engine


def sent_so_far(engines):
    """The ring's count of the transfers and the collectives that it has started."""
    return sum(engine.ring.grid.bytes_sent for engine in engines)


def planner_for(folder, words):
    command.configure(parser := argparse.ArgumentParser())
    job = f"--ranks {dist.get_world_size()} --batch-size {2 * dist.get_world_size()} --device cpu"
    args = parser.parse_args([str(folder), *job.split(), *words.split()])
    return Planner(args)


def predicted_and_measured(folder, way, words):
    planner = planner_for(folder, words)
    args = planner.args
    answer = planner.at(way, args.tokens)
    assert answer.fits
    meter = PeakMeter(with_collectives=True)
    engines = list(engines_for(folder, planner, answer))
    ids = torch.randint(96, (1, args.tokens))
    batch, engine = {"input_ids": ids, "labels": ids, "use_cache": False}, engines[0]

    def loss():
        if not args.reference:
            return engine(**batch).loss
        with torch.no_grad():
            before = engines[-1](**batch).loss
        return torch.nn.functional.cross_entropy(engine(ids, use_cache=False).logits[0].float(), ids[0]) - before

    def step():
        if way.kind == POOLED:
            return engine.train_batch(iter([batch] * 4))
        for _ in range(2):
            engine.backward(loss())
            engine.step()

    with overridden(groups, mpu=groups.mpu if way.kind != STOCK else None):
        step()
        sent = -sent_so_far(engines) if way.kind == RING else 0
        peak = max(everyones(meter.peak_of(step)))
    if way.kind == RING:
        sent = statistics.fmean(everyones(sent + sent_so_far(engines)))
    for each in engines:
        each.destroy()
    return answer, peak, sent


def assert_predicted(folder, cases):
    ratios = {}
    for words, ways in cases.items():
        for way in ways:
            answer, peak, sent = predicted_and_measured(folder, way, words)
            ratios[words, str(way), "peak"] = round(answer.peak / peak, 3)
            if sent:
                ratios[words, str(way), "sent"] = round(answer.sent / sent, 3)
    assert ratios == pytest.approx(dict.fromkeys(ratios, 1), abs=0.1), ratios


@pytest.mark.slow
@on_ranks(2, timeout=400)
def test_peaks_of_pipelines_and_of_stock_zero_are_within_a_tenth(tmp_path):
    cases = {
        "--tokens 256 --memory 1GB": [PIPELINE, ZERO_2, ZERO_3],
        "--tokens 256 --memory 1GB --lora 8 --bits 4": [PIPELINE],
        "--tokens 256 --memory 1GB --dtype fp32 --reference": [ZERO_3],
        "--tokens 512 --memory 17MB --dtype fp32": [PIPELINE],
    }
    assert_predicted(stored(tmp_path, build(**SIZES)), cases)


@pytest.mark.slow
@on_ranks(2, timeout=400)
def test_peaks_with_experts_are_within_a_tenth(tmp_path):
    experts = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 64, "num_key_value_heads": 2}
    cases = {
        "--tokens 256 --memory 1GB": [PIPELINE],
        "--tokens 256 --memory 1GB --lora 8 --bits 4": [PIPELINE],
        "--tokens 256 --memory 1GB --lora 8 --bits 4 --freeze-experts": [PIPELINE],
    }
    assert_predicted(stored(tmp_path, build("qwen3_moe", **SIZES, **experts)), cases)


@pytest.mark.slow
@on_ranks(2, timeout=400)
def test_peaks_and_bytes_of_the_ring_are_within_a_tenth(tmp_path):
    activations, weights, replicas = Way(RING, 2, 3), Way(RING, 2, 3, "weights"), Way(RING, 1, 3, "weights")
    cases = {
        "--tokens 256 --memory 1GB": [activations, weights, replicas, replicas._replace(zero_stage=1)],
        "--tokens 256 --memory 1GB --lora 8 --bits 4": [activations, weights],
        "--tokens 256 --memory 1GB --dtype fp32 --reference": [activations],
    }
    assert_predicted(stored(tmp_path, build(**SIZES)), cases)


@pytest.mark.slow
@on_ranks(2, timeout=400)
def test_peaks_and_bytes_of_the_ring_with_a_large_vocabulary_are_within_a_tenth(tmp_path):
    ways = [Way(RING, 2, 3), Way(RING, 2, 3, "weights"), Way(RING, 2, 1, "weights"), Way(RING, 1, 2, "weights")]
    assert_predicted(stored(tmp_path, build(**SIZES | {"vocab_size": 8192})), {"--tokens 64 --memory 1GB": ways})


@pytest.mark.slow
@on_ranks(4, timeout=400)
def test_peaks_and_bytes_of_zero_3_replicas_of_a_ring_are_within_a_tenth(tmp_path):
    cases = {"--tokens 256 --memory 1GB": [Way(RING, 2, 3), Way(RING, 2, 3, "weights")]}
    assert_predicted(stored(tmp_path, build(**SIZES, num_hidden_layers=8)), cases)


@on_ranks(2, stand_in=True, timeout=400)
def test_a_model_that_is_planned_with_streaming_trains_within_that_budget(tmp_path):
    folder = stored(tmp_path, build(**SIZES, num_hidden_layers=32))
    way, job = Way(RING, 2, 3), "--device gpu --dtype fp32 --tokens 32"
    least = planner_for(folder, f"{job} --memory 1MB").at(way, 32).peak
    planner = planner_for(folder, f"{job} --memory {int(1.1 * least)}")
    answer = planner.at(way, 32)
    assert answer.fits and answer.on_host.streamed and planner.args.memory < planner.shapes.weights * 4 / 2
    ids = torch.randint(96, (1, 32), device=device())

    def train():
        (engine,) = engines_for(folder, planner, answer)
        for _ in range(4):
            engine.backward(engine(input_ids=ids, labels=ids, use_cache=False).loss)
            engine.step()
        assert engine.global_steps == 2
        engine.destroy()

    peak = max(everyones(allocations(train).peak))
    assert peak <= planner.args.memory and answer.peak == pytest.approx(peak, rel=0.1)
