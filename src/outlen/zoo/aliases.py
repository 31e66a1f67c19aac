"""Moving an alias, and what its history says: where a rollback leads, and whose refreshes may move it."""

import getpass
from collections.abc import Callable

from msgspec.structs import replace

from outlen.common.home import DEFAULT_MODEL
from outlen.common.times import now
from outlen.errors import OutlenError
from outlen.zoo.card import one_line
from outlen.zoo.index import Index, Listing, Move, Ref, pick
from outlen.zoo.site import changing
from outlen.zoo.stores.store import WritableStore

PRODUCTION = "production"


class MovedMeanwhile(OutlenError):
    """Someone else moved the alias, so a decision that rested on its old target is out of date."""


def login_name() -> str:
    """Who is running this, for the history. It is empty for a user id with no name, as in many containers."""
    try:
        return one_line(getpass.getuser())
    except (KeyError, OSError):
        return ""


def _record(store: WritableStore, name: str, decide: Callable[[Index], Move | None]) -> list[str]:
    """Make the move, if any, that `decide` chooses from the index as it is at that moment. Returns warnings."""

    def change(index: Index) -> Index:
        move = decide(index)
        return index.with_move(name, replace(move, user=login_name())) if move else index

    with changing(store) as warnings:
        store.update(change)
    return warnings


def move_alias(
    store: WritableStore,
    name: str,
    version: int,
    alias: str,
    only_from: tuple[int | None, ...] | None = None,
    *,
    reason: str = "",
    forced: bool = False,
) -> tuple[int | None, list[str]]:
    """Point an alias at a version. Returns where it pointed before, and warnings.

    With `only_from`, it must still point at one of those: a comparison with any other model would be out of date.
    """
    seen: list[int | None] = []

    def move(index: Index) -> Move | None:
        pick(index, Ref(name, version), store.label)
        present = index.models[name].aliases.get(alias)
        if only_from is not None and present not in (*only_from, version):
            raise MovedMeanwhile(f"Someone moved {name}@{alias} during the comparison. Run it again.")
        if present != version or not seen:  # a retried write may find its own first attempt
            seen.append(present)
        return None if present == version else Move(alias, version, present, "promote", now(), reason, forced=forced)

    warnings = _record(store, name, move)
    return seen[-1], warnings


def move_if_unchanged(store: WritableStore, name: str, move: Move, seen: Listing) -> list[str]:
    """Make a move that was decided on earlier, from the listing `seen`, and return warnings.

    Raises MovedMeanwhile if anything has happened to the alias since, even if it points where it did.
    """

    def if_unchanged(index: Index) -> Move | None:
        listing = index.listing(name)
        if replace(move, user=login_name()) in listing.history:  # a retried write found its own first attempt
            return None
        pick(index, Ref(name, move.version), store.label)
        if listing.aliases.get(move.alias) != move.previous or _last(listing, move.alias) != _last(seen, move.alias):
            raise MovedMeanwhile(
                f"Someone moved {name}@{move.alias} meanwhile. See who with: outlen zoo history {name}"
            )
        return move

    return _record(store, name, if_unchanged)


def _last(listing: Listing, alias: str) -> Move | None:
    return next((move for move in reversed(listing.history) if move.alias == alias), None)


def owner(listing: Listing, alias: str) -> str | None:
    """The id of the deployment whose refreshes move the alias, or None if none has claimed it."""
    claims = [move.deployment for move in listing.history if move.alias == alias and move.deployment]
    return claims[-1] if claims else None


def fallback(listing: Listing, alias: str) -> str | None:
    """The model that was in use before the alias existed, if a rollback has removed the alias. Otherwise None."""
    moves = _moves(listing, alias)
    if alias in listing.aliases or not any(move.action == "rollback" for move in moves):
        return None
    creations = [move for move in moves if move.action == "refresh" and move.previous is None]
    if creations and creations[-1].starting_model:
        return creations[-1].starting_model
    return DEFAULT_MODEL


def _moves(listing: Listing, alias: str) -> list[Move]:
    """An alias's moves, the oldest first. There are none if it was last moved by a tool that keeps no history."""
    moves = [move for move in listing.history if move.alias == alias]
    return moves if moves and moves[-1].version == listing.aliases.get(alias) else []


def rolled_back(listing: Listing, alias: str) -> Move | None:
    """The alias's latest move, if it went back: by a rollback, or by promoting an older version."""
    if not (moves := _moves(listing, alias)):
        return None
    last = moves[-1]
    older = last.action == "promote" and (last.version or 0) < (last.previous or 0)
    return last if older or last.action == "rollback" else None


def roll_back(store: WritableStore, name: str, alias: str, check: Callable[[int], object]) -> tuple[Move, list[str]]:
    """Undo the latest promotion, once `check` has passed the version that it leads back to."""
    listing = store.index().listing(name)
    standing: list[Move] = []  # the promotions that no rollback has undone
    for move in _moves(listing, alias):
        if move.action == "rollback":
            del standing[-1:]
        elif move.action != "resume":
            standing.append(move)
    last = standing[-1] if standing else None
    # Only a refresh had a model to fall back on before the alias existed.
    if not last or not (last.previous in listing.versions if last.previous else last.action == "refresh"):
        raise OutlenError(
            f"There is no earlier version of {name}@{alias} to go back to. Choose one of "
            f"{', '.join(map(str, listing.versions))}, and run: outlen zoo promote {name}:N {alias}"
        )
    if last.previous:
        check(last.previous)
    move = Move(alias, last.previous, last.version, "rollback", now())
    return move, move_if_unchanged(store, name, move, listing)


def end_rollback(store: WritableStore, name: str, alias: str) -> None:
    """Note in the history that refreshes may move the alias again."""

    def resume(index: Index) -> Move | None:
        last = rolled_back(index.listing(name), alias)
        return Move(alias, last.version, last.version, "resume", now()) if last else None

    _record(store, name, resume)


def take_over(store: WritableStore, name: str, alias: str, deployment: str) -> None:
    """Note in the history that this deployment's refreshes move the alias from now on. It ends a rollback too."""

    def claim(index: Index) -> Move | None:
        if index.listing(name) == Listing():
            return None
        version = index.listing(name).aliases.get(alias)
        return Move(alias, version, version, "resume", now(), "A deployment took over the refreshes.", deployment)

    _record(store, name, claim)
