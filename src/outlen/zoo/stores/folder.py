"""A zoo in a folder.

Writers take turns under a lock. Readers need none, since all that appears is renamed in.
"""

import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from outlen.common.locks import flocked
from outlen.zoo.index import INDEX, Index
from outlen.zoo.stores.store import WritableStore
from outlen.zoo.version import encode, read_up_to

_LOCK = ".outlen-lock"
_PARTIAL = ".outlen-partial-"


class Folder(WritableStore):
    """A zoo in a folder."""

    def __init__(self, root: Path, label: str | None = None) -> None:
        self.root = root
        self.location = str(root)
        self.label = label or f"the zoo at {root}"

    def read(self, path: str, limit: int) -> bytes:
        return read_up_to(self.root / path, limit)

    def folders(self, path: str) -> list[str]:
        with suppress(OSError):
            return sorted(entry.name for entry in (self.root / path).iterdir() if entry.is_dir())
        return []

    @contextmanager
    def writing(self) -> Iterator[list[str]]:
        self.root.mkdir(parents=True, exist_ok=True)
        with flocked(self.root / _LOCK, _open_lock):
            try:
                clear_partial(self.root)
                yield []
            finally:
                (self.root / _LOCK).unlink(missing_ok=True)

    def create(self, folder: str, files: Mapping[str, bytes]) -> bool:
        target = self.root / folder
        if target.exists():  # a publish was killed just before it reached the index: take it over if it is this one
            return all((target / name).is_file() and (target / name).read_bytes() == files[name] for name in files)
        with _staged(self.root, files) as staging:
            target.parent.mkdir(exist_ok=True)
            staging.rename(target)
        _sync(target.parent)
        return True

    def overwrite(self, folder: str, files: Mapping[str, bytes]) -> None:
        clear_partial(self.root / folder)
        write_files(self.root / folder, files)

    def remove(self, folder: str, files: Iterable[str]) -> None:
        for name in files:
            (self.root / folder / name).unlink(missing_ok=True)
        with suppress(OSError):  # someone keeps a file of their own there
            (self.root / folder).rmdir()

    def update(self, change: Callable[[Index], Index]) -> Index:
        before = self._index() if (self.root / INDEX).exists() else None
        if (after := change(before or Index())) != before:
            write_files(self.root, {INDEX: encode(after)})
        return after


def clear_partial(folder: Path) -> None:
    """Delete what a killed `write_files` left in a folder. The caller must hold the lock of that folder's writers."""
    for leftover in folder.glob(f"{_PARTIAL}*"):
        shutil.rmtree(leftover, ignore_errors=True)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write everything aside first, then rename: the whole folder if it is new, otherwise each file in order."""
    if folder.exists():
        with _staged(folder, files) as staging:
            for name in files:
                (staging / name).replace(folder / name)
        _sync(folder)
    else:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _staged(folder.parent, files) as staging:
            staging.rename(folder)
        _sync(folder.parent)


@contextmanager
def _staged(parent: Path, files: Mapping[str, bytes]) -> Iterator[Path]:
    staging = parent / f"{_PARTIAL}{secrets.token_hex(6)}"
    staging.mkdir()  # not mkdtemp, whose mode would hide the version from a web server or a teammate
    try:
        for name, data in files.items():
            with (staging / name).open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        _sync(staging)
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _sync(folder: Path) -> None:
    """Make renames durable, so that after a power cut the index never names a version that is not there."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError:
        pass  # Windows and some network file systems cannot sync a folder


def _open_lock(path: Path) -> int:
    flags = os.O_CREAT | getattr(os, "O_NOFOLLOW", 0)
    try:
        return os.open(path, os.O_RDWR | flags, 0o666)
    except PermissionError:
        if not os.access(path.parent, os.W_OK):
            raise
        return os.open(path, os.O_RDONLY | flags, 0o666)  # a teammate's
