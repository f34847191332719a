"""Whatever a script does to a model from ``hf.from_pretrained`` acts as on a loaded one."""

import copy
import io
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

from tests.harness import device, on_ranks
from tests.hf.pretrained import assert_loads_as, build, stored, with_lora
from tests.hf.split.support import assert_trains_alike, case, split, zero
from tests.hf.split.tiny_models import WORDS
from tests.hf.test_loading import assert_same, in_memory, read, stock
from zero_ext import hf

pytestmark = pytest.mark.hf_releases

IDS = torch.arange(3, 19).view(2, 8)


def down(model, layer=3):
    return model.model.layers[layer].mlp.down_proj


def writes(model):
    down(model, 0).weight.data[2:4].zero_()
    down(model, 1).weight.detach().numpy()[0] = 7
    down(model, 2).weight.data = down(model, 0).weight.detach().clone() + 1
    model.state_dict()["model.norm.weight"].mul_(2)
    held = model.model.embed_tokens.weight.data
    held.add_(model.model.embed_tokens.weight.detach().sum())
    nn.init.normal_(down(model).weight)
    nn.init.trunc_normal_(model.model.layers[0].mlp.up_proj.weight)  # these two pass over a meta tensor
    nn.init.orthogonal_(model.model.layers[1].mlp.up_proj.weight)
    with torch.no_grad():
        model.lm_head.weight[[1, 2]] = model.lm_head.weight.new_tensor(0.5)
        torch.add(down(model, 0).weight, 1, out=down(model, 0).weight)


def new_parameters(model):
    model.lm_head.weight = nn.Parameter(0.5 * model.lm_head.weight)
    down(model, 0).weight, down(model, 1).weight = down(model, 1).weight, down(model, 0).weight
    down(model, 2).weight = nn.Parameter(down(model, 0).weight.detach().clone())
    fresh = nn.Linear(48, 32, bias=False)
    fresh.weight.data = down(model).weight.data
    model.model.layers[3].mlp.down_proj = fresh


def shared_memory(model):
    down(model, 0).weight = nn.Parameter(down(model, 1).weight)
    down(model, 2).weight.data = down(model, 1).weight
    down(model, 1).weight.data.add_(1)


def reshaped(model):
    nn.utils.parametrizations.orthogonal(down(model, 0))
    with torch.no_grad():
        down(model, 1).weight.t_().unsqueeze_(0)


def tied(model):
    model.lm_head.weight = model.model.embed_tokens.weight
    model.lm_head.weight.data.mul_(2)
    model.bfloat16().float()
    assert model.lm_head.weight is model.model.embed_tokens.weight


def loaded_state(model):
    state = build(initializer_range=0.3).state_dict()
    model.load_state_dict({name: state[name] for name in state if "q_proj" in name}, strict=False)
    model.load_state_dict({name: state[name] for name in state if "k_proj" in name}, strict=False, assign=True)
    return with_lora(model)


def copies(model):
    before, rounded = copy.deepcopy(model), down(model, 0).weight.half()
    down(model, 0).weight.data.zero_()
    after = copy.deepcopy(model)
    down(model, 0).weight.data.fill_(1)
    down(after, 1).weight, down(after, 2).weight.data = down(before, 0).weight, rounded.float()
    return after


def pickled(model):
    model.lm_head.weight.note = "kept"
    torch.save(model.state_dict(), file := io.BytesIO())
    model = pickle.loads(pickle.dumps(model))
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert model.lm_head.weight.note == "kept"
    return model


def run(model):
    with torch.inference_mode():
        ids = model.generate(IDS, max_new_tokens=4, do_sample=False, pad_token_id=0)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        with torch.autocast("cpu"):
            loss = model(ids.clone(), labels=ids.clone()).loss
        repr(model.lm_head.weight)
        loss.backward()
        optimizer.step()


def merged(model):
    return with_lora(model, init_lora_weights=False).merge_and_unload().requires_grad_()


def streamed(model, folder):
    hf.save_pretrained(with_lora(model, init_lora_weights=False), folder, merge_adapters=True)
    return stock(folder)


def hooked(model):
    model.model.embed_tokens.weight.register_hook(lambda gradient: gradient * (torch.arange(WORDS) % 2)[:, None])
    down(model).weight.register_hook(lambda gradient: -gradient)
    down(model).weight.data.mul_(2)


def edited(model, script):
    torch.manual_seed(2)
    result = script(model)
    return result if isinstance(result, nn.Module) else model


def adapted(config):
    import peft

    return lambda model: peft.get_peft_model(model, copy.deepcopy(config))


