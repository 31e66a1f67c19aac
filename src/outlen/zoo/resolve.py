"""From what a user calls a model, and `--zoo` or `$OUTLEN_ZOO`, to a checked folder on this machine."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from outlen.common.home import BUNDLED, bundled, home, private_dir
from outlen.errors import OutlenError, UsageError, needs_extra
from outlen.zoo.index import INDEX, Index, Ref, parse_ref, pick
from outlen.zoo.manifest import MANIFEST, Manifest
from outlen.zoo.stores.cache import cache_of, cached_index, fetch
from outlen.zoo.stores.folder import Folder
from outlen.zoo.stores.store import Store, Unreachable, WritableStore
from outlen.zoo.version import read_manifest

Location = str | os.PathLike[str] | None


def given(zoo: Location) -> str | None:
    """The location that the user chose, if any, in a form that does not depend on the working folder."""
    location = os.fspath(zoo or os.environ.get("OUTLEN_ZOO", ""))
    if not location or "://" in location:
        return location or None
    return os.path.abspath(os.path.expanduser(location))


def open_zoo(location: str) -> Store:
    """The store for a folder, or for a file://, http(s):// or s3:// address."""
    scheme, is_address, _ = location.partition("://")
    if not is_address:
        return bundled_zoo() if is_bundled(location) else Folder(Path(location))
    match scheme.lower():
        case "file":
            from urllib.parse import urlsplit
            from urllib.request import url2pathname

            return Folder(Path(url2pathname(urlsplit(location).path)))
        case "http" | "https":
            from outlen.zoo.stores.web import Web

            return Web(location)
        case "s3":
            with needs_extra("s3"):
                from outlen.zoo.stores.s3 import S3
            return S3(location)
    raise UsageError(f"A zoo cannot be at {scheme}://. Give a folder, or an s3://, http:// or https:// address.")


def user_zoo() -> Folder:
    """The zoo in this home."""
    return Folder(home() / "zoo", "your zoo")


def bundled_zoo() -> Folder:
    """The zoo that is shipped with outlen."""
    return Folder(bundled("zoo"), "the bundled zoo")


def is_bundled(location: str | None) -> bool:
    """Whether a location is the bundled zoo's."""
    return location == bundled_zoo().location


def default_zoos() -> list[tuple[Folder, Index]]:
    """Where names are looked up, in order, when no zoo is given."""
    zoos = (user_zoo(), bundled_zoo())
    return [(zoo, zoo.index(missing_ok=True)) for zoo in zoos]


def zoo_for(ref: Ref, zoo: Location) -> Store:
    """The zoo to look a name up in. The first that has the name decides, so numbers never mix two histories."""
    if ref.bundled:
        return bundled_zoo()
    if location := given(zoo):
        return open_zoo(location)
    zoos = default_zoos()
    for store, index in zoos:
        if ref.name in index.models or (ref.name in index.retired and (ref.version or ref.alias)):
            return store
    known = ", ".join(sorted({known for _, index in zoos for known in index.models})) or "nothing"
    raise OutlenError(
        f"There is no model {ref.name!r} in your zoo or the bundled one. They have: {known}. "
        "Publish it first, or give --zoo."
    )


def writable_zoo(zoo: Location) -> WritableStore:
    """The zoo to publish to: the one that the user chose, or else their own."""
    if not (location := given(zoo)):
        private_dir(home())
        return user_zoo()
    store = open_zoo(location)
    if not isinstance(store, WritableStore):
        raise OutlenError(
            f"{store.location} is a web address, which is read-only. "
            "Write to the folder or bucket that it serves, or to a folder that you then upload."
        )
    if isinstance(store, Folder) and store.root.exists() and not store.root.is_dir():
        raise OutlenError(f"{store.root} is a file, and a zoo is a folder. Give another --zoo.")
    return store


@dataclass(frozen=True)
class Found:
    """A version on this machine, and where it came from."""

    path: Path
    manifest: Manifest
    zoo: str | None = None  # its location; None for a version that was given as a folder
    source: str = ""
    aliases: tuple[str, ...] = ()
    offline: str | None = None  # why the zoo could not be reached, when the cache stood in for it
    hashes: bytes | None = field(default=None, repr=False)  # of its training requests, for a model held in memory

    @cached_property  # `serve` reads it for every request, and finding the bundled zoo takes system calls
    def ref(self) -> str:
        """The version as a command takes it, such as recipes:3 or bundled/general:2."""
        return str(Ref(self.manifest.name, self.manifest.version, bundled=is_bundled(self.zoo)))

    def describe(self) -> str:
        """The version and its source, for a message."""
        return f"{self.ref} from {self.source or f'the folder {self.path}'}"


def resolve(ref: str | os.PathLike[str], zoo: Location = None) -> Found:
    """Find a version's folder, `name`, `name:3` or `name@alias`, and fetch it if the zoo is remote."""
    if folder := as_folder(os.fspath(ref)):
        return Found(folder, read_manifest(folder))
    wanted = parse_ref(os.fspath(ref))
    return resolve_in(zoo_for(wanted, zoo), wanted)


def as_folder(ref: str) -> Path | None:
    """The folder that `ref` means, or None if it is a name. A folder without a manifest never hides a name."""
    if ref.startswith(BUNDLED):
        return None
    path = Path(os.path.abspath(os.path.expanduser(ref)))
    if ref and os.path.isfile(path / MANIFEST):
        return path
    if "://" in ref:
        raise UsageError("A model is not an address. Give its name, and the zoo's address as --zoo (zoo= in Python).")
    if not (ref in (".", "..") or "/" in ref or os.sep in ref or (ref.endswith(".onnx") and os.path.isfile(path))):
        return None
    if os.path.isfile(path / INDEX):
        raise OutlenError(f"{ref} is a whole zoo. Give a model's name, and --zoo {ref}")
    if os.path.isfile(path):
        raise OutlenError(f"{ref} is a file. Give the version's folder, which has {MANIFEST} beside the ONNX files.")
    reason = f"it has no {MANIFEST}" if os.path.isdir(path) else "it does not exist"
    raise OutlenError(
        f"{ref!r} is not a version's folder ({reason}), and is not a valid model name. "
        "Use the folder that 'outlen train' printed, name, name:3 or name@alias."
    )


def resolve_in(store: Store, ref: Ref) -> Found:
    """Find a version in one zoo. A remote zoo's is fetched into the cache, which stands in if the zoo is down."""

    def found(folder: Folder, index: Index, version: int, offline: str | None = None) -> Found:
        listing = index.models[ref.name]
        return Found(
            folder.root / ref.name / str(version),
            folder.manifest(ref.name, version, listing.versions[version])[0],
            store.location,
            f"{folder.label}, which cannot be reached" if offline else store.label,
            tuple(listing.aliases_of(version)),
            offline,
        )

    if isinstance(store, Folder):
        index = store.index()
        return found(store, index, pick(index, ref, store.label))
    cache = cache_of(store)
    try:
        version, index = fetch(store, ref, cache)
    except Unreachable as error:
        index = cached_index(cache)
        try:
            version = pick(index, ref, cache.label)
        except OutlenError:
            raise Unreachable(f"{error} There is no copy of {ref} in the cache.") from error
        return found(cache, index, version, str(error))
    return found(cache, index, version)
