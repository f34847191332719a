"""The ``"zero_ext"`` section of a DeepSpeed config: finding it, reading it and checking it."""

from zero_ext.config.settings import (
    CacheSettings,
    GatherSettings,
    PipelineSettings,
    Settings,
    WatchSettings,
    parse_section,
)
from zero_ext.config.sizes import format_bytes, parse_bytes
from zero_ext.config.source import (
    SECTION,
    VARIABLE,
    effective_settings,
    near_misses,
    read_config,
    settings_from_environment,
    settings_in,
    shell_safe,
)

__all__ = [
    "SECTION",
    "VARIABLE",
    "CacheSettings",
    "GatherSettings",
    "PipelineSettings",
    "Settings",
    "WatchSettings",
    "effective_settings",
    "format_bytes",
    "near_misses",
    "parse_bytes",
    "parse_section",
    "read_config",
    "settings_from_environment",
    "settings_in",
    "shell_safe",
]
