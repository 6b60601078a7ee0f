"""Finding attention in a graph, and making its masks finite."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qforge.core.editing import Editor, made_by
from qforge.core.graph import constant_of, name_of
from qforge.core.op_traits import ARITHMETIC, CHOOSES, PRODUCTS, RESHAPES, SOFTMAXES
from qforge.core.rewriting import Replacement, rule
from qforge.core.walking import reachable

MASK_MAGNITUDE = 1e4
"""Constants at least this large that reach a Softmax are masks. Afterwards, they are exactly this large."""

_MOVES = RESHAPES | {"Cast", "Concat", "Expand", "Slice", "Tile", "Transpose"}
_MASK_PATH = _MOVES | ARITHMETIC | CHOOSES | {"Gather", "Trilu", "Pad"}
_LOGIT_PATH = _MOVES | ARITHMETIC | CHOOSES | {"Clip", "Tanh"}
_LONGEST_PATH = 12


@dataclass(frozen=True)
class Attention:
    scores: ir.Node
    """The MatMul of queries and keys."""
    between: tuple[ir.Node, ...]
    """What leads from `scores` to `softmax`, in order: scaling, masking, reshaping."""
    softmax: ir.Node
    after: tuple[ir.Node, ...]
    """What leads from `softmax` to `context`; usually nothing."""
    context: ir.Node
    """The MatMul of probabilities and values."""
    mask_constants: tuple[str, ...]
    """As `mask_constants(softmax)`. Several attentions may share one."""


def find_attention(graph: ir.Graph) -> list[Attention]:
    found = []
    for softmax in graph:
        if softmax.op_type == "Softmax":
            before, after = _path_from_scores(softmax), _path_to_context(softmax)
            if before and after:
                masks = mask_constants(softmax)
                found.append(Attention(before[0], before[1:], softmax, after[:-1], after[-1], masks))
    return found


def mask_constants(softmax: ir.Node) -> tuple[str, ...]:
    """The constants that mask this Softmax's logits.

    Their masking entries are -`MASK_MAGNITUDE`, or +`MASK_MAGNITUDE` where the graph negates them,
    as in `(mask - 1) * 10000`. Clipping them to a smaller magnitude weakens the mask and nothing else.
    """
    sentinels = (
        value for node in _mask_arithmetic(softmax) for value in node.inputs if _is_sentinel(value, node)
    )
    return tuple(dict.fromkeys(map(name_of, sentinels)))


def is_mask_of(value: ir.Value | None, node: ir.Node) -> bool:
    """Whether this input of the node is a sentinel on its way to a Softmax."""
    return _is_sentinel(value, node) and any(later.op_type in SOFTMAXES for later in _downstream(node))


@rule(*_MASK_PATH)
def limit_mask_sentinel(node: ir.Node, edit: Editor) -> Replacement:
    """Limits a copy of the constant, since the same lowest float may also serve as a Clip's bound."""
    inputs = list(node.inputs)
    for index, value in enumerate(node.inputs):
        data = constant_of(value)
        if data is not None and is_mask_of(value, node) and np.abs(data).max() > MASK_MAGNITUDE:
            inputs[index] = edit.constant(np.clip(data, -MASK_MAGNITUDE, MASK_MAGNITUDE), like=value)
    return None if inputs == list(node.inputs) else edit.copy(node, inputs)


def _is_sentinel(value: ir.Value | None, reader: ir.Node) -> bool:
    data = constant_of(value)
    if data is None or data.dtype.kind != "f" or data.size == 0:
        return False
    # It must multiply a mask of 0 and 1, and not be a scale on the logits themselves.
    if reader.op_type == "Mul":
        return bool(np.abs(data).max() >= MASK_MAGNITUDE) and _makes_a_bias(reader)
    if reader.op_type == "Div":
        return False
    if reader.op_type == "Sub" and value is reader.inputs[1]:
        return bool(data.max() >= MASK_MAGNITUDE)
    return bool(data.min() <= -MASK_MAGNITUDE)


def _makes_a_bias(product: ir.Node) -> bool:
    """Whether no layer feeds the product, and it is then combined with something else: the logits."""
    sources = (before for step in (product, *_mask_arithmetic(product)) for before in step.predecessors())
    if any(source.op_type in PRODUCTS for source in sources):
        return False
    return any(node.op_type in ("Add", "Sub", "Where", "Min") for node in _downstream(product))


def _mask_arithmetic(end: ir.Node) -> list[ir.Node]:
    """The nodes through which a sentinel could reach `end`."""
    return reachable([end], lambda node: filter(None, (made_by(x, *_MASK_PATH) for x in node.inputs)))[1:]


def _downstream(start: ir.Node) -> list[ir.Node]:
    """The nodes that a sentinel in `start` could reach, up to and including a Softmax."""

    def readers(node: ir.Node) -> list[ir.Node]:
        after = () if node.op_type in SOFTMAXES else node.successors()
        return [reader for reader in after if reader.op_type in _MASK_PATH or reader.op_type in SOFTMAXES]

    return reachable([start], readers)[1:]


def _path_from_scores(softmax: ir.Node) -> tuple[ir.Node, ...]:
    """The shortest way to the Softmax from a MatMul, which comes first in it; empty if there is none."""
    paths: list[tuple[ir.Node, ...]] = [(softmax,)]
    seen = set()
    for path in paths:
        for before in path[0].predecessors():
            if before.op_type == "MatMul":
                return (before, *path[:-1])
            if before.op_type in _LOGIT_PATH and before not in seen and len(path) < _LONGEST_PATH:
                seen.add(before)
                paths.append((before, *path))
    return ()


def _path_to_context(node: ir.Node) -> tuple[ir.Node, ...]:
    """The way from the node to a MatMul, which comes last in it; empty if there is none."""
    for reader in node.successors():
        if reader.op_type == "MatMul":
            return (reader,)
        if reader.op_type in (*_MOVES, "Mul", "Where") and (rest := _path_to_context(reader)):
            return (reader, *rest)
    return ()
