"""A zoo's pages for people, index.html and README.md. Both show the same blocks, and every change rewrites them.

They are written without a template library, since publishing needs only the base install.
"""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from html import escape
from importlib import resources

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
_FACTS_SHOWN = ("Domain", "Licence", "Rows", "Answer length", "Base")
_OWN_STYLE = """
a { display: inline-block; width: max-content; max-width: min(20em, 28vw); color: var(--figure); }
h2 { padding-top: 20px; border-top: 1px solid var(--line); }
pre.card { margin-bottom: 14px; white-space: pre-wrap; overflow-wrap: anywhere; }
"""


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
        blocks = list(_blocks(store, index))
        with suppress(Conflict):
            _write_page(store, _HTML_NAMES, _html(blocks), warnings)
            _write_page(store, _MARKDOWN_NAMES, _markdown(blocks), warnings)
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


class _Link(str):
    """A table's cell that leads to a version's card."""

    target: str

    def __new__(cls, name: str, version: int) -> "_Link":
        link = super().__new__(cls, Ref(name, version))
        link.target = f"{name}/{version}/{CARD}"
        return link


@dataclass(frozen=True)
class _Heading:
    level: int
    text: str


@dataclass(frozen=True)
class _Code:
    lines: Sequence[str]


_Block = _Heading | _Code | Table | str


def _blocks(store: Store, index: Index) -> Iterator[_Block]:
    """What the pages say: the models side by side, then a section for each."""
    manifests = {name: _manifests(store, name, listing) for name, listing in index.models.items()}
    yield _Heading(1, "The bundled models" if is_bundled(store.location) else "Model zoo")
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
    yield _Code([shlex.join(["outlen", "zoo", "rank", *(("--zoo", zoo) if zoo else ()), "traces.jsonl"])])
    if zoo == ".":
        yield 'The zoo "." is the folder of this page. From anywhere else, give its path or its address.'
    for name, listing in index.models.items():
        yield _Heading(2, name)
        if newest := manifests[name].get(max(listing.versions)):
            yield from _about(newest)
        refs = [Ref(name, max(listing.versions), bundled=is_bundled(store.location))]
        refs += [Ref(name, alias=alias) for alias in listing.aliases]
        where = f", zoo={json.dumps(zoo)}" if zoo else ""
        yield _Code([f'model = outlen.load("{ref}"{where})' for ref in refs])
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


def _overview(newest: Sequence[Manifest]) -> Iterator[Table]:
    links = [_Link(one.name, one.version or 0) for one in newest]
    rows = [
        [link, shorten(card.purpose(one.description), 160) or f"For the domain {one.domain}", *_taus(one)]
        for link, one in zip(links, newest, strict=True)
    ]
    yield Table(
        "Each model on its own held-out traces", ("Model", "Purpose", "Tau", "Prompt length tau"), rows, labels=2
    )
    if table := card.benchmark_table([(link, one.benchmarks) for link, one in zip(links, newest, strict=True)]):
        yield table


def _about(manifest: Manifest) -> Iterator[_Block]:
    """What a model's newest version is for, what it learnt from, and its scores."""
    if manifest.description:
        yield manifest.description
    for warning in card.all_warnings(manifest):
        yield f"Warning: {warning}"
    llms = ", ".join(manifest.source_llms[:_LLMS_SHOWN]) or "an LLM that the traces do not name"
    if len(manifest.source_llms) > _LLMS_SHOWN:
        llms += f" and {plural(len(manifest.source_llms) - _LLMS_SHOWN, 'other')}, which its card names"
    facts = [("Answers from", llms), *(fact for fact in card.facts(manifest) if fact[0] in _FACTS_SHOWN)]
    yield Table(f"Data of version {manifest.version}", ("", ""), facts, labels=2)
    if manifest.metrics:
        scores = [row[:4] for row in card.score_rows(manifest)]
        yield Table("Scores on held-out rows", card.SCORE_HEADINGS[:4], scores)


def _versions(name: str, listing: Listing, manifests: Mapping[int, Manifest]) -> Iterator[_Block]:
    shown = _shown(listing)
    rows = [
        [
            _Link(name, version),
            ", ".join(listing.aliases_of(version)) or "-",
            listing.versions[version].published[:10],
            *(_taus(manifests[version]) if version in manifests else ("damaged", "-")),
        ]
        for version in shown
    ]
    yield Table("Versions", ("Card", "Aliases", "Published", "Tau", "Prompt length tau"), rows, labels=2)
    if older := [str(version) for version in listing.versions if version not in shown]:
        yield f"Older versions: {', '.join(older)}."


def _markdown(blocks: Sequence[_Block]) -> str:
    def cell(text: str) -> str:
        return f"[{card.plain(text)}]({text.target})" if isinstance(text, _Link) else card.plain(text)

    parts = []
    for block in blocks:
        match block:
            case _Heading(level, text):
                parts.append(f"{'#' * level} {card.plain(text)}")
            case _Code(lines):
                parts.append("\n".join(["```", *lines, "```"]))
            case Table():
                parts += [f"**{card.plain(block.title)}**", card.table(block.header, block.rows, cell)]
            case _:
                parts.append(card.paragraph(block))
    return "\n\n".join(parts) + "\n\n"


def _html(blocks: Sequence[_Block]) -> str:
    parts = []
    for block in blocks:
        match block:
            case _Heading(level, text):
                parts.append(f'<h{level} id="{_text(text).replace(" ", "-")}">{_text(text)}</h{level}>')
            case _Code(lines):
                parts.append('<pre class="card">' + "\n".join(escape(line, quote=False) for line in lines) + "</pre>")
            case Table():
                parts.append(_html_table(block))
            case _:
                parts.append(f"<p>{_text(block)}</p>")
    style = resources.files("outlen.common").joinpath("page.css").read_text("utf-8") + _OWN_STYLE
    head = [
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        f"<title>outlen models</title>\n<style>{style}</style>\n</head>\n<body>\n<main>",
    ]
    return "\n".join([*head, *parts, "</main>\n</body>\n</html>\n"])


def _html_table(table: Table) -> str:
    """A table as common/page.css styles it."""

    def cell(tag: str, at: int, text: str) -> str:
        kind = ' class="words"' if table.is_words(at) else ""
        return f'<{tag}{kind} data-label="{_text(table.header[at])}">{_text(text)}</{tag}>'

    def row(tag: str, texts: Sequence[str]) -> str:
        return f"<tr>{''.join(cell(tag, at, text) for at, text in enumerate(texts))}</tr>"

    rows = [row("th", table.header)] if any(table.header) else []
    rows += [row("td", texts) for texts in table.rows]
    kind = "card table wide" if len(table.header) > 5 else "card table"
    return "\n".join([f'<div class="{kind}"><h3>{_text(table.title)}</h3><table>', *rows, "</table></div>"])


def _text(text: str) -> str:
    """HTML that shows one line of text, and is a link only if the text is."""
    shown = escape(card.one_line(text))
    return f'<a href="{escape(text.target)}">{shown}</a>' if isinstance(text, _Link) else shown
