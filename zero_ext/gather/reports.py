"""Where a gather was called from, and the errors and warnings that point there."""

import contextlib
import os
import sys
import warnings
from types import FrameType
from typing import NamedTuple

from zero_ext.errors import ZeroExtError, ZeroExtWarning

_OUR_FOLDER = os.path.dirname(__file__) + os.sep


class GatherError(ZeroExtError):
    """A gather was refused, or was rolled back because of another rank. The shards are as they were."""

    def __str__(self) -> str:
        return f"GatheredParameters: {super().__str__()}"


class CallSite(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def call_site() -> CallSite:
    """The caller's ``with`` or ``for``, looking through wrappers such as Accelerate's and PEFT's."""
    frame = sys._getframe(1)
    while frame.f_back is not None and _is_plumbing(frame, frame.f_back):
        frame = frame.f_back
    return CallSite(frame.f_code.co_filename, frame.f_lineno)


def _is_plumbing(frame: FrameType, caller: FrameType) -> bool:
    file = frame.f_code.co_filename
    is_wrapper = caller.f_code.co_filename == contextlib.__file__ and caller.f_code.co_name == "__enter__"
    return is_wrapper or file == contextlib.__file__ or file.startswith(_OUR_FOLDER)


_warned: set[tuple[CallSite, str]] = set()


def warn_once(site: CallSite, message: str) -> None:
    # Python's own record of what it has shown is wiped whenever any library touches the warning filters.
    if (site, message) not in _warned:
        warnings.warn_explicit(f"zero_ext: {message}", ZeroExtWarning, site.file, site.line)
        _warned.add((site, message))
