"""The rules of a definition, applied alike to what the JSON and the Excel reader found."""

import itertools
import math
import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from qforge.core import events
from qforge.core.errors import UserError, did_you_mean
from qforge.targets.ascend.operators import vocabulary
from qforge.targets.ascend.operators.attribute_values import attribute_value
from qforge.targets.ascend.operators.definition import (
    AttributeDefinition,
    OperatorDefinition,
    TensorDefinition,
)

MAX_COMBINATIONS = 1024
MAX_PARAMETERS = 256
MAX_OPERATORS = 256

Choice = tuple[str, str]
"""A type and a format."""


@dataclass
class TensorDraft:
    where: str
    name: str
    param_type: str
    dtypes: list[str]
    formats: list[str]
    independent: bool = False
    """Any of its types goes with any of its formats, and with any combination of the other tensors."""


@dataclass
class AttributeDraft:
    where: str
    name: str
    param_type: str
    types: list[str]
    default: Any


@dataclass
class OperatorDraft:
    where: str
    name: str
    inputs: list[TensorDraft] = field(default_factory=list)
    outputs: list[TensorDraft] = field(default_factory=list)
    attributes: list[AttributeDraft] = field(default_factory=list)
    counts_may_differ: bool = False


class _Named(Protocol):
    where: str
    name: str


_Draft = TypeVar("_Draft", bound=_Named)


def finish(drafts: Sequence[OperatorDraft]) -> list[OperatorDefinition]:
    if len(drafts) > MAX_OPERATORS:
        raise UserError(
            f"{drafts[MAX_OPERATORS].where}: a file may define at most {MAX_OPERATORS} operators."
        )
    return [_operator(draft) for draft in _last_of_each_name(drafts)]


def _operator(draft: OperatorDraft) -> OperatorDefinition:
    if not re.fullmatch("[A-Z][A-Za-z0-9]{0,127}", draft.name):
        raise UserError(
            f"{draft.where}: the operator type {draft.name[:60]!r} must start with a capital "
            "and hold only letters and digits, 128 at most."
        )
    inputs, outputs = _last_of_each_name(draft.inputs), _last_of_each_name(draft.outputs)
    attributes = _last_of_each_name(draft.attributes)
    parameters: list[_Named] = [*inputs, *outputs, *attributes]
    if len(parameters) > MAX_PARAMETERS:
        raise UserError(f"{draft.where}: {draft.name} has over {MAX_PARAMETERS} tensors and attributes.")
    for parameter in parameters:
        if not vocabulary.is_identifier(parameter.name):
            raise UserError(
                f"{parameter.where}: the name {parameter.name[:60]!r} must be a C identifier: "
                "up to 128 letters, digits and underscores, the first not a digit."
            )
    if not inputs and not outputs:
        raise UserError(f"{draft.where}: {draft.name} has neither inputs nor outputs.")
    if not outputs:
        events.warn(f"{draft.where}: {draft.name} has no outputs, so it can only change its inputs.")
    tensors = [
        TensorDefinition(
            tensor.name,
            _param_type(tensor.param_type, ("required", "optional", "dynamic"), tensor.where),
            tuple(dtype for dtype, _ in column),
            tuple(format_name for _, format_name in column),
        )
        for tensor, column in zip(inputs + outputs, _combinations(draft, inputs + outputs), strict=True)
    ]
    return OperatorDefinition(
        draft.name,
        tuple(tensors[: len(inputs)]),
        tuple(tensors[len(inputs) :]),
        tuple(map(_attribute, attributes)),
    )


def _last_of_each_name(drafts: Iterable[_Draft]) -> list[_Draft]:
    by_name: dict[str, _Draft] = {}
    for draft in drafts:
        if draft.name in by_name:
            events.warn(f"{draft.where}: {draft.name[:60]!r} is defined again; this later one is used.")
        by_name[draft.name] = draft
    return list(by_name.values())


def _param_type(written: str, allowed: Sequence[str], where: str) -> str:
    if written.lower() in allowed:
        return written.lower()
    events.warn(f"{where}: the param_type {written!r} is not one of {', '.join(allowed)}; taken as required.")
    return "required"


