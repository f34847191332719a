"""Low-rank products against PEFT's own ``target_parameters``."""

from contextlib import contextmanager
from unittest import mock

import peft
import pytest
import torch
from peft.tuners.lora.layer import ParamWrapper

from tests.harness import allocations
from tests.hf.experts.support import (
    KINDS,
    STACKS,
    assert_same_pass,
    build,
    lora_config,
    loss_and_gradients,
    seeded,
    with_lora,
)
from tests.hf.split.tiny_models import micro_batches
from zero_ext.hf import experts
from zero_ext.patching import Patches

pytestmark = pytest.mark.hf_releases
(BATCH,) = micro_batches(1)


def adapted(model, patches=None):
    experts.adapt(model, Patches() if patches is None else patches)
    return model


@contextmanager
def merges_of(model):
    """The names of the weights for which PEFT builds ``W + BA`` within the block."""
    own, names, stock = set(model.modules()), set(), ParamWrapper._activate_lora

    def spy(wrapper, adapters):
        names.update([wrapper.parameter_name] if wrapper in own else [])
        return stock(wrapper, adapters)

    with mock.patch.object(ParamWrapper, "_activate_lora", spy):
        yield names


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({}, {}),
        ({"experts": 64}, {"r": 8, "use_rslora": True}),  # some experts get no token
        ({"inner": 64}, {"target_parameters": STACKS[1:]}),  # a square stack would hide a transposition
        ({"width": 30, "inner": 7}, {}),  # too ragged for the grouped kernel
    ],
)
def test_losses_and_gradients_are_pefts(kind, sizes, options):
    model, reference = (with_lora(build(kind, **sizes), **options) for _ in range(2))
    reference.set_experts_implementation("eager")
    with merges_of(model) as merged:
        assert_same_pass(adapted(model), reference, BATCH)
    assert not merged


def test_recomputation_and_experts_that_also_train():
    model, reference = adapted(with_lora(build("qwen3_moe"))), with_lora(build("qwen3_moe"))
    for each in (model, reference):
        each.requires_grad_()
    for reentrant in (False, True):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert_same_pass(model, reference, BATCH)


@pytest.mark.parametrize("kind", KINDS)
def test_several_adapters_and_those_that_are_off_or_merged(kind):
    model, reference = both = adapted(with_lora(build(kind))), with_lora(build(kind))

    def assert_same_logits():
        logits = [each(BATCH["input_ids"]).logits for each in both]
        torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-5)
        return logits[0]

    with_adapter = assert_same_logits()
    with model.disable_adapter(), reference.disable_adapter():
        assert not torch.allclose(assert_same_logits(), with_adapter, atol=1e-2)
    for each in both:
        each.merge_adapter()
    torch.testing.assert_close(assert_same_logits(), with_adapter, rtol=1e-4, atol=1e-4)
    for each in both:
        each.unmerge_adapter()
    if peft.__version__.startswith("0.18"):  # it takes one adapter with target_parameters
        return
    for each in both:
        each.add_adapter("second", lora_config(r=5, lora_alpha=3))
        seeded(each)
    for active in (["second"], ["default", "second"]):
        for each in both:
            each.base_model.set_adapter(active)
        with merges_of(model) as merged:
            assert_same_pass(model, reference, BATCH)
        assert not merged


def test_pefts_own_path_runs_for_what_is_no_stack_and_for_another_kernel():
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, grouped_mm_experts_forward

    targets = [*STACKS, "experts.down_proj_bias", "router.weight"]
    model, reference = (with_lora(build("gpt_oss"), target_parameters=targets) for _ in range(2))
    patches = Patches()
    with merges_of(model) as merged:
        assert_same_pass(adapted(model, patches), reference, BATCH)
    assert merged == {"down_proj_bias", "weight"}

    doubled = {"doubled": lambda *arguments: 2 * grouped_mm_experts_forward(*arguments)}
    with mock.patch.dict(ALL_EXPERTS_FUNCTIONS._global_mapping, doubled):
        for each in (model, reference):
            each.config._experts_implementation = "doubled"
        assert_same_pass(model, reference, BATCH)
    patches.undo()
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_pass_copies_no_stack_and_changes_no_module():
    model = with_lora(build("qwen3_moe", experts=64, width=128, inner=128), r=2)
    stack = 64 * 256 * 128 * 4
    assert allocations(lambda: loss_and_gradients(model, BATCH)).peak > 2 * stack
    adapted(model)
    with mock.patch.object(torch.nn.Module, "__setattr__", side_effect=AssertionError("an attribute was written")):
        assert allocations(lambda: loss_and_gradients(model, BATCH)).peak < 0.25 * stack


def test_a_model_without_experts_is_left_alone():
    patches = Patches()
    adapted(with_lora(build("qwen3_moe"), target_parameters=None), patches)
    adapted(torch.nn.Linear(2, 2), patches)
    assert not patches
