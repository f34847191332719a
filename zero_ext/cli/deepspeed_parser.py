"""Asks DeepSpeed's own parser about a config, with no process group."""

import contextlib
import io
import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import ValidationError

from zero_ext.config.source import BATCH_KEYS

# DeepSpeed converts the values of its other sections, but hands on these, and those at the top level, as they are.
_TAKEN_AS_WRITTEN = (
    "optimizer",
    "scheduler",
    "pipeline",
    "activation_checkpointing",
    "aio",
    "autotuning",
    "checkpoint",
    "data_efficiency",
    "flops_profiler",
    "torch_autocast",
)
_NUMBER_OR_FLAG = re.compile(r"\s*([+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|true|false)\s*", re.IGNORECASE)


def quoted_values(config: Mapping[str, Any]) -> Iterator[str]:
    """A message for each number or flag that DeepSpeed would take for text. Its own error names no key."""
    from deepspeed.runtime import constants

    known = [name for name in vars(constants).values() if isinstance(name, str)]
    for key, value in config.items():
        if key in _TAKEN_AS_WRITTEN or (key in known and isinstance(value, str)):
            yield from _quoted_in(value, key)


def _quoted_in(value: Any, path: str) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _quoted_in(item, f"{path}.{key}")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _quoted_in(item, f"{path}[{index}]")
    elif isinstance(value, str) and _NUMBER_OR_FLAG.fullmatch(value):
        yield f'{path}: DeepSpeed takes "{value}" for text. Write {value.strip().lower()} without the quotes.'


def refusal_of(source: str, replicas: int | None) -> str | None:
    """Why DeepSpeed would refuse the config, or None. Without ``replicas``, any number that fits will do."""
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            _parse(source, replicas)
    except UnicodeDecodeError as error:
        return f"it cannot decode the file ({error}). Save it as UTF-8."
    except ValidationError as error:
        return "; ".join(f"{'.'.join(map(str, e['loc'])) or error.title}: {e['msg']}" for e in error.errors())
    except Exception as error:  # its checks raise assertions, type errors and more
        return " ".join(str(error).split()) or type(error).__name__
    finally:
        logging.disable(logging.NOTSET)
    return None


def _parse(source: str, replicas: int | None) -> None:
    from deepspeed.runtime.config import DeepSpeedConfig
    from deepspeed.runtime.tensor_parallel.init_utils import load_ds_config

    written = load_ds_config(source)
    config = _without_auto(written)
    if not any(key in config for key in BATCH_KEYS[:2]) and any(key in written for key in BATCH_KEYS):
        config[BATCH_KEYS[1]] = 1
    total, *factors = (config.get(key) for key in BATCH_KEYS)
    if replicas is None and all(isinstance(size, int) and size > 0 for size in (total, *factors)):
        replicas = total // (factors[0] * factors[1])

    class ForReplicas(DeepSpeedConfig):
        def _configure_train_batch_size(self) -> None:
            self.world_size = replicas or 1
            super()._configure_train_batch_size()

    ForReplicas(config)


def _without_auto(config: Any) -> Any:
    """Transformers and Accelerate fill in each ``"auto"`` before DeepSpeed sees it."""
    if not isinstance(config, dict):
        return config
    return {key: _without_auto(value) for key, value in config.items() if value != "auto"}
