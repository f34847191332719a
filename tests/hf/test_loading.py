"""``hf.from_pretrained`` against Transformers' own."""

import copy
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.harness import allocations
from tests.hf.pretrained import build, stored, with_lora
from zero_ext import ConfigError, ZeroExtError, hf

pytestmark = pytest.mark.hf_releases


def stock(folder, **options):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def read(model, wanted=lambda name: True):
    from zero_ext.hf.loading import materialize

    materialize(model, [name for name, _ in model.named_parameters() if wanted(name)], "cpu")
    return model


def in_memory(model):
    from zero_ext.hf.deferred import Deferred

    params = model.named_parameters()
    return {name for name, param in params if not isinstance(param, Deferred) or param.held.kept is not None}


def assert_same(model, expected):
    torch.testing.assert_close(dict(model.named_parameters()), dict(expected.named_parameters()), rtol=0, atol=0)
    torch.testing.assert_close(dict(model.named_buffers()), dict(expected.named_buffers()), rtol=0, atol=0)


def rewrite(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("kind", "changes", "options"),
    [("llama", {"tie_word_embeddings": True}, {"dtype": torch.bfloat16}), ("mixtral", {}, {}), ("gpt_neox", {}, {})],
)
def test_the_weights_are_read_in_place_and_only_when_asked_for(tmp_path, kind, changes, options):
    stored(tmp_path, build(kind, **changes), max_shard_size="40KB")
    model = hf.from_pretrained(tmp_path, **options)
    params = list(model.parameters())
    assert not in_memory(model)
    peak = allocations(lambda: read(model, lambda name: ".2." in name or ".3." in name)).peak
    wanted = {name: param for name, param in model.named_parameters() if ".2." in name or ".3." in name}
    assert in_memory(model) == wanted.keys()
    assert peak < 1.5 * sum(param.nbytes for param in wanted.values())
    assert_same(read(model), stock(tmp_path, **options))
    assert all(before is after for before, after in zip(params, model.parameters(), strict=True))


@pytest.mark.parametrize("offset", [0, 1])
def test_a_head_that_is_stored_too_is_tied_if_it_is_equal(tmp_path, offset):
    stored(tmp_path, build(tie_word_embeddings=True))
    rewrite(tmp_path, lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"] + offset}))
    model = read(hf.from_pretrained(tmp_path))
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (offset == 0)
    assert_same(model, stock(tmp_path))


@pytest.mark.parametrize(
    "options",
    [{}, {"use_dora": True, "init_lora_weights": False}, {"modules_to_save": ["norm"]}, {"init_lora_weights": "pissa"}],
    ids=["lora", "dora", "modules_to_save", "pissa"],
)
def test_adapters_get_their_usual_initial_values(tmp_path, options):
    stored(tmp_path, build())
    model = with_lora(hf.from_pretrained(tmp_path), **options)
    weights = {name for name, _ in model.named_parameters() if "base_layer" in name}
    assert in_memory(model) & weights == (weights if options.get("init_lora_weights") == "pissa" else set())
    assert_same(read(copy.deepcopy(model)), with_lora(stock(tmp_path), **options))


def test_a_saved_adapter_and_new_tokens(tmp_path):
    import peft

    base = stored(tmp_path / "base", build())
    trained = with_lora(stock(base), init_lora_weights=False, modules_to_save=["lm_head"])
    trained.base_model.model.lm_head.weight.data.add_(1)
    adapter = stored(tmp_path / "adapter", trained)
    assert_same(read(peft.PeftModel.from_pretrained(hf.from_pretrained(base), adapter)), trained)
    with pytest.raises(ZeroExtError, match="this is an adapter"):
        hf.from_pretrained(adapter)

    models = hf.from_pretrained(base), stock(base)
    for model in models:
        torch.manual_seed(0)
        model.resize_token_embeddings(100)
    assert_same(read(models[0]), models[1])


def test_a_file_that_is_replaced_is_still_read_and_one_that_is_written_to_is_refused(tmp_path):
    file, expected = stored(tmp_path, build()) / "model.safetensors", build()
    early = hf.from_pretrained(tmp_path)
    file.unlink()
    stored(tmp_path, build(initializer_range=1.0))
    late = hf.from_pretrained(tmp_path)
    with file.open("r+b") as opened:
        opened.seek(-4, 2)
        opened.write(bytes(4))
    assert_same(read(early), expected)
    with pytest.raises(ZeroExtError, match="model.safetensors has been written to"):
        read(late)


def test_the_class_follows_from_the_config(tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text, vision = transformers.LlamaConfig(vocab_size=8, **sizes), transformers.CLIPVisionConfig(**sizes)
    llava = transformers.LlavaForConditionalGeneration(transformers.LlavaConfig(text_config=text, vision_config=vision))
    for options in ({}, {"config": llava.config}):
        model = hf.from_pretrained(stored(tmp_path / "llava", llava), **options)
        assert type(model) is type(llava)
        assert_same(read(model), llava)
    with pytest.raises(ValueError, match="AutoModelForCausalLM"):
        hf.from_pretrained(stored(tmp_path / "vision", transformers.CLIPVisionModel(vision)))


def test_bad_input_is_named(tmp_path, monkeypatch):
    folder = stored(tmp_path / "dense", build())
    with pytest.raises(ConfigError, match="takes no device_map"):
        hf.from_pretrained(folder, device_map="auto")
    model = hf.from_pretrained(folder)
    with pytest.raises(RuntimeError, match="incompatible tensor type"):  # torch gives the weight no say in this
        torch.ones(1).data = model.lm_head.weight
    with pytest.raises(ZeroExtError, match="lacks weights .*lm_head.weight"):
        hf.from_pretrained(folder, vocab_size=7, ignore_mismatched_sizes=True)
    model.lm_head = torch.nn.Linear(3, 3, device="meta")
    with pytest.raises(ZeroExtError, match="lm_head.weight is on the meta device, and no file holds it"):
        read(model)

    rewrite(folder, lambda tensors: tensors.pop("model.layers.1.mlp.up_proj.weight"))
    with pytest.raises(ZeroExtError, match="lacks weights .*model.layers.1.mlp.up_proj.weight"):
        hf.from_pretrained(folder)
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-5])
    with pytest.raises(ZeroExtError, match="model.safetensors .* cut short"):
        hf.from_pretrained(folder)

    folder = stored(tmp_path / "experts", build("mixtral"))
    rewrite(folder, lambda tensors: tensors.pop("model.layers.0.block_sparse_moe.experts.3.w1.weight"))
    with pytest.raises(ZeroExtError, match="do not make model.layers.0.mlp.experts.gate_up_proj"):
        hf.from_pretrained(folder)

    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r"needs transformers.*\.\[hf\]"):
        hf.from_pretrained(folder)
