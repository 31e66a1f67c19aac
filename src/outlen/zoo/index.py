"""A zoo's index.json. A version is visible exactly when the index lists it."""

import re
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from outlen.common.home import BUNDLED, bundled, check_name, is_name
from outlen.errors import OutlenError, UsageError
from outlen.zoo.manifest import FORMAT_VERSION
from outlen.zoo.version import REPAIR, decode

INDEX = "index.json"
MAX_INDEX_BYTES = 16 << 20
MAX_HISTORY = 200

_REF = re.compile(r"(?P<name>[^:@]*)(?::(?P<version>[0-9]{1,9})|@(?P<alias>.*))?", re.DOTALL)


class IndexEntry(msgspec.Struct, frozen=True):
    """What the index holds for one version."""

    manifest_sha256: str
    identity: str = ""  # see version.identity
    published: str = ""


class Move(msgspec.Struct, frozen=True):
    """One change of an alias. None is "no version": the alias did not exist, or was removed.

    The removal of a version is on record as a move of no alias, from that version to none.
    """

    alias: str
    version: int | None
    previous: int | None
    action: str  # promote, refresh, rollback, resume or remove
    time: str = ""
    reason: str = ""
    deployment: str = ""  # a random id of the home whose refreshes look after the alias
    starting_model: str = ""  # what was in use before a refresh first set the alias, such as bundled/general:2
    user: str = ""  # the login name of whoever made it
    forced: bool = False


class Listing(msgspec.Struct, frozen=True):
    """All that the index holds for one name."""

    versions: dict[int, IndexEntry] = {}
    aliases: dict[str, int] = {}
    registered: bool = False  # in MLflow too, so its aliases should be moved there as well
    history: tuple[Move, ...] = ()  # the oldest first
    removed: tuple[int, ...] = ()  # numbers that are never used again

    def aliases_of(self, version: int) -> list[str]:
        return [alias for alias, target in self.aliases.items() if target == version]


class Index(msgspec.Struct, frozen=True):
    """The contents of index.json. Each `with_` method returns a changed copy."""

    format_version: int = FORMAT_VERSION
    models: dict[str, Listing] = {}
    retired: dict[str, Listing] = {}  # names with no version left; a client may count on one for each of `models`

    def listing(self, name: str) -> Listing:
        """The listing of a name. It is empty if the zoo lacks the name."""
        return self.models.get(name) or self.retired.get(name, Listing())

    def with_listing(self, name: str, listing: Listing) -> "Index":
        listings = sorted((self.retired | self.models | {name: listing}).items())
        return replace(
            self,
            models={name: one for name, one in listings if one.versions},
            retired={name: one for name, one in listings if not one.versions},
        )

    def with_version(self, name: str, version: int, entry: IndexEntry) -> "Index":
        listing = self.listing(name)
        versions = dict(sorted((listing.versions | {version: entry}).items()))
        return self.with_listing(name, replace(listing, versions=versions))

    def without_version(self, name: str, version: int) -> "Index":
        listing = self.listing(name)
        versions = {n: entry for n, entry in listing.versions.items() if n != version}
        return self.with_listing(name, replace(listing, versions=versions, removed=(*listing.removed, version)))

    def with_move(self, name: str, move: Move) -> "Index":
        """Move an alias, and add that to the history."""
        listing = self.listing(name)
        aliases = {alias: n for alias, n in (listing.aliases | {move.alias: move.version}).items() if n is not None}
        history = (*listing.history, move)
        # An alias's latest move stays however old it is, since it says how to roll back.
        latest = {one.alias: at for at, one in enumerate(history)}
        kept = tuple(
            one for at, one in enumerate(history) if at >= len(history) - MAX_HISTORY or at == latest[one.alias]
        )
        return self.with_listing(name, replace(listing, aliases=aliases, history=kept))


@dataclass(frozen=True)
class Ref:
    """`name`, `name:3` or `name@alias`, with `bundled/` before it for a bundled model."""

    name: str
    version: int | None = None
    alias: str | None = None
    bundled: bool = False

    def __str__(self) -> str:
        name = BUNDLED + self.name if self.bundled else self.name
        if self.alias:
            return f"{name}@{self.alias}"
        return name if self.version is None else f"{name}:{self.version}"


def parse_ref(text: str) -> Ref:
    """Read `name`, `name:3` or `name@alias`."""
    if not (match := _REF.fullmatch(text.removeprefix(BUNDLED))):
        raise UsageError(f"{text!r} is not a model. Use a version's folder, name, name:3 or name@alias.")
    return Ref(
        check_name(match["name"], "model name"),
        None if match["version"] is None else int(match["version"]),
        None if match["alias"] is None else check_name(match["alias"], "alias"),
        bundled=text.startswith(BUNDLED),
    )


def parse_index(data: bytes, where: str) -> Index:
    """Read an index's bytes, and refuse one with unsafe names. `where` names it in an error."""
    if len(data) > MAX_INDEX_BYTES:
        raise OutlenError(f"{where} is over {MAX_INDEX_BYTES >> 20} MiB, too large for a zoo's index. Check --zoo.")
    index = decode(data, Index, where)
    for name, listing in index.models.items():
        for word in (name, *listing.aliases):
            if not is_name(word):
                raise OutlenError(f"{where} is refused: {word!r} is not a valid name. {REPAIR}")
        if min(listing.versions, default=0) < 1:
            raise OutlenError(f"{where} is damaged: the versions of {name} must be numbered from 1. {REPAIR}")
    return index


def pick(index: Index, ref: Ref, where: str) -> int:
    """The version that a reference means."""
    if ref.version in index.listing(ref.name).removed:
        raise OutlenError(f"{ref} was removed from {where}. See what is left with: outlen zoo list")
    if ref.name not in index.models:
        problem = f"There is no model {ref.name!r} in {where}. It has: {', '.join(index.models) or 'nothing'}."
        if (bundled("zoo") / ref.name).is_dir():
            problem += f" For the bundled one, say {BUNDLED}{ref.name}."
        raise OutlenError(problem)
    listing = index.models[ref.name]
    version = max(listing.versions) if ref.version is None else ref.version
    if ref.alias is not None:
        if ref.bundled:
            raise OutlenError(f"A bundled model has no aliases. Use {Ref(ref.name, version, bundled=True)}.")
        if ref.alias not in listing.aliases:
            raise OutlenError(
                f"{ref.name} has no alias {ref.alias!r} in {where}. It has: {', '.join(listing.aliases) or 'none'}. "
                f"To set it: outlen zoo promote {ref.name}:{version} {ref.alias}"
            )
        version = listing.aliases[ref.alias]
    if version not in listing.versions:
        known = ", ".join(map(str, listing.versions))
        raise OutlenError(f"{ref.name} has no version {version} in {where}. Choose one of {known}.")
    return version