def _combinations(operator: OperatorDraft, tensors: Sequence[TensorDraft]) -> list[list[Choice]]:
    """A column of equal length for each tensor. Tensors of one group vary together; groups are crossed."""
    choices = [_choices(tensor) for tensor in tensors]
    counts = {t.name: len(own) for t, own in zip(tensors, choices, strict=True) if not t.independent}
    groups: list[Hashable] = [
        tuple(own) if tensor.independent else len(own) for tensor, own in zip(tensors, choices, strict=True)
    ]
    lengths = {len(own) for tensor, own in zip(tensors, choices, strict=True) if not tensor.independent}
    if len(lengths) > 1:
        problem = (
            f"{operator.where}: the tensors of {operator.name} list different numbers of types "
            f"({', '.join(f'{name} {count}' for name, count in counts.items())})."
        )
        if not operator.counts_may_differ:
            raise UserError(f"{problem} Entry i of every list makes one combination, so they must be equal.")
        events.warn(f"{problem} Lists of equal length are paired, and the others combined in every way.")
    sizes = dict(zip(groups, map(len, choices), strict=True))
    if math.prod(sizes.values()) > MAX_COMBINATIONS:
        raise UserError(f"{operator.where}: {operator.name} has over {MAX_COMBINATIONS} type combinations.")
    picks = [dict(zip(sizes, pick, strict=True)) for pick in itertools.product(*map(range, sizes.values()))]
    return [[own[pick[group]] for pick in picks] for own, group in zip(choices, groups, strict=True)]


def _choices(tensor: TensorDraft) -> list[Choice]:
    dtypes, formats = tensor.dtypes, [_format(name, tensor.where) for name in tensor.formats] or [""]
    if not dtypes:
        raise UserError(f"{tensor.where}: {tensor.name} has no type.")
    if tensor.independent:
        pairs = list(itertools.product(dict.fromkeys(dtypes), dict.fromkeys(formats)))
    elif len(dtypes) == 1 or len(formats) == 1:
        pairs = list(itertools.product(dtypes, formats))
    elif len(dtypes) == len(formats):
        pairs = list(zip(dtypes, formats, strict=True))
    else:
        raise UserError(
            f"{tensor.where}: {tensor.name} has {len(dtypes)} types but {len(formats)} formats. "
            "Give a format for each type, or one for all."
        )
    return [choice for dtype, format_name in pairs for choice in _expand(dtype, format_name, tensor.where)]


def _expand(spelling: str, format_name: str, where: str) -> list[Choice]:
    word = spelling.lower().removeprefix("dt_")
    if word in vocabulary.MINDSPORE_SPELLINGS:
        dtype, layout = vocabulary.MINDSPORE_SPELLINGS[word]
        return [(dtype, (format_name or layout) if layout == "ND" else layout)]
    if word not in vocabulary.DTYPE_SPELLINGS:
        hint = did_you_mean(word[:60], vocabulary.DTYPE_SPELLINGS)
        raise UserError(f"{where}: {spelling[:60]!r} is not a tensor type.{hint}")
    return [(dtype, format_name or "ND") for dtype in vocabulary.DTYPE_SPELLINGS[word]]


def _format(spelling: str, where: str) -> str:
    found = vocabulary.FORMATS.get(spelling.lower().removeprefix("format_"))
    if found is None:
        hint = did_you_mean(spelling[:60], vocabulary.FORMATS.values())
        raise UserError(f"{where}: {spelling[:60]!r} is not a format.{hint}")
    return found


def _attribute(draft: AttributeDraft) -> AttributeDefinition:
    kinds = set(map(vocabulary.attribute_type, draft.types))
    kind = kinds.pop() if len(kinds) == 1 else None
    if kind is None:
        raise UserError(
            f"{draft.where}: the type of {draft.name} must be one of "
            f"{', '.join(vocabulary.ATTRIBUTE_TYPES)}; found {', '.join(draft.types)[:60] or 'none'}."
        )
    if len(draft.types) > 1:
        events.warn(
            f"{draft.where}: an attribute has one type, so {', '.join(draft.types)} is taken as {kind}."
        )
    default = draft.default
    if default in ("", "-") and kind != "string":
        default = None
    if default is not None and kind.endswith("tensor"):
        events.warn(f"{draft.where}: the default of {draft.name} is ignored, as a tensor cannot have one.")
        default = None
    return AttributeDefinition(
        draft.name,
        _param_type(draft.param_type, ("required", "optional"), draft.where),
        kind,
        None
        if default is None
        else attribute_value(default, kind, f"{draft.where}: default of {draft.name}"),
    )


def split_names(text: str) -> list[str]:
    """The names in `fp16,fp32`. The vendor's own template also separates them with Chinese commas."""
    return re.findall(r"""[^\s,，、;；\[\]"']+""", text)
