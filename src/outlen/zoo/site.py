"""A zoo's pages for people, index.html and README.md. They say the same, and every change rewrites them."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import resources
from itertools import count, pairwise
from string import Template

from outlen.common.display import Table, plural, shorten
from outlen.errors import OutlenError
from outlen.zoo import card
from outlen.zoo.index import MAX_INDEX_BYTES, Index, Listing, Ref
from outlen.zoo.manifest import Manifest
from outlen.zoo.resolve import is_bundled, user_zoo
from outlen.zoo.stores.folder import Folder
from outlen.zoo.stores.store import Conflict, Store, WritableStore, noting
from outlen.zoo.version import CARD, sha256

# Each page's name, then the one that it takes where the first is a file of the user's own.
_HTML_NAMES = ("index.html", "MODELS.html")
_MARKDOWN_NAMES = ("README.md", "MODELS.md")
PAGE_NAMES = (*_HTML_NAMES, *_MARKDOWN_NAMES)

NEWEST_SHOWN = 10
"""Only this many of a name's versions, and those with an alias, have their manifests read at each change."""
_ATTEMPTS = 20
_LLMS_SHOWN = 6
_NARROW_COLUMNS = 5
_FACTS_SHOWN = ("Domain", "Licence", "Rows", "Answer length", "Base")


@contextmanager
def changing(store: WritableStore) -> Iterator[list[str]]:
    """Like `store.writing`, and then bring the pages up to date. A failure there is only a warning."""
    with store.writing() as warnings:
        yield warnings
        try:
            _write_pages(store, warnings)
        except (OutlenError, OSError) as error:
            warnings.append(f"The zoo is changed, but its pages are not. Its next change writes them again. {error}")


def web_page(store: Store) -> str | None:
    """Where the zoo's HTML page is, if it has one."""
    with suppress(OutlenError, OSError):
        for name in _HTML_NAMES:
            if _is_ours(_stored(store, name) or b""):
                return store.where(name)
    return None


def _write_pages(store: WritableStore, warnings: list[str]) -> None:
    """Write both pages. Where writers hold no lock, it starts over if another changed the zoo meanwhile."""
    for _ in range(_ATTEMPTS):
        index = store.index()
        markdown = "".join(f"{block}\n\n" for block in _blocks(store, index))
        with suppress(Conflict):
            _write_page(store, _HTML_NAMES, _html(markdown), warnings)
            _write_page(store, _MARKDOWN_NAMES, markdown, warnings)
            if store.index() == index:
                return
    raise OutlenError("Other writers kept changing it.")


def _write_page(store: WritableStore, names: Sequence[str], text: str, warnings: list[str]) -> None:
    """Write a page under the first of its names that holds no file of the user's own."""
    body = text.encode()
    for name in names:
        stored = _stored(store, name)
        if stored is not None and not _is_ours(stored):
            continue
        if stored != _stamped(body):
            store.overwrite("", {name: _stamped(body)})
        if stored is None and name != names[0]:
            warnings.append(f"{store.where(names[0])} is your own, so it is kept, and the zoo's page is {name}.")
        return
    warnings.append(f"{' and '.join(names)} are your own files, so the zoo has no such page. Rename one to get it.")


def _stored(store: Store, name: str) -> bytes | None:
    with suppress(FileNotFoundError):
        return store.read(name, MAX_INDEX_BYTES)
    return None


def _stamped(body: bytes) -> bytes:
    """A page with a last line that holds its hash, which tells it from a file that someone wrote or edited."""
    return body + f"<!-- outlen rewrites this page until someone edits it. {sha256(body)[:16]} -->\n".encode()


def _is_ours(page: bytes) -> bool:
    page = page.replace(b"\r\n", b"\n")  # as git may check it out
    return page == _stamped(page.rpartition(b"<!-- outlen")[0])


def _blocks(store: Store, index: Index) -> Iterator[str]:
    """What the pages say, in Markdown: the models side by side, then a section for each."""
    manifests = {name: _manifests(store, name, listing) for name, listing in index.models.items()}
    yield "# The bundled models" if is_bundled(store.location) else "# Model zoo"
    yield (
        "These models predict how long an LLM's answer will be, so that a scheduler can serve short requests first. "
        "Tau compares the predicted order with the true one: 0 is chance and 1 is perfect."
    )
    if not manifests:
        yield "There are no models here at present."
        return
    yield from _overview([next(iter(found.values())) for found in manifests.values() if found])
    zoo = _zoo_argument(store)
    yield "To find the best one for your own traffic:"
    yield _code([shlex.join(["outlen", "zoo", "rank", *(("--zoo", zoo) if zoo else ()), "traces.jsonl"])])
    if zoo == ".":
        yield 'The zoo "." is the folder of this page. From anywhere else, give its path or its address.'
    for name, listing in index.models.items():
        yield f"## {card.plain(name)}"
        if newest := manifests[name].get(max(listing.versions)):
            yield from _about(newest)
        refs = [Ref(name, max(listing.versions), bundled=is_bundled(store.location))]
        refs += [Ref(name, alias=alias) for alias in listing.aliases]
        where = f", zoo={json.dumps(zoo)}" if zoo else ""
        yield _code([f'model = outlen.load("{ref}"{where})' for ref in refs])
        yield from _versions(name, listing, manifests[name])


