"""The exceptions and the warning that every part shares."""

import warnings


class ZeroExtError(RuntimeError):
    """Base of the errors that zero_ext raises."""


class ConfigError(ZeroExtError, ValueError):
    """A setting is unknown, has a bad value, or does not fit the model or the job."""


class CheckpointError(ZeroExtError):
    """A save or a load failed, or was refused. Every rank raises it."""


class ZeroExtWarning(UserWarning):
    """Something that zero_ext did differently from what was asked, or that needs attention."""


def warn(message: str) -> None:
    warnings.warn(f"zero_ext: {message}", ZeroExtWarning, stacklevel=2)
