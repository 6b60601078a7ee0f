"""The C that is the same for every model, as Jinja templates."""

from collections.abc import Iterator
from pathlib import Path

import jinja2

from qforge.runtime import elementary
from qforge.targets.generic.c import syntax

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    auto_reload=False,
)
_ENVIRONMENT.filters.update(text=syntax.text, label=syntax.label, stored_type=syntax.stored_type)
_ENVIRONMENT.globals.update(elementary=elementary)


def stream(template: str, /, **fields: object) -> Iterator[str]:
    """In pieces, as the weights can be hundreds of megabytes of text."""
    return _ENVIRONMENT.get_template(f"{template}.jinja").generate(fields)


def render(template: str, /, **fields: object) -> str:
    return "".join(stream(template, **fields))
