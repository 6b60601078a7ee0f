import onnx_ir as ir
import pytest
import torch
from torch.testing import assert_close

from qforge.quant.layerwise.matrix import LayerMatrix
from qforge.quant.layerwise.shifts import ShiftedProducts
from qforge.quant.layerwise.statistics import Accumulator


def convolution(images, height, width, inputs=4, outputs=3):
    x, weight, y = (
        ir.Value(name=name, shape=ir.Shape(shape))
        for name, shape in {
            "x": [images, inputs, height, width],
            "weight": [outputs, inputs, 3, 3],
            "y": [images, outputs, height, width],
        }.items()
    )
    return ir.node("Conv", [x, weight], {"pads": [1] * 4}, outputs=[y])


@pytest.mark.parametrize("shape", [(1, 7, 7), (2, 5, 8), (1, 2, 3), (1, 1, 4), (1, 1, 1)])
def test_whole_images_give_the_statistics_of_all_their_patches(shape):
    torch.manual_seed(0)
    node = convolution(*shape)
    matrix, weight, bias = LayerMatrix(node), torch.randn(3, 4, 3, 3), torch.randn(3)
    by_shifts, by_patches = (
        Accumulator(matrix, matrix.from_weight(weight), bias, shifted)
        for shifted in (ShiftedProducts(node), None)
    )
    for half in (0, 0, 1):
        x, y = torch.rand(2, shape[0], 4, *shape[1:]), torch.randn(2, shape[0], 3, *shape[1:])
        every = torch.arange(2 * matrix.positions)
        by_patches.add(matrix.patches_at(x, every), matrix.outputs_at(y, every), half)
        by_shifts.add_images(
            x, y - torch.conv2d(x.flatten(0, 1), weight, bias, padding=1).view(y.shape), half
        )
        for accumulator in (by_shifts, by_patches):
            accumulator.add_means(matrix.mean_patches(x), matrix.mean_outputs(y))
    assert_close(vars(by_shifts.finish(2.5)), vars(by_patches.finish(2.5)), rtol=1e-4, atol=1e-5)


def test_a_small_image_takes_under_a_quarter_of_the_products():
    assert ShiftedProducts(convolution(1, 7, 7)).products < 7 * 7 * 45 / 4
