"""What the HTML pages share: one style sheet, and templates in which all text is escaped."""

import functools
from importlib import resources
from typing import Any

import jinja2

STYLE = resources.files("outlen.common").joinpath("page.css").read_text("utf-8")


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
