"""Which DeepSpeed releases are known to work, and whether this one has the names that a part needs."""

import functools
import importlib
from collections.abc import Iterable

import deepspeed
from packaging.version import Version

from zero_ext.errors import ZeroExtError, warn

OLDEST, NEWEST = Version("0.18.9"), Version("0.20.3")


def installed() -> Version:
    return Version(Version(deepspeed.__version__).base_version)


@functools.cache
def check_release() -> None:
    release = installed()
    if release < OLDEST:
        raise ZeroExtError(f"zero_ext needs DeepSpeed {OLDEST} or later, and {release} is installed.")
    if release > NEWEST:
        warn(f"DeepSpeed {release} is newer than {NEWEST}, the last release that zero_ext was tested with.")


def has(name: str) -> bool:
    """Whether ``name``, written as ``"package.module:Class.attribute"``, exists."""
    module, _, attributes = name.partition(":")
    try:
        functools.reduce(getattr, filter(None, attributes.split(".")), importlib.import_module(module))
    except (ImportError, AttributeError):
        return False
    return True


def require(part: str, names: Iterable[str], switch_off: str) -> None:
    """Refuse at start-up a part that would otherwise fail in mid-run."""
    if missing := [name for name in names if not has(name)]:
        raise ZeroExtError(
            f"zero_ext's {part} needs {', '.join(missing)}, which DeepSpeed {deepspeed.__version__} lacks. "
            f"Install a release from {OLDEST} to {NEWEST}, or set {switch_off} in the zero_ext section."
        )
