"""3×3 convolutions with a quarter of the multiplications: Winograd's F(4×4, 3×3), arXiv:1509.09308.

Each 6×6 tile of the input and each filter is evaluated at six points along both axes. The convolution is
then 36 matrix products, and interpolation gives a 4×4 tile of the output. Its error is about 1e-6 of
the output's size, a few times that of the direct sum.
"""

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn.functional import pad

from qforge.core.graph import attribute, shape_of
from qforge.engine.compiled.kernel import Kernel
from qforge.engine.compiled.language import LANES, Array, Code, Number
from qforge.engine.products import add_product, multiply

_A, _B = 0.625, 1.5  # the points are 0, ±A, ±B and infinity; these round less than ±1 and ±2
# The tiles whose sums stay in registers together.
_ROWS = 12 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 6
_TILES, _DEPTH = 108, 32  # the tiles and input channels that a thread keeps in its cache
_PIECE_ELEMENTS = 1 << 18  # of transformed tiles held at a time
_FEWEST_CHANNELS, _FEWEST_TILES = 32, 12

_Transform = Callable[..., list[Number]]


def fits(node: ir.Node) -> bool:
    """Whether it is a dense 3×3 convolution that keeps the image's size."""
    ones = [attribute(node, "group", 1), *attribute(node, "strides", ()), *attribute(node, "dilations", ())]
    is_padded = list(attribute(node, "pads", ())) == [1] * 4
    return (
        node.op_type == "Conv"
        and is_padded
        and set(ones) == {1}
        and list(shape_of(node.inputs[1])[2:]) == [3, 3]
    )


