"""What a further layer costs the host and the links. These are counts, and no times."""

import sys
from collections import Counter
from contextlib import ExitStack
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
import transformers

from tests.harness import on_ranks
from tests.hf.ring.support import own_batches, ring
from tests.hf.split.support import everyones
from tests.hf.split.tiny_models import tiny
from zero_ext import comm

SHALLOW, DEEP = 8, 16


def counts_of(action):
    """In the third run, when the layers have had their trials. Sums over all ranks."""
    action()
    action()
    counts = Counter()

    def on_event(frame, event, argument):
        counts["calls"] += event in ("call", "c_call")

    def counting(name, stock, size=lambda *_: 1):
        def call(*args, **kwargs):
            counts[name] += size(*args)
            return stock(*args, **kwargs)

        return call

    def sends(operations):
        return sum(operation.op is dist.isend for operation in operations)

    with ExitStack() as patches:
        transfer = counting("transfers", dist.batch_isend_irecv, sends)
        patches.enter_context(mock.patch.object(dist, "batch_isend_irecv", transfer))
        for name in ("send", "all_gather", "distinct", "max"):
            patches.enter_context(mock.patch.object(comm.Group, name, counting("messages", getattr(comm.Group, name))))
        sys.setprofile(on_event)
        action()
        sys.setprofile(None)
    return sum(everyones(counts), Counter())


def per_layer(make, action, is_ring=True, chunk=1):
    """For one rank's batch."""

    def counts(depth):
        model = make(depth)
        if is_ring:
            ring(model, stages=dist.get_world_size(), move="activations", partition=chunks(model, chunk))
        return counts_of(partial(action, model))

    return Counter({key: count / (DEEP - SHALLOW) / 2 for key, count in (counts(DEEP) - counts(SHALLOW)).items()})


def chunks(model, size):
    return None if size == 1 else [size] * (model.config.num_hidden_layers // size)


def train(model):
    model(**own_batches()[0], use_cache=False).loss.backward()


def decode(model, tokens=6):
    model.eval().generate(torch.ones(1, 3, dtype=torch.long), max_new_tokens=tokens, min_new_tokens=tokens)


def t5(depth):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_heads": 2, "vocab_size": 20, "decoder_start_token_id": 0}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(num_layers=depth, **sizes))


@on_ranks(2, timeout=400)
def test_a_layer_costs_a_few_calls_one_transfer_each_way_and_no_message():
    llama = partial(tiny, "llama")
    training = per_layer(llama, train)
    assert training["calls"] < 4 * per_layer(llama, train, is_ring=False)["calls"]
    assert training["transfers"] == 2 and training["messages"] == 0
    assert per_layer(llama, train, chunk=4)["transfers"] == 0.5
    for make in (llama, t5):
        decoding = per_layer(make, decode)
        assert decoding["calls"] < 3 * per_layer(make, decode, is_ring=False)["calls"] and decoding["messages"] == 0
