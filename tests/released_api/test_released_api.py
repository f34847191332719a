"""What the manual of release 0.1.0 showed keeps working."""

import json
from pathlib import Path

import deepspeed
import pytest

import zero_ext
from tests.released_api import listing
from zero_ext.config.settings import parse_section

RELEASED = json.loads(Path(__file__).with_name("0.1.0.json").read_text())


def accepts_all_calls_of(old, new):
    """Arguments keep their names, places and defaults, and new ones are optional.

    What was passed on to DeepSpeed as ``*`` or ``**`` may now be spelt out.
    """
    positional = [argument for argument in old if not argument.startswith(("*", "keyword "))]
    kept = [argument.removeprefix("keyword ") for argument in new]

    def has(argument, candidates):
        alike = (argument, argument.replace("=None", "=..."))  # an empty container may stand for None
        return any(each in alike or each.startswith(f"{argument}=") for each in candidates)

    def is_passed_on(argument):
        return "**" in new and not any(each.partition("=")[0] == argument.partition("=")[0] for each in kept)

    old = [argument.removeprefix("keyword ") for argument in old]
    return (
        all(has(argument, new[place : place + 1]) for place, argument in enumerate(positional))
        and all(has(argument, kept) or is_passed_on(argument) for argument in old if not argument.startswith("*"))
        and ("*" in old or all(argument in old or "=" in argument or argument.startswith("*") for argument in kept))
    )


def test_the_comparison_notices_each_kind_of_break():
    old = ["a", "b=1", "keyword c=2"]
    assert accepts_all_calls_of(old, ["a=0", "b=1", "d=3", "c=2", "**"])
    breaks = (["b=1", "a", "c=2"], ["a", "b=5", "c=2"], ["a", "b=1"], ["a", "keyword b=1", "c=2"], [*old, "keyword d"])
    assert not any(accepts_all_calls_of(old, new) for new in breaks)


@pytest.mark.quick
def test_every_name_takes_its_released_arguments():
    broken = {}
    for name, arguments in RELEASED["names"].items():
        try:
            thing = listing.find(name)
        except (ImportError, AttributeError):
            broken[name] = "is gone"
            continue
        now = listing.arguments_of(thing) or []
        if arguments is not None and not accepts_all_calls_of(arguments, now):
            broken[name] = f"took {arguments} and takes {now}"
    assert not broken, "\n".join(f"{name} {problem}" for name, problem in broken.items())


def test_a_package_of_ours_does_not_hide_deepspeeds_of_the_same_name():
    """For ``import zero_ext as deepspeed``."""
    assert zero_ext.comm.get_rank is deepspeed.comm.get_rank
    assert zero_ext.checkpoint.DeepSpeedCheckpoint is deepspeed.checkpoint.DeepSpeedCheckpoint


def test_every_config_key_is_taken_and_has_its_released_default():
    assert RELEASED["config"].items() <= dict(listing.config_keys()).items()
    for key, value in RELEASED["config"].items():
        for name in reversed(key.split(".")):
            value = {name: value}
        assert parse_section(value) == parse_section({})


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_every_command_takes_its_released_flags(command):
    flags, released = listing.flags_of(command), RELEASED["commands"][command]
    for flag, then in released.items():
        assert not flags[flag]["choices"] or set(then["choices"]) <= set(flags[flag]["choices"]), flag
    assert all(released.get(flag, {}).get("required") for flag, now in flags.items() if now["required"])
