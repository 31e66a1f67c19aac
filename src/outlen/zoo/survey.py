"""Looking over a whole zoo: its versions, and the history of their aliases."""

from dataclasses import dataclass, field, replace

from outlen.zoo.card import tau
from outlen.zoo.index import Index, Listing, Move, Ref, parse_ref, pick
from outlen.zoo.resolve import Location, bundled_zoo, default_zoos, given, is_bundled, open_zoo, zoo_for
from outlen.zoo.stores.cache import cache_of, cached_index
from outlen.zoo.stores.store import Store, Unreachable, noting


@dataclass(frozen=True, kw_only=True)
class Listed:
    """One version. What its manifest says is None if that cannot be read, and `problem` then says why."""

    model: str  # as a command takes it: recipes:3 or bundled/general:2
    name: str
    version: int
    aliases: list[str]
    published: str
    zoo: str
    source: str
    problem: str | None = None
    description: str | None = None
    default_variant: str | None = None
    tau: float | None = None
    prompt_length_tau: float | None = None
    benchmarks: dict[str, float] = field(default_factory=dict)  # tau on test sets that several models share
    rows: int | None = None
    source_llms: tuple[str, ...] | None = None


def indexes(zoo: Location) -> list[tuple[Store, Index]]:
    """The zoo that the user chose, or else the default ones, each with its index."""
    if location := given(zoo):
        store = open_zoo(location)
        return [(store, store.index())]
    return list(default_zoos())


def list_versions(zoo: Location, only: str | None = None) -> tuple[list[Listed], list[str]]:
    """A row for each version, and warnings. A damaged version is listed as such and hides no other."""
    warnings, wanted = [], None if only is None else parse_ref(only)
    try:
        zoos = indexes(bundled_zoo().location if wanted and wanted.bundled else zoo)
    except Unreachable as error:
        cache = cache_of(open_zoo(str(given(zoo))))
        if not (cached := cached_index(cache)).models:
            raise
        zoos, warnings = [(cache, cached)], [f"{error} Listing only what is in the cache."]
    rows: list[Listed] = []
    for store, index in zoos:
        for name, listing in index.models.items():
            if wanted is None or name == wanted.name:
                rows += [_row(store, name, listing, version) for version in listing.versions]
    return rows, warnings + [row.problem for row in rows if row.problem]


def _row(store: Store, name: str, listing: Listing, version: int) -> Listed:
    entry, problems = listing.versions[version], list[str]()
    row = Listed(
        model=str(Ref(name, version, bundled=is_bundled(store.location))),
        name=name,
        version=version,
        aliases=listing.aliases_of(version),
        published=entry.published,
        zoo=store.location,
        source=store.label,
    )
    with noting(problems):
        manifest, _ = store.manifest(name, version, entry)
        return replace(
            row,
            description=manifest.description,
            default_variant=manifest.default_variant,
            tau=tau(manifest),
            prompt_length_tau=tau(manifest, "prompt_length"),
            benchmarks=manifest.benchmarks,
            rows=manifest.data.rows,
            source_llms=manifest.source_llms,
        )
    return replace(row, problem=problems[0])


def history(name: str, zoo: Location) -> tuple[Move, ...]:
    """How a model's aliases have moved, the oldest move first."""
    ref = parse_ref(name)
    store = zoo_for(replace(ref, version=1), zoo)  # with a number, a name that has no version left is found too
    index = store.index()
    if ref.name not in index.retired:
        pick(index, ref, store.label)  # refuses an unknown name
    return index.listing(ref.name).history
