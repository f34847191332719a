"""Real Transformers and PEFT on tiny models."""

import copy
import os

import deepspeed
import torch
import torch.distributed as dist

import zero_ext
from tests.gather.support import assert_stored, config, in_shards, no_warning, resident
from tests.harness import device, on_ranks, run_ranks
from zero_ext import GatheredParameters


def tiny_llama(folder, tied):
    """The plain model, which rank 0 also saves."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 45, "num_hidden_layers": 4, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=51, tie_word_embeddings=tied, initializer_range=0.3, **sizes))
    save(model, folder)
    return model.to(device()).eval()


def save(model, folder):
    model.save_pretrained(folder)
    dist.barrier()


def with_adapter(model, use_dora):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    settings = LoraConfig(r=3, target_modules=["q_proj", "up_proj"], init_lora_weights=False, use_dora=use_dora)
    return get_peft_model(model, settings).eval()


def prompt():
    return torch.tensor([[3, 14, 15, 9]], device=device())


def generated(model):
    return model.generate(input_ids=prompt(), max_new_tokens=6, do_sample=False).tolist()


@on_ranks(2)
def test_transformers_and_peft_use_it_through_the_config(tmp_path):
    from transformers import AutoModelForCausalLM
    from transformers.integrations.deepspeed import HfDeepSpeedConfig

    references = {tied: tiny_llama(tmp_path / str(tied), tied) for tied in (True, False)}
    zero_ext.install()
    notice = HfDeepSpeedConfig(config(zero_ext={}))

    def load(tied):
        model = AutoModelForCausalLM.from_pretrained(tmp_path / str(tied))
        assert not resident(model)
        assert_stored(model, references[tied])
        return model

    with no_warning():
        for tied, reference in references.items():
            check_resizing(load(tied), reference)
        check_generate(load(True), references[True])
        check_dora_inside_a_gather(load(False), references[False])
        check_initialisation_by_rank_0_alone()
    del notice  # Transformers holds it weakly


def check_initialisation_by_rank_0_alone():
    """HuBERT gathers each convolution again, inside a gather whose body only rank 0 runs."""
    from transformers import AutoModel, HubertConfig

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = AutoModel.from_config(HubertConfig(conv_dim=(8,) * 7, conv_pos_batch_norm=True, **sizes))
    # Its Kaiming initialiser gives 0.29, and the layer's own 0.12.
    assert in_shards(model.feature_extractor.conv_layers[1].conv.weight).std() > 0.2


def check_resizing(model, reference):
    torch.manual_seed(dist.get_rank())
    model.resize_token_embeddings(60)
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        new, old = getattr(model, layer)().weight, getattr(reference, layer)().weight
        with GatheredParameters(new):
            assert new.shape == (60, 32)
            assert torch.equal(new[:51], old)


def check_generate(model, reference):
    engine = deepspeed.initialize(model=model, config=config())[0]
    with GatheredParameters(engine):
        assert generated(model) == generated(reference)
        assert len(resident(model)) == len(list(model.parameters()))
    assert not resident(model)
    assert generated(model) == generated(reference)


def check_dora_inside_a_gather(model, reference):
    with GatheredParameters(model):
        adapted = with_adapter(model, use_dora=True)  # gathers each base layer again, for writing
    expected = with_adapter(copy.deepcopy(reference), use_dora=True)
    engine = deepspeed.initialize(model=adapted, config=config())[0]
    with GatheredParameters(engine, undeclared_writes="ignore"), torch.no_grad():
        torch.testing.assert_close(adapted(prompt()).logits, expected(prompt()).logits)
        adapted.merge_adapter()
        assert generated(adapted) == generated(expected)
        adapted.unmerge_adapter()
    assert_stored(adapted, expected)


def grpo_gradient_norms(tmp_path, gathers):
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    from accelerate import PartialState
    from datasets import Dataset
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast
    from trl import GRPOConfig, GRPOTrainer

    zero_ext.install()
    PartialState(backend="gloo")  # on CPU, Accelerate would pick no backend
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(51)}, "w3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")
    untied = tiny_llama(tmp_path / "base", tied=False)

    zero = {"stage": 3, "reduce_bucket_size": 1e5, "stage3_param_persistence_threshold": 40}
    arguments = GRPOConfig(
        output_dir=str(tmp_path),
        deepspeed={"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero},
        ds3_gather_for_generation=gathers,
        accelerator_config={"use_configured_state": True},
        max_steps=3,
        learning_rate=0.01,
        per_device_train_batch_size=2,
        num_generations=2,
        max_completion_length=3,
        logging_steps=1,
        bf16=False,
        dataloader_pin_memory=False,
        disable_tqdm=True,
        report_to="none",
        save_strategy="no",
    )
    trainer = GRPOTrainer(
        model=untied,
        args=arguments,
        processing_class=tokenizer,
        reward_funcs=lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids],
        train_dataset=Dataset.from_dict({"prompt": ["w5 w6", "w7 w8"] * 4}),
    )
    trainer.train()
    return [log["grad_norm"] for log in trainer.state.log_history if "grad_norm" in log]


def test_grpo_trains_an_untied_model_the_same_whether_or_not_generation_gathers(tmp_path):
    expected, norms = (run_ranks(2, grpo_gradient_norms, tmp_path, gathers)[0] for gathers in (True, False))
    assert len(expected) == 3 and min(expected) > 0
    torch.testing.assert_close(norms, expected, rtol=1e-4, atol=0)
