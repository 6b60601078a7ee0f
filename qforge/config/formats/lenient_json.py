"""JSON as Pulsar2 reads it: with `//`, `/* */` and `#` comments, and trailing commas."""

import json
from typing import Any

from qforge.config.formats.document import Document, Malformed
from qforge.config.formats.tokens import Tokens
from qforge.config.tree import Place


def parse(text: str) -> Document:
    document, tokens = Document(), Tokens(text)
    if tokens.next:
        document.data = _value(tokens, document, (), tokens.line)
    if tokens.next:
        raise tokens.unexpected("the end of the file")
    return document


def _value(tokens: Tokens, document: Document, place: Place, line: int) -> Any:
    document.mark(place, line)
    if tokens.skip("{"):
        members: dict[str, Any] = {}
        while not tokens.skip("}"):
            line = tokens.line
            if not tokens.at_string:
                raise tokens.unexpected("a name in double quotes or '}'")
            key = _scalar(tokens)
            if not tokens.skip(":"):
                raise tokens.unexpected(f"':' after {key!r}")
            if key in members:
                document.repeated((*place, key), line)
            members[key] = _value(tokens, document, (*place, key), line)
            _separator(tokens, "}")
        return members
    if tokens.skip("["):
        items: list[Any] = []
        while not tokens.skip("]"):
            items.append(_value(tokens, document, (*place, len(items)), tokens.line))
            _separator(tokens, "]")
        return items
    return _scalar(tokens)


def _separator(tokens: Tokens, closing: str) -> None:
    if not tokens.skip(",") and tokens.next != closing:
        raise tokens.unexpected(f"',' or '{closing}'")


def _scalar(tokens: Tokens) -> Any:
    try:
        value = json.loads(tokens.next, strict=False)
    except ValueError:
        if not tokens.at_string:
            raise tokens.unexpected("a value (text goes in double quotes)") from None
        cause = "needs double quotes" if tokens.next[0] == "'" else "has a lone backslash; write / or \\\\"
        raise Malformed(tokens.line, f"{tokens.next[:60]} {cause}.") from None
    tokens.take()
    return value
