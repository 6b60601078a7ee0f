"""YAML, read from its node tree so that lines are kept and aliases count towards the limits."""

from typing import Any

import yaml

from qforge.config.formats.document import TOO_DEEP, Bare, Document, Malformed, odd_space_hint
from qforge.config.tree import Place

_TAG = "tag:yaml.org,2002:"


def parse(text: str) -> Document:
    document = Document()
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise Malformed(line, f"{problem}.{odd_space_hint(text)}") from None
    except yaml.reader.ReaderError as error:
        raise Malformed(text.count("\n", 0, error.position) + 1, f"{error.reason}.") from None
    except RecursionError:
        raise Malformed(1, TOO_DEEP) from None
    if root is not None:
        document.data = _value(root, document, (), _line(root))
    return document


def _line(node: yaml.Node) -> int:
    return node.start_mark.line + 1


def _value(node: yaml.Node, document: Document, place: Place, line: int) -> Any:
    document.mark(place, line)
    if node.tag not in yaml.SafeLoader.yaml_constructors:
        raise Malformed(line, f"the tag {node.tag!r} is not supported.")
    if isinstance(node, yaml.MappingNode):
        return _mapping(node, document, place)
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, document, (*place, n), _line(item)) for n, item in enumerate(node.value)]
    assert isinstance(node, yaml.ScalarNode)
    if node.tag == f"{_TAG}null":
        return None
    if node.style:
        return node.value
    bare = Bare(node.value)
    bare.guess = _guess(node)
    return bare


def _mapping(node: yaml.MappingNode, document: Document, place: Place) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    members: dict[str, Any] = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise Malformed(_line(key), "a setting's name must be plain text.")
        if key.value in members:
            document.repeated((*place, key.value), _line(key))
        item = _value(value, document, (*place, key.value), _line(key))
        if key.tag != f"{_TAG}merge":
            members[key.value] = item
            continue
        for source in item if isinstance(item, list) else [item]:
            if not isinstance(source, dict):
                raise Malformed(_line(key), "'<<' can only merge groups of settings.")
            merged = source | merged
    return merged | members


def _guess(node: yaml.ScalarNode) -> Any:
    if node.tag == f"{_TAG}bool":
        return node.value.lower() in ("true", "yes", "on")
    for number in (int, float):  # unlike YAML 1.1, this takes `1e-6` for a number
        try:
            return number(node.value)
        except ValueError:
            continue
    return node.value
