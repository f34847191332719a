"""Real architectures against the same models unsplit. ``python -m tests.hf.split.zoo`` runs all of them."""

from functools import partial

import pytest
import torch
import transformers

from tests.harness import ROOT, on_ranks
from tests.hf.split import zoo
from tests.hf.split.support import assert_trains_alike, case
from tests.hf.split.tiny_models import WIDTH, WORDS, micro_batches, tiny

ALTERNATING = ["sliding_attention", "full_attention"] * 2
VARIED = {
    "llama": {"tie_word_embeddings": True},
    "gpt2": {},
    "opt": {},
    "bloom": {},
    "mistral": {},
    "gemma2": {"final_logit_softcapping": 0.5},
    "granite": {"logits_scaling": 0.2, "embedding_multiplier": 4.0},
    "mixtral": {"output_router_logits": True, "router_aux_loss_coef": 0.3},
    "deepseek_v3": {},
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": ALTERNATING},
    "bamba": {},
    "nanochat": {},
    "xlm": {},
}
IMAGE, START, END = WORDS - 1, WORDS - 2, WORDS - 3


def packed_rows(count, seed):
    rows = [{key: batch[key][1:] for key in ("input_ids", "labels")} for batch in micro_batches(count, seed)]
    return [{**row, "position_ids": torch.arange(row["labels"].shape[1])[None] % 5} for row in rows]


def first_without_targets(count, seed):
    batches = micro_batches(count, seed)
    batches[0]["labels"][:] = -100
    return batches


@pytest.mark.slow
@on_ranks(2, timeout=240)
def test_a_dozen_architectures_and_unusual_batches():
    for architecture, changes in VARIED.items():
        with case(architecture):
            assert_trains_alike(partial(tiny, architecture, **changes), partition=[2, 2])
    for data in (packed_rows, first_without_targets):
        with case(data.__name__):
            head = assert_trains_alike(partial(tiny, "llama"), data=data).stages[-1].head
            assert head is None or head.is_chunked

    results = zoo.verdicts(["qwen3", "hrm_text"])
    assert [kind for kind, _ in results.values()] == [zoo.EXACT, zoo.REFUSED]
    assert zoo.as_text(results).splitlines()[-1] in (ROOT / "docs" / "transformers.md").read_text()


def qwen3_vl():
    """It adds the tower's features after each of the first three layers, so some of them cross the cut."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    text = {"vocab_size": WORDS, "hidden_size": WIDTH, "intermediate_size": 40, "num_hidden_layers": 4, "head_dim": 16}
    text |= {"num_attention_heads": 3, "num_key_value_heads": 3, "rope_parameters": rope}
    vision = {"depth": 3, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": WIDTH}
    vision |= {"patch_size": 4, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1, 2]}
    tokens = {"image_token_id": IMAGE, "vision_start_token_id": START, "vision_end_token_id": END}
    torch.manual_seed(0)
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **tokens)
    return transformers.Qwen3VLForConditionalGeneration(config).train()


def llava():
    text = tiny("llama").config
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 6, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(image_size=32, patch_size=16, **sizes)
    torch.manual_seed(0)
    config = transformers.LlavaConfig(text_config=text, vision_config=vision, image_token_id=IMAGE, image_seq_length=4)
    return transformers.LlavaForConditionalGeneration(config).train()


def with_images(make, count, seed):
    """Each row has an image of four tokens, but for one micro-batch of plain text."""
    batches, generator = micro_batches(count, seed, shortest=12), torch.Generator().manual_seed(seed)
    for batch in batches[1:]:
        batch["input_ids"][:, :6] = torch.tensor([START, *[IMAGE] * 4, END])
        batch["labels"][:, :6] = -100
        batch["pixel_values"] = torch.randn((2, 3, 32, 32) if make is llava else (32, 96), generator=generator)
        if make is qwen3_vl:
            batch["image_grid_thw"] = torch.tensor([[1, 4, 4]] * 2)
            batch["mm_token_type_ids"] = (batch["input_ids"] == IMAGE).int()
    return batches


@pytest.mark.slow
@on_ranks(2)
def test_vision_language_models_on_images():
    for make, tower in ((qwen3_vl, "visual"), (llava, "vision_tower")):
        with case(make.__name__):
            engine = assert_trains_alike(
                make, data=partial(with_images, make), steps=2, schedule="zbv", partition=[1] * 4
            )
            held = {not weight.is_meta for weight in getattr(engine.module.model.model, tower).parameters()}
            assert held == {engine.stage_id == 0}
            if engine.stage_id == 0:
                message = engine.stages[0].forward(with_images(make, 2, 0)[1])
                assert "pixel_values" not in message["batch"]
                assert max(tensor.numel() for tensor in message["tensors"]) <= 2 * 15 * WIDTH
