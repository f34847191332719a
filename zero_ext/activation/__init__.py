"""A config section goes in, and the parts are switched on.

The start-up hook imports this package while ``import deepspeed`` is still under way, perhaps from
within one of the parts. So this file imports DeepSpeed and the parts only inside its functions.
"""

import enum
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from zero_ext._startup import ZeroExtFinder
from zero_ext.activation.auto_values import keep_from_accelerate
from zero_ext.activation.launcher import forward_variable
from zero_ext.config.settings import Settings
from zero_ext.config.source import SECTION, VARIABLE, read_config, settings_in
from zero_ext.errors import ConfigError, warn
from zero_ext.patching import Patches

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


class WithoutSection(enum.Enum):
    """What a config that has no section means. It depends on the way in."""

    STOCK = enum.auto()
    STOCK_WITH_WARNING = enum.auto()
    DEFAULTS = enum.auto()


_without_section = WithoutSection.STOCK
_entry_points = Patches()
_initializing: list[None] = []  # an entry for each call of initialize that is under way


def arm(without_section: WithoutSection | None = None) -> None:
    """Watch the calls by which a config reaches DeepSpeed. Nothing else changes until one has the section."""
    import deepspeed

    global _without_section
    _without_section = without_section or _without_section
    if not _entry_points:
        _entry_points.wrap(deepspeed, "initialize", _watched_initialize)
        _entry_points.wrap(deepspeed.zero.Init, "__init__", _watched_sharding)
        _entry_points.wrap(deepspeed.DeepSpeedEngine, "__init__", _watched_engine)
        forward_variable(_entry_points)
        keep_from_accelerate(_entry_points)


def arm_on_import(without_section: WithoutSection) -> None:
    """Do what the start-up hook does, whether or not that is installed or switched off."""
    global _without_section
    _without_section = without_section
    if "deepspeed" in sys.modules:
        arm()
    else:
        sys.meta_path.insert(0, ZeroExtFinder(always=True))  # type: ignore[arg-type]


def install() -> None:
    """Switch the plugin on for this process, with the defaults for any config that has no section."""
    arm(WithoutSection.DEFAULTS)
    from zero_ext.activation import parts

    parts.switch_on(Settings())


def uninstall() -> None:
    """Give DeepSpeed its own names back. Engines that were already built stay as they are."""
    from zero_ext.activation import parts, splitting

    global _without_section
    _without_section = WithoutSection.STOCK
    parts.switch_off()
    splitting.framework_patches.undo()
    _entry_points.undo()


def initialize(*args: Any, **kwargs: Any) -> Any:
    """``deepspeed.initialize`` with the plugin on. A config that has no section gets the defaults."""
    import deepspeed

    return _initialize(deepspeed.initialize, WithoutSection.DEFAULTS, args, kwargs)


@contextmanager
def defaults_apply() -> Iterator[None]:
    """Within the block, DeepSpeed's entry points treat a config that has no section as asking for the defaults."""
    before = _without_section
    arm(WithoutSection.DEFAULTS)
    try:
        yield
    finally:
        arm(before)


def _watched_initialize(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return stock(*args, **kwargs) if _initializing else _initialize(stock, _without_section, args, kwargs)


def _initialize(stock: Callable[..., Any], without_section: WithoutSection, args: tuple, kwargs: dict[str, Any]) -> Any:
    given = inspect.signature(stock).bind(*args, **kwargs).arguments
    from_command_line = (getattr(given.get("args"), name, None) for name in ("deepscale_config", "deepspeed_config"))
    config, settings = _read([given.get("config"), given.get("config_params"), *from_command_line], without_section)
    if splitting := sys.modules.get("zero_ext.activation.splitting"):  # or no model has been split
        settings = splitting.with_earlier_ring(given.get("model"), settings)
    _initializing.append(None)
    try:
        if settings is not None:
            from zero_ext.activation import parts

            return parts.build_engine(functools.partial(stock, *args, **kwargs), given, settings, config)
        if without_section is WithoutSection.STOCK_WITH_WARNING:
            warn(
                f'the config that reached DeepSpeed has no "{SECTION}" section, so this engine is stock. Add '
                f'"{SECTION}": {{}} to the DeepSpeed JSON file, or set the environment variable {VARIABLE}=1. '
                "Accelerate does not pass on a section that stands in its own YAML file."
            )
        return stock(*args, **kwargs)
    finally:
        _initializing.pop()


def _watched_engine(stock: Callable[..., Any], engine: "DeepSpeedEngine", /, *args: Any, **kwargs: Any) -> None:
    """A script that constructs its engine itself goes past ``initialize``, and so past the plugin."""
    stock(engine, *args, **kwargs)
    kind = type(engine)
    if _initializing or any(base.__module__.startswith("zero_ext.") for base in kind.__mro__):
        return
    settings = settings_in(engine._config._param_dict)
    if settings is not None and settings.enabled:
        warn(
            f"this {kind.__name__} was constructed directly and not by initialize, so the zero_ext settings are not "
            "applied to it. Call deepspeed.initialize. For a pipeline engine of your own, subclass "
            "zero_ext.PipelineEngine and set the module's engine_class to it."
        )


def _watched_sharding(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """``from_pretrained`` gathers long before ``initialize``, but after ``zero.Init`` has seen the config."""
    given = inspect.signature(stock).bind(*args, **kwargs).arguments
    _, settings = _read([given.get("config"), given.get("config_dict_or_path")], _without_section)
    stock(*args, **kwargs)
    if settings is not None:
        from zero_ext.activation import parts

        parts.begin_sharding(given["self"], settings)


def _read(candidates: list[Any], without_section: WithoutSection) -> tuple[Mapping[str, Any], Settings | None]:
    """The first config that is given, and the plugin's settings for it."""
    takes_defaults = without_section is WithoutSection.DEFAULTS
    try:
        config = read_config(next((candidate for candidate in candidates if candidate is not None), {}))
    except ConfigError:
        if takes_defaults:
            raise
        return {}, None  # nobody is known to want the plugin, so the error is DeepSpeed's to raise
    return config, settings_in(config) or (Settings() if takes_defaults else None)
