"""Adding versions to a zoo's files and index. release/publishing.py checks a model first."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from outlen.common.home import check_name
from outlen.common.times import now
from outlen.errors import OutlenError, UsageError
from outlen.zoo.hashes import keep_hashes, stored_hashes, without_hashes
from outlen.zoo.index import INDEX, Index, IndexEntry, Ref
from outlen.zoo.manifest import HASHES, MANIFEST, Manifest
from outlen.zoo.site import PAGE_NAMES, changing
from outlen.zoo.stores.store import WritableStore, noting
from outlen.zoo.version import (
    CARD,
    MAX_MANIFEST_BYTES,
    identity,
    read_file,
    read_manifest,
    seal,
    sha256,
)

MAX_TAKEN = 1000
"""How many numbers in a row may be held by other publishers, or by interrupted ones."""


@dataclass(frozen=True)
class Published:
    """The version that a publish led to."""

    manifest: Manifest
    new: bool  # False when the zoo had this model already
    warnings: tuple[str, ...]


def publish(
    folder: Path, store: WritableStore, name: str | None = None, prompt_hashes: bool = False, **about: str
) -> Published:
    """Give the model in a folder the next version number, unless the zoo has it already.

    `about` replaces the manifest's description or license.
    """
    source = replace(read_manifest(folder), **about)
    name = check_name(source.name if name is None else name, "model name")
    source, files = _files_to_publish(folder, replace(source, name=name), prompt_hashes)
    with changing(store) as warnings:
        index = store.index(missing_ok=True)
        _check_free(name, index)
        if not index.models:  # the index comes first, so that a version without one always means that it was lost
            index = store.update(lambda index: index)
        version, damaged = _intact_copy(store, index, source)
        warnings += [f"{name}:{n} is this same model, but its files are damaged. Remove it." for n in damaged]
        new = False
        if version is None:
            index, version, new = _add_version(store, index, source, files, damaged)

    manifest, _ = store.manifest(name, version, index.models[name].versions[version])
    if not prompt_hashes and HASHES in manifest.files:
        warnings.append(
            f"{name}:{version} was published with {HASHES}, which can confirm a guess at a prompt. "
            f"To take them out: outlen zoo remove-hashes --zoo {shlex.quote(store.location)}"
        )
    if prompt_hashes and HASHES not in manifest.files:
        warnings.append(f"{name}:{version} was published without {HASHES}. To add them, publish with another --name.")
    if unapplied := [field for field, text in about.items() if getattr(manifest, field) != text]:
        warnings.append(
            f"{name}:{version} keeps its {' and '.join(unapplied)}, since a published version never changes. Publish "
            f"with another --name, or first run: outlen zoo remove {name}:{version} --zoo {shlex.quote(store.location)}"
        )
    newest = max(index.models[name].versions)
    if version != newest and not new:
        warnings.append(f"The plain name {name} still means its newest version, {name}:{newest}.")
    return Published(manifest, new, tuple(warnings))


def _files_to_publish(folder: Path, manifest: Manifest, prompt_hashes: bool) -> tuple[Manifest, dict[str, bytes]]:
    """A folder's manifest and files. Unless the prompt hashes are asked for, they stay behind in this home."""
    files = {file: read_file(folder, manifest, file) for file in manifest.files if file not in (CARD, HASHES)}
    if prompt_hashes:
        return manifest, files | {HASHES: _hashes_to_publish(folder, manifest)}
    if HASHES in manifest.files:
        keep_hashes(manifest, read_file(folder, manifest, HASHES))
    return without_hashes(manifest), files


def _copies(index: Index, manifest: Manifest) -> list[int]:
    """The listed versions that are this same model, the oldest first."""
    same = identity(manifest)
    return sorted(n for n, entry in index.listing(manifest.name).versions.items() if entry.identity == same)


def _intact_copy(store: WritableStore, index: Index, manifest: Manifest) -> tuple[int | None, list[int]]:
    """The oldest version that is this same model and is whole, and the damaged ones before it."""
    damaged: list[int] = []
    for version in _copies(index, manifest):
        with noting([]):
            store.files(manifest.name, version, index.models[manifest.name].versions[version])
            return version, damaged
        damaged.append(version)
    return None, damaged


