"""The four ways in, and what happens when none is taken."""

import argparse
import base64
import contextlib
import io
import json
import subprocess
import sys
import time
import types
from pathlib import Path

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.runtime.config import DeepSpeedConfig

import zero_ext
from tests.harness import launch, on_ranks
from tests.pipe.trial import require_exact_stock
from zero_ext import activation

SCRIPT = Path(__file__).with_name("train.py")
BASE = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.0,
    "optimizer": {"type": "SGD", "params": {"lr": 0.1}},
    "zero_allow_untested_optimizer": True,
}
STOCK_GATHER = deepspeed.zero.GatheredParameters


@pytest.mark.slow
def test_an_unchanged_script_under_the_real_launcher(tmp_path):
    require_exact_stock()
    (config := tmp_path / "ds.json").write_text(json.dumps({**BASE, "zero_ext": {"cache": {"every": 5}}}))

    def run(*prefix, **env):
        output = launch(*prefix, SCRIPT, "--deepspeed_config", config, env=env, cwd=tmp_path).stdout
        result = output.partition("RESULT ")[2].splitlines()[0].split(" ", 3)
        return result, [line for line in output.splitlines() if line.startswith("zero_ext ")]

    banner = ["zero_ext 0.2.0 active: gather, pipeline (1f1b), cache (every 5 steps)"]
    (*stock, losses), silence = run(ZERO_EXT_DISABLE="1")
    assert (stock, silence) == (["deepspeed", "deepspeed", "True"], [])
    assert run() == (["zero_ext", "zero_ext", "True", losses], banner)
    assert run("--module", "zero_ext", ZERO_EXT_DISABLE="1") == (["zero_ext", "zero_ext", "True", losses], banner)


def python(code):
    return subprocess.run([sys.executable, "-c", code], text=True, capture_output=True, check=True).stdout.split()


def test_importing_the_package_loads_nothing():
    code = "import sys, zero_ext; hasattr(zero_ext, '__wrapped__'); print(*sys.modules)"
    assert not {"torch", "deepspeed", "pydantic"} & set(python(code))


def test_a_probe_does_not_use_up_the_hook():
    code = "import importlib.util as u; u.find_spec('deepspeed'); import zero_ext.pipe.engine, deepspeed as d"
    assert python(f"{code}; print(hasattr(d.initialize, '__wrapped__'))")[-1] == "True"


def test_the_runner_names_a_missing_script():
    command = [sys.executable, "-m", "zero_ext", "--local_rank=0", "absent.py"]
    result = subprocess.run(command, text=True, capture_output=True)
    assert result.returncode == 2 and "there is no script absent.py" in result.stderr


