"""Adding a version to a zoo, and moving an alias."""

from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from outlen.common.home import check_name
from outlen.errors import OutlenError, UsageError
from outlen.traces.record import now
from outlen.zoo.index import INDEX, Entry, Index, Ref, pick
from outlen.zoo.manifest import HASHES, MANIFEST, Manifest
from outlen.zoo.store import Unreachable, WritableStore
from outlen.zoo.version import CARD, check_feature_set, identity, read_file, read_manifest, seal, sha256

MAX_TAKEN = 1000
"""How many numbers in a row may be held by other publishers, or by interrupted ones."""


@dataclass(frozen=True)
class Published:
    manifest: Manifest
    new: bool  # False when the zoo had this model already
    warnings: tuple[str, ...]


def publish(folder: Path, store: WritableStore, name: str | None = None, prompt_hashes: bool = True) -> Published:
    """Give the model in a folder the next version number, unless the zoo has it already."""
    source = read_manifest(folder)
    name = check_name(source.name if name is None else name, "model name")
    for variant in source.variants:
        check_feature_set(source, variant)
    left_out = (CARD,) if prompt_hashes else (CARD, HASHES)
    contents = {file: read_file(folder, source, file) for file in source.files if file not in left_out}
    same = identity(source)
    damaged: set[int] = set()

    def twin(index: Index) -> int | None:
        versions = index.listing(name).versions
        return min((n for n in versions if versions[n].identity == same and n not in damaged), default=None)

    with store.writing() as warnings:
        index = store.index(missing_ok=True)
        _check_free(name, index)
        while version := twin(index):
            try:
                store.files(name, version, index.models[name].versions[version])
                break
            except Unreachable:
                raise
            except OutlenError:
                damaged.add(version)
        warnings += [f"{name}:{n} is this same model, but its files are damaged." for n in sorted(damaged)]

        new = False
        if version is None:
            first = max(index.listing(name).versions, default=0) + 1
            claimed, entry = _claim(store, replace(source, name=name), contents, first)

            def add(index: Index) -> Index:
                if twin(index):
                    # A concurrent publisher of the same model got there first. Our files stay, unlisted: deleting
                    # them could race with a third publisher.
                    return index
                if index.listing(name).versions.get(claimed, entry).manifest_sha256 != entry.manifest_sha256:
                    raise OutlenError(f"Another publisher took {name}:{claimed} meanwhile. Publish again.")
                return index.with_version(name, claimed, entry)

            index = store.update(add)
            version = twin(index) or claimed
            new = index.models[name].versions[version] == entry

    manifest, _ = store.manifest(name, version, index.models[name].versions[version])
    if not prompt_hashes and HASHES in manifest.files:
        warnings.append(f"{name}:{version} was published with {HASHES}, and a published version never changes.")
    if version != (newest := max(index.models[name].versions)) and not new:
        warnings.append(f"The plain name {name} still means its newest version, {name}:{newest}.")
    return Published(manifest, new, tuple(warnings))


def _claim(store: WritableStore, source: Manifest, contents: dict[str, bytes], first: int) -> tuple[int, Entry]:
    """Write the files under the first free number. They stay invisible until the index lists them."""
    for version in range(first, first + MAX_TAKEN):
        manifest, files = seal(replace(source, version=version), contents)
        if store.create(f"{manifest.name}/{version}", files):
            return version, Entry(sha256(files[MANIFEST]), identity(manifest), now())
    raise OutlenError(f"{store.where(source.name)} has {MAX_TAKEN} versions that {INDEX} lacks. Restore the index.")


def _check_free(name: str, index: Index) -> None:
    for taken in (INDEX, *index.models):
        if name.lower() == taken.lower() and name not in index.models:
            raise UsageError(
                f"The name {name!r} would collide with {taken!r} in this zoo (some file systems ignore case). "
                "Choose another with --name."
            )


def move_alias(
    store: WritableStore, name: str, version: int, alias: str, only_from: tuple[int | None, ...] | None = None
) -> tuple[int | None, list[str]]:
    """Point an alias at a version. Returns where it pointed before, and warnings.

    With `only_from`, it must still point at one of those: a comparison with any other model would be out of date.
    """
    seen: list[int | None] = []

    def move(index: Index) -> Index:
        pick(index, Ref(name, version), store.label)
        present = index.models[name].aliases.get(alias)
        if only_from is not None and present not in (*only_from, version):
            raise OutlenError(f"Someone moved {name}@{alias} to version {present} during the comparison. Run it again.")
        if present != version or not seen:  # a retried write may find its own first attempt
            seen.append(present)
        return index.with_alias(name, alias, version)

    with store.writing() as warnings:
        store.update(move)
    return seen[-1], warnings


def mark_registered(store: WritableStore, name: str) -> None:
    with store.writing():
        store.update(lambda index: index.with_listing(name, replace(index.models[name], registered=True)))
