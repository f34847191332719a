"""Each rank gets the tokens that the whole model gives for its own prompts, length and seed."""

import copy
import gc
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers

import zero_ext
from tests.harness import Storages, device, on_ranks
from tests.hf.pretrained import with_lora
from tests.hf.ring.support import counted_runs, own_batches, ring
from tests.hf.ring.test_training import recurrent_gemma, t5
from tests.hf.split.support import case, zero
from tests.hf.split.test_architectures import VARIED, llava, with_images
from tests.hf.split.tiny_models import tiny
from zero_ext.patching import overridden

llama = partial(tiny, "llama", initializer_range=0.3)


class Tokens(list):
    put, end = list.append, lambda self: None


def prompts():
    return {"input_ids": own_batches()[0]["input_ids"], "attention_mask": own_batches()[0]["attention_mask"].flip(1)}


def generated(model, inputs=None, **options):
    torch.manual_seed(dist.get_rank())
    usual = {"max_new_tokens": 3 + 4 * dist.get_rank(), "eos_token_id": None, "pad_token_id": 0}
    outputs = model.generate(**inputs or prompts(), **usual | options, return_dict_in_generate=True, output_scores=True)
    return outputs.sequences, outputs.scores


def pair(make, config=None, **pipeline):
    return ring(make(), config or zero(3), optimizer=None, **pipeline).module.eval(), make().to(device()).eval()


def assert_same(models, *arguments, **options):
    torch.testing.assert_close(*(generated(model, *arguments, **options) for model in models), rtol=1e-3, atol=1e-4)