def started(initialize=None, model=None, **arguments):
    """The lines that zero_ext prints while an engine is built."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        (initialize or deepspeed.initialize)(model=model or torch.nn.Linear(2, 2), **arguments)
    return [line for line in output.getvalue().splitlines() if line.startswith("zero_ext ")]


def is_active():
    return deepspeed.zero.GatheredParameters is zero_ext.GatheredParameters


@pytest.mark.quick
@on_ranks(2)
def test_every_form_of_config():
    config = {**BASE, "zero_ext": True}
    Path(path := f"ds{dist.get_rank()}.json").write_text(f"// comment\n{json.dumps(config)}")
    forms = [
        {"config": config},
        {"config_params": config},
        {"config": path},
        {"config": base64.urlsafe_b64encode(json.dumps(config).encode()).decode()},
        {"args": argparse.Namespace(deepspeed_config=path)},
        {"args": argparse.Namespace(deepscale_config=path)},
    ]
    for form in forms:
        zero_ext.uninstall()
        activation.arm()
        assert started(**form) == ["zero_ext 0.2.0 active: gather, cache (pressure)"] * (dist.get_rank() == 0)
        assert is_active()


@on_ranks(1)
def test_without_a_section_or_switched_off_deepspeed_is_untouched():
    activation.arm()
    for section in ({}, {"zero_ext": False}, {"zero_ext": {"enabled": False}}):
        assert started(config={**BASE, **section}) == [] and not is_active()
    with pytest.warns(zero_ext.ZeroExtWarning, match='Did you mean "zero_ext"'):
        assert started(config={**BASE, "zero-ext": {}}) == []
    activation.arm(activation.WithoutSection.STOCK_WITH_WARNING)
    with pytest.warns(zero_ext.ZeroExtWarning, match="this engine is stock.*ZERO_EXT=1"):
        assert started(config=BASE) == [] and not is_active()


@on_ranks(1)
def test_import_replacement_applies_the_defaults():
    from zero_ext.pipe import LayerSpec

    assert LayerSpec is deepspeed.pipe.LayerSpec and zero_ext.comm.all_reduce is deepspeed.comm.all_reduce
    assert zero_ext.zero.register_external_parameter is deepspeed.zero.register_external_parameter
    with pytest.raises(AttributeError, match="neither zero_ext nor deepspeed"):
        zero_ext.absent  # noqa: B018
    assert not is_active()
    config = dict(BASE)
    assert started(zero_ext.initialize, config=config) and is_active() and config == BASE


@on_ranks(1)
def test_install_and_uninstall():
    from deepspeed.runtime import hybrid_engine

    zero_ext.uninstall()
    before = deepspeed.initialize, deepspeed.zero.Init.__init__, deepspeed.PipelineModule._build
    script = sys.modules["script"] = types.ModuleType("script")
    script.ours, script.theirs = zero_ext.GatheredParameters, STOCK_GATHER
    zero_ext.install()
    zero_ext.install()
    assert script.theirs is script.ours
    bound = deepspeed.initialize
    deepspeed.zero.Init(enabled=False)
    assert hybrid_engine.GatheredParameters is zero_ext.GatheredParameters and started(config=BASE)
    zero_ext.uninstall()
    assert (deepspeed.initialize, deepspeed.zero.Init.__init__, deepspeed.PipelineModule._build) == before
    assert hybrid_engine.GatheredParameters is deepspeed.zero.GatheredParameters is STOCK_GATHER
    assert (script.ours, script.theirs) == (zero_ext.GatheredParameters, STOCK_GATHER)
    assert started(bound, config={**BASE, "zero_ext": {}}) == []


@pytest.mark.quick
@on_ranks(2)
def test_zero_init_switches_gathering_on_before_any_engine():
    activation.arm()
    config = {**BASE, "zero_optimization": {"stage": 3}}
    with deepspeed.zero.Init(config_dict_or_path=config):
        assert not is_active()
    with deepspeed.zero.Init(config_dict_or_path={**config, "zero_ext": {}}):
        layer = torch.nn.Linear(3, 3)
    with deepspeed.zero.GatheredParameters(layer):  # stock ignores a module
        assert layer.weight.shape == (3, 3)


@on_ranks(2)
def test_a_bad_section_is_refused_before_the_model_is_touched():
    model = torch.nn.Linear(2, 2)
    with pytest.raises(zero_ext.ConfigError, match=r"zero_ext\.cache\.every"):
        started(
            zero_ext.initialize, model, config={**BASE, "zero_optimization": {"stage": 3}, "zero_ext": {"every": 1}}
        )
    assert model.weight.shape == (2, 2)


def model_of(kind):
    layers = [torch.nn.Linear(2, 2) for _ in range(2)]
    return deepspeed.PipelineModule(layers, 2) if kind == "pipeline" else layers[0]


@pytest.mark.parametrize("kind", ["plain", "pipeline"])
@on_ranks(2)
def test_ranks_that_differ_are_named(kind):
    rank = dist.get_rank()
    differences = {
        "cache.every is 2 on rank 1 and 1 on rank 0": {"zero_ext": {"cache": {"every": 1 + rank}}},
        "gradient_accumulation_steps is 3 on rank 1": {"gradient_accumulation_steps": 2 + rank},
        "train_micro_batch_size_per_gpu is 2 on rank 1": {"train_micro_batch_size_per_gpu": 1 + rank},
        "zero_optimization.stage is 3 on rank 1": {"zero_optimization": {"stage": 3 * rank}},
    }
    model = model_of(kind)
    for message, keys in differences.items():
        with pytest.raises(zero_ext.ConfigError, match=f"differs on rank 1: {message}"):
            started(zero_ext.initialize, model, config={**BASE, **keys})
    assert all(parameter.numel() for parameter in model.parameters())
    zero_ext._version.VERSION = f"0.{rank}"
    with pytest.raises(zero_ext.ConfigError, match=r"version is '0.1' on rank 1"):
        started(zero_ext.initialize, model, config=BASE)


@on_ranks(2)
def test_a_rank_that_is_only_late_is_waited_for_and_still_compared():
    for late in range(2):
        time.sleep(0.6 * (dist.get_rank() == late))
        started(zero_ext.initialize, config={**BASE, "zero_ext": {"startup_timeout": 0.2}})
    time.sleep(0.6 * dist.get_rank())
    section = {"startup_timeout": 0.2, "gather": dist.get_rank() == 0}
    with pytest.raises(zero_ext.ConfigError, match=r"gather\.enabled is False on rank 1"):
        started(zero_ext.initialize, config={**BASE, "zero_ext": section})


@on_ranks(1)
def test_an_engine_that_is_constructed_directly_is_named():
    activation.arm()
    config = {**BASE, "zero_ext": {}}
    with pytest.warns(zero_ext.ZeroExtWarning, match="DeepSpeedEngine was constructed directly"):
        deepspeed.DeepSpeedEngine(None, torch.nn.Linear(2, 2), config=config, config_class=DeepSpeedConfig(config))


@pytest.mark.quick
@on_ranks(2)
def test_a_parameter_that_is_unfrozen_under_zero_is_refused_before_any_update():
    for stage in (1, 2, 3):
        model = torch.nn.Linear(2, 2)
        model.bias.requires_grad_(False)
        zero = {"stage": stage, "reduce_bucket_size": 100}
        config = {**BASE, "gradient_accumulation_steps": 1, "zero_optimization": zero}
        engine = zero_ext.initialize(model=model, config=config)[0]
        model.bias.requires_grad_(True)
        with pytest.raises(zero_ext.ZeroExtError, match="bias was frozen at initialize"):
            engine.backward(engine(torch.ones(2)).sum())
        with pytest.raises(zero_ext.ZeroExtError, match="bias was frozen at initialize"):
            engine.step()
        model.bias.requires_grad_(False)
        before = deepspeed.utils.safe_get_full_fp32_param(model.weight).clone()
        engine.backward(engine(torch.ones(2)).sum())
        engine.step()
        torch.testing.assert_close(deepspeed.utils.safe_get_full_fp32_param(model.weight), before - 0.1)


@on_ranks(2)
def test_a_rank_without_the_plugin_is_named():
    config = {**BASE, "zero_ext": {"startup_timeout": 0.5}}
    if dist.get_rank() == 1:
        zero_ext.uninstall()
        started(config=config)
    else:
        with pytest.raises(zero_ext.ConfigError, match=r"rank 1 did not start it within 0\.5 s"):
            started(zero_ext.initialize, config=config)


@pytest.mark.quick
@on_ranks(1)
def test_releases_outside_the_tested_range():
    deepspeed.__version__ = "0.17.0"
    with pytest.raises(zero_ext.ZeroExtError, match=r"needs DeepSpeed 0\.18\.9 or later"):
        started(zero_ext.initialize, config=BASE)
    deepspeed.__version__, torch.__version__ = "0.21.0+abc", "2.10.0"
    with pytest.raises(zero_ext.ZeroExtError, match=r"needs torch 2\.11 or later"):
        started(zero_ext.initialize, config=BASE)
    torch.__version__ = "2.11.0a0+eb65b36914.nv26.02"
    with pytest.warns(zero_ext.ZeroExtWarning, match="newer than 0.20.4") as caught:
        for _ in range(2):
            started(zero_ext.initialize, config=BASE)
    assert sum("newer than" in str(warning.message) for warning in caught) == 1


@pytest.mark.quick
@on_ranks(1)
def test_a_missing_private_name_is_reported_at_start_up():
    del deepspeed.DeepSpeedEngine._backward_epilogue
    module = deepspeed.PipelineModule([torch.nn.Linear(2, 2)], 1)
    with pytest.raises(zero_ext.ZeroExtError, match=r"pipeline engine needs .*_backward_epilogue"):
        started(zero_ext.initialize, module, config=BASE)
