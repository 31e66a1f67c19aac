"""The local copy of a remote zoo. It is itself a zoo in a folder, so it can be read while the remote one is away."""

import os
import shutil
from contextlib import suppress

from outlen.common.home import home, private_dir
from outlen.errors import OutlenError
from outlen.zoo.index import INDEX, Index, Listing, Ref, pick
from outlen.zoo.manifest import HASHES
from outlen.zoo.stores.folder import Folder, clear_partial, write_files
from outlen.zoo.stores.store import Store
from outlen.zoo.version import encode, sha256


def cache_of(remote: Store) -> Folder:
    """The folder in this home that holds what was fetched from a remote zoo."""
    key = remote.location
    if key.startswith("s3:"):  # the same bucket name on another server is another zoo
        key += f" {os.environ.get('AWS_ENDPOINT_URL_S3') or os.environ.get('AWS_ENDPOINT_URL', '')}"
    return Folder(home() / "cache" / sha256(os.fsencode(key))[:16], f"the cache of {remote.location}")


def cached_index(cache: Folder) -> Index:
    """A cache's index. It is empty if it is missing or damaged, since a cache can always be filled again."""
    with suppress(OutlenError):
        return cache.index()
    return Index()


def _forget_removed(cache: Folder, ref: Ref, remote: Listing) -> None:
    """Drop the versions and the alias that the zoo has removed, so that a start without it brings none back."""

    def without_removed(index: Index) -> Index:
        held = index.listing(ref.name)
        versions = {n: entry for n, entry in held.versions.items() if n not in remote.removed}
        aliases = {
            alias: version
            for alias, version in held.aliases.items()
            if version in versions and (alias != ref.alias or alias in remote.aliases)
        }
        return index.with_listing(ref.name, Listing(versions, aliases))

    ours = cached_index(cache)
    if without_removed(ours).listing(ref.name) != ours.listing(ref.name):
        with suppress(OSError), cache.writing():
            cache.update(without_removed)
            for version in remote.removed:
                shutil.rmtree(cache.root / ref.name / str(version), ignore_errors=True)


def fetch(remote: Store, ref: Ref, cache: Folder) -> tuple[int, Index]:
    """Make sure that the cache holds, whole, the version that `ref` means now. Returns it and the remote index."""
    index = remote.index()
    _forget_removed(cache, ref, index.listing(ref.name))
    version = pick(index, ref, remote.label)
    theirs = index.models[ref.name]
    files = None
    try:
        cache.files(ref.name, version, theirs.versions[version])
    except OutlenError:
        files = remote.files(ref.name, version, theirs.versions[version])

    def merged(ours: Index) -> Index:
        return ours.with_listing(ref.name, _cached_listing(ours.listing(ref.name), theirs, version))

    ours = cached_index(cache)
    if files is None and merged(ours) == ours:
        return version, index  # nothing is written, so a read-only home works
    private_dir(home())
    with cache.writing():
        clear_partial(cache.root / ref.name)
        if files is not None:
            write_files(cache.root / ref.name / str(version), files)
            if HASHES not in files:  # the zoo may have taken them out since the last fetch
                cache.remove(f"{ref.name}/{version}", [HASHES])
        write_files(cache.root, {INDEX: encode(merged(cached_index(cache)))})
        for number in set(cache.folders(ref.name)) - set(map(str, theirs.versions)):
            if number.isdecimal() and int(number) < max(theirs.versions):  # the zoo has deleted it
                shutil.rmtree(cache.root / ref.name / number, ignore_errors=True)
    return version, index


def _cached_listing(held: Listing, remote: Listing, fetched: int) -> Listing:
    """The part of a remote listing that the cache holds, once it has one more version."""
    versions = {n: entry for n, entry in remote.versions.items() if n == fetched or held.versions.get(n) == entry}
    aliases = {}
    for alias, target in remote.aliases.items():
        if target in versions:
            aliases[alias] = target
        elif held.aliases.get(alias) in versions:  # it keeps its old target, so that it still works offline
            aliases[alias] = held.aliases[alias]
    return Listing(versions, aliases)
