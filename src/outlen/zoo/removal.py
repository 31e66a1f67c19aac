"""Taking a version out of a zoo, or the prompt hashes out of all its versions."""

from contextlib import suppress

from msgspec.structs import replace

from outlen.common.times import now
from outlen.errors import OutlenError
from outlen.zoo.aliases import login_name
from outlen.zoo.hashes import keep_hashes, without_hashes
from outlen.zoo.index import Index, Move, Ref, pick
from outlen.zoo.manifest import HASHES, MANIFEST
from outlen.zoo.site import changing
from outlen.zoo.stores.store import WritableStore
from outlen.zoo.version import (
    CARD,
    CONTENTS,
    MAX_MANIFEST_BYTES,
    identity,
    parse_manifest,
    seal,
    sha256,
)


def check_removable(store: WritableStore, index: Index, name: str, version: int) -> None:
    """Raise OutlenError unless the zoo has this version, or files that its removal left, and no alias names it."""
    listing = index.listing(name)
    if version not in listing.removed or (name, version) not in store.stored():
        pick(index, Ref(name, version), store.label)
    if aliases := listing.aliases_of(version):
        names = ", ".join(f"{name}@{alias}" for alias in aliases)
        raise OutlenError(
            f"{name}:{version} is in use as {names}, so it was not removed. "
            f"First point that at another version: outlen zoo promote {name}:N {aliases[0]}"
        )


def remove_version(store: WritableStore, name: str, version: int) -> list[str]:
    """Delete a version that no alias names, and return warnings. Calling it again finishes an interrupted call.

    A notice takes the place of its card. That keeps the number taken even if the index is lost, since a publisher
    passes over a number whose card is not its own.
    """

    def unlist(index: Index) -> Index:
        if version in index.listing(name).removed:
            return index
        check_removable(store, index, name, version)
        removal = Move("", None, version, "remove", now(), user=login_name())
        return index.without_version(name, version).with_move(name, removal)

    folder, files = f"{name}/{version}", set(CONTENTS)
    with suppress(OutlenError, FileNotFoundError):  # a damaged version can be removed too
        files |= set(parse_manifest(store.read(f"{folder}/{MANIFEST}", MAX_MANIFEST_BYTES), folder).files)
    notice = f"# {name}:{version}\n\nThis version was removed. Keep this file: it stops the number from being reused.\n"
    with changing(store) as warnings:
        if store.update(unlist).listing(name).registered:
            warnings.append(f"{name} is registered in MLflow, which keeps its own copy. Delete that one there.")
        store.overwrite(folder, {CARD: notice.encode()})
        store.remove(folder, [*sorted(files - {CARD}), MANIFEST])
    return warnings


def remove_hashes(store: WritableStore) -> list[Ref]:
    """Take all digests of prompts out of a zoo's versions, and keep the hashes in this home. Returns those changed.

    Numbers, aliases and predictions stay as they are. Calling it again finishes a call that was interrupted.
    """
    store.index()  # a mistyped location is an error, and no empty zoo
    with changing(store):
        stored = sorted(store.stored())
        return [Ref(name, version) for name, version in stored if _remove_hashes(store, name, version)]


def _remove_hashes(store: WritableStore, name: str, version: int) -> bool:
    folder = f"{name}/{version}"
    data = store.read(f"{folder}/{MANIFEST}", MAX_MANIFEST_BYTES)
    manifest = parse_manifest(data, store.where(f"{folder}/{MANIFEST}"))
    cleaned = without_hashes(manifest)
    if cleaned != manifest:
        if HASHES in manifest.files:
            with suppress(OutlenError):  # someone has already deleted the file by hand
                keep_hashes(manifest, store.file(manifest, HASHES))
        _, files = seal(cleaned, {file: store.file(manifest, file) for file in cleaned.files if file != CARD})
        data = files[MANIFEST]
        store.overwrite(folder, {CARD: files[CARD], MANIFEST: data})

    def relist(index: Index) -> Index:
        entry = index.listing(name).versions.get(version)
        if entry is None or entry.identity != identity(manifest):
            return index
        return index.with_version(name, version, replace(entry, manifest_sha256=sha256(data)))

    store.update(relist)
    store.remove(folder, [HASHES])
    return cleaned != manifest
