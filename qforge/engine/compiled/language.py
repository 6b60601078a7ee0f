"""The language of CPU kernels: Python that runs once, on placeholder values that emit LLVM IR.

A loop over `code.range` becomes a loop in the kernel, and any other Python loop is unrolled. LLVM
vectorises simple loops by itself; `Array.vector` is for those that it cannot.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partialmethod
from typing import Any

from llvmlite import ir

LANES = 16
INDEX, INT32, FLOAT = ir.IntType(64), ir.IntType(32), ir.FloatType()
_NO_FRACTION = 1.5 * 2**23  # adding it leaves the nearest integer in an FP32's last bits
_ROUGH_LOG_2 = 355 / 512  # short, so that its multiples are exact
_ONE_LESS_ROOT_HALF = 0x3F800000 - 0x3F3504F3  # as the bits of FP32s


class Number:
    """A whole number, a real one, a truth value, or a vector of `LANES` reals."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self._builder, self.value = builder, value
        self._is_whole = isinstance(value.type, ir.IntType)

    def _combine(self, whole: str, real: str, swapped: bool, other: "Operand") -> "Number":
        pair = _alike(self._builder, self, other)[:: -1 if swapped else 1]
        if self._is_whole:
            return Number(self._builder, getattr(self._builder, whole)(*pair))
        return Number(self._builder, getattr(self._builder, real)(*pair, flags=["contract"]))

    def _compare(self, relation: str, other: "Operand") -> "Number":
        compare = self._builder.icmp_signed if self._is_whole else self._builder.fcmp_ordered
        return Number(self._builder, compare(relation, *_alike(self._builder, self, other)))

    __add__ = __radd__ = partialmethod(_combine, "add", "fadd", False)
    __mul__ = __rmul__ = partialmethod(_combine, "mul", "fmul", False)
    __sub__ = partialmethod(_combine, "sub", "fsub", False)
    __rsub__ = partialmethod(_combine, "sub", "fsub", True)
    __truediv__ = partialmethod(_combine, "", "fdiv", False)
    __rtruediv__ = partialmethod(_combine, "", "fdiv", True)
    __floordiv__ = partialmethod(_combine, "udiv", "", False)
    __mod__ = partialmethod(_combine, "urem", "", False)
    __and__ = partialmethod(_combine, "and_", "", False)
    __lt__ = partialmethod(_compare, "<")
    __gt__ = partialmethod(_compare, ">")
    equals = partialmethod(_compare, "==")

    def choose(self, if_true: "Operand", if_false: "Operand") -> "Number":
        return Number(
            self._builder, self._builder.select(self.value, *_alike(self._builder, if_true, if_false))
        )

    def clamp(self, lowest: "Operand | None" = None, highest: "Operand | None" = None) -> "Number":
        """NaN stays NaN."""
        raised = self if lowest is None else (self < lowest).choose(lowest, self)
        return raised if highest is None else (raised > highest).choose(highest, raised)

    def _call(self, intrinsic: str) -> "Number":
        kind = self.value.type
        function = self._builder.module.declare_intrinsic(intrinsic, [kind], ir.FunctionType(kind, [kind]))
        return Number(self._builder, self._builder.call(function, [self.value]))

    round = partialmethod(_call, "llvm.rint")
    floor = partialmethod(_call, "llvm.floor")
    __abs__ = partialmethod(_call, "llvm.fabs")

    def exp(self) -> "Number":
        """For FP32, to about an ulp. It stops falling at 1e-38, so it never makes a slow denormal."""
        x = self.clamp(-87, 89)
        shifted = x * (1 / math.log(2)) + _NO_FRACTION
        twos = shifted - _NO_FRACTION
        rest = x - twos * _ROUGH_LOG_2 - twos * (math.log(2) - _ROUGH_LOG_2)
        series = _polynomial(rest, [1 / math.factorial(n) for n in range(8)])
        return series * ((shifted.bits_as(INT32) + 127) * 2**23).bits_as(FLOAT)

    def log(self) -> "Number":
        """For positive FP32 numbers that are finite and normal."""
        twos = (self.bits_as(INT32) + _ONE_LESS_ROOT_HALF) // 2**23 - 127
        near_one = (self.bits_as(INT32) - twos * 2**23).bits_as(FLOAT)
        ratio = (near_one - 1) / (near_one + 1)
        return twos.to(FLOAT) * math.log(2) + ratio * _polynomial(ratio * ratio, [2, 2 / 3, 2 / 5, 2 / 7])

    def to(self, kind: ir.Type) -> "Number":
        """A real number that the whole type cannot hold becomes an arbitrary one."""
        builder, value = self._builder, self.value
        if not isinstance(kind, ir.IntType):
            return Number(builder, builder.sitofp(value, kind)) if self._is_whole else self
        if not self._is_whole:
            value = builder.fptosi(value, INT32)
        return Number(
            builder, (builder.sext if value.type.width < kind.width else builder.trunc)(value, kind)
        )

    def bits_as(self, kind: ir.Type) -> "Number":
        return Number(self._builder, self._builder.bitcast(self.value, kind))


