import numpy as np
import pytest

from tests.engine.ops.running import apply, check_node, normal

TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
MODES = [
    *(
        {"nearest_mode": rounding}
        for rounding in ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
    ),
    {"mode": "linear"},
    {"mode": "cubic"},
    {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
]
SCALES = [(2, 3), (0.5, 0.5), (1.7, 0.6), (1, 1 / 3)]
SIZES = [(12, 18), (10, 4), (1, 14), (3, 9)]


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("mode", MODES, ids=lambda mode: "-".join(map(str, mode.values())))
def test_every_mode_matches_onnx_runtime(transform, mode):
    x = normal(1, 2, 6, 9)
    for scales in SCALES:
        scales = np.float32([1, 1, *scales])
        check_node("Resize", x, None, scales, coordinate_transformation_mode=transform, **mode)
    for sizes in SIZES:
        check_node("Resize", x, None, None, [1, 2, *sizes], coordinate_transformation_mode=transform, **mode)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("shape", "sizes"), [((3, 4), [6, 7]), ((1, 2, 3, 2, 4), [1, 2, 6, 4, 8])])
def test_other_ranks(mode, shape, sizes):
    check_node("Resize", normal(*shape), None, None, sizes, mode=mode)


def test_channels_can_be_resized():
    x = np.float32([0, 4]).reshape(1, 2, 1, 1)
    assert apply("Resize", x, None, None, [1, 4, 1, 1], mode="linear").ravel().tolist() == [0, 1, 3, 4]


def test_linear_asymmetric_resize_is_not_torchs_interpolation():
    x = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
    y = apply(
        "Resize", x, None, None, [1, 1, 10, 10], mode="linear", coordinate_transformation_mode="asymmetric"
    )
    at = np.array([0, 0.4, 0.8, 1.2, 1.6, 2, 2.4, 2.8, 3, 3])
    np.testing.assert_allclose(y[0, 0], 4 * at[:, None] + at, atol=1e-5)


def test_nearest_half_pixel_resize_is_not_torchs_interpolation():
    y = apply("Resize", np.arange(26, dtype=np.float32).reshape(1, 1, 26), None, None, [1, 1, 64])
    assert y.ravel().tolist() == [(2 * i + 1) * 26 // 128 for i in range(64)]  # torch takes i * 26 // 64


def test_tf_half_pixel_for_nn():
    attributes = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"}
    assert apply("Resize", np.arange(6, dtype=np.uint8), None, None, [2], **attributes).tolist() == [1, 4]


def test_a_tie_survives_rounding_error():
    x = np.arange(23, dtype=np.float32)
    assert (
        apply("Resize", x, None, None, [56], coordinate_transformation_mode="asymmetric")[28] == 11
    )  # at 11.5
