"""Replaces several files of a folder in one step, so that a kill leaves all the old ones or all the new ones.

No file system renames several files at once. So each name first becomes a symbolic link through ``current``, which
leads to the old files. One rename turns ``current`` to the new files, and these then take the links' places.
"""

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
import socket
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from zero_ext.errors import warn

_PREFIX = ".saving-"
_ABANDONED_SECONDS = 24 * 3600


class Staging:
    """A hidden subfolder of ``folder``. Write files to ``new``, call ``publish``, and ``close`` it in any case."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._root = folder, folder / f"{_PREFIX}{socket.gethostname()}-{secrets.token_hex(4)}"
        self.new, self._old, self._current = (self._root / name for name in ("new", "old", "current"))
        folder.mkdir(parents=True, exist_ok=True)
        with self.exclusive():
            for other in filter(_is_abandoned, list(folder.glob(f"{_PREFIX}*"))):
                _settle(other)
            self.new.mkdir(parents=True)
            self._alive = (self._root / "alive").open("w")
            _lock(self._alive.fileno())

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Other writers to the folder wait."""
        path = self._folder / ".saving.lock"
        while True:
            with path.open("a") as file:
                _lock(file.fileno())
                if _is_file(file.fileno(), path):  # or else its last holder has removed it
                    try:
                        yield
                        return
                    finally:
                        path.unlink(missing_ok=True)

    def publish(self, obsolete: set[str], entries: Sequence[str], marker: str) -> None:
        """Put the new files in the place of ``obsolete`` and of their namesakes. Call it within ``exclusive``.

        Readers start from ``entries``. They look for ``marker`` by listing the folder, so a dangling link counts.
        """
        for path in [path for path in self.new.rglob("*") if path.is_file()]:
            with path.open("rb") as file:
                os.fsync(file)  # or a power cut could leave a hollow file behind the rename
            if path.parent != self.new:
                (target := self._folder / path.relative_to(self.new)).parent.mkdir(parents=True, exist_ok=True)
                path.replace(target)
        new = {path.name for path in self.new.iterdir() if path.is_file()}
        old = {name for name in obsolete | new if os.path.lexists(self._folder / name)}
        if old.intersection(entries) and self._keep(old):
            self._switch(old, new, marker)
            _settle(self._root)
            return
        for name in sorted(old - new | old.intersection(entries), key=lambda name: name not in entries):
            (self._folder / name).unlink(missing_ok=True)
        for name in sorted(new, key=lambda name: (name in entries, name == marker)):
            (self.new / name).replace(self._folder / name)

    def close(self) -> None:
        with self._alive:
            _settle(self._root)

    def _keep(self, names: set[str]) -> bool:
        """Give the old files second names, if the file system has links."""
        self._old.mkdir()
        try:
            self._current.symlink_to(self._old.name)
            for name in names:
                if (path := self._folder / name).is_symlink():
                    (self._old / name).symlink_to(path.resolve())
                else:
                    (self._old / name).hardlink_to(path)
        except OSError as error:
            warn(f"cannot make links in {self._folder} ({error}), so its files are replaced one by one.")
            return False
        return True

    def _switch(self, old: set[str], new: set[str], marker: str) -> None:
        comes, goes = marker in new - old, marker in old - new
        for name in sorted((old | new) - {marker} if comes or goes else old | new):
            if comes and name in new:  # nothing reads it without the marker
                (self.new / name).replace(self._folder / name)
            else:
                self._link(self._folder / name, self._current.relative_to(self._folder) / name)
        if not (comes or goes):
            self._link(self._current, Path(self.new.name))
            return
        # The marker must come or go with the same rename, so one link is the marker in the folder and ``current`` in
        # here. It is relative, and leads to the marker's file from there and to a set of files from here.
        pivot = Path(self._root.name, "pivot")
        shutil.copy((self.new if comes else self._old) / marker, self._folder / pivot)
        (self._root / pivot).parent.mkdir()
        (self._root / pivot).symlink_to(Path("..", (self._old if comes else self.new).name))
        source, target = (self._current, self._folder / marker) if comes else (self._folder / marker, self._current)
        self._link(source, pivot)
        source.replace(target)

    def _link(self, path: Path, target: Path) -> None:
        (self._root / "link").symlink_to(target)
        (self._root / "link").replace(path)


def _settle(root: Path) -> None:
    """Replace each link into ``root`` with what it leads to now, and remove ``root``."""
    for path in list(root.parent.iterdir()):
        with contextlib.suppress(FileNotFoundError):
            if path.is_symlink() and (target := path.readlink()).parts[:1] == (root.name,):
                if os.path.lexists(root.parent / target):
                    (root.parent / target).replace(path)
                else:
                    path.unlink()
    shutil.rmtree(root, ignore_errors=True)


def _is_abandoned(root: Path) -> bool:
    """Some shared file systems keep a lock to its node, so only its age tells of another node's writer."""
    try:
        is_old = time.time() - root.stat().st_mtime > _ABANDONED_SECONDS
        with (root / "alive").open("a") as file:
            is_free = _lock(file.fileno(), fcntl.LOCK_NB)
    except OSError:
        return False
    return is_old or (is_free and root.name.rpartition("-")[0] == f"{_PREFIX}{socket.gethostname()}")


def _lock(descriptor: int, flags: int = 0) -> bool:
    """False on a file system that has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        return False
    return True


def _is_file(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError:
        return False
