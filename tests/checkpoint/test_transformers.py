"""A Transformers model resumes split or whole, under its own parameter names."""

import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import groups
from safetensors.torch import load_file

import zero_ext
from tests.harness import on_ranks
from tests.hf.pretrained import VOCABULARY, build, with_lora
from zero_ext.checkpoint.export import export

pytest.importorskip("transformers")
MICRO_BATCHES = 4


def batches(step):
    tokens = torch.randint(VOCABULARY, (MICRO_BATCHES, 2, 6), generator=torch.Generator().manual_seed(step))
    return [{"input_ids": ids, "labels": ids} for ids in tokens]


def adam(model):
    return torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01, eps=1e-3)


def start(model, zero=0, **pipeline):
    groups.mpu = None  # DeepSpeed keeps the last pipeline's grid for the whole process
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": zero, "reduce_bucket_size": 5000, "stage3_param_persistence_threshold": 32},
        "zero_ext": {"pipeline": pipeline},
    }
    return zero_ext.initialize(model=model, optimizer=adam(model), config=config)[0]


def step(engine):
    data = batches(engine.global_steps)
    if isinstance(engine, zero_ext.PipelineEngine):
        return engine.train_batch(iter(data))
    for batch in data:
        engine.backward(engine(**batch).loss)
        engine.step()


@pytest.mark.slow
@pytest.mark.parametrize("adapters", [False, True], ids=["full", "lora"])
@on_ranks(2)
def test_between_zero_and_pipelines(adapters):
    """With adapters the frozen weights are left out, and the load is not strict, as in the Trainer."""
    if adapters:
        pytest.importorskip("peft")

    def model():
        plain = build(tie_word_embeddings=True)
        return with_lora(plain) if adapters else plain

    route = [
        {"zero": 3},
        {"stages": 2, "partition": [1, 3]},
        {"stages": 2, "zero": 3, "schedule": "interleaved"},
        {"stages": 2, "zero": 3, "schedule": "interleaved"},
        {"zero": 2},
    ]
    optimizer = adam(unsplit := model())
    for number, layout in enumerate(route):
        engine = start(model(), **layout)
        if number:
            engine.load_checkpoint("saved", load_module_strict=not adapters)
        step(engine)
        engine.save_checkpoint("saved", exclude_frozen_parameters=adapters)
        (sum(unsplit(**batch).loss for batch in batches(number)) / MICRO_BATCHES).backward()
        optimizer.step()
        optimizer.zero_grad()
        export("saved", folder := f"export{dist.get_rank()}", overwrite=True)
        saved, expected = load_file(f"{folder}/model.safetensors"), dict(unsplit.state_dict())
        if adapters:
            expected = {name: value for name, value in expected.items() if "lora" in name}
            if layout == {"zero": 2}:  # DeepSpeed leaves out only the first name of a frozen, tied weight
                del saved["base_model.model.lm_head.weight"]
        torch.testing.assert_close(saved, expected, atol=2e-5, rtol=0)
        engine.destroy()


@on_ranks(2)
def test_placeholders_keep_a_schedulers_groups_in_each_engine_of_a_model():
    """Each engine trains one rank's layer alone, and a scheduler that was made first counts on an empty group."""
    split, unsplit = build(), build()

    def optimizer_for(model, number):
        model.requires_grad_(False).model.layers[number].requires_grad_()
        optimizer = torch.optim.SGD([{"params": []}, {"params": model.model.layers[number].parameters()}], lr=1.0)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda _: 0.0, lambda _: 0.5])

    config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": MICRO_BATCHES, "gradient_clipping": 0}
    config |= {"zero_allow_untested_optimizer": True, "zero_ext": {"pipeline": {"stages": 2}}}
    for number, zero in ((0, 1), (3, 0), (0, 2)):
        optimizer, scheduler = optimizer_for(split, number)
        sharding = {"zero_optimization": {"stage": zero, "reduce_bucket_size": 5000}}
        engine = zero_ext.initialize(model=split, optimizer=optimizer, config=config | sharding)[0]
        step(engine)
        scheduler.step()
        assert engine.get_lr() == [0.0, 0.5]
        optimizer = optimizer_for(unsplit, number)[0]
        (sum(unsplit(**batch).loss for batch in batches(0)) / MICRO_BATCHES).backward()
        optimizer.step()
        optimizer.zero_grad()
    held = {name: weight for name, weight in split.named_parameters() if not weight.is_meta}
    torch.testing.assert_close(held, {name: unsplit.get_parameter(name) for name in held}, atol=2e-5, rtol=0)
