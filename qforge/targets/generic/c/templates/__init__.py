"""The C that is the same for every model, as Jinja templates."""

from collections.abc import Iterator
from pathlib import Path

from qforge.core.templates import templates_in
from qforge.runtime import elementary
from qforge.targets.generic.c.syntax import label, stored_type, text

_ENVIRONMENT = templates_in(Path(__file__).parent, text=text, label=label, stored_type=stored_type)
_ENVIRONMENT.globals.update(elementary=elementary)


def stream(template: str, /, **fields: object) -> Iterator[str]:
    """In pieces, as the weights can be hundreds of megabytes of text."""
    return _ENVIRONMENT.get_template(f"{template}.jinja").generate(fields)


def render(template: str, /, **fields: object) -> str:
    return "".join(stream(template, **fields))
