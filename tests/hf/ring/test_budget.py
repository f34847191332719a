"""A budget under the ring is kept in real bytes, changes no update, and is otherwise refused with one that does."""

import gc
import re
from functools import partial

import pytest
import torch
import torch.distributed as dist

import zero_ext
from tests.harness import allocations, device, on_ranks
from tests.hf.pretrained import with_lora
from tests.hf.ring.support import (
    USUAL,
    assert_trains_alike,
    counted_runs,
    own_batches,
    own_loss,
    ring,
    step_ring,
    weights_of,
)
from tests.hf.ring.test_training import adam, against_reference, checkpointed, t5, two_calls
from tests.hf.split.support import case, everyones, zero
from tests.hf.split.tiny_models import WORDS, tiny
from zero_ext.config.sizes import parse_bytes

llama = partial(tiny, "llama", depth=6, intermediate_size=256)


def rows(count, seed, length=96):
    ids = torch.randint(4, WORDS, (count, 2, length), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": each, "labels": each} for each in ids]


def named_budget(action):
    with pytest.raises(zero_ext.ConfigError, match="memory_budget cannot be met") as refusal:
        action()
    assert len(set(everyones(str(refusal.value)))) == 1
    return parse_bytes(re.search(r"that can is ([\d.]+ \w+)", str(refusal.value))[1]), str(refusal.value)


def peak_of(action, *engines):
    held = [zero_ext.memory_stats(engine) for engine in engines]
    before = sum(stats[f"{kind}_bytes"] for stats in held for kind in ("parameters", "gradients", "optimizer_state"))
    return max(everyones(before + allocations(action).peak))


def preference(reference, model, batch):
    """Two calls and a reference model's before one backward pass, with a loss on whole logits."""
    chosen = model(input_ids=batch["input_ids"]).logits.log_softmax(-1)
    with torch.no_grad():
        other = reference(input_ids=batch["input_ids"]).logits.log_softmax(-1)
    rejected = model(input_ids=batch["input_ids"].flip(1)).logits.log_softmax(-1)
    return (chosen - other - rejected).exp().mean()


def train(budget, has_reference, lengths=(96, 96), counts_bytes=True):
    """The peak of all steps, and the share of the layers that the last one recomputed."""
    engines = [
        ring(llama(), optimizer=optimizer, memory_budget=budget, move="activations")
        for optimizer in [adam] + [None] * has_reference
    ]
    loss_of = partial(preference, engines[-1]) if has_reference else own_loss

    def steps():
        for step, length in enumerate(lengths):
            runs.clear()
            step_ring(engines[0], own_batches(step, partial(rows, length=length)), loss_of)

    try:
        with counted_runs(engines[0].module) as runs:
            peak = peak_of(steps, *engines) if counts_bytes else steps()
        return peak, len(runs) / (6 * 2 * (1 + has_reference)) - 1
    finally:
        for engine in engines:
            engine.destroy()


@pytest.mark.slow
@pytest.mark.any_device
@on_ranks(2, timeout=240)
def test_the_named_budget_is_kept_from_the_first_call_and_more_recomputes_less():
    least, _ = named_budget(partial(train, "100kB", True, (96,), counts_bytes=False))
    free, _ = train(None, True, (96,))
    assert least < 0.7 * free, (least, free)
    peak, share = train(least, True)
    assert 0.75 * least < peak <= least and share > 0.6, (least, peak, share)

    least, _ = named_budget(partial(train, "100kB", False, (96,), counts_bytes=False))
    peak, share = train(more := least + 4_000_000, False, (48, 96, 96))  # a layer keeps 1.2 MB
    assert least < peak <= more and 0.2 < share < 0.8, (least, peak, share)
    assert train(4 * least, False, counts_bytes=False)[1] == 0


@pytest.mark.slow
@on_ranks(2, timeout=240)
def test_dropping_activations_changes_no_update():
    dropping = partial(tiny, "opt", dropout=0.3, attention_dropout=0.3)
    cases = {
        "dropout": (dropping, {}),
        "two calls": (llama, {"loss_of": two_calls}),
        "adapters off for a call": (lambda: with_lora(llama()), {"loss_of": against_reference}),
        "the script's checkpointing": (partial(checkpointed, dropping), {}),
        "an encoder-decoder": (t5, {}),
        "bf16": (partial(llama, initializer_range=0.1), {"config": USUAL}),
        "weights that move": (dropping, {"move": "weights"}),
    }
    for name, (make, options) in cases.items():
        with case(name):
            assert_trains_alike(make, data=partial(rows, length=16), memory_budget="9GB", **options).destroy()


@pytest.mark.slow
@on_ranks(4, timeout=240)
def test_replicas_train_alike_under_the_named_budget():
    def trains(stage, budget):
        config = zero(stage)
        config["zero_optimization"]["reduce_bucket_size"] = 1e4
        return assert_trains_alike(partial(llama, depth=4), config, rows, memory_budget=budget)

    for stage in (2, 3):
        with case(f"ZeRO-{stage}"):
            least, _ = named_budget(partial(trains, stage, "100kB"))
            gc.collect()  # the refused engine
            trains(stage, least + 1_500_000).destroy()  # which keeps some of the layers


@on_ranks(2, timeout=240)
def test_a_refusal_changes_no_weight_and_reaches_every_rank():
    model = llama()
    for key, value in {"memory_budget": ["1GB"] * 3, "reduce": "step", "overlap": True}.items():
        with pytest.raises(zero_ext.ConfigError, match=f"pipeline.{key} has (3 sizes|no effect)"):
            ring(model, zero(2), **{key: value})
    engine = ring(model, optimizer=adam, memory_budget=["1GB", "8MB"])
    before, long = weights_of(model), own_batches(0, partial(rows, length=16 if dist.get_rank() else 1024))
    with pytest.raises(zero_ext.ConfigError, match=r"\[.*\]\. Pipeline rank 1 may use 8 MB"):
        step_ring(engine, long)
    torch.testing.assert_close(weights_of(model), before, rtol=0, atol=0)
    with pytest.raises(zero_ext.ConfigError, match="in this evaluation"), torch.no_grad():
        engine.eval()(input_ids=long[0]["input_ids"].repeat(8, 1))
    step_ring(engine.train(), own_batches())
    assert engine.global_steps == 1 and not torch.equal(weights_of(model)["lm_head.weight"], before["lm_head.weight"])
    engine.destroy()


@pytest.mark.any_device
@on_ranks(2, timeout=240)
def test_generate_is_refused_before_it_starts_with_a_batch_size_that_fits():
    budget, prompts = 2_500_000, torch.randint(4, WORDS, (64, 8), device=device())
    engine = ring(tiny("llama", depth=6), optimizer=None, memory_budget=budget).eval()
    for options in ({"do_sample": True, "top_p": 0.9}, {"num_beams": 2}):
        with case(str(options)):
            generate = partial(engine.module.generate, max_new_tokens=16, eos_token_id=None, pad_token_id=0, **options)
            seen = []
            watched = [lambda ids, scores, seen=seen: seen.append(None) or scores]
            needed, _ = named_budget(partial(generate, prompts[: 64 - 63 * dist.get_rank()], logits_processor=watched))
            assert not seen and needed > budget
            size = int(re.search(r"a batch size of (\d+)", named_budget(partial(generate, prompts))[1])[1])
            assert 0.6 * budget < (peak := peak_of(partial(generate, prompts[:size]), engine)) <= budget, (size, peak)
            named_budget(partial(generate, prompts[: size + 1]))
    engine.destroy()


@on_ranks(2, timeout=240)
def test_a_small_budget_narrows_trl_s_tiles_while_its_engine_lives():
    utils, batch = pytest.importorskip("trl.trainer.utils"), own_batches()[0]
    utils.add_fused_lm_head(model := llama(vocab_size=3000))
    whole = llama(vocab_size=3000)(**batch).loss
    engine = ring(model, optimizer=None, memory_budget="100MB")
    losses = []

    def call():
        losses.append(engine(**batch, fused_lm_head=True).loss.detach())

    narrow = allocations(call).peak
    engine.destroy()
    engine = ring(model, optimizer=None)
    assert narrow < allocations(call).peak / 2
    torch.testing.assert_close(losses, [whole.detach()] * 2)


@on_ranks(2, timeout=240)
def test_the_statistics_and_the_step_hook_see_a_ring():
    hook = {"zero_ext": {"pipeline": {"stages": 2, "move": "activations"}, "cache": {"every": 1}}}
    engine = ring(model := llama(), hook, adam)
    first, second = own_batches()
    engine.backward(own_loss(engine, first))
    engine.step()
    held = sum(weight.nbytes for weight in model.parameters() if not weight.is_meta)
    stats = zero_ext.memory_stats(engine)
    assert held <= stats["parameters_bytes"] == stats["gradients_bytes"] < 1.01 * held
    step_ring(engine, [second])
    zero_ext.release_memory(engine)
    stats = zero_ext.memory_stats(engine)
    assert (stats["steps"], stats["cache_clears"], stats["gradients_bytes"]) == (1, 2, 0)
    assert held < stats["optimizer_state_bytes"] <= 2 * held
    ranks = zero_ext.pipeline_stats(engine)
    assert [(row["stage"], row["rank"], row["layers"]) for row in ranks] == [(0, 0, [0, 2, 4]), (1, 1, [1, 3, 5])]
    assert all(row[f"{kind}_seconds"] > 0 for row in ranks for kind in ("busy", "transfer", "optimizer"))
    assert all(0 < row["busy_share"] < 1 for row in ranks)
