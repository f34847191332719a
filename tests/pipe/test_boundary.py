"""What crosses a stage boundary, alone and in real pipelines."""

import collections
import functools
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

import zero_ext
from tests.comm.test_groups import without_direct_connections
from tests.harness import on_ranks
from tests.pipe.trial import ALL_SCHEDULES, WIDTH, Around, Block, Trial, language_layers, token_loss
from zero_ext.pipe.runtime import boundary, wire

Pair = collections.namedtuple("Pair", "hidden extra")
CPU = torch.device("cpu")
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.complex64]
DTYPES += [torch.bool, torch.uint8, torch.int16, torch.uint32, torch.int64]
VIEWS = [lambda t: t, lambda t: t.transpose(0, -1), lambda t: t[None][..., ::2], lambda t: t.expand(2, *t.shape)]


def tensor_of(dtype, shape, view):
    return view(torch.arange(torch.Size(shape).numel()).reshape(shape).to(dtype))


tensors = st.builds(tensor_of, st.sampled_from(DTYPES), st.lists(st.integers(0, 3), max_size=3), st.sampled_from(VIEWS))
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5)
values = st.recursive(
    tensors | scalars | st.complex_numbers(allow_nan=False),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(scalars, inner, max_size=3)
        | st.dictionaries(scalars, inner, max_size=3).map(collections.OrderedDict)
        | st.builds(Pair, inner, inner)
    ),
    max_leaves=8,
)


def round_trip(value):
    description, parts = boundary.take_apart(value, "Stage 0")
    packed = wire.pack(wire.StageIO(description, parts, [False] * len(parts)), CPU, None, "Stage 0")
    bundle = wire.unpack(wire.PackedMessage(packed.header, [buffer.clone() for buffer in packed.buffers]), CPU, None)
    return boundary.put_together(bundle.description, bundle.tensors)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(values, st.sampled_from([0, 16, 10_000]))
def test_any_value_arrives_as_it_left(value, inline_bytes):
    with mock.patch.object(wire, "INLINE_BYTES", inline_bytes):
        (sent, sent_spec), (got, got_spec) = map(pytree.tree_flatten, (value, round_trip(value)))
    assert sent_spec == got_spec
    for before, after in zip(sent, got, strict=True):
        assert type(before) is type(after)
        if torch.is_tensor(before):
            assert (before.dtype, before.shape, before.tolist()) == (after.dtype, after.shape, after.tolist())
        else:
            assert before == after


def test_a_repeated_tensor_a_size_and_a_conjugate():
    z = torch.tensor([1 + 2j]).conj()
    first, second, size = round_trip((z, z, torch.Size([2, 3])))
    assert first is second and first.tolist() == [1 - 2j] and type(size) is torch.Size


def test_tensors_whose_memory_does_not_hold_their_values():
    negated, zeros = torch.tensor([1 + 2j]).conj().imag, torch._efficientzerotensor(3)
    arrived = round_trip((negated, zeros, torch.tensor(4.0).expand(2), torch.arange(6)[3:]))
    assert [tensor.tolist() for tensor in arrived] == [[-2], [0, 0, 0], [4, 4], [3, 4, 5]]


