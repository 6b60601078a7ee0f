"""Jinja as all our templates expect it: strict about names, and with block tags on lines of their own."""

from pathlib import Path
from typing import Any

import jinja2


def templates_in(folder: Path, *, autoescape: bool = False, **filters: Any) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        autoescape=autoescape,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    environment.filters.update(filters)
    return environment
