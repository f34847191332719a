"""PEFT methods that reach past a layer's arguments: to its weights from the loss, or to its parts by hooks."""

from functools import partial

import pytest
import torch

from tests.harness import on_ranks
from tests.hf.pretrained import with_lora
from tests.hf.ring.support import assert_trains_alike, own_batches, ring
from tests.hf.ring.test_training import checkpointed, llama
from tests.hf.split import support as other_schedules
from tests.hf.split.support import case
from tests.hf.split.tiny_models import micro_batches

peft = pytest.importorskip("peft")
INVOCATION = 7


def adapted(config):
    model = llama()
    torch.manual_seed(1)
    return peft.get_peft_model(model, config(task_type="CAUSAL_LM"))


def activated_lora():
    return with_lora(llama(), task_type="CAUSAL_LM", alora_invocation_tokens=[INVOCATION], init_lora_weights=False)


def with_invocations(count, seed):
    for number, batch in enumerate(batches := micro_batches(count, seed)):
        batch["input_ids"][:, 1 + number % 2] = INVOCATION
    return batches


@on_ranks(2, timeout=240)
def test_methods_that_are_not_plain_lora_train_alike():
    targets = {"target_modules": ["q_proj", "down_proj"]}
    methods = {
        "AdaLoRA, whose loss reads every adapter": partial(peft.AdaLoraConfig, total_step=10, **targets),
        "VB-LoRA, whose layers share a weight": partial(peft.VBLoRAConfig, vector_length=8, **targets),
        "a prefix, which is trained through the cache": partial(peft.PrefixTuningConfig, num_virtual_tokens=3),
    }
    for name, config in methods.items():
        with case(name):
            assert_trains_alike(partial(adapted, config))


@on_ranks(2)
def test_hooks_that_carry_a_batchs_values_run_on_its_caller():
    assert_trains_alike(activated_lora, data=with_invocations)
    models = [with_lora(llama(), init_lora_weights=False).eval() for _ in range(2)]
    ring(models[0])
    names = ["default", "__base__"][:: 1 - 2 * torch.distributed.get_rank()]
    for options in ({}, {"adapter_names": names}, {}):
        torch.testing.assert_close(*(model(**own_batches()[0], **options).loss for model in models))


@on_ranks(2)
def test_a_recomputed_layer_has_the_hooks_of_its_call():
    def steered(model, batch):
        mlp = getattr(model, "module", model).model.layers[1].mlp
        with mlp.up_proj.register_forward_hook(lambda module, args, output: output + 1):
            return model(**batch).loss

    makers = iter([partial(checkpointed, llama), llama])  # torch's own checkpoint would lose the hook
    assert_trains_alike(lambda: next(makers)(), loss_of=steered)
    recomputing = {"pipeline": {"activation_checkpoint_interval": 1}}
    other_schedules.assert_trains_alike(activated_lora, recomputing, with_invocations)
