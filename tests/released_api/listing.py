"""Lists what the manual lets users call. ``python -m tests.released_api.listing`` drafts a release's file.

Remove from the draft the arguments that the manual does not show.
"""

import argparse
import importlib
import inspect
import json

from zero_ext import cli
from zero_ext.config.settings import Settings

_ROOT = """
    CheckpointError ConfigError CrossEntropyLoss GatheredParameters LossSum PipelineEngine PipelineEngine.train_batch
    PipelineEngine.eval_batch PipelineEngine.clip_fp32_gradients PipelineModule PipelineOutOfMemoryError
    PipelineStepError SplitFetch WholeBatch ZeroExtError init_distributed initialize install iter_gathered memory_stats
    pipeline_stats release_memory uninstall
"""
IN_THE_MANUAL = {
    "zero_ext": _ROOT,
    "zero_ext.zero": "Init GatheredParameters",
    "zero_ext.gather": "GatherError",
    "zero_ext.pipe": "LayerSpec PipelineModule",
    "zero_ext.pipe.schedules": "SCHEDULES B F Placement Schedule",
    "zero_ext.pipe.simulator": "simulate",
    "zero_ext.hf": "SFTTrainer Trainer from_pretrained iter_weights save_pretrained",
    "zero_ext.hf.budget": "expect_batch",
}


def find(name):
    module, _, path = name.partition(":")
    thing = importlib.import_module(module)
    for attribute in path.split("."):
        thing = getattr(thing, attribute)
    return thing


def described(parameter):
    """As in a signature, with ``...`` for a default that is no plain value."""
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        return "*" if parameter.kind is parameter.VAR_POSITIONAL else "**"
    plain = isinstance(parameter.default, str | int | float | None)
    default = "" if parameter.default is parameter.empty else f"={parameter.default!r}" if plain else "=..."
    return f"{'keyword ' * (parameter.kind is parameter.KEYWORD_ONLY)}{parameter.name}{default}"


def arguments_of(thing):
    """None for what is another library's, or cannot be called."""
    try:
        parameters = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return None
    return list(map(described, parameters)) if getattr(thing, "__module__", "").startswith("zero_ext") else None


def config_keys(keys=None, prefix=""):
    for key, value in (Settings().model_dump() if keys is None else keys).items():
        yield from config_keys(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def flags_of(command):
    cli.COMMANDS[command].configure(parser := argparse.ArgumentParser())
    return {
        flag: {"required": action.required, "choices": sorted(action.choices or ())}
        for action in parser._actions
        for flag in action.option_strings or [action.dest]
    }


if __name__ == "__main__":
    names = [f"{module}:{name}" for module, words in IN_THE_MANUAL.items() for name in words.split()]
    listing = {
        "names": {name: arguments_of(find(name)) for name in names},
        "config": dict(config_keys()),
        "commands": {command: flags_of(command) for command in cli.COMMANDS},
    }
    sections = (
        ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in part.items())
        for part in listing.values()
    )
    print("{" + ",\n".join(f'"{title}": {{\n{lines}\n}}' for title, lines in zip(listing, sections, strict=True)) + "}")
