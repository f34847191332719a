"""The process-wide settings, and one call's departures from them."""

from typing import Any

from zero_ext.config.settings import GatherSettings, parse_section

_defaults = GatherSettings()


def set_defaults(settings: GatherSettings) -> None:
    global _defaults
    _defaults = settings


def settings_with(**overrides: Any) -> GatherSettings:
    """The defaults with each override that is not None, checked as the config's keys are."""
    given = {key: value for key, value in overrides.items() if value is not None}
    return parse_section({"gather": {**_defaults.model_dump(), **given}}).gather if given else _defaults
