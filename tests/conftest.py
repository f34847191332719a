import math
import os
from collections import defaultdict

import pytest

from tests.harness.ranks import STAND_IN


def on_gpu(config):
    return config.option.markexpr.split()[:1] == ["gpu"]


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


def pytest_configure(config):
    config.addinivalue_line("markers", "stand_in: a case of an any_device test on the stand-in accelerator")
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    # DeepSpeed picks its accelerator once, at import, so a run is either all CPU or all GPU.
    if on_gpu(config):
        # Its usual probe for a GPU would leave the fork server's children unable to use one.
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    else:
        os.environ["DS_ACCELERATOR"] = "cpu"
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(autouse=True)
def accelerator(request):
    STAND_IN.set(getattr(request, "param", None) == "stand_in")


def pytest_generate_tests(metafunc):
    if metafunc.module.__name__.startswith("tests.benchmarks"):  # they can measure only a GPU or the host
        return
    if metafunc.definition.get_closest_marker("any_device") and metafunc.config.option.markexpr in (
        "",
        "stand_in",
        "slow",
    ):
        kinds = ["cpu", pytest.param("stand_in", marks=pytest.mark.stand_in)]
        metafunc.parametrize("accelerator", kinds, indirect=True)


def spare_on_stand_in(items):
    """Of a test with many cases, a plain run repeats at most five on the stand-in."""
    cases = defaultdict(list)
    for item in items:
        if item.get_closest_marker("stand_in"):
            cases[item.function].append(item)
    return {item for each in cases.values() for item in each if item not in each[:: math.ceil(len(each) / 5)]}


def leave_out_slow(config, items):
    """A test that the command line names by its id still runs."""
    named = {argument.partition("::")[2].partition("[")[0] for argument in config.args}
    slow = {item for item in items if item.get_closest_marker("slow") and item.originalname not in named}
    config.hook.pytest_deselected(items=list(slow))
    items[:] = [item for item in items if item not in slow]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    import torch

    if config.option.markexpr in ("", "slow"):
        spare = spare_on_stand_in(items)
        items[:] = [item for item in items if item not in spare]
    if not config.option.markexpr and not config.option.slow:
        leave_out_slow(config, items)
    for item in items:
        if on_gpu(config) and item.get_closest_marker("any_device"):
            item.add_marker(pytest.mark.gpu)
        if item.get_closest_marker("gpu") and not (on_gpu(config) and torch.cuda.is_available()):
            item.add_marker(pytest.mark.skip(reason="runs under `pytest -m gpu` on a machine with a GPU"))
