"""Tiny pretrained models in folders, for the tests of loading, saving and the Trainers."""

import os

import torch
import torch.distributed as dist

VOCABULARY = 96
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1")


def build(kind="llama", **changes):
    """The same weights on every call."""
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "num_attention_heads": 4}
    sizes |= {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1}
    if kind in ("llama", "mixtral"):
        sizes["num_key_value_heads"] = 2
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes | changes))


def stored(folder, model, **options):
    model.save_pretrained(folder, **options)
    if dist.is_initialized():
        dist.barrier()
    return folder


def with_lora(model, **options):
    import peft

    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", **options}))


def assert_loads_as(folder, expected, **tolerances):
    import transformers

    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), **tolerances)
    return loaded


def in_files(folder):
    from safetensors.torch import load_file

    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def examples(count):
    generator = torch.Generator().manual_seed(count)
    for _ in range(count):
        ids = torch.randint(3, VOCABULARY, (int(torch.randint(6, 14, (), generator=generator)),), generator=generator)
        prompt = int(torch.randint(1, 5, (), generator=generator))
        yield {"input_ids": ids.tolist(), "labels": [-100] * prompt + ids[prompt:].tolist()}


def padded(rows):
    def pad(key, value):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row[key]) for row in rows], True, value)

    batch = {"input_ids": pad("input_ids", 0), "attention_mask": (pad("input_ids", 0) != 0).long()}
    return batch | ({"labels": pad("labels", -100)} if "labels" in rows[0] else {})


def tokenizer():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", bos_token="w1", eos_token="w2")
