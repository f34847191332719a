"""The watch names the holder of each kind of planted leak."""

import collections
import json
import re

import pytest
import torch

import zero_ext
from tests.harness import device, on_ranks
from tests.memory.engines import (
    batches,
    build,
    collector_off,
    plugin_warnings,
    step,
    train,
)

WATCH = {"watch": True}
STEPS = 50
module_level = []


def losses_with_graphs(engine):
    history = []
    for tokens in batches(STEPS):
        history.append(step(engine, tokens))


def losses_never_run_backward(engine):
    metrics = {"name": "run", "held_out": []}
    for tokens in batches(STEPS):
        step(engine, tokens)
        metrics["held_out"].append({"loss": engine(tokens)})


def running_total(engine):
    total = 0
    for tokens in batches(STEPS):
        total = total + step(engine, tokens)


def logits_in_a_hook(engine):
    def recorder():
        seen = []
        return lambda module, inputs, output: seen.append(output.detach())

    engine.module.head.register_forward_hook(recorder())
    train(engine, STEPS)


def dict_on_a_module(engine):
    engine.module.layers[1].cache = {}
    for number, tokens in enumerate(batches(STEPS)):
        step(engine, tokens)
        engine.module.layers[1].cache[f"step {number}"] = torch.ones(1000, device=device())


def list_on_every_layer(engine):
    stored = collections.defaultdict(list)
    for tokens in batches(STEPS):
        step(engine, tokens)
        for layer in range(12):
            stored[layer].append(torch.ones(100))


def closures_with_batches(engine):
    callbacks = []
    for tokens in batches(STEPS, 2, 6):
        callbacks.append((lambda batch: lambda: batch)(tokens))
        step(engine, tokens)


class Node:
    everyone = []

    def __init__(self, tensor):
        self.tensor, self.me = tensor, [self]


def cycles(engine):
    with collector_off():
        for tokens in batches(STEPS):
            Node(tokens)
            step(engine, tokens)


def class_attribute(engine):
    for tokens in batches(STEPS):
        Node.everyone.append(tokens)
        step(engine, tokens)


def module_variable(engine):
    for tokens in batches(STEPS):
        module_level.append(tokens)
        step(engine, tokens)


def library_variable(engine):
    json.planted = set()
    for tokens in batches(STEPS):
        json.planted.add(tokens)
        step(engine, tokens)


def kept_exceptions(engine):
    def validate():
        scratch = torch.ones(1000)
        raise ValueError(len(scratch))

    errors = []
    for tokens in batches(STEPS):
        step(engine, tokens)
        try:
            validate()
        except ValueError as error:
            errors.append(error)


def escaped_state_dicts(engine):
    snapshots = []
    for tokens in batches(STEPS):
        step(engine, tokens)
        with zero_ext.GatheredParameters(list(engine.module.parameters())):
            snapshots.append(engine.module.state_dict())


def undeleted_engines(engine):
    trials = [engine]
    for _ in range(STEPS // 5):
        trials.append(build(WATCH))
        train(trials[-1], 5)


def one_undeleted_engine(engine):
    train(engine, 2)
    train(build(WATCH), STEPS - 2)


def beside_a_bigger_data_set(engine):
    data_set, rolling, kept = [torch.ones(10_000) for _ in range(300)], [], []
    for tokens in batches(STEPS):
        step(engine, tokens)
        rolling = [*rolling[-5:], data_set[0].clone()]
        kept.append(torch.ones(200))


LEAKS = [
    (losses_with_graphs, 3, r"losses_with_graphs\.history \(list\) holds \d\d tensors with their graphs"),
    (losses_never_run_backward, 0, r"\.metrics\['held_out'\] \(list\) holds \d\d tensors with their graphs"),
    (running_total, 1, r"running_total\.total \(Tensor\) holds 1 tensor with its graph"),
    (logits_in_a_hook, 2, r"\.module\.head\._forward_hooks\[\d+\]\.<closure>\.seen \(list\) holds \d\d tensors,"),
    (dict_on_a_module, 3, r"3\.9 KiB a step: \S+\.module\.layers\.1\.cache \(dict\) holds \d\d tensors"),
    (list_on_every_layer, 0, r"list_on_every_layer\.stored \(defaultdict\) holds \d\d\d tensors"),
    (closures_with_batches, 0, r"\.callbacks \(list\) holds .* such as \S+\.callbacks\[\d+\]\.<closure>\.batch\."),
    (cycles, 2, r"reference cycles through Node hold \d\d tensors until the garbage collector runs"),
    (class_attribute, 0, r": Node\.everyone \(list\)"),
    (module_variable, 0, r": tests\.memory\.test_leaks\.module_level \(list\)"),
    (library_variable, 0, r": json\.planted \(set\)"),
    (kept_exceptions, 1, r"kept_exceptions\.errors \(list\) .*<validate>\.scratch\. A kept exception"),
    (escaped_state_dicts, 3, r"escaped_state_dicts\.snapshots \(list\) .*snapshots\[\d+\]\['\w+\.weight'\]"),
    (undeleted_engines, 0, r"undeleted_engines\.trials \(list\) .* An engine is freed once"),
    (one_undeleted_engine, 2, r"in an earlier engine, unused for 40 steps: \S+\.engine \(DeepSpeedEngine\)"),
    (beside_a_bigger_data_set, 0, r"800 B a step: beside_a_bigger_data_set\.kept \(list\)"),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("leak", "stage", "pattern"),
    [
        pytest.param(*case, id=case[0].__name__, marks=[pytest.mark.any_device] * (case[0] is losses_with_graphs))
        for case in LEAKS
    ],
)
@on_ranks(1)
def test_the_holder_is_named_within_50_steps(leak, stage, pattern):
    with plugin_warnings() as warnings:
        leak(build(WATCH, stage))
    assert warnings and re.search(pattern, warnings[0]), warnings
    assert len(warnings) == 1 or leak is undeleted_engines, warnings
