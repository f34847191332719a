"""Lists what users can call and configure. At a release, ``python -m tests.released_api.listing`` prints its file."""

import argparse
import importlib
import inspect
import json

from zero_ext import cli
from zero_ext.config import Settings

MODULES = ("", ".zero", ".config", ".pipe", ".gather", ".memory", ".memory.watch", ".memory.report")
IN_THE_MANUAL = (
    "zero_ext:DualPipeVEngine",
    "zero_ext:init_distributed",
    "zero_ext.pipe:LayerSpec",
    "zero_ext.pipe:TiedLayerSpec",
    "zero_ext.pipe.simulator:simulate",
    *(f"zero_ext.pipe.schedules:{name}" for name in ("SCHEDULES", "B", "F", "Placement", "Schedule")),
)


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith("zero_ext")


def find(name):
    module, _, path = name.partition(":")
    thing = importlib.import_module(module)
    for attribute in path.split("."):
        thing = getattr(thing, attribute)
    return thing


def signature_of(thing):
    try:
        return inspect.signature(thing)
    except (TypeError, ValueError):
        return None


def described(parameter):
    """As in a signature, with ``...`` for a default that is no plain value."""
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        return "*" if parameter.kind is parameter.VAR_POSITIONAL else "**"
    plain = isinstance(parameter.default, str | int | float | None)
    default = "" if parameter.default is parameter.empty else f"={parameter.default!r}" if plain else "=..."
    return f"{'keyword ' * (parameter.kind is parameter.KEYWORD_ONLY)}{parameter.name}{default}"


def arguments_of(thing):
    signature = signature_of(thing) if is_ours(thing) else None
    return signature and [described(parameter) for parameter in signature.parameters.values()]


def names():
    modules = [importlib.import_module(f"zero_ext{name}") for name in MODULES]
    for name in (*(f"{module.__name__}:{name}" for module in modules for name in module.__all__), *IN_THE_MANUAL):
        yield name
        if isinstance(kind := find(name), type) and is_ours(kind):
            yield from (f"{name}.{member}" for member in public_members(kind))


def public_members(kind):
    """Of a class that extends DeepSpeed's, only the overrides. Its other methods serve the plugin's own files."""
    stock = next((base for base in kind.__mro__ if base.__module__.startswith("deepspeed.")), kind)
    members = inspect.getmembers(kind, lambda member: is_ours(getattr(member, "fget", member)))
    return [name for name, _ in members if not name.startswith("_") and hasattr(stock, name)]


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
    listing = {
        "names": {name: arguments_of(find(name)) for name in names()},
        "config": dict(config_keys()),
        "commands": {command: flags_of(command) for command in cli.COMMANDS},
    }
    sections = (
        ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in part.items())
        for part in listing.values()
    )
    print("{" + ",\n".join(f'"{title}": {{\n{lines}\n}}' for title, lines in zip(listing, sections, strict=True)) + "}")