def _pays(x: Tensor, weight: Tensor) -> bool:
    return (
        x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and not torch._C._are_functorch_transforms_active()
        and all(channels >= _FEWEST_CHANNELS and channels % LANES == 0 for channels in weight.shape[:2])
        and min(x.shape[2:]) >= 6
        and len(x) * math.prod(x.shape[2:]) >= 16 * _FEWEST_TILES
    )


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """For a node that `fits`. It falls back to torch where Winograd's method would not be faster."""
    return _Convolution.apply(x, weight, bias) if _pays(x, weight) else torch.conv2d(x, weight, bias, 1, 1)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _convolve(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (x, weight), (of_x, of_weight, of_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _convolve(grad, weight.flip(2, 3).transpose(0, 1), None) if of_x else None,
            weight_gradient(x, grad) if of_weight else None,
            grad.sum((0, 2, 3)) if of_bias else None,
        )


def weight_gradient(x: Tensor, grad: Tensor) -> Tensor:
    """For each filter tap, the sum over all positions of `grad` times the pixel under that tap."""
    inputs, outputs, total = x.shape[1], grad.shape[1], _tile_count(x.shape[0], *x.shape[2:])
    like = x.new_empty(outputs, 3, 3, inputs).movedim(-1, 1)
    if not _pays(x, like) or 2 * total < max(inputs, outputs):  # 36 sums a filter would outweigh the tiles
        patches = pad(x.movedim(1, -1), (0, 0, 1, 1, 1, 1)).unfold(1, 3, 1).unfold(2, 3, 1).movedim(3, -1)
        by_tap = multiply(grad.movedim(1, -1).reshape(-1, outputs).T, patches.reshape(-1, 9 * inputs))
        return by_tap.view(outputs, 3, 3, inputs).movedim(-1, 1)
    x, grad = (each.movedim(1, -1).contiguous() for each in (x, grad))
    piece = _ROWS * math.ceil(min(total, max(_TILES, inputs)) / _ROWS)
    of_x, of_grad = (x.new_empty(36, piece, math.ceil(n / _DEPTH), _DEPTH) for n in (inputs, outputs))
    sums = x.new_zeros(36, outputs, inputs)
    for first in range(0, total, piece):
        count = min(piece, total - first)
        _evaluate_pixels(math.ceil(count / _ROWS), x, of_x.movedim(2, 0), first, count)
        _evaluate_gradients(math.ceil(count / _ROWS), grad, of_grad.movedim(2, 0), first, count)
        left, right = of_grad.flatten(2)[:, :count, :outputs], of_x.flatten(2)[:, :count, :inputs]
        add_product(sums, left.mT, right)
    at_points = torch.stack(_of_taps(*torch.eye(3)), 1)
    by_tap = torch.kron(at_points, at_points) @ sums.flatten(1)
    return like.copy_(by_tap.view(3, 3, outputs, inputs).permute(2, 3, 0, 1))


def _tile_count(images: int, height: int, width: int) -> int:
    return images * math.ceil(height / 4) * math.ceil(width / 4)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    x, filters = x.movedim(1, -1).contiguous(), weight.permute(0, 2, 3, 1)[..., None]
    y = x.new_empty(*x.shape[:3], len(weight))
    bias = x.new_zeros(len(weight)) if bias is None else bias.contiguous()
    threads, total = torch.get_num_threads(), _tile_count(*x.shape[:3])
    most = _TILES * max(1, _PIECE_ELEMENTS * threads // (36 * _TILES * x.shape[3]))
    piece = math.ceil(total / math.ceil(total / most))
    # In the order in which the products read them.
    tiles = x.new_empty(math.ceil(x.shape[3] / _DEPTH), 36, math.ceil(piece / _ROWS), _ROWS * _DEPTH)
    for first in range(0, total, piece):
        count = min(piece, total - first)
        _evaluate_pixels(math.ceil(count / _ROWS), x, tiles.view(len(tiles), 36, -1, _DEPTH), first, count)
        parts = math.ceil(count / _TILES) * len(weight) // LANES
        _multiply_and_interpolate(parts, tiles, filters, bias, y, first, count)
    return y.movedim(-1, 1)


@Kernel
def _evaluate_pixels(code: Code, x: Array, tiles: Array, first: Number, count: Number) -> None:
    _evaluate(code, x, tiles, first, count, _of_pixels, margin=1)


@Kernel
def _evaluate_gradients(code: Code, grad: Array, tiles: Array, first: Number, count: Number) -> None:
    _evaluate(code, grad, tiles, first, count, _of_gradients, margin=0)


def _evaluate(
    code: Code, x: Array, tiles: Array, first: Number, count: Number, transform: _Transform, margin: int
) -> None:
    """A part is `_ROWS` tiles. The last is repeated to fill them."""
    _, height, width, channels = x.shape

    def pixel(i: int, j: Number) -> Number:
        row, column = top + (i - margin), left + (j - margin)
        inside = (row > -1) & (row < height) & (column > -1) & (column < width)
        return inside.choose(
            x.vector(image, row.clamp(0, height - 1), column.clamp(0, width - 1), channel), 0
        )

    for tile in code.share(count + _ROWS, _ROWS):
        image, top, left = _corner(x, first + tile.clamp(highest=count - 1))
        for channel in code.range(0, channels, LANES):
            for i, j, value in _along_both_axes(code, transform, 4 + 2 * margin, pixel):
                tiles[channel // _DEPTH, i * 6 + j, tile, channel % _DEPTH] = value


@Kernel
def _multiply_and_interpolate(
    code: Code, tiles: Array, filters: Array, bias: Array, y: Array, first: Number, count: Number
) -> None:
    """A part is `LANES` output channels of `_TILES` tiles."""
    outputs, _, _, inputs, _ = filters.shape
    start, output = code.part // (outputs // LANES) * _TILES, code.part % (outputs // LANES) * LANES
    own = (count - start).clamp(highest=_TILES)
    # The spare row keeps the 36 points from sharing a few sets of the cache.
    taps, evaluated = code.scratch(9, _DEPTH + 1, LANES), code.scratch(36, _DEPTH + 1, LANES)
    sums = code.scratch(36, _TILES + 1, LANES)
    for shallowest in code.range(0, inputs, _DEPTH):
        depth = (inputs - shallowest).clamp(highest=_DEPTH)
        for tap in code.range(0, 9):
            for lane in code.range(0, LANES, 4):
                for channel in code.range(0, depth):
                    for n in range(4):
                        at = output + lane + n, tap // 3, tap % 3, shallowest + channel, 0
                        taps[tap, channel, lane + n] = filters[at]
        for channel in code.range(0, depth):
            for i, j, value in _along_both_axes(code, _of_taps, 3, _square(taps, 3, channel)):
                evaluated[i * 6 + j, channel, 0] = value
        for point in code.range(0, 36):
            for n, ahead in product(range(4), range(_DEPTH, 2 * _DEPTH, LANES)):
                lane, tap = point % 4 * 4 + n, point // 4  # filters lie too far apart for the CPU to foresee
                filters.prefetch(output + lane, tap // 3, tap % 3, shallowest + ahead, 0)
            for tile in code.range(0, own, _ROWS):
                known = (sums.vector(point, tile + n, 0) for n in range(_ROWS))
                rows = [code.sum((shallowest > 0).choose(each, 0)) for each in known]
                for channel in code.range(0, depth):
                    weights = evaluated.vector(point, channel, 0)
                    for n, row in enumerate(rows):
                        row.add(
                            weights
                            * tiles[
                                shallowest // _DEPTH, point, (start + tile) // _ROWS, channel + n * _DEPTH
                            ]
                        )
                for n, row in enumerate(rows):
                    sums[point, tile + n, 0] = row.total
    for tile in code.range(0, own):
        image, top, left = _corner(y, first + start + tile)
        for i, j, value in _along_both_axes(code, _of_sums, 6, _square(sums, 6, tile)):
            with code.when((top + i < y.shape[1]) & (left + j < y.shape[2])):
                y[image, top + i, left + j, output] = value + bias.vector(output)


def _square(points: Array, side: int, item: Number) -> Callable[[int, Number], Number]:
    return lambda i, j: points.vector(j + i * side, item, 0)


def _corner(images: Array, tile: Number) -> tuple[Number, Number, Number]:
    """A tile's image, and its first row and column of outputs."""
    down, across = ((size + 3) // 4 for size in images.shape[1:3])
    return tile // (down * across), tile // across % down * 4, tile % across * 4


def _along_both_axes(
    code: Code, transform: _Transform, side: int, read: Callable[[int, Number], Number]
) -> Iterator[tuple[Number, int, Number]]:
    """Transforms the columns of a square and then its rows. Yields each result with its row and column."""
    halfway = code.scratch(6, side, LANES)
    for j in code.range(0, side):
        column = transform(*(read(i, j) for i in range(side)))
        for n, value in enumerate(column):
            halfway[n, j, 0] = value
    for i in code.range(0, len(column)):
        for n, value in enumerate(transform(*(halfway.vector(i, j, 0) for j in range(side)))):
            yield i, n, value


def _of_pixels(*d: Number) -> list[Number]:
    ends = [d[n] * (_A * _B) ** 2 - d[n + 2] * (_A**2 + _B**2) + d[n + 4] for n in (0, 1)]
    pairs = [
        (d[4] - d[2] * other**2, (d[3] - d[1] * other**2) * point) for point, other in ((_A, _B), (_B, _A))
    ]
    return [ends[0], *(value for even, odd in pairs for value in (even + odd, even - odd)), ends[1]]


def _of_taps(*g: Any) -> list[Any]:
    values = [g[0] * (_A * _B) ** -2]
    for point, other in ((_A, _B), (_B, _A)):
        weight = 1 / (2 * point**2 * (point**2 - other**2))
        even, odd = g[0] * weight + g[2] * (weight * point**2), g[1] * (weight * point)
        values += [even + odd, even - odd]
    return [*values, g[2]]


def _of_gradients(*g: Number) -> list[Number]:
    """The transpose of `_of_sums`."""
    pairs = [(g[0] + g[2] * point**2, g[1] * point + g[3] * point**3) for point in (_A, _B)]
    return [g[0], *(value for even, odd in pairs for value in (even + odd, even - odd)), g[3]]


def _of_sums(*m: Number) -> list[Number]:
    even, odd = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    return [
        m[0] + even[0] + even[1],
        odd[0] * _A + odd[1] * _B,
        even[0] * _A**2 + even[1] * _B**2,
        odd[0] * _A**3 + odd[1] * _B**3 + m[5],
    ]