Operand = Number | float


def _polynomial(x: Number, coefficients: Sequence[float]) -> Number:
    constant, *others = coefficients
    return x * (others[0] if len(others) == 1 else _polynomial(x, others)) + constant


def _alike(builder: ir.IRBuilder, *operands: Operand) -> list[ir.Value]:
    """Python's numbers take the other operand's type, and a real number fills a vector."""
    kinds = [operand.value.type for operand in operands if isinstance(operand, Number)]
    kind = max(kinds, key=lambda kind: isinstance(kind, ir.VectorType))
    values = [each.value if isinstance(each, Number) else ir.Constant(kind, each) for each in operands]
    return [value if value.type == kind else _broadcast(builder, value) for value in values]


def _broadcast(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    first = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, INDEX(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT32, LANES)(None))


class Array:
    """A tensor's memory. Nothing checks the indices."""

    def __init__(
        self,
        builder: ir.IRBuilder,
        pointer: ir.Value,
        kind: ir.Type,
        shape: Sequence[Number],
        strides: Sequence[Operand],
    ) -> None:
        self._builder, self._pointer, self.kind = builder, pointer, kind
        self.shape, self._strides = shape, strides

    def __getitem__(self, at: Any) -> Number:
        return Number(self._builder, self._builder.load(self._address(at), typ=self.kind))

    def __setitem__(self, at: Any, number: Number) -> None:
        """A vector goes into `LANES` neighbouring elements."""
        self._builder.store(number.to(self.kind).value, self._address(at), align=1)

    def vector(self, *at: Operand) -> Number:
        """`LANES` neighbouring elements."""
        assert self._strides[-1] == 1
        kind = ir.VectorType(self.kind, LANES)
        return Number(self._builder, self._builder.load(self._address(at), typ=kind, align=1))

    def prefetch(self, *at: Operand) -> None:
        """Starts to bring an element into the cache. It may lie outside the array."""
        signature = ir.FunctionType(ir.VoidType(), [ir.PointerType(), INT32, INT32, INT32])
        function = self._builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=signature)
        self._builder.call(function, [self._address(at), INT32(0), INT32(2), INT32(1)])

    def _address(self, at: Any) -> ir.Value:
        offset: Operand = 0
        for index, stride in zip(at if isinstance(at, tuple) else (at,), self._strides, strict=True):
            term = index if stride == 1 else index * stride
            offset = term if offset == 0 else offset + term
        steps = [offset.value if isinstance(offset, Number) else INDEX(offset)]
        return self._builder.gep(self._pointer, steps, source_etype=self.kind)


class Sum:
    """A total that is carried through loops. Its terms may be added in any fixed order."""

    def __init__(self, builder: ir.IRBuilder, start: Number) -> None:
        self._builder = builder
        with builder.goto_entry_block():
            self._place = builder.alloca(start.value.type)
        builder.store(start.value, self._place)

    @property
    def total(self) -> Number:
        return Number(self._builder, self._builder.load(self._place))

    def add(self, term: Number) -> None:
        total = self._builder.fadd(self.total.value, term.value, flags=["contract", "reassoc"])
        self._builder.store(total, self._place)


class Code:
    """A kernel's first argument."""

    def __init__(self, builder: ir.IRBuilder, part: ir.Value) -> None:
        self._builder = builder
        self.part = Number(builder, part)
        """Which part of the work this call does. Parts run in any order, and at once."""
        self.zero = Number(builder, FLOAT(0))

    def sum(self, start: Number) -> Sum:
        return Sum(self._builder, start)

    def scratch(self, *shape: int, kind: ir.Type = FLOAT) -> Array:
        """An uninitialised array on the thread's stack."""
        with self._builder.goto_entry_block():
            place = self._builder.alloca(kind, math.prod(shape))
        place.align, place.type = 64, ir.PointerType()
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return Array(self._builder, place, kind, [], strides)

    def range(self, start: Operand, stop: Operand, step: int = 1) -> Iterator[Number]:
        builder = self._builder
        first, end, _ = _alike(builder, start, stop, self.part)
        before = builder.block
        test, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        counter = builder.phi(INDEX)
        counter.add_incoming(first, before)
        builder.cbranch(builder.icmp_signed("<", counter, end), body, after)
        builder.position_at_end(body)
        yield Number(builder, counter)
        counter.add_incoming(builder.add(counter, INDEX(step), flags=["nsw"]), builder.block)
        builder.branch(test)
        builder.position_at_end(after)

    def share(self, count: Number, size: Operand) -> Iterator[Number]:
        """A loop over this part's `size` of `count` items."""
        return self.range(self.part * size, (self.part * size + size).clamp(highest=count))

    def when(self, condition: Number) -> Any:
        """A `with` block that runs only if the condition holds."""
        return self._builder.if_then(condition.value)