def _manifests(store: Store, name: str, listing: Listing) -> dict[int, Manifest]:
    """The manifests of the versions that are shown, the newest first. A damaged one is left out."""
    found = {}
    for version in _shown(listing):
        with noting([]):
            found[version], _ = store.manifest(name, version, listing.versions[version])
    return found


def _shown(listing: Listing) -> list[int]:
    numbers = sorted(listing.versions, reverse=True)
    return [n for at, n in enumerate(numbers) if at < NEWEST_SHOWN or n in listing.aliases.values()]


def _zoo_argument(store: Store) -> str | None:
    """How a reader names this zoo. A folder's path is not given away, since the folder may be served or copied."""
    if is_bundled(store.location) or store.location == user_zoo().location:
        return None
    return "." if isinstance(store, Folder) else store.location


def _taus(manifest: Manifest) -> list[str]:
    return [card.figure(card.tau(manifest)), card.figure(card.tau(manifest, "prompt_length"))]


def _overview(newest: Sequence[Manifest]) -> Iterator[str]:
    models = {f"{one.name}:{one.version}": one for one in newest}
    rows = [
        [ref, shorten(card.purpose(one.description), 160) or f"For the domain {one.domain}", *_taus(one)]
        for ref, one in models.items()
    ]
    header = ("Model", "Purpose", "Tau", "Prompt length tau")
    yield _table(Table("Each model on its own held-out traces", header, rows), linked=True)
    if benchmarks := card.benchmark_table([(ref, one.benchmarks) for ref, one in models.items()]):
        yield _table(benchmarks, linked=True)


def _about(manifest: Manifest) -> Iterator[str]:
    """What a model's newest version is for, what it learnt from, and its scores."""
    if manifest.description:
        yield card.paragraph(manifest.description)
    for warning in card.all_warnings(manifest):
        yield f"Warning: {card.plain(warning)}"
    llms = ", ".join(manifest.source_llms[:_LLMS_SHOWN]) or "an LLM that the traces do not name"
    if len(manifest.source_llms) > _LLMS_SHOWN:
        llms += f" and {plural(len(manifest.source_llms) - _LLMS_SHOWN, 'other')}, which its card names"
    facts = [("Answers from", llms), *(fact for fact in card.facts(manifest) if fact[0] in _FACTS_SHOWN)]
    yield _table(Table(f"Data of version {manifest.version}", ("", ""), facts))
    if manifest.metrics:
        scores = [row[:4] for row in card.score_rows(manifest)]
        yield _table(Table("Scores on held-out rows", card.SCORE_HEADINGS[:4], scores))


def _versions(name: str, listing: Listing, manifests: Mapping[int, Manifest]) -> Iterator[str]:
    shown = _shown(listing)
    rows = [
        [
            f"{name}:{version}",
            ", ".join(listing.aliases_of(version)) or "-",
            listing.versions[version].published[:10],
            *(_taus(manifests[version]) if version in manifests else ("damaged", "-")),
        ]
        for version in shown
    ]
    yield _table(Table("Versions", ("Card", "Aliases", "Published", "Tau", "Prompt length tau"), rows), linked=True)
    if older := [str(version) for version in listing.versions if version not in shown]:
        yield f"Older versions: {', '.join(older)}."


def _code(lines: Sequence[str]) -> str:
    return "\n".join(["```", *lines, "```"])


def _table(table: Table, linked: bool = False) -> str:
    """A table under its title. With `linked`, each row starts with name:version, which leads to that card."""
    rows = [list(map(card.plain, row)) for row in table.rows]
    if linked:
        for row, (ref, *_) in zip(rows, table.rows, strict=True):
            row[0] = f"[{row[0]}]({ref.replace(':', '/')}/{CARD})"
    return f"**{card.plain(table.title)}**\n\n{card.table(list(map(card.plain, table.header)), rows, cell=str)}"


def _html(markdown: str) -> str:
    """The page in site.html. Markup in the text stays text."""
    from markdown_it import MarkdownIt

    parser = MarkdownIt("commonmark", {"html": False}).enable("table")
    tokens = parser.parse(markdown)
    # On a phone, page.css lays a wide table out as lists, with each cell under its column's heading.
    for token, following in pairwise(tokens):
        if token.type == "table_open":
            table, headings, cells = token, [], count()
        elif token.type == "th_open":
            headings.append(following.content)
            table.attrSet("class", "wide" if len(headings) > _NARROW_COLUMNS else "")
        elif token.type == "td_open":
            token.attrSet("data-label", headings[next(cells) % len(headings)])
    body = parser.renderer.render(tokens, parser.options, {})
    body = body.replace("<table", '<div class="card table"><table').replace("</table>", "</table></div>")
    files = resources.files("outlen")
    page, style = (files.joinpath(name).read_text("utf-8") for name in ("zoo/site.html", "common/page.css"))
    return Template(page).substitute(style=style, body=body)