@pytest.mark.any_device
@on_ranks(2, timeout=240)
def test_every_way_of_decoding():
    models = pair(llama)
    stop = transformers.StoppingCriteriaList([lambda ids, scores: ids[:, -1] % 5 == dist.get_rank()])
    ways = {
        "greedy": {},
        "sampled": {"do_sample": True, "top_p": 0.9, "num_return_sequences": 2},
        "beams": {"num_beams": 3, "repetition_penalty": 1.3},
        "stopping criteria": {"stopping_criteria": stop, "max_new_tokens": 12},
        "a static cache": {"cache_implementation": "static"},
        "no cache": {"use_cache": False},
        "guidance, which calls the model twice": {"guidance_scale": 1.5},
    }
    for name, options in ways.items():
        with case(name):
            assert_same(models, **options)
    with torch.inference_mode():
        for name in ("beams", "a static cache"):
            assert_same(models, **ways[name])
    repeating = {"input_ids": prompts()["input_ids"][:1, :3].repeat(1, 3)}
    assert_same(models, repeating, prompt_lookup_num_tokens=2)
    streams = [Tokens(), Tokens()]
    for model, stream in zip(models, streams, strict=True):
        generated(model, streamer=stream)
    torch.testing.assert_close(*streams)

    assert_same(pair(llama, move="weights"), num_beams=2)

    with torch.no_grad():  # a loop of the script's own
        ids = prompts()["input_ids"]
        logits = [model(ids[:, -1:], past_key_values=model(ids[:, :-1]).past_key_values).logits for model in models]
    torch.testing.assert_close(*logits, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@on_ranks(2, timeout=240)
def test_caches_of_every_kind():
    makers = {name: partial(tiny, name, **VARIED[name]) for name in ("mistral", "gpt2", "gemma3n_text", "bamba")}
    makers |= {"mamba": partial(tiny, "mamba"), "t5": t5, "lora": lambda: with_lora(llama())}
    for name, make in makers.items():
        with case(name):
            models = pair(make)
            assert_same(models)
            assert_same(models, num_beams=2)
    assert_same(pair(recurrent_gemma))
    batch = with_images(llava, 2, 0)[dist.get_rank()]
    assert_same(pair(llava), {key: value for key, value in batch.items() if key != "labels"})


@on_ranks(2, timeout=240)
def test_a_cache_that_the_script_made_serves_several_turns():
    def conversation(model, cache):
        ids = prompts()["input_ids"][:1]
        with torch.no_grad():
            model(ids[:, :-2], past_key_values=cache)
        saved = copy.deepcopy(cache)
        first = generated(model, {"input_ids": ids}, past_key_values=cache)
        again = generated(model, {"input_ids": ids}, past_key_values=saved, do_sample=True)
        return first, again, generated(model, {"input_ids": torch.cat([first[0], ids], 1)}, past_key_values=cache)

    def after_a_reset(model):
        cache = transformers.StaticCache(config=model.config, max_cache_len=40)
        generated(model, past_key_values=cache)
        cache.reset()
        return generated(model, past_key_values=cache, do_sample=True)

    growing = [conversation(model, transformers.DynamicCache()) for model in pair(llama)]
    torch.testing.assert_close(*growing, rtol=1e-3, atol=1e-4)
    hybrids = pair(partial(tiny, "bamba", initializer_range=0.3))  # their layers write to the cache in place
    in_place = [conversation(model, transformers.DynamicCache(config=model.config)) for model in hybrids]
    torch.testing.assert_close(*in_place, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(*map(after_a_reset, pair(llama)), rtol=1e-3, atol=1e-4)


@on_ranks(4, timeout=240)
def test_replicas_that_finish_at_different_times():
    for stage in (0, 3):
        assert_same(pair(llama, zero(stage)))


@on_ranks(2)
def test_the_cache_is_freed_and_no_rank_waits_for_ever():
    (model, whole), rank = pair(llama), dist.get_rank()
    inputs = prompts()
    options = {"max_new_tokens": 20, "eos_token_id": None, "pad_token_id": 0}

    def fail_late(ids, scores):
        if rank == 1 and ids.shape[1] > 16:
            raise ValueError("on purpose")
        return scores

    gc.disable()
    keys, stock = Storages(), transformers.DynamicLayer.update

    def update(layer, *args, **kwargs):
        result = stock(layer, *args, **kwargs)
        keys.watch(layer.keys)
        return result

    with overridden(transformers.DynamicLayer, update=update):
        kept = model.generate(**inputs, **options, return_dict_in_generate=True)
        assert keys.live_bytes() > 0
        del kept
        model.generate(**inputs, **options)
        assert keys.live_bytes() == 0
        with pytest.raises(ValueError if rank else zero_ext.PipelineStepError, match="on purpose"):
            model.generate(**inputs, **options, logits_processor=transformers.LogitsProcessorList([fail_late]))
        assert keys.live_bytes() == 0
    with pytest.raises(zero_ext.ZeroExtError, match="generate_batch"):
        model.generate_batch([[4, 5]])
    with pytest.raises(zero_ext.ZeroExtError, match="cache_implementation='offloaded' does not work"):
        model.generate(**inputs, cache_implementation="offloaded" if rank else None)

    # Rank 1 has no prompt. Its layers run once for each of rank 0's tokens, and it makes no pass of its own.
    mine = {key: value[: 2 - 2 * rank] for key, value in inputs.items()}
    with counted_runs(model) as runs:
        tokens = model.generate(**mine, **options)
    assert runs == [rank, rank + 2] * 20
    assert len(tokens) == 0 if rank else torch.equal(tokens, whole.generate(**mine, **options))


@on_ranks(2, timeout=240)
def test_a_model_loaded_without_a_cache_gains_one_unless_that_could_change_its_tokens():
    def last_length(models, **options):
        lengths = []
        with models[0].model.layers[0].register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1])):
            assert_same(models, do_sample=True, **options)
        return lengths[-1]

    models = pair(partial(llama, use_cache=False, attention_dropout=0.2))
    assert last_length(models) == 1 and models[0].generation_config.use_cache is False
    assert last_length(models, use_cache=False) > 1
    assert last_length([model.train() for model in models]) > 1
