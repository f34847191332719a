"""``save_pretrained`` and ``iter_weights`` on real engines, against Transformers' and PEFT's own saving."""

import copy
import gc
import json
import os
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


def start(model, zero=0, stages=None, **config):
    config |= {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "Adam", "params": {"torch_adam": True}},
        "zero_optimization": {"stage": zero, "reduce_bucket_size": 5000, "stage3_param_persistence_threshold": 40},
        "zero_ext": {"timeout": 60, "pipeline": {"stages": stages}},
    }
    return zero_ext.initialize(model=model, config=config)[0]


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


def check_zero_engines(tmp_path):
    check_models(tmp_path / "zero1", zero=1)
    for check in (check_models, check_adapters, check_memory, check_failure):
        check(tmp_path, zero=3)
    with pytest.raises(ZeroExtError, match="a Linear is neither"):
        hf.save_pretrained(start(torch.nn.Linear(2, 2)), tmp_path)


def check_pipelines(tmp_path):
    for check in (check_models, check_adapters, check_memory, check_failure):
        check(tmp_path, stages=2)
    with pytest.raises(ZeroExtError, match="Give the engine"):
        hf.save_pretrained(start(build(), stages=2).module.model, tmp_path)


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
    torch.testing.assert_close(sent, in_files(tmp_path / "base"))
    assert_loads_as("out/model", build(tie_word_embeddings=True))


@on_ranks(2, timeout=240)
def test_zero_engines_pipelines_and_the_manual(tmp_path):
    for check in (check_zero_engines, check_the_manuals_snippets, check_pipelines):
        (tmp_path / check.__name__).mkdir(exist_ok=True)
        check(tmp_path / check.__name__)
