"""The figures of a call's inputs, from which a budget knows whether it has seen a call that large."""

import torch
from torch.overrides import TorchFunctionMode

from zero_ext.budget.measuring import size_of_inputs


def size(rows=2, length=64, **more):
    return size_of_inputs({"input_ids": torch.full((rows, length), 7), **more})


def test_more_logits_make_a_larger_call():
    few, many, every = (size(logits_to_keep=count, num_items_in_batch=9000) for count in (1, 32, 0))
    assert few.is_within(many) and many.is_within(every)
    assert not many.is_within(few, 1.1) and not every.is_within(many, 1.1)
    assert not size().is_within(few)
    assert not size(4, 32, logits_to_keep=16).is_within(size(2, 64, logits_to_keep=16), 1.1)
    assert size(logits_to_keep=torch.arange(40)).kept_logits == 80


def test_integer_arguments_count_and_switches_do_not():
    assert not size(steps=3, seed=5000).is_within(size(steps=2, seed=5000), 1.1)
    assert size(use_cache=True, num_items_in_batch=5) == size(use_cache=False, num_items_in_batch=50)


def test_padded_and_packed_rows_are_kinds_of_their_own():
    ones, positions = torch.ones(2, 64, dtype=torch.int64), torch.arange(64).expand(2, 64)
    plain = size(attention_mask=ones, position_ids=positions)
    padded = size(attention_mask=ones * (positions > 3), position_ids=positions)
    packed = size(attention_mask=ones, position_ids=positions % 40)
    assert (plain.unmasked, padded.unmasked) == (128, 120)
    assert len({plain.kind, padded.kind, packed.kind}) == 3


def test_values_are_read_at_most_once():
    class Reads(TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += function.__name__ in ("tolist", "item", "__bool__", "__int__")
            return function(*args, **(kwargs or {}))

    ones = torch.ones(2, 64, dtype=torch.int64)
    with Reads() as reads:
        size(labels=ones)
        assert reads.count == 0
        size(attention_mask=ones, position_ids=ones.cumsum(1), completion_mask=ones.bool())
    assert reads.count == 1
