"""A model that the project has no code for is exact, is refused at initialize, or fails its step before any update."""

from functools import partial

import pytest
import torch
import transformers

import zero_ext
from tests.harness import on_ranks
from tests.hf.split.support import MICRO_BATCHES, assert_trains_alike, case, split, weights_of, whole_loss, zero
from tests.hf.split.tiny_models import micro_batches
from tests.hf.split.toy import LONG, Toy
from zero_ext.budget.randomness import StepSeeds

CARRIED = [
    "skip connection",
    "object that layers change",
    "module in every layer",
    "weight between layers",
    "weight outside its module",
    "branch on activations",
    "table written in place",
    "autograd function",
    "batch changed in place",
    "number in a global",
]
REFUSED = {
    "loss on a module": "reads a tensor that layers.0 has stored on a module",
    "loop": "goes back to layers.0",
    "view changed later": "shares memory",
}
UNFORESEEN = {
    "late read of an activation": "reads a result of words, which an earlier stage did not send",
    "late read of a weight": "reads words.weight, which is on another stage",
    "late read of a module": "layers.0 has left in layers.0.penalty",
    "late store": "layers.0 has left in layers.0.penalty",
}


def checkpointed(quirk):
    model = Toy(quirk)
    for layer in model.layers:
        layer.gradient_checkpointing = True
    return model


@on_ranks(3)
def test_whatever_later_layers_need_is_carried():
    for quirk in CARRIED:
        with case(quirk):
            assert_trains_alike(partial(Toy, quirk), steps=2, stages=3, partition=[1, 2, 1], schedule="zb1p")
    with case("a shared object under recomputation"):
        assert_trains_alike(partial(checkpointed, "object that layers change"), stages=3)
    with case("stages with no layer"):
        assert_trains_alike(partial(Toy, "skip connection"), stages=3, schedule="zbv", partition=[0, 1, 0, 3, 0, 0])
    with case("weights in the glue under ZeRO-3"):
        assert_trains_alike(partial(Toy, "weight between layers"), zero(3), stages=3)

    # The last stage adds the embeddings again, and must see the mask that the first stage drew.
    engine, (batch,) = split(Toy("dropout used twice"), stages=3), micro_batches(1)
    whole = Toy("dropout used twice")
    torch.manual_seed(0)
    with StepSeeds(torch.device("cpu"), replica=0).of_pass(stage=0, micro_batch=0):
        expected = whole_loss(whole, [batch])
    torch.testing.assert_close(engine.train_batch(iter([batch]), num_micro_batches=1), expected.detach())


@on_ranks(2)
def test_what_cannot_be_exact_is_refused_or_fails_before_any_update():
    from zero_ext.hf.replay.anatomy import SplitError

    for quirk, reason in REFUSED.items():
        model = Toy(quirk)
        with case(quirk), pytest.raises(SplitError, match=f"Toy cannot be split exactly.*{reason}"):
            split(model, partition=[2, 2])
        torch.testing.assert_close(model.state_dict(), Toy(quirk).state_dict(), rtol=0, atol=0)
    small = transformers.T5Config(d_model=8, d_ff=8, d_kv=4, num_layers=2, vocab_size=20)
    with pytest.raises(SplitError, match="encoder-decoder"):
        split(transformers.T5ForConditionalGeneration(small))

    for quirk, reason in UNFORESEEN.items():
        with case(quirk):
            engine = assert_trains_alike(partial(Toy, quirk), partition=[2, 2])
            before = weights_of(engine.module.model)
            with pytest.raises((SplitError, zero_ext.PipelineStepError), match=reason):
                engine.train_batch(iter(micro_batches(MICRO_BATCHES - 1) + micro_batches(1, shortest=LONG)))
            torch.testing.assert_close(weights_of(engine.module.model), before, rtol=0, atol=0)
