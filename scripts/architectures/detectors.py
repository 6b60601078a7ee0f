"""YOLO detectors for COCO. As in Axera's samples, each ends after its last convolutions, channels last."""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx_ir as ir

from qforge.core.graph import shape_of
from scripts.architectures.builder import Builder, channels

_CLASSES = 80
_ANCHORED = 3 * (_CLASSES + 5)
Block = Callable[[ir.Value, int], ir.Value]


def yolo_v3(b: Builder) -> list[ir.Value]:
    b.activation = "LeakyRelu"
    x, features = b.conv(b.image, 32, 3), []
    for repeats in (1, 2, 8, 8, 4):
        x = b.conv(x, 2 * channels(x), 3, 2)
        for _ in range(repeats):
            x = b.op("Add", x, b.conv(b.conv(x, channels(x) // 2), channels(x), 3))
        features.append(x)
    outputs: list[ir.Value] = []
    for feature in features[:1:-1]:
        width = channels(feature) // 2
        x = b.conv(b.concat(b.upsample(b.conv(x, width)), feature) if outputs else x, width)
        for _ in range(2):
            x = b.conv(b.conv(x, 2 * width, 3), width)
        outputs.append(_anchored_head(b, b.conv(x, 2 * width, 3)))
    return outputs


def yolo_v5s(b: Builder) -> list[ir.Value]:
    b.activation = "Silu"
    x, features = b.conv(b.image, 32, 6, 2, pad=2), []
    for repeats in (1, 2, 3, 1):
        x = _c3(b, b.conv(x, 2 * channels(x), 3, 2), 2 * channels(x), repeats, shortcut=True)
        features.append(x)
    levels = _pyramid(b, *features[1:3], _serial_pools(b, x), partial(_c3, b), reduce=True)
    return [_anchored_head(b, level) for level in levels]


def yolox_s(b: Builder) -> list[ir.Value]:
    b.activation = "Silu"
    size = shape_of(b.image)[-1]
    rows = [b.slice(b.image, 2, start, size, 2) for start in (0, 1)]
    x = b.conv(b.concat(*(b.slice(row, 3, start, size, 2) for start in (0, 1) for row in rows)), 32, 3)
    features = []
    for repeats in (1, 3, 3):
        x = _c3(b, b.conv(x, 2 * channels(x), 3, 2), 2 * channels(x), repeats, shortcut=True)
        features.append(x)
    x = b.conv(b.conv(x, 512, 3, 2), 256)
    x = _c3(b, b.conv(b.concat(x, *_parallel_pools(b, x)), 512), 512)
    levels = _pyramid(b, *features[1:], x, partial(_c3, b), reduce=True)
    return [_decoupled_head(b, b.conv(level, 128), depth=2) for level in levels]


def yolo_v6s(b: Builder) -> list[ir.Value]:
    """The first release, with its branches merged for deployment."""
    x, features = b.conv(b.image, 32, 3, 2), []
    for repeats in (2, 4, 6, 2):
        x = _plain(b, b.conv(x, 2 * channels(x), 3, 2), 2 * channels(x), repeats)
        features.append(x)
    top = b.conv(_serial_pools(b, x), 128)
    middle = b.conv(_plain(b, b.concat(b.transposed_conv(top), features[2]), 128, 4), 64)
    levels = [_plain(b, b.concat(b.transposed_conv(middle), features[1]), 64, 4)]
    for side in (middle, top):
        x = b.concat(b.conv(levels[-1], channels(side), 3, 2), side)
        levels.append(_plain(b, x, channels(x), 4))
    b.activation = "Silu"
    return [_decoupled_head(b, b.conv(level, channels(level)), depth=1) for level in levels]


def yolo_v7_tiny(b: Builder) -> list[ir.Value]:
    def elan(x: ir.Value, width: int) -> ir.Value:
        parts = [b.conv(x, width // 2), b.conv(x, width // 2)]
        for _ in range(2):
            parts.append(b.conv(parts[-1], width // 2, 3))
        return b.conv(b.concat(*parts), width)

    b.activation = "LeakyRelu"
    features = [elan(b.conv(b.conv(b.image, 32, 3, 2), 64, 3, 2), 64)]
    for width in (128, 256, 512):
        features.append(elan(b.max_pool(features[-1], 2, 2), width))
    side, x = b.conv(features[3], 256), b.conv(features[3], 256)
    downwards = [b.conv(b.concat(b.conv(b.concat(*_parallel_pools(b, x), x), 256), side), 256)]
    for feature, width in ((features[2], 128), (features[1], 64)):
        x = b.upsample(b.conv(downwards[-1], width))
        downwards.append(elan(b.concat(b.conv(feature, width), x), width))
    levels = [downwards.pop()]
    for side in reversed(downwards):
        levels.append(elan(b.concat(b.conv(levels[-1], channels(side), 3, 2), side), channels(side)))
    return [_anchored_head(b, b.conv(level, 2 * channels(level), 3)) for level in levels]


def yolo_v8(b: Builder, stem: int) -> list[ir.Value]:
    def stage(x: ir.Value, width: int, repeats: int = 1, shortcut: bool = False) -> ir.Value:
        return _c2f(b, x, width, width // 2, repeats, lambda x, n: _bottleneck(b, x, n, 3, shortcut))

    b.activation = "Silu"
    x, features = b.conv(b.image, stem, 3, 2), []
    for repeats in (1, 2, 2, 1):
        x = stage(b.conv(x, 2 * channels(x), 3, 2), 2 * channels(x), repeats, shortcut=True)
        features.append(x)
    levels = _pyramid(b, *features[1:3], _serial_pools(b, x), stage, reduce=False)
    return [_free_head(b, level, _plain(b, level, max(4 * stem, _CLASSES), 2)) for level in levels]


def yolo_11s(b: Builder) -> list[ir.Value]:
    def stage(x: ir.Value, width: int, hidden: int = 0, deep: bool = False) -> ir.Value:
        def inner(x: ir.Value, n: int) -> ir.Value:
            return _c3(b, x, n, 2, shortcut=True, kernel=3) if deep else _bottleneck(b, x, n // 2, 3, True)

        return _c2f(b, x, width, hidden or width // 2, 1, inner)

    def classes(x: ir.Value) -> ir.Value:
        for _ in range(2):
            x = b.conv(b.conv(x, channels(x), 3, group=channels(x)), 128)
        return x

    b.activation = "Silu"
    x = stage(b.conv(b.conv(b.image, 32, 3, 2), 64, 3, 2), 128, hidden=32)
    fine = stage(b.conv(x, 128, 3, 2), 256, hidden=64)
    middle = stage(b.conv(fine, 256, 3, 2), 256, deep=True)
    coarse = _with_attention(b, _serial_pools(b, stage(b.conv(middle, 512, 3, 2), 512, deep=True)))
    levels = _pyramid(b, fine, middle, coarse, lambda x, n: stage(x, n, deep=n == 512), reduce=False)
    return [_free_head(b, level, classes(level)) for level in levels]


def _plain(b: Builder, x: ir.Value, width: int, repeats: int) -> ir.Value:
    for _ in range(repeats):
        x = b.conv(x, width, 3)
    return x


def _bottleneck(b: Builder, x: ir.Value, hidden: int, kernel: int, shortcut: bool) -> ir.Value:
    y = b.conv(b.conv(x, hidden, kernel), channels(x), 3)
    return b.op("Add", x, y) if shortcut else y


def _c3(
    b: Builder, x: ir.Value, width: int, repeats: int = 1, shortcut: bool = False, kernel: int = 1
) -> ir.Value:
    y = b.conv(x, width // 2)
    for _ in range(repeats):
        y = _bottleneck(b, y, width // 2, kernel, shortcut)
    return b.conv(b.concat(y, b.conv(x, width // 2)), width)


def _c2f(b: Builder, x: ir.Value, width: int, hidden: int, repeats: int, inner: Block) -> ir.Value:
    x = b.conv(x, 2 * hidden)
    parts = [b.slice(x, 1, start, start + hidden) for start in (0, hidden)]
    for _ in range(repeats):
        parts.append(inner(parts[-1], hidden))
    return b.conv(b.concat(*parts), width)


def _serial_pools(b: Builder, x: ir.Value) -> ir.Value:
    parts = [b.conv(x, channels(x) // 2)]
    for _ in range(3):
        parts.append(b.max_pool(parts[-1], 5, pad=2))
    return b.conv(b.concat(*parts), channels(x))


def _parallel_pools(b: Builder, x: ir.Value) -> list[ir.Value]:
    return [b.max_pool(x, kernel, pad=kernel // 2) for kernel in (5, 9, 13)]


def _with_attention(b: Builder, x: ir.Value) -> ir.Value:
    batch, width, size, _ = shape_of(x)
    half = width // 2
    x = b.conv(x, width)
    kept, x = b.slice(x, 1, 0, half), b.slice(x, 1, half, width)
    joined = b.reshape(b.linear_conv(x, width), batch, -1, 128, size * size)
    q, k, v = (b.slice(joined, 2, *span) for span in ((0, 32), (32, 64), (64, 128)))
    scores = b.op("Mul", b.matmul(b.transpose(q, 0, 1, 3, 2), k), b.constant(np.array(32**-0.5, np.float32)))
    mixed = b.matmul(v, b.transpose(b.op("Softmax", scores, axis=-1), 0, 1, 3, 2))
    position = b.linear_conv(b.reshape(v, *shape_of(x)), half, 3, group=half)
    x = b.op("Add", x, b.linear_conv(b.op("Add", b.reshape(mixed, *shape_of(x)), position), half))
    x = b.op("Add", x, b.linear_conv(b.conv(x, width), half))
    return b.conv(b.concat(kept, x), width)


def _pyramid(
    b: Builder, fine: ir.Value, middle: ir.Value, coarse: ir.Value, block: Block, reduce: bool
) -> list[ir.Value]:
    """Down from the coarsest level, then up again. `reduce` halves the channels before each upsampling."""
    width = channels(coarse)
    coarse = b.conv(coarse, width // 2) if reduce else coarse
    middle = block(b.concat(b.upsample(coarse), middle), width // 2)
    middle = b.conv(middle, width // 4) if reduce else middle
    levels = [block(b.concat(b.upsample(middle), fine), width // 4)]
    for side in (middle, coarse):
        width = channels(levels[-1])
        levels.append(block(b.concat(b.conv(levels[-1], width, 3, 2), side), 2 * width))
    return levels


def _anchored_head(b: Builder, x: ir.Value) -> ir.Value:
    return b.transpose(b.linear_conv(x, _ANCHORED), 0, 2, 3, 1)


def _decoupled_head(b: Builder, x: ir.Value, depth: int) -> ir.Value:
    boxes, classes = (_plain(b, x, channels(x), depth) for _ in range(2))
    scores = (b.op("Sigmoid", b.linear_conv(*each)) for each in ((boxes, 1), (classes, _CLASSES)))
    return b.transpose(b.concat(b.linear_conv(boxes, 4), *scores), 0, 2, 3, 1)


def _free_head(b: Builder, x: ir.Value, classes: ir.Value) -> ir.Value:
    boxes = b.linear_conv(_plain(b, x, 64, 2), 64)
    return b.transpose(b.concat(boxes, b.linear_conv(classes, _CLASSES)), 0, 2, 3, 1)
