"""``save_pretrained`` and ``iter_weights`` on real engines, against Transformers' and PEFT's own saving."""

import copy
import gc
import importlib.metadata
import io
import json
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import zero_ext
from tests.harness import allocations, on_ranks
from tests.hf.pretrained import assert_loads_as, build, in_files, stored, with_lora
from tests.test_manual import snippets
from zero_ext import ZeroExtError, hf

pytestmark = pytest.mark.hf_releases


def start(model, kind=None, /, zero=0, stages=None, schedule=None, **config):
    config |= {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "Adam", "params": {"torch_adam": True}},
        "zero_optimization": {"stage": zero, "reduce_bucket_size": 5000, "stage3_param_persistence_threshold": 40},
        "zero_ext": {"timeout": 60, "pipeline": {"stages": stages, "schedule": schedule}},
    }
    optimizer = kind and kind([param for param in model.parameters() if param.requires_grad], 1.0)
    return zero_ext.initialize(model=model, optimizer=optimizer, config=config)[0]


def assert_saves_as_stock(folder, engine, reference, **options):
    """The same tensors under the same names, in the files and in the stream."""
    hf.save_pretrained(engine, folder / "ours", "30KB", **options)
    expected = in_files(stored(folder / "stock", reference))
    torch.testing.assert_close(in_files(folder / "ours"), expected)
    torch.testing.assert_close(dict(hf.iter_weights(engine, "20KB", **options)), expected)
    return folder / "ours"


def check_models(folder, **layout):
    for kind, changes in [("llama", {"tie_word_embeddings": True}), ("mixtral", {"num_local_experts": 3})]:
        reference = build(kind, **changes)
        engine = start(hf.from_pretrained(stored(folder / kind, reference)), **layout)
        assert_loads_as(assert_saves_as_stock(folder / kind, engine, reference), reference)


def check_adapters(folder, **layout):
    import peft

    base = stored(folder / "base", build(tie_word_embeddings=True))
    for name, options in {"lora": {}, "dora": {"use_dora": True, "modules_to_save": ["lm_head"]}}.items():
        reference, model = (
            with_lora(model, init_lora_weights=False, **options)
            for model in (build(tie_word_embeddings=True), hf.from_pretrained(base))
        )
        for each in (reference, model) if options else ():
            each.base_model.model.lm_head.weight.data.mul_(2)
        engine = start(model, **layout)
        merged = copy.deepcopy(reference).merge_and_unload()
        assert_loads_as(assert_saves_as_stock(folder / f"{name}_merged", engine, merged, merge_adapters=True), merged)
        assert_saves_as_stock(folder / f"{name}_again", engine, merged, merge_adapters=True)  # nothing has changed
        adapter = assert_saves_as_stock(folder / name, engine, reference)
        torch.testing.assert_close(peft.AutoPeftModel.from_pretrained(adapter).state_dict(), reference.state_dict())


def check_memory(folder, **layout):
    engine = start(with_lora(build(hidden_size=64, intermediate_size=128, num_hidden_layers=12)), **layout)
    assert allocations(lambda: hf.save_pretrained(engine, folder / "small", 150_000, True)).peak < 1.25 * 150_000
    assert len(list((folder / "small").glob("*.safetensors"))) > 10


def check_failure(folder, **layout):
    """A mock: the disk fills up after a few tensors."""
    from zero_ext.safetensors_io import ShardedWriter

    engine = start(build(), bf16={"enabled": True}, **layout)
    add, calls = ShardedWriter.add, iter(range(100))

    def add_until_full(*arguments):
        if next(calls) == 20:
            raise OSError("no space left")
        add(*arguments)

    with mock.patch.object(ShardedWriter, "add", add_until_full):
        with pytest.raises(ZeroExtError if dist.get_rank() else OSError, match="no space left"):
            hf.save_pretrained(engine, folder / "full", "10KB")
    dist.barrier()
    assert not list((folder / "full").iterdir())

    own_disk = folder / f"disk{dist.get_rank()}"
    hf.save_pretrained(engine, own_disk)
    assert own_disk.exists() == (dist.get_rank() == 0)
    hf.save_pretrained(engine, own_disk, is_main_process=True)
    assert_loads_as(own_disk, build().bfloat16())
    assert json.loads((own_disk / "config.json").read_text())["dtype"] == "bfloat16"


