"""A config section goes in, and the parts are switched on.

The start-up hook imports this package while ``import deepspeed`` is still under way, perhaps from
within one of the parts. So this file imports DeepSpeed and the parts only inside its functions.
"""

import enum
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from zero_ext._startup import ZeroExtFinder
from zero_ext.config import SECTION, Settings, read_config, settings_in
from zero_ext.errors import ConfigError, warn


class WithoutSection(enum.Enum):
    """What a config that has no section means. It depends on the way in."""

    STOCK = enum.auto()
    STOCK_WITH_WARNING = enum.auto()
    DEFAULTS = enum.auto()


_without_section = WithoutSection.STOCK
_replaced: dict[tuple[Any, str], Callable[..., Any]] = {}


def arm(without_section: WithoutSection | None = None) -> None:
    """Watch the two calls by which a config reaches DeepSpeed. Nothing else changes until one has the section."""
    import deepspeed

    global _without_section
    _without_section = without_section or _without_section
    if not _replaced:
        _replace(deepspeed, "initialize", _watched_initialize)
        _replace(deepspeed.zero.Init, "__init__", _watched_sharding)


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
    from zero_ext.activation import parts

    global _without_section
    _without_section = WithoutSection.STOCK
    parts.switch_off()
    while _replaced:
        (owner, name), stock = _replaced.popitem()
        setattr(owner, name, stock)


def initialize(*args: Any, **kwargs: Any) -> Any:
    """``deepspeed.initialize`` with the plugin on. A config that has no section gets the defaults."""
    import deepspeed

    stock = _replaced.get((deepspeed, "initialize"), deepspeed.initialize)
    return _initialize(stock, WithoutSection.DEFAULTS, args, kwargs)


@contextmanager
def defaults_apply() -> Iterator[None]:
    """Within the block, DeepSpeed's entry points treat a config that has no section as asking for the defaults."""
    before = _without_section
    arm(WithoutSection.DEFAULTS)
    try:
        yield
    finally:
        arm(before)


def _replace(owner: Any, name: str, watcher: Callable[..., Any]) -> None:
    stock = _replaced[owner, name] = getattr(owner, name)

    @functools.wraps(stock)
    def watched(*args: Any, **kwargs: Any) -> Any:
        # A script may have bound this function by name before uninstall().
        return watcher(stock, args, kwargs) if _replaced else stock(*args, **kwargs)

    setattr(owner, name, watched)


def _watched_initialize(stock: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    return _initialize(stock, _without_section, args, kwargs)


def _initialize(stock: Callable[..., Any], without_section: WithoutSection, args: tuple, kwargs: dict[str, Any]) -> Any:
    given = inspect.signature(stock).bind(*args, **kwargs).arguments
    from_command_line = (getattr(given.get("args"), name, None) for name in ("deepscale_config", "deepspeed_config"))
    candidates = [given.get("config"), given.get("config_params"), *from_command_line]
    settings = _settings(candidates, without_section)
    if settings is None:
        if without_section is WithoutSection.STOCK_WITH_WARNING:
            warn(f'the config has no "{SECTION}" section, so this engine is stock. Add "{SECTION}": {{}} to it.')
        return stock(*args, **kwargs)
    from zero_ext.activation import parts

    config = read_config(next((candidate for candidate in candidates if candidate is not None), {}))
    return parts.build_engine(functools.partial(stock, *args, **kwargs), given, settings, config)


def _watched_sharding(stock: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> None:
    """``from_pretrained`` gathers long before ``initialize``, but after ``zero.Init`` has seen the config."""
    given = inspect.signature(stock).bind(*args, **kwargs).arguments
    settings = _settings([given.get("config"), given.get("config_dict_or_path")], _without_section)
    stock(*args, **kwargs)
    if settings is not None:
        from zero_ext.activation import parts

        parts.begin_sharding(given["self"], settings)


def _settings(candidates: list[Any], without_section: WithoutSection) -> Settings | None:
    config: Any = next((candidate for candidate in candidates if candidate is not None), {})
    try:
        keys = read_config(config)
    except ConfigError:
        if without_section is WithoutSection.DEFAULTS:
            raise
        return None  # nobody is known to want the plugin, so the error is DeepSpeed's to raise
    return settings_in(keys) or (Settings() if without_section is WithoutSection.DEFAULTS else None)
