import os

import pytest


def on_gpu(config):
    return config.option.markexpr.split()[:1] == ["gpu"]


def pytest_configure(config):
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    # DeepSpeed picks its accelerator once, at import, so a run is either all CPU or all GPU.
    if on_gpu(config):
        # Its usual probe for a GPU would leave the fork server's children unable to use one.
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    else:
        os.environ["DS_ACCELERATOR"] = "cpu"
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    import torch

    for item in items:
        if on_gpu(config) and item.get_closest_marker("any_device"):
            item.add_marker(pytest.mark.gpu)
        if item.get_closest_marker("gpu") and not (on_gpu(config) and torch.cuda.is_available()):
            item.add_marker(pytest.mark.skip(reason="runs under `pytest -m gpu` on a machine with a GPU"))
