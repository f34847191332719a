"""Transformers 5.6 checkpoints around a layer's ``__call__``, and later releases around its ``forward``."""

from collections import Counter
from functools import partial

import pytest
import torch.distributed as dist

from tests.harness import on_ranks
from tests.hf.pretrained import with_lora
from tests.hf.ring.support import assert_trains_alike, counted_runs, own_batches
from tests.hf.ring.test_training import checkpointed, llama, two_calls
from tests.hf.split.support import case


@pytest.mark.hf_releases
@on_ranks(2, timeout=240)
def test_each_layer_is_recomputed_on_its_owner_alone():
    dropping = partial(llama, attention_dropout=0.3)
    cases = {
        "reentrant": (partial(checkpointed, dropping, True), {}),
        "two calls with hidden states": (partial(checkpointed, dropping), {"loss_of": two_calls}),
        "adapters": (lambda: with_lora(checkpointed(dropping)), {}),
    }
    for name, (make, options) in cases.items():
        with case(name):
            engine = assert_trains_alike(make, move="activations", **options)
            with counted_runs(engine.module) as runs:
                engine.backward(engine(**own_batches()[0]).loss)
            assert Counter(runs) == dict.fromkeys(range(dist.get_rank(), 4, 2), 2 * dist.get_world_size())
