"""How much host memory this process has, and how much is left to it: the machine's or its container's."""

import functools
import mmap
import os
import re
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
_MEMINFO = re.compile(rb"MemTotal: *(?P<total>\d+) kB\n.*\nMemAvailable: *(?P<available>[1-9]\d*) kB")


def resident_bytes() -> int:
    return _resident_and_shared()[0]


def anonymous_bytes() -> int:
    """Resident memory that no file backs."""
    resident, shared = _resident_and_shared()
    return resident - shared


def _resident_and_shared() -> tuple[int, int]:
    if not (counts := _read("/proc/self/statm")):
        return psutil.Process().memory_info().rss, 0
    resident, shared = counts.split()[1:3]
    return int(resident) * mmap.PAGESIZE, int(shared) * mmap.PAGESIZE


def _read(path: str) -> bytes:
    """One of the kernel's small files, or nothing if it cannot be read."""
    try:
        return b"" if (descriptor := _opened(path, os.getpid())) is None else os.pread(descriptor, 8192, 0)
    except OSError:
        return b""


@functools.cache
def _opened(path: str, pid: int) -> int | None:
    """It stays open, since opening it takes longer than reading it, and the step hook reads often."""
    try:
        return os.open(path, os.O_RDONLY)
    except (FileNotFoundError, PermissionError):
        return None


class HostMemory:
    def __init__(self, proc: Path = Path("/proc/self")) -> None:
        try:
            self._groups = list(_control_groups(proc))
        except (OSError, ValueError):  # not Linux
            self._groups = []

    def headroom(self) -> Headroom:
        least = machine = _machine_headroom()
        for folder, layout in self._groups:
            least = min(least, _group_headroom(folder, layout, machine.total) or least)
        return least


def _machine_headroom() -> Headroom:
    if found := _MEMINFO.match(_read("/proc/meminfo")):
        return Headroom(int(found["available"]) * 1024, int(found["total"]) * 1024)
    machine = psutil.virtual_memory()
    return Headroom(machine.available, machine.total)


def _control_groups(proc: Path) -> Iterator[tuple[str, _Layout]]:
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
                    yield str(folder), _LAYOUTS[kind]


def _group_headroom(folder: str, layout: _Layout, machine_total: int) -> Headroom | None:
    """None for a group with no limit. Limits are read each time, since a running container can be resized."""
    limit = min(_number_in(f"{folder}/{name}") or machine_total for name in layout.limits)
    if limit >= machine_total:
        return None
    statistics = dict(line.partition(" ")[::2] for line in _read(f"{folder}/memory.stat").decode().splitlines())
    # The usage includes cached files, which the kernel drops before it kills anything.
    page_cache = sum(int(statistics.get(name, 0)) for name in layout.page_cache)
    used = _number_in(f"{folder}/{layout.usage}") - page_cache
    return Headroom(max(limit - used, 0), limit)


def _number_in(path: str) -> int:
    """Zero if the file is missing or says ``max``."""
    return int(text) if (text := _read(path).strip()).isdigit() else 0
