"""The budget against an allocator's own count, from the start of ``initialize`` on."""

import gc
import re

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

import zero_ext
from benchmarks.measure import everyones
from tests.harness import allocations, device, on_ranks, run_ranks
from zero_ext.config.sizes import parse_bytes
from zero_ext.hf.budget import expect_batch

HOST = {"device": "cpu"}


def llama(words=64, width=128, layers=2):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=words, num_hidden_layers=layers, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config)


def with_lora():
    return peft.get_peft_model(llama(width=256, layers=4), peft.LoraConfig(r=2))


def start(model, budget, zero=None, bf16=False, stages=2, **pipeline):
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2, "bf16": {"enabled": bf16}}
    buckets = {"reduce_bucket_size": 10000, "allgather_bucket_size": 10000, "stage3_param_persistence_threshold": 0}
    config.update(zero_optimization={"stage": 0, **buckets, **(zero or {})}, zero_force_ds_cpu_optimizer=False)
    config["zero_ext"] = {"pipeline": {"stages": stages, "memory_budget": budget, **pipeline}}
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])
    return zero_ext.initialize(model=model, optimizer=optimizer, config=config)[0]


def rows(length, padding=None, packed=False):
    ids = torch.randint(3, 64, (2, length), generator=torch.Generator().manual_seed(length))
    batch = {"input_ids": ids, "labels": ids, "position_ids": torch.arange(length).expand(2, -1)}
    if padding is not None:
        batch["attention_mask"] = (batch["position_ids"] < length - padding).long()
    return batch | {"position_ids": batch["position_ids"] % (length // 2)} if packed else batch


def run(make, budget, steps, then=lambda engine: None, **options):
    """The highest peak on any rank. Each step is a list of micro-batches."""
    model, engines = make(), []

    def everything():
        engines.append(start(model, budget, **options))
        for step in steps:
            engines[0].train_batch(iter(step), num_micro_batches=len(step))
        then(engines[0])

    try:
        return max(everyones(allocations(everything).peak))
    finally:
        for engine in engines:
            engine.destroy()


def smallest(*arguments, **options):
    with pytest.raises(zero_ext.ConfigError, match="cannot be met") as refusal:
        run(*arguments, **options)
    return parse_bytes(re.search(r"budget that can is (.*?B)\.", str(refusal.value)).group(1))


@on_ranks(2, stand_in=True, timeout=240)
def test_the_smallest_budget_holds_while_casting_sharding_and_offloading():
    steps = [[rows(4)] * 2]
    for make, options in [
        (with_lora, {}),
        (with_lora, {"zero": {"stage": 3}, "stages": 1}),
        (llama, {"zero": {"stage": 3, "offload_optimizer": HOST, "offload_param": HOST}}),
        (llama, {"zero": {"stage": 2, "offload_optimizer": HOST}}),
        (llama, {"zero": {"stage": 2, "offload_optimizer": HOST, "reduce_bucket_size": 70000}, "stages": 1}),
    ]:
        budget = smallest(make, 1000, steps, bf16=True, **options)
        peak = run(make, budget, steps * 2, bf16=True, **options)
        assert 0.75 * budget < peak <= budget, (peak, budget, options)


@on_ranks(2, stand_in=True)
def test_weights_that_are_sharded_from_the_host_train_alike():
    def losses(stage, stages, tied):
        model = llama(width=32)
        if tied:
            model.lm_head.weight = model.model.embed_tokens.weight
        else:  # the first rank has nothing to train
            for part in (model.model.embed_tokens, model.model.layers[0]):
                part.requires_grad_(False)
        with torch.no_grad():
            model.lm_head.weight += dist.get_rank() * tied  # the first rank's values count
        engine = start(model, None, {"stage": stage}, bf16=True, stages=stages, partition=[2 // stages] * stages)
        return [engine.train_batch(iter([rows(8)] * 2)).item() for _ in range(3)]

    for stages, tied in [(1, True), (2, True), (2, False)]:
        wanted = losses(1, stages, tied)
        assert losses(3, stages, tied) == pytest.approx(wanted, abs=0.01) and wanted[0] - wanted[2] > 0.05


@on_ranks(2, stand_in=True)
def test_rows_of_another_kind_are_measured_again():
    """Only the second replica's rows change, and they are no larger than the first's."""
    kinds = [rows(32, padding=20), rows(32, padding=1), rows(32, padding=0), rows(32), rows(32, packed=True)]
    engine, counts = start(llama(width=32, layers=2), "1GB", stages=1), []
    for batch in [*kinds, *kinds]:
        engine.train_batch(iter([batch if dist.get_rank() else kinds[0]] * 2))
        counts.append(len(engine.budget._measurements.measured))
    assert counts == [1, 2, 3, 4, 5, 5, 5, 5, 5, 5]


@on_ranks(2)
def test_packed_rows_keep_the_budget_after_plain_ones():
    engine, budget = start(llama(width=32, layers=4), 18e6, schedule="1f1b", partition=[2, 2]), 18e6
    engine.train_batch(iter([rows(512)] * 2))
    assert not engine.budget.plan.choice_of(0).recomputed
    assert allocations(lambda: engine.train_batch(iter([rows(512, packed=True)] * 2))).peak <= budget
    assert engine.budget.plan.choice_of(0).recomputed


@on_ranks(2, stand_in=True)
def test_a_refusal_allows_for_micro_batches_that_its_budget_did_not_fetch_ahead():
    def expecting_short_rows():
        expect_batch(model := llama(words=4096, width=32, layers=6), 8, 4)
        return model

    steps = [[rows(8), rows(8), rows(96), rows(96)]] * 2
    budget = smallest(expecting_short_rows, 1000, steps)
    assert run(expecting_short_rows, budget, steps) <= budget


@pytest.mark.parametrize("stand_in", [False, True])
def test_an_evaluation_fits_or_is_refused(stand_in):
    run_ranks(2, evaluations, stand_in=stand_in)


def evaluations():
    def wordy():
        return llama(words=8192, width=32, layers=2)

    def evaluate(engine, return_logits=True):
        engine.eval_batch(iter([rows(64)] * 2), return_logits)

    def train_after_refusal(engine):
        evaluate(engine, return_logits=False)
        with pytest.raises(zero_ext.ConfigError, match="in this evaluation"):
            evaluate(engine)
        assert allocations(lambda: engine.train_batch(iter([rows(64)] * 2))).peak < 2 * 64 * 8192 * 4

    steps = [[rows(64)] * 2]
    run(wordy, 8e6, steps, train_after_refusal, schedule="1f1b")
    budget = smallest(wordy, 8e6, steps, evaluate, schedule="1f1b")
    assert 0.8 * budget < run(wordy, budget, steps, evaluate, schedule="1f1b") <= budget


@on_ranks(2, stand_in=True)
def test_a_plan_that_the_allocator_shows_to_be_low_is_made_again():
    def hide_a_workspace(*_):
        """As a kernel does, which no dispatch mode sees."""
        torch.UntypedStorage(1_500_000, device=device())

    model, budget = llama(width=32, layers=8), 6e6
    for layer in model.model.layers:
        layer.register_forward_hook(hide_a_workspace)
    gc.collect()
    others, peaks, plans = torch.fake.memory_allocated(device()), [], []
    engine = start(model, budget, schedule="1f1b", partition=[4, 4])
    for _ in range(3):
        held = torch.fake.memory_allocated(device()) - others
        peaks.append(max(everyones(held + allocations(lambda: engine.train_batch(iter([rows(64)] * 2))).peak)))
        plans.append(len(engine.budget.plan.choice_of(0).recomputed))
    assert peaks[0] > budget >= max(peaks[1:]) and plans[0] < plans[1] == plans[2]
