"""Reads a DeepSpeed config in any form that DeepSpeed takes, and finds the section in it."""

import base64
import contextlib
import difflib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import hjson
from pydantic import TypeAdapter

from zero_ext.config.settings import Settings, letters_of, parse_section
from zero_ext.errors import ConfigError, warn

BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
SECTION = "zero_ext"
VARIABLE = "ZERO_EXT"


def read_config(config: Any) -> Mapping[str, Any]:
    """A mapping as it is, or the content of a JSON or Hjson file, or of base64 text."""
    if isinstance(config, Mapping):
        return config
    if not isinstance(config, str | os.PathLike):
        raise ConfigError(f"a DeepSpeed config is a dict, a path or base64 text, not {type(config).__name__}")
    if os.path.exists(config):
        try:
            return _parse(Path(config).read_bytes())
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot read {os.fspath(config)}: {error}") from None
    try:
        return _parse(base64.urlsafe_b64decode(os.fspath(config)))
    except ValueError:
        raise ConfigError(f"{os.fspath(config)} is neither a file nor a config in base64") from None


def _parse(raw: bytes) -> Mapping[str, Any]:
    text = raw.decode(json.detect_encoding(raw))
    if not text.strip():
        raise ValueError("it is empty")
    try:
        config = hjson.loads(text, object_pairs_hook=_without_duplicates)
    except IndexError:  # how hjson runs off the end of some unfinished texts
        raise ValueError("the text ends too early") from None
    if not isinstance(config, Mapping):
        raise ValueError("it does not hold an object with keys")
    return config


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for key, value in pairs:
        if key in keys:
            raise ValueError(f"the key {key!r} appears twice")
        keys[key] = value
    return keys


def near_misses(config: Mapping[str, Any]) -> list[str]:
    """A message for each key that looks like the section but will not be read as it."""
    messages = []
    for key, value in config.items():
        if key == SECTION:
            continue
        if difflib.SequenceMatcher(None, letters_of(str(key)), letters_of(SECTION)).ratio() >= 0.8:
            messages.append(f'the config key "{key}" is not read. Did you mean "{SECTION}"?')
        elif isinstance(value, Mapping) and SECTION in value:
            messages.append(f'"{SECTION}" inside "{key}" is not read. Move it to the top level of the config.')
    return messages


def settings_in(config: Mapping[str, Any]) -> Settings | None:
    """The settings of the section or, without one, of the environment variable. None if there is neither."""
    for message in near_misses(config):
        warn(message)
    return parse_section(config[SECTION]) if SECTION in config else settings_from_environment()


def effective_settings(config: Any) -> Settings:
    """What ``zero_ext.initialize`` goes by, for a DeepSpeed config in any form."""
    return settings_in(read_config(config)) or Settings()


def settings_from_environment() -> Settings | None:
    """The variable holds ``1`` or ``0``, or the section as JSON, perhaps in base64."""
    if not (text := os.getenv(VARIABLE, "").strip()):
        return None
    try:
        return parse_section(_section_in(text))
    except ValueError as error:
        raise ConfigError(f"the environment variable {VARIABLE}={text} is not valid:\n{error}") from None


def shell_safe(value: str) -> str:
    """A value of the variable with the same meaning, in characters that no shell or launcher changes."""
    value = value.strip()
    if len(value) > 1 and value[0] == value[-1] == "'":  # as written in .deepspeed_env
        value = value[1:-1].strip()
    return value if re.fullmatch(r"[\w=-]*", value) else base64.urlsafe_b64encode(value.encode()).decode()


def _section_in(text: str) -> Any:
    with contextlib.suppress(ValueError):
        return TypeAdapter(bool).validate_python(text)
    if not text.startswith("{"):
        with contextlib.suppress(ValueError):
            text = base64.urlsafe_b64decode(text).decode()
    try:
        return json.loads(text, object_pairs_hook=_without_duplicates)
    except (ValueError, RecursionError) as error:
        example = f"{VARIABLE}='" + '{"pipeline": {"stages": 2}}' + "'"
        raise ValueError(f"give 1, or the section as JSON, as in {example} ({error}).") from None