def _add_version(
    store: WritableStore, index: Index, manifest: Manifest, files: dict[str, bytes], damaged: list[int]
) -> tuple[Index, int, bool]:
    """Write a version and list it. Returns the new index, the model's number, and whether this call added it."""
    name = manifest.name
    used = (*index.listing(name).versions, *index.listing(name).removed)
    claimed, entry = _claim(store, manifest, files, max(used, default=0) + 1)

    def listed_as(index: Index) -> int | None:
        return next((version for version in _copies(index, manifest) if version not in damaged), None)

    def add(index: Index) -> Index:
        if listed_as(index):
            # A concurrent publisher of the same model got there first. Our files stay, unlisted: deleting them could
            # race with a third publisher.
            return index
        listing = index.listing(name)
        if claimed in listing.removed or listing.versions.get(claimed, entry).manifest_sha256 != entry.manifest_sha256:
            raise OutlenError(f"Another publisher took {name}:{claimed} meanwhile. Publish again.")
        return index.with_version(name, claimed, entry)

    index = store.update(add)
    version = listed_as(index) or claimed
    return index, version, index.models[name].versions[version] == entry


def _hashes_to_publish(folder: Path, manifest: Manifest) -> bytes:
    if (hashes := stored_hashes(folder, manifest)) is None:
        raise OutlenError(
            f"The prompt hashes of {folder} are only in the $OUTLEN_HOME that trained it. "
            "Publish it from there, or leave out --prompt-hashes."
        )
    return hashes


def _claim(store: WritableStore, source: Manifest, contents: dict[str, bytes], first: int) -> tuple[int, IndexEntry]:
    """Write the files under the first free number. They stay invisible until the index lists them."""
    for version in range(first, first + MAX_TAKEN):
        manifest, files = seal(replace(source, version=version), contents)
        if store.create(f"{manifest.name}/{version}", files):
            return version, IndexEntry(sha256(files[MANIFEST]), identity(manifest), now())
    raise OutlenError(
        f"{store.where(source.name)} has {MAX_TAKEN} versions that {INDEX} lacks. Run: outlen zoo reindex"
    )


def _check_free(name: str, index: Index) -> None:
    for taken in (INDEX, *PAGE_NAMES, *index.models):
        if name.lower() == taken.lower() and name not in index.models:
            raise UsageError(
                f"The name {name!r} would collide with {taken!r} in this zoo (some file systems ignore case). "
                "Choose another with --name."
            )


@dataclass(frozen=True)
class Reindexed:
    """The versions that `reindex` added to a zoo's index."""

    zoo: str
    added: tuple[str, ...]
    warnings: tuple[str, ...]


def reindex(store: WritableStore) -> Reindexed:
    """List every whole version that the index lacks, and start the index if it is missing."""
    found: dict[Ref, IndexEntry] = {}
    added: list[Ref] = []

    def add(index: Index) -> Index:
        added.clear()
        for ref, entry in found.items():
            listing = index.listing(ref.name)
            if ref.version not in (*listing.versions, *listing.removed):
                added.append(ref)
                index = index.with_version(ref.name, ref.version or 0, entry)
        return index

    if not (stored := sorted(store.stored())):
        raise OutlenError(f"There are no versions in {store.label}. Check the location.")
    with changing(store) as warnings:
        for name, version in stored:
            problems: list[str] = []
            with noting(problems):
                entry = IndexEntry(sha256(store.read(f"{name}/{version}/{MANIFEST}", MAX_MANIFEST_BYTES)))
                store.files(name, version, entry)
                manifest, _ = store.manifest(name, version, entry)
                found[Ref(name, version)] = IndexEntry(entry.manifest_sha256, identity(manifest), manifest.created)
            warnings += [f"{name}:{version} was left out. {problem}" for problem in problems]
        store.update(add)
    return Reindexed(store.location, tuple(map(str, added)), tuple(warnings))


def mark_registered(store: WritableStore, name: str) -> None:
    """Note in the index that a model is in MLflow's registry too."""
    with changing(store):
        store.update(lambda index: index.with_listing(name, replace(index.models[name], registered=True)))
