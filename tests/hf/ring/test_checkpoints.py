"""Whatever a ring saves is the whole model, and its checkpoints resume in any layout."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers

import zero_ext
from tests.harness import on_ranks
from tests.hf import test_trainer
from tests.hf.pretrained import build, in_files, stored, with_lora
from tests.hf.ring.support import ACCUMULATION, config_for, own_batches, ring
from tests.hf.split.support import case, zero
from tests.hf.split.tiny_models import micro_batches, tiny
from zero_ext import hf
from zero_ext.checkpoint.export import export

BF16 = {"bf16": {"enabled": True}}
OFFLOAD = {"zero_force_ds_cpu_optimizer": False, **zero(2)}
OFFLOAD["zero_optimization"]["offload_optimizer"] = {"device": "cpu"}


def tied():
    """It also has a frozen outer weight, and a buffer within a layer and outside."""
    model = tiny("llama", tie_word_embeddings=True)
    model.model.norm.weight.requires_grad_(False)
    for module in (model.model, model.model.layers[1]):
        module.register_buffer("count", torch.ones(3))
    return model


def adapted():
    return with_lora(tiny("llama"), modules_to_save=["lm_head"])


def scrambled(make):
    for tensor in (model := make()).state_dict().values():
        tensor.mul_(0.5)
    return model


def adam(model):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [{"params": trained[::2], "weight_decay": 0.5}, {"params": trained[1::2], "lr": 0.02}]
    return torch.optim.AdamW(groups, lr=0.01, eps=1e-3)


def engine_of(model, config=None, **pipeline):
    """``stages=None`` is plain ZeRO."""
    config = config_for(config, **pipeline)
    if pipeline.get("stages", 2) is None:
        config["zero_ext"] = {}
    elif pipeline.get("schedule"):
        config["gradient_accumulation_steps"] *= 2
    return zero_ext.initialize(model=model, optimizer=adam(model), config=config)[0]


def rows(count, seed):
    """Each has as many targets, so a pipeline's mean over tokens is the others' mean over micro-batches."""
    return [dict.fromkeys(["input_ids", "labels"], b["input_ids"][:, :3]) for b in micro_batches(count, seed)]


def train(engine, step):
    if getattr(engine, "schedule_name", "ring") == "ring":
        for batch in own_batches(step, rows):
            engine.backward(engine(**batch).loss)
            engine.step()
    else:
        batches = rows(ACCUMULATION * dist.get_world_size(), step)
        engine.train_batch(iter(batches[engine.grid.data_parallel_id :: engine.dp_world_size]))


def whole(engine):
    return {name: tensor.cpu().clone() for name, tensor in hf.iter_weights(engine, "200KB", merge_adapters=True)}


def assert_resumes_along(folder, make, layouts, tolerance=2e-5):
    """Each layout resumes from the one before, and must take the step that the one before takes."""
    folder, engine = folder / str(len(list(folder.iterdir()))), layouts[0](make())
    train(engine, 0)
    for step, layout in enumerate(layouts[1:], 1):
        with case(f"{layouts[step - 1].keywords} to {layout.keywords}"):
            engine.save_checkpoint(folder, client_state={"step": step})
            resumed = layout(scrambled(make))
            assert resumed.load_checkpoint(folder)[1]["step"] == resumed.global_steps == step
            torch.testing.assert_close(whole(resumed), before := whole(engine), rtol=0, atol=0)
            train(engine, step)
            train(resumed, step)
            after = whole(engine)
            torch.testing.assert_close(whole(resumed), after, rtol=0, atol=tolerance * (layout != layouts[step - 1]))
            assert max((after[name] - before[name]).abs().max() for name in after) > 2 * tolerance
            engine = resumed


def layout(**options):
    return partial(engine_of, **options)


@pytest.mark.slow
@on_ranks(2, timeout=240)
def test_a_ring_resumes_as_itself_as_zero_and_as_a_pipeline(tmp_path):
    plain = layout(move="activations")
    offload = layout(config=OFFLOAD, move="weights")
    half = layout(config=zero(1, **BF16), move="activations")
    one_f_one_b, chunks = layout(schedule="1f1b"), layout(partition=[3, 1])
    stock = [layout(config=zero(stage), stages=None) for stage in range(3)]
    assert_resumes_along(tmp_path, tied, [plain, plain, stock[0], chunks, one_f_one_b, offload, stock[2]])
    assert_resumes_along(tmp_path, adapted, [stock[1], offload, offload])
    path = [half, half, layout(config=zero(3, **BF16), stages=None), layout(config=BF16), half]
    assert_resumes_along(tmp_path, tied, path, tolerance=5e-3)


@pytest.mark.slow
@on_ranks(4, timeout=240)
def test_replicas_resume_under_another_zero_stage_and_ring_size(tmp_path):
    sharded = layout(config=zero(3), move="weights")
    assert_resumes_along(tmp_path, tied, [sharded, sharded, layout(stages=4), layout(config=zero(2)), sharded])


@on_ranks(4, timeout=240)
def test_every_way_of_saving_gives_the_whole_model(tmp_path):
    for name, config in {"fp32": zero(0), "bf16": zero(3, **BF16)}.items():
        config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
        engine, folder = ring(model := tied(), config, adam), tmp_path / name
        train(engine, 0)
        with zero_ext.GatheredParameters(model):
            expected = {key: value.cpu().clone() for key, value in model.state_dict().items()}
        assert expected.keys() == tied().state_dict().keys()
        engine.save_16bit_model(folder)
        engine.save_checkpoint(folder)
        hf.save_pretrained(engine, folder / "streamed")
        with pytest.raises(zero_ext.CheckpointError, match="your custom_load_fn"):
            engine.load_checkpoint(folder, custom_load_fn=print)
        (frozen := ring(scrambled(tied), config, optimizer=None)).load_checkpoint(folder)
        torch.testing.assert_close(whole(frozen), whole(engine), rtol=0, atol=0)
        if dist.get_rank() == 0:
            same = partial(torch.testing.assert_close, rtol=0, atol=0)
            same(dict(torch.load(folder / "pytorch_model.bin")), expected)
            export(str(folder), str(folder / "exported"))
            exported = in_files(folder / "exported")
            same({key: value.to(expected[key].dtype) for key, value in exported.items()}, expected)
            assert exported["lm_head.weight"].dtype == torch.float32
            same({"lm_head.weight": expected["lm_head.weight"], **in_files(folder / "streamed")}, expected)
            assert not any(b"zero_ext." in file.read_bytes() for file in folder.glob("global_step1/*.pt"))


@pytest.mark.slow
@on_ranks(2, timeout=240)
def test_trainers_save_and_resume_with_their_scheduler_and_dropout(tmp_path):
    def run(name, model, kind=transformers.Trainer, resumes=None, stages=2, **changes):
        pipeline = {"schedule": "ring", "move": "activations"}  # "auto" may round a resumed run differently
        options = {"pipeline": pipeline, "save_strategy": "steps", "save_steps": 3, **changes}
        options["config"] = {"zero_ext": {}}
        trainer = test_trainer.trainer_of(tmp_path / name, stages, model, kind=kind, **options)
        trainer.train(resumes and str(tmp_path / resumes / "checkpoint-3"))
        trainer.save_model(str(tmp_path / name / "final"))
        dist.barrier()
        return in_files(tmp_path / name / "final")

    def lora():
        return with_lora(load(tmp_path / "untied"), modules_to_save=["lm_head"])

    load = transformers.AutoModelForCausalLM.from_pretrained
    stored(tmp_path / "untied", build())
    dropping = partial(load, stored(tmp_path / "tied", build(tie_word_embeddings=True, attention_dropout=0.3)))
    for name, model, stages in (("full", dropping, (1, 3)), ("lora", lora, (3, 2))):
        with case(name):
            expected = run(f"{name} zero", model, stages=None)
            expected.pop("lm_head.weight", None)  # below ZeRO-3, the stock Trainer writes a tied weight twice
            close = partial(torch.testing.assert_close, expected=expected, rtol=0, atol=2e-4)
            close(first := run(name, model, zero=stages[0]))
            export(str(tmp_path / name), str(exported := tmp_path / f"{name} exported on {dist.get_rank()}"))
            torch.testing.assert_close({key: in_files(exported)[key] for key in first}, first, rtol=0, atol=0)
            torch.testing.assert_close(run(f"{name} 2", model, resumes=name, zero=stages[0]), first, rtol=0, atol=0)
            close(run(f"{name} ours", model, hf.Trainer, resumes=f"{name} zero", zero=stages[1]))
            back = run(f"{name} back", model, resumes=name, stages=None)
            close({key: back[key] for key in expected})
