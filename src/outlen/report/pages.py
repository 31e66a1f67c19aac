"""What the HTML pages share: their sections, one style sheet, and templates in which all text is escaped."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any, Literal

import jinja2

from outlen.common.display import Table

STYLE = resources.files("outlen.common").joinpath("page.css").read_text("utf-8")

Tone = Literal["good", "doubt", "bad", "plain"]


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    source: str  # a data: address


@dataclass(frozen=True)
class Section:
    """A heading, a coloured answer whose first line stands out, and the details."""

    title: str
    answer: Sequence[str] = ()
    tone: Tone = "plain"
    figures: Sequence[tuple[str, str]] = ()  # each value and its meaning
    text: Sequence[str] = ()
    plots: Sequence[Plot] = ()
    tables: Sequence[Table] = ()


def render(template: str, package: str = __package__, **values: Any) -> bytes:
    """Fill in a template that lies in `package`. It is given `style`, and may import the macros in parts.html."""
    return _templates(package).get_template(template).render(style=STYLE, **values).encode("utf-8", "replace")


@functools.cache
def _templates(package: str) -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(package, ""), jinja2.PackageLoader(__package__, "")]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        auto_reload=False,
    )
