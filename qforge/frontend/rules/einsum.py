"""Einsum as Transpose, ReduceSum and MatMul."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from qforge.core.editing import Editor, integers, operand
from qforge.core.graph import shape_of
from qforge.core.operands import einsum_labels
from qforge.core.rewriting import Replacement, rule


@dataclass(frozen=True)
class _Term:
    value: ir.Value
    labels: list[str]

    def sizes(self, labels: list[str]) -> list[int]:
        return [shape_of(self.value)[self.labels.index(label)] for label in labels]

    def arranged(self, labels: list[str], edit: Editor) -> ir.Value:
        return edit.transpose(self.value, [self.labels.index(label) for label in labels])


@rule("Einsum")
def expand_einsum(node: ir.Node, edit: Editor) -> Replacement:
    """Handles all but diagonals (a label twice in one operand) and sums over a broadcast axis."""
    subscripts, wanted = einsum_labels(node)
    terms, result = [_Term(operand(node, at), list(text)) for at, text in enumerate(subscripts)], list(wanted)
    summed = {
        (label, term.sizes([label])[0]) for term in terms for label in term.labels if label not in result
    }
    if any(len(set(term.labels)) < len(term.labels) for term in terms) or len(summed) > len(dict(summed)):
        return None
    product, *rest = terms
    while rest:
        factor, *rest = rest
        needed = [*result, *(label for term in rest for label in term.labels)]
        product = _sum_unless(product, needed + factor.labels, edit)
        product = _contract(product, _sum_unless(factor, needed + product.labels, edit), needed, edit)
    return _sum_unless(product, result, edit).arranged(result, edit)


def _sum_unless(term: _Term, needed: list[str], edit: Editor) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    if not axes:
        return term
    total = edit.op("ReduceSum", term.value, integers(axes), keepdims=0)
    return _Term(total, [label for label in term.labels if label in needed])


def _contract(a: _Term, b: _Term, needed: list[str], edit: Editor) -> _Term:
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label in b.labels and label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]

    def as_matrices(term: _Term, first: list[str], second: list[str]) -> ir.Value:
        shape = [*term.sizes(batch), math.prod(term.sizes(first)), math.prod(term.sizes(second))]
        return edit.reshape(term.arranged(batch + first + second, edit), shape)

    product = edit.op("MatMul", as_matrices(a, rows, inner), as_matrices(b, inner, columns))
    shape = [*shape_of(product)[:-2], *a.sizes(rows), *b.sizes(columns)]
    return _Term(edit.reshape(product, shape), batch + rows + columns)
