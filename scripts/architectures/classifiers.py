"""ImageNet classifiers, in torchvision's variants."""

import numpy as np
import onnx_ir as ir

from qforge.core.graph import shape_of
from scripts.architectures.builder import Builder, channels

_CLASSES = 1000


def mobilenet_v2(b: Builder) -> list[ir.Value]:
    x = b.conv(b.image, 32, 3, 2)
    for width, repeats, first_stride in zip(
        (16, 24, 32, 64, 96, 160, 320), (1, 2, 3, 4, 3, 3, 1), (1, 2, 2, 2, 1, 2, 1), strict=True
    ):
        for index in range(repeats):
            y = x if width == 16 else b.conv(x, 6 * channels(x))
            y = b.conv(y, channels(y), 3, 1 if index else first_stride, group=channels(y))
            y = b.linear_conv(y, width)
            x = b.op("Add", x, y) if index else y
    return [b.dense(b.global_pool(b.conv(x, 1280)), _CLASSES)]


def squeezenet(b: Builder) -> list[ir.Value]:
    x = b.conv(b.image, 96, 7, 2, pad=0)
    for stage in ((16, 16, 32), (32, 48, 48, 64), (64,)):
        x = b.max_pool(x, 3, 2, ceil=True)
        for width in stage:
            x = b.conv(x, width)
            x = b.concat(b.conv(x, 4 * width), b.conv(x, 4 * width, 3))
    return [b.global_pool(b.conv(x, _CLASSES))]


_INCEPTION_STAGES = (
    ((64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64)),
    (
        (192, 96, 208, 16, 48, 64),
        (160, 112, 224, 24, 64, 64),
        (128, 128, 256, 24, 64, 64),
        (112, 144, 288, 32, 64, 64),
        (256, 160, 320, 32, 128, 128),
    ),
    ((256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128)),
)


def inception_v1(b: Builder) -> list[ir.Value]:
    x = b.max_pool(b.conv(b.image, 64, 7, 2), 3, 2, ceil=True)
    x = b.conv(b.conv(x, 64), 192, 3)
    for stage, kernel in zip(_INCEPTION_STAGES, (3, 3, 2), strict=True):
        x = b.max_pool(x, kernel, 2, ceil=True)
        for direct, into_second, second, into_third, third, pooled in stage:
            x = b.concat(
                b.conv(x, direct),
                b.conv(b.conv(x, into_second), second, 3),
                b.conv(b.conv(x, into_third), third, 3),
                b.conv(b.max_pool(x, 3, pad=1), pooled),
            )
    return [b.dense(b.global_pool(x), _CLASSES)]


def resnet(b: Builder, repeats: tuple[int, ...], bottleneck: bool) -> list[ir.Value]:
    x = b.max_pool(b.conv(b.image, 64, 7, 2), 3, 2, pad=1)
    for stage, count in enumerate(repeats):
        width = 64 << stage
        for index in range(count):
            stride = 2 if stage and not index else 1
            if bottleneck:
                y = b.linear_conv(b.conv(b.conv(x, width), width, 3, stride), 4 * width)
            else:
                y = b.linear_conv(b.conv(x, width, 3, stride), width, 3)
            if shape_of(x) != shape_of(y):
                x = b.linear_conv(x, channels(y), 1, stride)
            x = b.op("Relu", b.op("Add", x, y))
    return [b.dense(b.global_pool(x), _CLASSES)]


def vgg16(b: Builder) -> list[ir.Value]:
    x = b.image
    for width, repeats in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(repeats):
            x = b.conv(x, width, 3)
        x = b.max_pool(x, 2, 2)
    x = b.reshape(x, shape_of(x)[0], -1)
    for _ in range(2):
        x = b.op("Relu", b.dense(x, 4096))
    return [b.dense(x, _CLASSES)]


def vit_base(b: Builder) -> list[ir.Value]:
    batch, width = shape_of(b.image)[0], 768
    x = b.transpose(b.reshape(b.linear_conv(b.image, width, 16, 16, pad=0), batch, width, -1), 0, 2, 1)
    x = b.concat(b.parameter(batch, 1, width), x, axis=1)
    x = b.op("Add", x, b.parameter(*shape_of(x)[1:]))
    for _ in range(12):
        x = _with_mlp(b, b.op("Add", x, _attention(b, b.layer_norm(x), heads=12)))
    return [b.dense(b.reshape(b.slice(b.layer_norm(x), 1, 0, 1), batch, width), _CLASSES)]


def swin_tiny(b: Builder) -> list[ir.Value]:
    x = b.layer_norm(b.transpose(b.linear_conv(b.image, 96, 4, 4, pad=0), 0, 2, 3, 1))
    for stage, repeats in enumerate((2, 2, 6, 2)):
        batch, size, _, width = shape_of(x)
        if stage:
            x = b.transpose(b.reshape(x, batch, size // 2, 2, size // 2, 2, width), 0, 1, 3, 4, 2, 5)
            x = b.dense(b.layer_norm(b.reshape(x, batch, size // 2, size // 2, -1)), 2 * width)
        for index in range(repeats):
            shift = 3 if index % 2 and stage < 3 else 0
            x = _with_mlp(b, b.op("Add", x, _window_attention(b, b.layer_norm(x), shift)))
    return [b.dense(b.global_pool(b.transpose(b.layer_norm(x), 0, 3, 1, 2)), _CLASSES)]


def _with_mlp(b: Builder, x: ir.Value) -> ir.Value:
    width = shape_of(x)[-1]
    return b.op("Add", x, b.dense(b.op("Gelu", b.dense(b.layer_norm(x), 4 * width)), width))


def _attention(b: Builder, x: ir.Value, heads: int, biases: tuple[ir.Value, ...] = ()) -> ir.Value:
    batch, tokens, width = shape_of(x)
    joined = b.transpose(b.reshape(b.dense(x, 3 * width), batch, tokens, 3, heads, -1), 2, 0, 3, 1, 4)
    q, k, v = (b.reshape(b.slice(joined, 0, n, n + 1), batch, heads, tokens, -1) for n in range(3))
    q = b.op("Mul", q, b.constant(np.array((width / heads) ** -0.5, np.float32)))
    scores = b.matmul(q, b.transpose(k, 0, 1, 3, 2))
    for bias in biases:
        scores = b.op("Add", scores, bias)
    mixed = b.matmul(b.op("Softmax", scores, axis=-1), v)
    return b.dense(b.reshape(b.transpose(mixed, 0, 2, 1, 3), batch, tokens, width), width)


def _window_attention(b: Builder, x: ir.Value, shift: int) -> ir.Value:
    batch, size, _, width = shape_of(x)
    across, heads = size // 7, width // 32
    x = b.transpose(b.reshape(_rolled(b, x, shift), batch, across, 7, across, 7, width), 0, 1, 3, 2, 4, 5)
    mask = (b.ones(batch * across**2, 1, 49, 49),) if shift else ()
    x = _attention(b, b.reshape(x, -1, 49, width), heads, (b.ones(heads, 49, 49), *mask))
    x = b.transpose(b.reshape(x, batch, across, across, 7, 7, width), 0, 1, 3, 2, 4, 5)
    return _rolled(b, b.reshape(x, batch, size, size, width), -shift % size)


def _rolled(b: Builder, x: ir.Value, shift: int) -> ir.Value:
    for axis in (1, 2) if shift else ():
        x = b.concat(b.slice(x, axis, shift, shape_of(x)[axis]), b.slice(x, axis, 0, shift), axis=axis)
    return x