def check_prompts(folder, **layout):
    """One step must move the prompt as it does without the plugin, and the file must be PEFT's."""
    import peft

    ids = torch.arange(3, 11).view(1, 8)
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    for name, kind, options in [
        ("prompt", peft.PromptTuningConfig, {}),
        ("lstm", peft.PromptEncoderConfig, {"encoder_reparameterization_type": "LSTM", "encoder_hidden_size": 8}),
        ("prefix", peft.PrefixTuningConfig, {"prefix_projection": True, "encoder_hidden_size": 8}),
    ]:
        reference, model = (
            peft.get_peft_model(build(), kind(task_type="CAUSAL_LM", num_virtual_tokens=3, **options)) for _ in range(2)
        )
        engine = start(model, torch.optim.SGD, zero_allow_untested_optimizer=True, gradient_clipping=0, **layout)
        before = reference.get_prompt_embedding_to_save("default")
        reference(**batch).loss.backward()
        torch.optim.SGD(reference.parameters(), 1.0).step()
        assert (reference.get_prompt_embedding_to_save("default") - before).abs().max() > 1e-3
        if layout.get("stages"):
            engine.train_batch(iter([batch] * 4))
        else:
            engine.backward(engine(**batch).loss)
            engine.step()
        assert_saves_as_stock(folder / name, engine, reference)


def check_one_folder_for_adapter_and_model(folder, **layout):
    import transformers

    base, out, ids = stored(folder / "own_base", build()), folder / "both", torch.arange(3, 11).view(1, 8)
    engine = start(with_lora(hf.from_pretrained(base), init_lora_weights=False), **layout)
    expected = with_lora(build(), init_lora_weights=False)(ids).logits
    for target, merge in [(out, False), (out, True), (out, False), (base, False)]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*moves to earlier_")
            hf.save_pretrained(engine, target, merge_adapters=merge)
        torch.testing.assert_close(transformers.AutoModelForCausalLM.from_pretrained(target)(ids).logits, expected)
        dist.barrier()
    assert sorted(path.name for path in out.glob("earlier_*")) == ["earlier_adapter_model_1", "earlier_model_1"]
    with pytest.raises(ZeroExtError, match="names no base"):
        hf.save_pretrained(start(with_lora(build()), **layout), base)


def check_own_saves(folder, make):
    import peft

    target = folder / "own"
    engine = start(model := make(), zero=3, stages=2)
    calls = [
        model.state_dict,
        lambda: torch.save(model, io.BytesIO()),
        engine.state_dict,
        engine.module.state_dict,
        lambda: model.save_pretrained(target),
        lambda: model.save_pretrained(target, state_dict=engine.module.state_dict(keep_vars=True)),
        lambda: model.base_model.save_pretrained(target),
    ]
    if make is not build:
        calls += [model.merge_and_unload, lambda: peft.get_peft_model_state_dict(model)]
    for call in calls:
        with pytest.raises(ZeroExtError, match="zero_ext.hf.save_pretrained"):
            call()
    assert not target.exists()
    gathered, own = engine._zero3_consolidated_16bit_state_dict(), folder / f"gathered {type(model).__name__}"
    model.save_pretrained(own, is_main_process=dist.get_rank() == 0, state_dict=gathered)
    expected = in_files(stored(own / "stock", make()))
    torch.testing.assert_close(in_files(own), expected)


