"""Σ patch·patchᵀ of a convolution with strides of 1, over every position and without unfolding any.

A tap is one position in the kernel. The submatrix for two taps sums the products of pixels that lie a fixed
shift apart. All pairs of taps with the same shift share that sum, except at the image's border, so a 3×3
layer needs about 13 products in place of 45.
"""

import math
from collections import defaultdict
from itertools import product
from typing import NamedTuple

import onnx_ir as ir
from torch import Tensor

from qforge.core.graph import attribute, shape_of
from qforge.engine.compiled.passes import by_rows
from qforge.engine.products import add_product


class _Stretch(NamedTuple):
    """Along one axis: pixels that the same taps read, while the tap `shift` further on reads no padding."""

    shift: int
    pixels: range
    taps: tuple[int, ...]


class ShiftedProducts:
    def __init__(self, node: ir.Node) -> None:
        self._kernel = shape_of(node.inputs[1])[2:]
        sizes_in, sizes_out = (shape_of(value)[2:] for value in (node.inputs[0], node.outputs[0]))
        axes = map(_stretches, self._kernel, attribute(node, "pads"), sizes_in, sizes_out)
        # The other half of the shifts gives the transposes.
        self._boxes = [box for box in product(*axes) if [s.shift for s in box] <= [0] * len(box)]
        self.products = sum(math.prod(len(stretch.pixels) for stretch in box) for box in self._boxes)
        """How many outer products of two pixels' channels one image takes."""
        self._sums: Tensor | None = None

    def add(self, images: Tensor) -> None:
        """`images` are channels-last."""
        channels = images.shape[-1]
        if self._sums is None:
            self._sums = images.new_zeros(len(self._boxes), channels, channels)
        for box, total in zip(self._boxes, self._sums, strict=True):
            here, there = (
                images[
                    :, *(slice(s.pixels.start + s.shift * far, s.pixels.stop + s.shift * far) for s in box)
                ]
                for far in (0, 1)
            )
            add_product(total, here.reshape(-1, channels).T, there.reshape(-1, channels))

    def total(self) -> Tensor:
        """[width, width], with a patch's taps in order and each tap's channels together."""
        assert self._sums is not None
        channels = self._sums.shape[1]
        pairs: dict[tuple[tuple[int, ...], tuple[int, ...]], list[Tensor]] = defaultdict(list)
        for box, products in zip(self._boxes, self._sums, strict=True):
            for tap in product(*(stretch.taps for stretch in box)):
                pairs[tap, tuple(n + s.shift for n, s in zip(tap, box, strict=True))].append(products)
        total = self._sums.new_zeros(*self._kernel, channels, *self._kernel, channels)
        for (tap, other), terms in pairs.items():
            total[tap].movedim(0, -2)[other] = submatrix = sum(terms[1:], terms[0])
            total[other].movedim(0, -2)[tap] = by_rows(submatrix.T)
        return total.view(math.prod(self._kernel) * channels, -1)


def _stretches(kernel: int, padding: int, size_in: int, size_out: int) -> list[_Stretch]:
    pixels = defaultdict(list)
    for shift, pixel in product(range(1 - kernel, kernel), range(size_in)):
        taps = (t for t in range(kernel) if 0 <= t + shift < kernel and 0 <= pixel + padding - t < size_out)
        if 0 <= pixel + shift < size_in:
            pixels[shift, tuple(taps)].append(pixel)
    return [_Stretch(shift, range(at[0], at[-1] + 1), taps) for (shift, taps), at in pixels.items() if taps]
