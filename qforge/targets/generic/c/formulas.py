"""Elementwise ops, fused: a run of them is one loop, or the last lines of the product that feeds them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from qforge.lowering.primitives import Shape, Value, strides_of
from qforge.targets.generic.c.arithmetic import INT64, compute, convert, literal
from qforge.targets.generic.c.step import Scalar, Step

ELEMENTWISE = ("map", "requantize", "lookup")
PRODUCTS = ("conv", "matmul")

Place = Callable[[Shape], str]
"""The offset of the current element in a tensor of this shape, which broadcasts to the result's."""


@dataclass
class Formula:
    """The ops of one step. Only `result` reaches memory."""

    result: Value
    elementwise: list[Value] = field(default_factory=list)
    """In order of execution."""
    product: Value | None = None

    def operands(self) -> list[Value]:
        """What the elementwise ops read from memory."""
        inside = {*self.elementwise, self.product}
        read = (each for op in self.elementwise for each in _broadcast_inputs(op))
        return [each for each in dict.fromkeys(read) if each not in inside]

    def store(self, step: Step, place: Place, total: Scalar | None = None) -> None:
        """Computes one element, given the product's `total` for it."""
        known = {each: element(step, each, place(each.shape)) for each in self.operands()}
        if self.product is not None and total is not None:
            known[self.product] = step.let(convert(step, total, self.product.dtype))
        for op in self.elementwise:
            result = _evaluate(step, op, [known[each] for each in _broadcast_inputs(op)])
            known[op] = step.let(convert(step, result, op.dtype))
        step.store(step.out, place(self.result.shape), known[self.result])


def fuse(ops: Sequence[Value], results: Collection[Value]) -> list[Formula]:
    """Groups `ops`, which are in order of execution, into steps. The `results` all reach memory."""
    readers = defaultdict(list)
    for op in ops:
        for each in op.inputs:
            readers[each].append(op)
    formulas: dict[Value, Formula] = {}

    def only_reader(op: Value) -> Formula | None:
        if op in results or not all(op in _broadcast_inputs(reader) for reader in readers[op]):
            return None
        first, *others = (formulas[reader] for reader in readers[op])
        return first if all(other is first for other in others) else None

    for op in reversed(ops):
        if op.kind in ELEMENTWISE:
            host = only_reader(op) if op.kind == "map" else None
            # Under a broadcast, the op would run again for each copy. Only a cast is cheap enough.
            if host is None or (op.shape != host.result.shape and op.attributes["function"] != "copy"):
                host = Formula(op)
            host.elementwise.insert(0, op)
            formulas[op] = host
    for op in reversed(ops):
        if op.kind in PRODUCTS:
            host = only_reader(op)
            formulas[op] = host if host is not None and _can_finish(op, host) else Formula(op)
            formulas[op].product = op
        elif op.kind not in ELEMENTWISE:
            formulas[op] = Formula(op)
    return [formulas[op] for op in ops if formulas[op].result is op]


def write_loop(step: Step, formula: Formula) -> None:
    shape = formula.result.shape
    shapes = list(dict.fromkeys([shape, *(each.shape for each in formula.operands())]))
    with step.sweep(shape, *(broadcast_strides(each, len(shape)) for each in shapes)) as offsets:
        formula.store(step, dict(zip(shapes, offsets, strict=True)).__getitem__)


def element(step: Step, value: Value, offset: str) -> Scalar:
    """A constant that is the same everywhere is written into the code."""
    if value.data is not None and value.size and _is_uniform(value):
        return literal(value.data.flat[0], value.dtype)
    return step.read(value)[offset]


def broadcast_strides(shape: Shape, rank: int) -> list[int]:
    shape = with_rank(shape, rank)
    return [stride * (size != 1) for size, stride in zip(shape, strides_of(shape), strict=True)]


def with_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _is_uniform(constant: Value) -> bool:
    assert constant.data is not None
    bits = constant.data.view(f"u{constant.dtype.itemsize}")  # tells the two zeros apart
    return bool((bits == bits.flat[0]).all())


def _broadcast_inputs(op: Value) -> Sequence[Value]:
    """The inputs of which an op reads just the current element."""
    return op.inputs[:1] if op.kind == "lookup" else op.inputs if op.kind in ELEMENTWISE else ()


def _can_finish(product: Value, formula: Formula) -> bool:
    """A convolution counts its pixels in one run, so no operand may vary along just some spatial axes."""
    if formula.product is not None or formula.result.shape != product.shape:
        return False
    planes = {with_rank(each.shape, product.rank)[2:] for each in formula.operands()}
    return product.kind == "matmul" or planes <= {product.shape[2:], (1,) * (product.rank - 2)}


def _evaluate(step: Step, op: Value, operands: Sequence[Scalar]) -> Scalar:
    attributes = op.attributes
    if op.kind == "map":
        return compute(step, attributes["function"], *operands)
    if op.kind == "lookup":
        return step.read(op.inputs[1])[f"(ptrdiff_t){operands[0]} + {-attributes['first']}"]
    offset, divisor, *terms = operands
    products = [f"(int64_t){x} * {factor}" for x, factor in zip(terms[::2], terms[1::2], strict=True)]
    rounding = "shift_to_even" if attributes["is_shift"] else "divide_to_even"
    code = f"{rounding}({' + '.join([offset.text, *products])}, {divisor}) + {attributes['zero_point']}"
    return Scalar(f"clamp_code({code}, {attributes['low']}, {attributes['high']})", INT64)
