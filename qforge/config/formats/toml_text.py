"""TOML. The standard parser keeps no lines, so messages about a value name only its field."""

import re
import tomllib
from typing import Any

from qforge.config.formats.document import TOO_DEEP, Document, Malformed, odd_space_hint
from qforge.config.tree import Place

# The standard parser takes time quadratic in the length of a dotted key.
_ENDLESS_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+){64}""")


def parse(text: str) -> Document:
    if _ENDLESS_KEY.search(text):
        raise Malformed(0, TOO_DEEP)
    try:
        document = Document(tomllib.loads(text) or None)
    except ValueError as error:
        raise Malformed(0, f"{error}.{odd_space_hint(text)}") from None
    except RecursionError:
        raise Malformed(0, TOO_DEEP) from None
    _apply_limits(document.data, document, ())
    return document


def _apply_limits(value: Any, document: Document, place: Place) -> None:
    document.mark(place, 0)
    if isinstance(value, dict | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            _apply_limits(item, document, (*place, step))
