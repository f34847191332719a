"""A module of the script's own around the Transformers model, as frameworks build one for a value head."""

import pytest
import torch
from torch import nn

import zero_ext
from tests.harness import on_ranks
from tests.hf.pretrained import with_lora
from tests.hf.ring.support import assert_trains_alike, own_batches, ring, step_ring, weights_of
from tests.hf.ring.test_training import checkpointed, llama
from tests.hf.split.support import everyones, split
from tests.hf.split.tiny_models import WIDTH
from zero_ext import hf


class WithValueHead(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.value = body, nn.Linear(WIDTH, 1)

    def forward(self, batch):
        outputs = self.body(**batch, output_hidden_states=True)
        return outputs.loss + self.value(outputs.hidden_states[-1]).square().mean()

    def state_dict(self, **kwargs):
        """TRL's wrapper, too, leaves a body with adapters out."""
        return self.value.state_dict(**kwargs)


def its_loss(model, batch):
    return model(batch)


@on_ranks(2, timeout=240)
def test_a_wrapped_model_trains_saves_and_resumes(tmp_path):
    for make in (lambda: WithValueHead(checkpointed(llama)), lambda: WithValueHead(with_lora(llama()))):
        engine = assert_trains_alike(make, loss_of=its_loss, move="activations")
        trained = weights_of(engine.module)
        torch.testing.assert_close(everyones(engine._zero3_consolidated_16bit_state_dict())[0], trained)

        engine.save_checkpoint(tmp_path)
        (resumed := ring(make(), move="activations")).load_checkpoint(tmp_path)
        assert step_ring(resumed, own_batches(), its_loss) == step_ring(engine, own_batches(), its_loss)

        with pytest.raises(zero_ext.ZeroExtError, match="WithValueHead is neither"):
            hf.save_pretrained(engine, tmp_path / "headless")

    with pytest.raises(zero_ext.ConfigError, match="only the ring"):
        split(WithValueHead(llama()), schedule="1f1b")
