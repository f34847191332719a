"""The pipeline engine: one executor over schedules held as data.

It stands in for ``deepspeed.pipe``, with a ``PipelineModule`` of its own. Names load on first use, so that schedules,
plans and the simulator can be imported without torch.
"""

import importlib
import importlib.util
from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("_") or not name.isidentifier() or importlib.util.find_spec(f"{__name__}.{name}"):
        raise AttributeError(name)
    return getattr(
        importlib.import_module(f"{__name__}.module" if name == "PipelineModule" else "deepspeed.pipe"), name
    )
