"""Builds a tiny model of any causal architecture in Transformers, by shrinking its default config."""

import re

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as ARCHITECTURES

WORDS, WIDTH, HEADS = 101, 48, 3
HEAD = WIDTH // HEADS
MOST_PARAMETERS = 30_000_000
DEPTH = re.compile(r"(num_hidden|num|n|decoder|encoder)_layers?")
# The first pattern that matches a whole key gives its value.
SIZES = [
    (r"(decoder_)?vocab_size(_per_layer_input)?", WORDS),
    (r"(pad|bos|eos)_token_id", 0),
    (r"(hidden|embedding)_size|(emb|embedding|word_embed_proj)_dim|n_embd|d_model|dim|lru_width", WIDTH),
    (r".*intermediate_size(_mlp)?|.*ffn_(dim|hidden_size)|[nd]_inner|d_?ff", 40),
    (r"qk_(rope|nope)_head_dim|rotary_dim", HEAD // 2),
    (r"(|v_|global_|index_|linear_key_|linear_value_)head_dim|kv_channels|(q|kv)_lora_rank", HEAD),
    (r"hidden_size_per_layer_input|(ssm_)?state_size|mamba_d_state|(mamba_)?chunk_size", 4),
    (r"(n|num)_(attention_|key_value_|kv_)?heads?|(decoder_|encoder_)?attention_heads", HEADS),
    (r"linear_num_(key|value)_heads|(index|mamba)_n_heads", HEADS),
    (r"(num|num_local|n_routed|moe_num)_experts", 5),
    (r"num_experts_per_tok(en)?|moe_(top)?k", 2),
    (r"n_groups?|n_shared_experts|topk_group|mamba_n_groups|first_k_dense_replace|num_dense_layers", 1),
    (r"num_kv_shared_layers", 0),
    (r"sliding_window", 5),
    (r"mamba_d_head", 2 * HEAD),
    (r"mamba_d_ssm", 2 * WIDTH),
]
EXCEPTIONS = {
    "bamba": {"attn_layer_indices": [2]},
    "diffllama": {"num_attention_heads": 2, "num_key_value_heads": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "mamba2": {"head_dim": 2 * HEAD},
    "roc_bert": {"pronunciation_vocab_size": WORDS, "shape_vocab_size": WORDS},
    "xlnet": {"d_head": HEAD},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def shrunk(settings, depth):
    full_depth, result = settings.get("num_hidden_layers"), dict(settings)
    for key, value in settings.items():
        size = next((size for pattern, size in SIZES if re.fullmatch(pattern, key)), None)
        if DEPTH.fullmatch(key):
            result[key] = depth
        elif size is not None and type(value) in (int, type(None)):
            result[key] = size
        elif key == "per_layer_config":
            result[key] = {} if value else value
        elif key.endswith("_config") and isinstance(value, dict):
            result[key] = shrunk(value, depth)
        elif isinstance(value, list) and len(value) == full_depth:
            result[key] = [*value[: depth - 1], value[-1]]  # some models need a certain kind of layer last
        elif isinstance(value, float) and re.search("drop|jitter", key):
            result[key] = 0.0
    if "qk_rope_head_dim" in result:  # the config derives these
        result = {key: value for key, value in result.items() if key not in ("head_dim", "qk_head_dim")}
    return {**result, "is_decoder": True} if "is_decoder" in result else result


def tiny(architecture, depth=4, **overrides):
    """Its weights are the same in every call."""
    model_class = getattr(transformers, ARCHITECTURES[architecture])
    defaults = model_class.config_class().to_dict()
    del defaults["model_type"]
    config = model_class.config_class(**shrunk(defaults, depth) | EXCEPTIONS.get(architecture, {}) | overrides)
    with torch.device("meta"):
        assert model_class(config).num_parameters() < MOST_PARAMETERS, "the config did not shrink"
    torch.manual_seed(1)
    return model_class(config).to(torch.float32).train()


def micro_batches(count, seed=0, shortest=7):
    """Lengths, padding and the number of targets differ from one to the next."""
    generator = torch.Generator().manual_seed(seed)
    batches = []
    for number in range(count):
        ids = torch.randint(4, WORDS - 4, (2, shortest + (3 * number + seed) % 7), generator=generator)
        mask = torch.ones_like(ids)
        mask[0, -1 - number % 3 :] = 0
        labels = ids.masked_fill(mask == 0, -100)
        labels[:, : 1 + 2 * number % 5] = -100
        batches.append({"input_ids": ids, "attention_mask": mask, "labels": labels})
    return batches
