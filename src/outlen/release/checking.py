"""`zoo verify`: whether versions are undamaged, and still predict what they should."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from outlen.model.verify import load_checked
from outlen.zoo.index import INDEX, Listing, Ref, parse_ref, pick
from outlen.zoo.manifest import Manifest
from outlen.zoo.resolve import Found, Location, as_folder, is_bundled, zoo_for
from outlen.zoo.stores.store import Store, noting
from outlen.zoo.survey import indexes
from outlen.zoo.version import read_file, read_manifest


@dataclass(frozen=True)
class Checked:
    """A version or an alias that has been checked. It is intact if there are no problems."""

    model: str
    source: str
    problems: list[str]


def check(model: str | None, zoo: Location) -> Iterator[Checked]:
    """Check a folder, a version, every version of a name, or everything. It reads the zoo itself, never the cache."""
    if model is None:
        for store, index in indexes(zoo):
            for name, listing in index.models.items():
                yield from _check_listing(store, name, listing)
    elif folder := as_folder(model):
        found = Found(folder, read_manifest(folder))
        problems = _problems(found.manifest, partial(read_file, folder, found.manifest))
        yield Checked(found.ref, f"the folder {folder}", problems)
    else:
        ref = parse_ref(model)
        store = zoo_for(ref, zoo)
        index = store.index()
        version, listing = pick(index, ref, store.label), index.models[ref.name]
        if ref.version or ref.alias:
            listing = Listing({version: listing.versions[version]})
        yield from _check_listing(store, ref.name, listing)


def _check_listing(store: Store, name: str, listing: Listing) -> Iterator[Checked]:
    for version, entry in listing.versions.items():
        problems: list[str] = []
        with noting(problems):
            manifest, _ = store.manifest(name, version, entry)
            problems += _problems(manifest, partial(store.file, manifest))
        yield Checked(str(Ref(name, version, bundled=is_bundled(store.location))), store.label, problems)
    for alias, version in listing.aliases.items():
        if version not in listing.versions:
            problem = f"It points at version {version}, which {INDEX} does not list. Promote another."
            yield Checked(f"{name}@{alias}", store.label, [problem])


def _problems(manifest: Manifest, read: Callable[[str], bytes]) -> list[str]:
    """What is wrong with a version's files or, if those are whole, with its variants' predictions."""
    problems: list[str] = []
    with tempfile.TemporaryDirectory(prefix="outlen-") as scratch:
        for name in manifest.files:
            with noting(problems):
                Path(scratch, name).write_bytes(read(name))
        if not problems:
            for variant in manifest.variants:
                with noting(problems):
                    load_checked(Found(Path(scratch), manifest), variant)
    return problems