@pytest.mark.slow
def test_scripts_give_the_weights_of_a_loaded_model(tmp_path):
    import peft

    base, on_queries = stored(tmp_path / "base", build()), {"target_modules": ["q_proj"]}
    methods = [
        peft.LoraConfig(init_lora_weights="olora", trainable_token_indices=[5, 9], **on_queries),
        peft.LoraConfig(target_modules=["embed_tokens"], use_dora=True),
        peft.IA3Config(feedforward_modules=[], **on_queries),
        peft.VeraConfig(r=4, **on_queries),
        peft.LNTuningConfig(target_modules=["norm"]),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, prompt_tuning_init="SAMPLE_VOCAB"),
    ]
    scripts = [writes, new_parameters, shared_memory, reshaped, tied, loaded_state, copies, pickled, run, merged]
    scripts += [lambda model: model.half().to("cpu", torch.float64), lambda model: model.share_memory()]
    scripts += [lambda model: stock(stored(tmp_path / "again", model)), *map(adapted, methods)]
    scripts += [lambda model: streamed(model, tmp_path / "merged")]
    for number, script in enumerate(scripts):
        with case(f"{number}, {script.__name__}"):
            model, expected = edited(hf.from_pretrained(base), script), edited(stock(base), script)
            assert_same(read(model), expected)
            for param, other in zip(model.parameters(), expected.parameters(), strict=True):
                assert (type(param), param.requires_grad) == (nn.Parameter, other.requires_grad)
                torch.testing.assert_close(param.grad, other.grad, rtol=0, atol=0)


def test_lora_casts_and_copies_read_nothing(tmp_path):
    import peft

    from zero_ext.hf.stored import StoredFile

    base = stored(tmp_path / "base", build(tie_word_embeddings=True))
    with mock.patch.object(StoredFile, "read", side_effect=AssertionError("a weight was read")):
        model = with_lora(hf.from_pretrained(base).bfloat16(), init_lora_weights=False)
        model.enable_input_require_grads()
        stored(tmp_path / "adapter", copy.deepcopy(model).to("cpu").train())
        model = peft.PeftModel.from_pretrained(hf.from_pretrained(base), tmp_path / "adapter")
    assert all("lora_" in name for name in in_memory(model))


def test_a_streamed_save_keeps_nothing(tmp_path):
    model = hf.from_pretrained(stored(tmp_path, build()))
    hf.save_pretrained(model, tmp_path)
    assert not in_memory(model)
    assert_loads_as(tmp_path, build(), rtol=0, atol=0)


@pytest.mark.any_device
@on_ranks(2)
def test_a_moved_model_runs_there_and_a_rank_reads_only_its_stage(tmp_path):
    from zero_ext.hf.stored import StoredFile

    base, ids = stored(tmp_path, build()), IDS.to(device())
    models = [with_lora(load(base).to(device()), init_lora_weights=False) for load in (hf.from_pretrained, stock)]
    for model in models:
        model.get_input_embeddings().weight.requires_grad_()
        model(ids, labels=ids).loss.backward()
    gradients = [[param.grad.cpu() for param in model.parameters() if param.requires_grad] for model in models]
    torch.testing.assert_close(*gradients)

    with mock.patch.object(StoredFile, "read", autospec=True, side_effect=StoredFile.read) as reads:
        split(model := with_lora(hf.from_pretrained(base)))
    held = [name for name, param in model.named_parameters() if not param.is_meta and "lora_" not in name]
    assert reads.call_count == len(held) < len(build().state_dict())


@on_ranks(2)
def test_a_pipeline_trains_what_the_script_made(tmp_path):
    base = stored(tmp_path / "base", build(vocab_size=WORDS))
    for script, stage in ((hooked, 0), (hooked, 3), (merged, 1), (new_parameters, 0), (tied, 0)):
        with case(f"{script.__name__} under ZeRO-{stage}"):
            model, calls = edited(hf.from_pretrained(base), script), []
            for param in model.parameters():
                param.note = "kept"
                param.register_post_accumulate_grad_hook(calls.append)
            assert_trains_alike(lambda script=script: edited(stock(base), script), zero(stage), model=model)
            assert all(param.note == "kept" for param in model.parameters())
            assert set(calls) == {param for param in model.parameters() if not param.is_meta}


def test_is_meta_tells_a_script_which_weights_are_still_in_their_files(tmp_path):
    model = hf.from_pretrained(stored(tmp_path, build()))
    down(model).weight.data.mul_(2)
    assert [weight for weight in model.parameters() if not weight.is_meta] == [down(model).weight]
