"""Protobuf's text format. The schema says which fields repeat and which hold a `Struct`.

The stock parser needs a compiled schema, and stops at the first unknown field.
"""

import json
import re
from typing import Any

from qforge.config.formats.document import MAX_DEPTH, Document, Malformed
from qforge.config.formats.tokens import Tokens
from qforge.config.schema import BuildConfig
from qforge.config.tree import Place, Setting, settings_of

_WORD = re.compile(r"[\w.+-]+")
_FLOAT_WITH_SUFFIX = re.compile(r"[-+]?[0-9.]+(?:e[-+]?[0-9]+)?f", re.IGNORECASE)
_CLOSING = {"{": "}", "<": ">"}


def parse(text: str) -> Document:
    document, tokens = Document(), Tokens(text)
    if tokens.next:
        document.data = _message(tokens, document, (), settings_of(BuildConfig), closing="")
    return document


def _message(
    tokens: Tokens, document: Document, place: Place, settings: dict[str, Setting], closing: str
) -> dict[str, Any]:
    members: dict[str, Any] = {}
    while not tokens.skip(closing):
        if not tokens.next.isidentifier():
            raise tokens.unexpected(f"a field name or '{closing}'" if closing else "a field name")
        line, name = tokens.line, tokens.take()
        setting = settings.get(name)
        if not tokens.skip(":") and tokens.next not in (*_CLOSING, "["):
            raise tokens.unexpected(f"':' or '{{' after {name!r}")
        if tokens.next == "[" or (setting and setting.is_list):
            document.lines.setdefault((*place, name), line)
            _extend(members.setdefault(name, []), tokens, document, (*place, name), setting)
        else:
            if name in members and setting:
                document.repeated((*place, name), line)
            members[name] = _value(tokens, document, (*place, name), setting)
        tokens.skip(",", ";")
    return members


def _extend(items: Any, tokens: Tokens, document: Document, place: Place, setting: Setting | None) -> None:
    if not isinstance(items, list):
        raise Malformed(tokens.line, f"{place[-1]} is given both as one value and as a list.")
    if not tokens.skip("["):
        items.append(_value(tokens, document, (*place, len(items)), setting))
        return
    while not tokens.skip("]"):
        items.append(_value(tokens, document, (*place, len(items)), setting))
        if not tokens.skip(",") and tokens.next != "]":
            raise tokens.unexpected("',' or ']'")


def _value(tokens: Tokens, document: Document, place: Place, setting: Setting | None) -> Any:
    line = tokens.line
    document.mark(place, line)
    if tokens.next in _CLOSING:
        if setting and setting.kind is dict:
            return _struct(tokens, place)
        inner = settings_of(setting.kind) if setting and setting.is_section else {}
        return _message(tokens, document, place, inner, _CLOSING[tokens.take()])
    if tokens.at_string:
        return _string(tokens)
    if not _WORD.fullmatch(tokens.next):
        raise tokens.unexpected("a value")
    word = tokens.take()
    return word[:-1] if _FLOAT_WITH_SUFFIX.fullmatch(word) else {"t": "true", "f": "false"}.get(word, word)


def _string(tokens: Tokens) -> str:
    from google.protobuf.text_encoding import CUnescape

    line, pieces = tokens.line, []
    while tokens.at_string:  # neighbouring strings join, as in C
        pieces.append(tokens.take()[1:-1])
    try:
        return b"".join(map(CUnescape, pieces)).decode(errors="replace")
    except ValueError:
        raise Malformed(line, "a string has a lone backslash; write / or \\\\.") from None


def _struct(tokens: Tokens, place: Place) -> dict[str, Any]:
    """Protobuf knows this message, so its own parser reads it."""
    from google.protobuf import json_format, struct_pb2, text_format  # slow to import

    line, taken, depth = tokens.line, [tokens.take()], 1
    while tokens.next and 0 < depth <= MAX_DEPTH:
        depth += (tokens.next in _CLOSING) - (tokens.next in _CLOSING.values())
        taken.append(tokens.take())
    try:
        value = text_format.Parse(f"struct_value {' '.join(taken)}", struct_pb2.Value())
        return json.loads(json_format.MessageToJson(value, sort_keys=True))
    except (text_format.Error, json_format.Error, ValueError):
        example = 'fields { key: "axis" value { number_value: 1 } }'
        raise Malformed(line, f"{place[-1]} is a Struct, written as in: {example}") from None