def check_rank_0_alone(folder):
    whole, split = start(build(), zero=2), start(build(), stages=2)
    zero_ext.comm.set_slow_rank_warning(0.8)
    with mock.patch("zero_ext.comm.attendance._PATIENCE_SECONDS", 0.25), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*has waited")
        if dist.get_rank() == 0:
            hf.save_pretrained(whole, folder / "alone")
            with pytest.raises(ZeroExtError, match="Every rank must call zero_ext.hf.save_pretrained, but rank 1"):
                hf.save_pretrained(split, folder / "refused")
        dist.barrier()
    zero_ext.comm.set_slow_rank_warning(None)
    assert_loads_as(folder / "alone", build())
    assert not (folder / "refused").exists()
    hf.save_pretrained(split, folder / "by_all", is_main_process=True)
    assert_loads_as(folder / "by_all", build())


def check_zero_engines(tmp_path):
    check_models(tmp_path / "zero1", zero=1)
    for check in (check_models, check_adapters, check_memory, check_failure):
        check(tmp_path, zero=3)
    with pytest.raises(ZeroExtError, match="a Linear is neither"):
        hf.save_pretrained(start(torch.nn.Linear(2, 2)), tmp_path)


def check_pipelines(tmp_path):
    for check in (check_models, check_adapters, check_memory, check_failure):
        check(tmp_path, stages=2)
    start(model := build(), stages=2)
    with pytest.raises(ZeroExtError, match="Give the engine"):
        hf.save_pretrained(model, tmp_path)
    with pytest.raises(ZeroExtError, match="cannot be saved on this rank"):
        torch.save(model.state_dict(keep_vars=True), io.BytesIO())


def check_the_manuals_snippets(tmp_path):
    os.chdir(tmp_path)
    stored("base", build(tie_word_embeddings=True))
    adapted = with_lora(build(tie_word_embeddings=True), use_dora=True, init_lora_weights=False)
    stored("adapter", adapted)
    sent = {}
    names = {"name": "base", "adapter": "adapter", "send_to_server": sent.__setitem__, "zero_ext": zero_ext}
    load_and_save, stream, merge = snippets("docs/saving.md", "python")
    exec(merge, merging := dict(names))
    assert all(param.numel() == 0 for name, param in merging["model"].named_parameters() if "base_layer" in name)
    merging.clear()
    gc.collect()
    assert_loads_as("out/merged", adapted.merge_and_unload())
    exec(load_and_save + stream, names)
    torch.testing.assert_close(sent, in_files(tmp_path / "base"), check_device=False)
    assert_loads_as("out/model", build(tie_word_embeddings=True))


@on_ranks(2, stand_in=True)
def test_the_manual_on_the_stand_in_accelerator(tmp_path):
    check_the_manuals_snippets(tmp_path)


@pytest.mark.slow
@on_ranks(2, timeout=240)
def test_zero_engines_pipelines_and_the_manual(tmp_path):
    for check in (check_zero_engines, check_the_manuals_snippets, check_pipelines):
        (tmp_path / check.__name__).mkdir(exist_ok=True)
        check(tmp_path / check.__name__)


@pytest.mark.slow
@on_ranks(2, timeout=240)
def test_prompts_shared_folders_own_saves_and_one_rank_alone(tmp_path):
    check_prompts(tmp_path / "sharded", zero=3)
    recomputed = {"gradient_accumulation_steps": 4, "pipeline": {"activation_checkpoint_interval": 1}}
    check_prompts(tmp_path / "split", zero=2, stages=2, schedule="zbv", **recomputed)
    if not importlib.metadata.version("peft").startswith("0.18."):  # with which Transformers loads no adapter's folder
        check_one_folder_for_adapter_and_model(tmp_path, stages=2)
    check_own_saves(tmp_path, build)
    check_own_saves(tmp_path, lambda: with_lora(build(), modules_to_save=["lm_head"]))
    check_rank_0_alone(tmp_path)