def nest(depth):
    return [nest(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": (1, object())}, r"Stage 0: output\['a'\]\[1\] is a builtins.object"),
        ([torch.eye(2).to_sparse()], r"output\[0\] is not a plain dense tensor"),
        (torch.empty(2, device="meta"), "output is not a plain dense tensor"),
        (collections.namedtuple("Local", "x")(1), "no module exports"),
        (nest(40), "nested more than 32 deep"),
        ([0] * 1025, r"output\[1024\] is past the limit of 1024"),
        ("x" * 70_000, "Pass bulky data as tensors"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_unsupported_values_are_named(value, message):
    with pytest.raises(boundary.BoundaryError, match=message):
        round_trip(value)


def test_a_description_cannot_name_code_to_run():
    with pytest.raises(boundary.BoundaryError):
        boundary.put_together(["named", "builtins", "print", "text"], [])


# Each form wraps a hidden state for the next layer, which unwraps it.
FORMS = [
    (lambda h: h, lambda x: x),
    (lambda h: (h, h.sin()), lambda x: x[0] + x[1]),
    (lambda h: [h > 0, h, None, 2.0], lambda x: x[1] * x[0] * x[3]),
    (lambda h: {"unused": h * 2, "deep": {"h": h, "ids": h.argmax(-1)}}, lambda x: x["deep"]["h"]),
    (lambda h: Pair(h.transpose(0, 1), h.detach().cos()), lambda x: x.hidden.transpose(0, 1) * x.extra),
    (lambda h: (h.double(), "name", h[:0]), lambda x: x[0].float()),
    (lambda h: torch.complex(h, h.cos()), lambda x: x.real + x.imag),
    (lambda h: (h * 1, torch.tensor(h.shape[1])), lambda x: x[0].relu_() * x[1].item() ** 0.1),
    (lambda h: torch.tanh(h), lambda x: x),
    (lambda h: (h, torch.ones(3, dtype=torch.float32 if h.shape[1] % 2 else torch.int32)), lambda x: x[0] * x[1][0]),
    (lambda h: {"h": h} if h.shape[1] % 2 else (h, h), lambda x: x["h"] if isinstance(x, dict) else x[0] * x[1].cos()),
]


def random_layers(chooser):
    def build(stages):
        layers = language_layers(stages)
        forms = [(None, None), *(chooser.choice(FORMS) for _ in layers[1:]), (None, None)]
        for layer in layers[: chooser.choice([0, 0, 2])]:
            layer.requires_grad_(len(layers) == 2)
        return [Around(layer, forms[i][1], forms[i + 1][0]) for i, layer in enumerate(layers)]

    return build


@pytest.mark.slow
@pytest.mark.any_device
@pytest.mark.parametrize("schedule", ALL_SCHEDULES)
@on_ranks(2, 3)
def test_random_structures_and_shapes(schedule):
    chooser = random.Random(f"{schedule}{dist.get_world_size()}")
    for overlap in (False, True, chooser.random() < 0.5):
        gentle = functools.partial(torch.optim.SGD, lr=0.02)  # large steps make these models amplify rounding
        trial = Trial(schedule, layers=random_layers(chooser), overlap=overlap, clip=0.5, optimizer=gentle)
        # Steady at first, so that the ends guess the sizes; then the guesses go wrong.
        for lengths in ([4], [4], [4, 4, 7], [chooser.randint(1, 9) for _ in range(5)]):
            trial.step(trial.data(chooser.randrange(99), lengths=lengths, size=chooser.choice([2, 2, 3])))


@pytest.mark.any_device
@pytest.mark.parametrize("overlap", [False, True])
@on_ranks(2)
def test_the_side_channel_through_the_store(overlap):
    without_direct_connections()
    trial = Trial("zbv", overlap=overlap)
    for lengths in ([4], [4], [3, 6]):
        trial.step(trial.data(lengths=lengths))


@on_ranks(2)
def test_dict_inputs_and_labels_and_the_callers_data_stays():
    def layers(stages):
        return [Around(Block(), before=lambda x: x["pixels"].relu_()), *language_layers(stages)[1:]]

    trial = Trial(layers=layers, loss_fn=lambda logits, labels: token_loss(logits, labels["ids"]))
    data = [({"pixels": torch.randn(2, 5, WIDTH), "name": "a"}, {"ids": labels}) for _, labels in trial.data()[0]]
    before = pytree.tree_map_only(torch.Tensor, torch.clone, data)
    trial.engine.train_batch(iter(data))
    assert all(torch.equal(a[0]["pixels"], b[0]["pixels"]) for a, b in zip(data, before, strict=True))
    trial.step_reference([data])
    trial.check_weights()


@on_ranks(2)
def test_an_unsupported_output_fails_the_step_on_every_rank():
    trial = Trial(layers=lambda stages: language_layers(stages, lambda h: (h, {"f": len}), lambda x: x[0]))
    with pytest.raises(zero_ext.ZeroExtError, match=r"Stage 0: output\[1\]\['f'\] is a builtins.builtin_function"):
        trial.engine.train_batch(iter(trial.data()[0]))


@on_ranks(2)
def test_one_backward_pass_serves_all_outputs():
    trial, passes = Trial(layers=lambda stages: language_layers(stages, *FORMS[1])), []
    trial.layers[2 * dist.get_rank()].layer.register_full_backward_pre_hook(lambda *_: passes.append(1))
    trial.step()
    assert len(passes) == trial.count


def test_a_peers_word_names_only_a_dtype():
    assert wire.dtype_named(wire.name_of(torch.bfloat16)) is torch.bfloat16
    with pytest.raises(zero_ext.ZeroExtError, match="dtype 'load'"):
        wire.dtype_named("load")
