"""The state of one translation: which TensorFlow tensor holds each ONNX tensor, and in what order."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from qforge.core.graph import constant_of, input_at, name_of, shape_of
from qforge.core.plan import QuantPlan
from qforge.targets.gx.cores import LimitBroken
from qforge.targets.gx.emitter import Emitter
from qforge.targets.gx.graphdef import Tensor

Order = tuple[int, ...]


@dataclass(frozen=True)
class Held:
    """`tensor` is the ONNX tensor transposed by `order`. So data is moved only when an op needs it."""

    tensor: Tensor
    order: Order


@dataclass(frozen=True)
class Kernel:
    """A constant that gxnpuc may compress."""

    layer: str | None
    """The layer whose weights it holds, or a part of them; None if a rewrite made it up."""
    is_dense: bool
    values: np.ndarray


def plain(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


@dataclass
class Translation:
    emit: Emitter
    plan: QuantPlan
    divides_first: Collection[ir.Node] = ()
    """The means whose sums might overflow."""
    held: dict[ir.Value, Held] = field(default_factory=dict)
    kernels: dict[str, Kernel] = field(default_factory=dict)
    _stored: dict[tuple[object, ...], Tensor] = field(default_factory=dict)

    def order_of(self, *values: ir.Value | None) -> Order:
        """The axis order of the largest computed tensor among `values`, as it costs the most to move."""
        rank = max(len(shape_of(value)) for value in values)
        known = [self.held[v] for v in values if v in self.held and len(shape_of(v)) == rank]
        return max(known, key=lambda held: np.prod(held.tensor.shape)).order if known else plain(rank)

    def operand(self, value: ir.Value | None, order: Order) -> Tensor | np.ndarray:
        """Transposed by `order`, after gaining leading axes if it has too few."""
        assert value is not None
        if value.dtype != ir.DataType.FLOAT:
            raise LimitBroken("float-data")
        added = len(order) - len(shape_of(value))
        if (data := constant_of(value)) is not None:
            return data.reshape((1,) * added + data.shape).transpose(order)
        held = self.held[value]
        current = [*range(added), *(axis + added for axis in held.order)]
        widened = self.emit.reshape(held.tensor, (1,) * added + held.tensor.shape)
        return self.emit.transpose(widened, [current.index(axis) for axis in order])

    def tensor(self, value: ir.Value | None, order: Order | None = None) -> Tensor:
        """By default, in ONNX's own order."""
        found = self.operand(value, plain(len(shape_of(value))) if order is None else order)
        return found if isinstance(found, Tensor) else self.emit.constant(found)

    def as_held(self, value: ir.Value | None) -> tuple[Tensor, Order]:
        return self.tensor(value, self.order_of(value)), self.order_of(value)

    def parameters(self, layer: ir.Node) -> tuple[np.ndarray, np.ndarray | None]:
        """The weight as we rounded it, so that gxnpuc's own rounding has nothing left to do; and the bias."""
        if rounded := self.plan.weights.get(name_of(layer)):
            return rounded.dequantize(), rounded.bias if rounded.bias.any() else None
        return required(layer, 1), None if input_at(layer, 2) is None else required(layer, 2)

    def kernel(self, values: np.ndarray, layer: ir.Node | None) -> Tensor:
        """Stores a weight once, however many time steps of an unrolled recurrence read it."""
        key = (values.shape, values.tobytes(), layer is None)
        if key not in self._stored:
            tensor = self._stored[key] = self.emit.constant(values, "weight")
            self.kernels[tensor.name] = Kernel(
                None if layer is None else name_of(layer), values.ndim == 2, values
            )
        return self._stored[key]

    def biased(self, x: Tensor, bias: np.ndarray | None) -> Tensor:
        if bias is None:
            return x
        return self.emit.op("BiasAdd", [x, self.emit.constant(bias, "bias")], x.shape, data_format="NHWC")


Translate = Callable[[Translation, ir.Node], Held | list[Held]]


def required(node: ir.Node, index: int, default: object = None) -> np.ndarray:
    """An input that must be a constant, or be left out if there is a `default`."""
    if input_at(node, index) is None and default is not None:
        return np.asarray(default)
    if (data := constant_of(input_at(node, index))) is None:
        raise LimitBroken("constant-operand")
    return data
