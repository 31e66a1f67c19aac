"""How results show in a notebook."""

from collections.abc import Sequence
from html import escape

from outlen.common.table import Table


def html(*blocks: Table | Sequence[str]) -> str:
    """Tables and paragraphs (lists of lines), for a `_repr_html_`."""
    parts = [
        _table(block) if isinstance(block, Table) else f"<p>{'<br>'.join(map(_text, block))}</p>"
        for block in filter(None, blocks)
    ]
    # Without these classes, Jupyter typesets whatever stands between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _text(text: str) -> str:
    return escape(text).encode("utf-8", "replace").decode()


def _table(table: Table) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return "".join(
            f'<{tag} style="text-align:{"left" if table.is_words(at) else "right"}">{_text(cell)}</{tag}>'
            for at, cell in enumerate(cells)
        )

    body = "".join(f"<tr>{row('td', cells)}</tr>" for cells in table.rows)
    head = f"<thead><tr>{row('th', table.header)}</tr></thead>" if any(table.header) else ""
    return f"<p><b>{_text(table.title)}</b></p>" * bool(table.title) + f"<table>{head}<tbody>{body}</tbody></table>"
