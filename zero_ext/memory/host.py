"""How much host memory this process has, and how much is left to it: the machine's or its container's."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil


class Headroom(NamedTuple):
    free: int
    total: int


class _Layout(NamedTuple):
    """The names that one version of Linux control groups uses."""

    limits: tuple[str, ...]
    usage: str
    page_cache: tuple[str, ...]


_LAYOUTS = {
    "cgroup": _Layout(
        ("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
    "cgroup2": _Layout(("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")),
}


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def anonymous_bytes() -> int:
    """Resident memory that no file backs."""
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


class HostMemory:
    def __init__(self, proc: Path = Path("/proc/self")) -> None:
        try:
            self._groups = list(_control_groups(proc))
        except (OSError, ValueError):  # not Linux
            self._groups = []

    def headroom(self) -> Headroom:
        machine = psutil.virtual_memory()
        limited = (_group_headroom(folder, layout, machine.total) for folder, layout in self._groups)
        return min([Headroom(machine.available, machine.total), *filter(None, limited)])


def _control_groups(proc: Path) -> Iterator[tuple[Path, _Layout]]:
    """The folders of the process's memory group and of its ancestors, any of which may set a limit."""
    memberships = {}
    for line in (proc / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            memberships["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in (proc / "mountinfo").read_text().splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind = filesystem.partition(" ")[0]
        if kind in memberships:
            root, mount_point = mount.split()[3:5]
            group = memberships[kind]
            # A container often has only its own group mounted, under a path of the host's.
            inside = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
            for folder in (Path(mount_point, part) for part in (inside, *inside.parents)):
                if (folder / _LAYOUTS[kind].usage).exists():
                    yield folder, _LAYOUTS[kind]


def _group_headroom(folder: Path, layout: _Layout, machine_total: int) -> Headroom | None:
    """None for a group with no limit. Limits are read each time, since a running container can be resized."""
    limit = min(_number_in(folder / name) or machine_total for name in layout.limits)
    if limit >= machine_total:
        return None
    statistics = dict(line.partition(" ")[::2] for line in _read(folder / "memory.stat").splitlines())
    # The usage includes cached files, which the kernel drops before it kills anything.
    page_cache = sum(int(statistics.get(name, 0)) for name in layout.page_cache)
    used = _number_in(folder / layout.usage) - page_cache
    return Headroom(max(limit - used, 0), limit)


def _number_in(path: Path) -> int:
    """Zero if the file is missing or says ``max``."""
    return int(text) if (text := _read(path).strip()).isdigit() else 0


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
