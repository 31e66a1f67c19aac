"""What every kind of zoo location can do, and the checked reading that is built on it."""

import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress

from outlen.common.home import is_name
from outlen.errors import OutlenError
from outlen.zoo.index import INDEX, MAX_INDEX_BYTES, Index, IndexEntry, Ref, parse_index
from outlen.zoo.manifest import MANIFEST, Manifest
from outlen.zoo.version import MAX_MANIFEST_BYTES, REPAIR, check_file, parse_manifest, sha256

_NUMBER = re.compile(r"[1-9][0-9]{0,8}")


class Unreachable(OutlenError):
    """The zoo gave no answer, as opposed to a refusal. Only this lets a client fall back on its cache."""


class Conflict(OutlenError):
    """Another writer changed a file between its reading and its replacement."""


@contextmanager
def noting(problems: list[str]) -> Iterator[None]:
    """Add an OutlenError's message to `problems` and go on, so that damage hides nothing else. Unreachable passes."""
    try:
        yield
    except Unreachable:
        raise
    except OutlenError as error:
        problems.append(str(error))


class Store(ABC):
    """A place that holds a zoo's files."""

    location: str
    label: str  # as in "recipes:3 from <label>"

    @abstractmethod
    def read(self, path: str, limit: int) -> bytes:
        """At most `limit + 1` bytes of a file. Raises FileNotFoundError if there is none."""

    def where(self, path: str) -> str:
        """A file's full location, for a message."""
        return f"{self.location}/{path}"

    def stored(self) -> Iterator[tuple[str, int]]:
        """The names and numbers of the version folders, whatever the index says. Nothing, if it cannot be listed."""
        for name in filter(is_name, self.folders("")):
            for number in self.folders(name):
                with suppress(FileNotFoundError):
                    if _NUMBER.fullmatch(number):
                        self.read(f"{name}/{number}/{MANIFEST}", 0)
                        yield name, int(number)

    def folders(self, path: str) -> list[str]:
        """The names of the folders in a folder. There are none if this store cannot list them."""
        return []

    def index(self, missing_ok: bool = False) -> Index:
        """Read the index. With `missing_ok`, a place that holds no version yet has an empty one."""
        with suppress(FileNotFoundError):
            return self._index()
        if version := next(self.stored(), None):
            with suppress(FileNotFoundError):  # a first publisher may have come by meanwhile
                return self._index()
            raise OutlenError(
                f"{self.where(INDEX)} is missing, though the zoo holds versions, such as {Ref(*version)}. Restore it "
                f"from a copy, or rebuild it without its aliases: outlen zoo reindex --zoo {shlex.quote(self.location)}"
            )
        if missing_ok:
            return Index()
        raise OutlenError(
            f"There is no zoo at {self.location}: it has no {INDEX}. Check the location, or publish a model to it."
        )

    def _index(self) -> Index:
        return parse_index(self.read(INDEX, MAX_INDEX_BYTES), self.where(INDEX))

    def manifest(self, name: str, version: int, entry: IndexEntry) -> tuple[Manifest, bytes]:
        """A version's manifest, checked against the index, and its bytes."""
        path = f"{name}/{version}/{MANIFEST}"
        data = self._listed(path, MAX_MANIFEST_BYTES)
        # Parsed first, because "a newer format" or "an unsafe name" tells the user more than a hash does.
        manifest = parse_manifest(data, self.where(path))
        if sha256(data) != entry.manifest_sha256:
            raise OutlenError(
                f"{self.where(path)} is damaged or was changed: its SHA-256 hash is not the one in {INDEX}. {REPAIR}"
            )
        if (manifest.name, manifest.version) != (name, version):
            raise OutlenError(f"{self.where(path)} describes {manifest.name}:{manifest.version} instead. {REPAIR}")
        return manifest, data

    def file(self, manifest: Manifest, name: str) -> bytes:
        """One of a version's files, checked against its manifest."""
        path, expected = f"{manifest.name}/{manifest.version}/{name}", manifest.files[name]
        return check_file(self._listed(path, expected.size), expected, self.where(path))

    def files(self, name: str, version: int, entry: IndexEntry) -> dict[str, bytes]:
        """A whole version, checked, with the manifest last."""
        manifest, data = self.manifest(name, version, entry)
        return {file: self.file(manifest, file) for file in manifest.files} | {MANIFEST: data}

    def _listed(self, path: str, limit: int) -> bytes:
        try:
            return self.read(path, limit)
        except FileNotFoundError:
            raise OutlenError(f"{self.where(path)} is missing. {REPAIR}") from None


class WritableStore(Store):
    """A store that can be published to."""

    @abstractmethod
    def writing(self) -> AbstractContextManager[list[str]]:
        """Wraps any calls to the methods below. Yields warnings about what this store cannot promise."""

    @abstractmethod
    def create(self, folder: str, files: Mapping[str, bytes]) -> bool:
        """Put a version's files in place, in order. False if that number holds anything else."""

    @abstractmethod
    def overwrite(self, folder: str, files: Mapping[str, bytes]) -> None:
        """Write files, in order, over any that are there. The zoo's own folder is "". It may raise Conflict."""

    @abstractmethod
    def remove(self, folder: str, files: Iterable[str]) -> None:
        """Delete files of a version that nothing lists any more, in order."""

    @abstractmethod
    def update(self, change: Callable[[Index], Index]) -> Index:
        """Replace or start the index, and lose no other writer's change. `change` may be called more than once."""
