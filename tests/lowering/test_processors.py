import json

import cv2
import numpy as np
import pytest
from PIL import Image

from qforge.config.inputs import input_processor, output_processor
from qforge.config.schema import (
    BuildConfig,
    ColorSpace,
    CSCMode,
    DataType,
    InputProcessor,
    InputQuantConfig,
    Layout,
    OutputProcessor,
)
from qforge.core.errors import UserError
from qforge.core.graph import TensorSpec
from qforge.core.plan import Grid, IntType
from qforge.data import open_calibration
from qforge.lowering.processors import check_processor_names, input_chain, output_chain
from qforge.runtime.processors import Chain

ENUMS = {
    "tensor_format": ColorSpace,
    "src_format": ColorSpace,
    "tensor_layout": Layout,
    "src_layout": Layout,
    "src_dtype": DataType,
    "output_dtype": DataType,
    "csc_mode": CSCMode,
}
IMAGE = (2, 3, 6, 8)
LIMITED_RGB = [1.164, 0, 1.596, -222.912, 1.164, -0.392, -0.813, 135.616, 1.164, 2.017, 0, -276.8]
OPENCV_PACKING = {"YUV420SP": "NV12", "YVU420SP": "NV21", "YUYV422": "YUYV", "UYVY422": "UYVY"}


def typed(fields):
    return {name: ENUMS[name](value) if name in ENUMS else value for name, value in fields.items()}


def saved_and_loaded(chain):
    loaded = Chain.from_json(json.loads(json.dumps(chain.to_json())))
    assert loaded == chain
    return loaded


def into(shape=IMAGE, dtype="float32", calibration=(), **fields):
    config = BuildConfig(input_processors=[InputProcessor(**typed(fields))])
    config.quant.input_configs = list(calibration)
    return saved_and_loaded(
        input_chain(input_processor(config, "x"), TensorSpec("x", shape, np.dtype(dtype)))
    )


def out_of(shape, grid=None, dtype="float32", **fields):
    config = BuildConfig(output_processors=[OutputProcessor(**typed(fields))])
    return saved_and_loaded(
        output_chain(output_processor(config, "y"), TensorSpec("y", shape, np.dtype(dtype)), grid)
    )


def feed_for(chain, low=0, high=256):
    return np.random.default_rng(0).integers(low, high, chain.outer.shape).astype(chain.outer.dtype)


def opencv(frames, conversion):
    return np.stack([cv2.cvtColor(frame, getattr(cv2, f"COLOR_{conversion}")) for frame in frames])


@pytest.mark.parametrize(
    ("shape", "dtype"), [(IMAGE, "float32"), ((1, 8, 8, 3), "float16"), ((1, 7), "int64"), ((), "bool")]
)
def test_nothing_configured_gives_empty_chains(shape, dtype, heard):
    spec = TensorSpec("x", shape, np.dtype(dtype))
    grid = Grid(IntType(8, False), 0.5, 3)
    assert input_chain(InputProcessor(), spec) == output_chain(OutputProcessor(), spec, grid) == Chain(spec)
    assert Chain(spec).apply(np.zeros(shape, dtype)).shape == shape
    assert not heard.warnings


def test_u8_nhwc_at_run_time_gives_the_bytes_that_calibration_saw(tmp_path):
    entry = InputQuantConfig(
        "x",
        str(tmp_path),
        calibration_mean=[123.675, 116.28, 103.53],
        calibration_std=[58.395, 57.12, 57.375],
    )
    chain = into((1, 3, 6, 8), calibration=[entry], src_dtype="U8", src_layout="NHWC")
    pixels = feed_for(chain)
    Image.fromarray(pixels[0]).save(tmp_path / "0.png")
    config = BuildConfig()
    config.quant.input_configs = [entry]
    (sample,) = open_calibration(config, [TensorSpec("x", (1, 3, 6, 8), np.dtype("float32"))])
    assert chain.outer == TensorSpec("x", (1, 6, 8, 3), np.dtype("uint8"))
    assert chain.apply(pixels).tobytes() == sample["x"].tobytes()


def test_mean_and_std_fall_back_even_for_fp32_until_set_to_0_and_1():
    calibration = [InputQuantConfig(calibration_mean=[10], calibration_std=[4])]
    fed = np.full((1, 2), 30, np.float32)
    assert into((1, 2), calibration=calibration).apply(fed).tolist() == [[5, 5]]
    assert into((1, 2), calibration=calibration, mean=[2, 6]).apply(fed).tolist() == [[7, 6]]
    assert into((1, 2), calibration=calibration, std=[2]).apply(fed).tolist() == [[10, 10]]
    assert into((1, 2), calibration=calibration, mean=[0, 0, 0], std=[1, 1, 1]).steps == ()


@pytest.mark.parametrize(("shape", "axis"), [((3, 8, 8), 0), ((1, 3, 9), 1), ((1, 8, 8, 3), 3), ((3,), 0)])
def test_the_mean_follows_the_channels(shape, axis):
    result = into(shape, mean=[1, 2, 3]).apply(np.zeros(shape, np.float32))
    assert (np.moveaxis(result, axis, -1) == [-1, -2, -3]).all()


def test_a_stated_nhwc_model_is_fed_nchw_by_default():
    chain = into((1, 6, 8, 3), tensor_layout="NHWC", mean=[1, 2, 3])
    fed = feed_for(chain)
    assert fed.shape == (1, 3, 6, 8)
    np.testing.assert_array_equal(chain.apply(fed), fed.transpose(0, 2, 3, 1) - [1, 2, 3])


@pytest.mark.parametrize(
    ("name", "dtype"),
    {
        "U8": "u1",
        "S8": "i1",
        "U16": "u2",
        "S16": "i2",
        "U32": "u4",
        "S32": "i4",
        "FP16": "f2",
        "FP32": "f4",
    }.items(),
)
def test_every_src_dtype(name, dtype):
    chain = into((2,), src_dtype=name)
    limits = np.finfo(dtype) if name.startswith("FP") else np.iinfo(dtype)
    fed = np.array([limits.min, limits.max], dtype)
    assert chain.outer.dtype == dtype
    assert chain.apply(fed).tobytes() == fed.astype(np.float32).tobytes()


def test_token_ids_never_pass_through_float():
    result = into((1,), "int64", src_dtype="S32").apply(np.array([2**24 + 1], np.int32))
    assert (result.dtype, result.tolist()) == (np.int64, [2**24 + 1])


def test_an_integer_model_input_is_rounded_and_saturated():
    fed = np.array([-1e30, 0.5, 1.5, np.nan, 1e30], np.float32)
    assert into((5,), "int8", src_dtype="FP32").apply(fed).tolist() == [-128, 0, 2, 0, 127]
    assert into((5,), "int64", src_dtype="FP32").apply(fed)[-1] > 2**62
    assert into((2,), "uint8", src_dtype="S16").apply(np.array([-3, 300], np.int16)).tolist() == [0, 255]


def test_scale_and_zeropoint_come_before_mean_and_std():
    chain = into((2,), src_dtype="U8", scale=0.25, zeropoint=9, mean=[1], std=[2])
    assert chain.apply(np.array([1, 29], np.uint8)).tolist() == [-1.5, 2]


@pytest.mark.parametrize("packing", OPENCV_PACKING)
@pytest.mark.parametrize("order", ["RGB", "BGR"])
def test_limited_range_matches_opencv(packing, order):
    chain = into(src_format=packing, tensor_format=order, csc_mode="LimitedRange", src_layout="NCHW")
    frames = feed_for(chain, low=16)
    expected = opencv(frames, f"YUV2{order}_{OPENCV_PACKING[packing]}").transpose(0, 3, 1, 2)
    assert chain.apply(frames).dtype == np.float32
    np.testing.assert_allclose(chain.apply(frames), expected, atol=1, rtol=0)


@pytest.mark.parametrize("packing", OPENCV_PACKING)
def test_a_matrix_matches_opencv_whatever_the_packing(packing):
    chain = into(src_format=packing, tensor_format="BGR", csc_mode="Matrix", csc_mat=LIMITED_RGB)
    frames = feed_for(chain, low=16)
    expected = opencv(frames, f"YUV2RGB_{OPENCV_PACKING[packing]}")  # the rows alone decide the order
    np.testing.assert_allclose(chain.apply(frames), expected.transpose(0, 3, 1, 2), atol=1, rtol=0)


@pytest.mark.parametrize("packing", OPENCV_PACKING)
def test_full_range_matches_opencv(packing):
    to_y_cr_cb = into(src_format=packing, csc_mode="Matrix", csc_mat=[1, 0, 0, 0, 0, 0, 1, 0, 0, 1, 0, 0])
    chain = into(src_format=packing, csc_mode="FullRange")
    frames = feed_for(chain)
    expected = opencv(to_y_cr_cb.apply(frames).transpose(0, 2, 3, 1).astype(np.uint8), "YCrCb2RGB")
    np.testing.assert_allclose(chain.apply(frames), expected.transpose(0, 3, 1, 2), atol=1, rtol=0)


def test_a_grey_model_takes_the_luma():
    chain = into((2, 1, 6, 8), src_format="YUV420SP", csc_mode="FullRange")
    frames = feed_for(chain)
    np.testing.assert_array_equal(chain.apply(frames)[:, 0], opencv(frames, "YUV2GRAY_NV12"))
    frames[0, 0, :2, 0] = 16, 235
    limited = into((2, 1, 6, 8), src_format="YUV420SP", csc_mode="LimitedRange")
    assert limited.apply(frames)[0, 0, 0, :2].tolist() == [0, 255]


@pytest.mark.parametrize("order", ["RGB", "BGR"])
@pytest.mark.parametrize(("dtype", "layout", "high"), [("U8", "NHWC", 256), ("U16", "NCHW", 65536)])
@pytest.mark.parametrize("mode", CSCMode)
def test_raw_matches_opencv_and_no_csc_mode_changes_it(order, dtype, layout, high, mode, heard):
    chain = into(src_format="RAW", tensor_format=order, src_dtype=dtype, src_layout=layout, csc_mode=mode)
    frames = feed_for(chain, high=high)
    expected = opencv(frames.reshape(2, 6, 8), f"BayerBGGR2{order}")
    np.testing.assert_array_equal(chain.apply(frames), expected.transpose(0, 3, 1, 2))
    assert len(heard.warnings) == (mode != "NoCSC")


def test_a_one_channel_model_takes_the_mosaic_itself():
    chain = into((1, 1, 6, 8), src_format="RAW")
    np.testing.assert_array_equal(chain.apply(feed_for(chain)), feed_for(chain))


def test_slicing_and_padding_count_the_models_axes_and_pad_in_pixels():
    chain = into(
        (1, 1, 3, 2),
        src_dtype="U8",
        src_layout="NHWC",
        slicing=[0, 0, 0, 0, 0, 0, 1, 0],
        padding=[0, 0, 0, 0, 0, 1, 0, 0],
        padding_constant_value=114,
        mean=[100],
    )
    fed = np.array([[101, 102, 103], [104, 105, 106]], np.uint8).reshape(chain.outer.shape)
    assert chain.outer.shape == (1, 2, 3, 1)
    assert chain.apply(fed)[0, 0].tolist() == [[2, 3], [5, 6], [14, 14]]


def test_slicing_lets_an_odd_sized_model_take_nv12():
    chain = into(
        (1, 3, 5, 7), src_format="YUV420SP", csc_mode="LimitedRange", slicing=[0, 0, 0, 0, 0, 1, 0, 1]
    )
    frames = feed_for(chain, low=16)
    expected = opencv(frames, "YUV2RGB_NV12")[:, :5, :7].transpose(0, 3, 1, 2)
    np.testing.assert_allclose(chain.apply(frames), expected, atol=1, rtol=0)


def test_any_accepted_processor_gives_the_models_shape_and_type():
    rng = np.random.default_rng(0)
    choices = {
        "src_format": list(ColorSpace),
        "src_layout": list(Layout),
        "tensor_layout": list(Layout),
        "src_dtype": ["U8", "U16", "S32", "FP16"],
        "csc_mode": ["FullRange"],
        "scale": [0.5],
        "mean": [[1], [1, 2, 3]],
        "padding": [[0, 0, 0, 0, 1, 1, 0, 0]],
        "slicing": [[0, 0, 0, 0, 0, 2, 0, 0]],
    }
    accepted = 0
    for _ in range(400):
        fields = {name: some[rng.integers(len(some))] for name, some in choices.items() if rng.random() < 0.6}
        shape = [(1, 3, 6, 8), (2, 6, 8, 3), (1, 1, 6, 6)][rng.integers(3)]
        dtype = ["float32", "float16", "uint8"][rng.integers(3)]
        try:
            chain = into(shape, dtype, **fields)
        except UserError:
            continue
        result = chain.apply(feed_for(chain))
        assert (result.shape, result.dtype) == (shape, dtype), fields
        accepted += 1
    assert accepted > 200


def test_rgb_and_bgr_are_never_swapped_and_the_user_is_told(heard):
    assert into(tensor_format="RGB", src_format="BGR").steps == ()
    assert "never swapped. Feed RGB" in heard.warnings[0]


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"csc_mode": "FullRange"}, "csc_mode has no effect"),
        ({"csc_mat": LIMITED_RGB}, "csc_mat has no effect"),
        ({"src_format": "GRAY"}, "own 3 channels"),
        ({"scale": 0.5}, "fed as float32"),
        ({"zeropoint": 3}, "without a scale"),
        ({"padding_constant_value": 3}, "without padding"),
        ({"shape": (1, 80, 9), "src_layout": "NHWC"}, "3 axes and not 4"),
    ],
)
def test_a_setting_without_effect_warns(fields, warning, heard):
    assert into(**fields).steps == ()
    assert [warning in text for text in heard.warnings] == [True]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"src_format": "YUV420SP"}, "needs a csc_mode"),
        ({"src_format": "YUV420SP", "src_dtype": "FP32"}, "takes U8"),
        ({"src_format": "YUV420SP", "shape": (1, 3, 5, 8)}, "even width and height"),
        ({"src_format": "YUYV422", "csc_mode": "Matrix", "csc_mat": [1.0] * 9}, "12 finite"),
        ({"src_format": "YUYV422", "csc_mode": "FullRange", "shape": (1, 5, 6, 8)}, "takes 5"),
        ({"src_format": "RAW", "shape": (1, 8)}, "4 axes"),
        ({"src_format": "RAW", "shape": (1, 4, 6, 8)}, "RAW gives 3 channels"),
        ({"padding": [1, 1]}, "each of 4 axes"),
        ({"padding": [0, 0, 0, 0, 3, 3, 0, 0]}, "leaves nothing"),
        ({"padding": [0] * 7 + [1], "padding_constant_value": -1, "src_dtype": "U8"}, "cannot hold"),
        ({"src_dtype": "S8", "scale": 1.0, "zeropoint": 128}, "zeropoint is 128"),
        ({"src_dtype": "S8", "scale": 1e300}, "scale cannot"),
        ({"mean": [1, 2]}, "has 2 values"),
        ({"std": [1, 0, 1]}, "std .* cannot be"),
    ],
)
def test_a_bad_processor_names_the_input_and_the_cause(fields, message):
    with pytest.raises(UserError, match=message) as caught:
        into(**fields)
    assert "'x'" in str(caught.value)


def test_dst_perm_reorders_an_output():
    chain = out_of((1, 2, 3), dst_perm=[0, 2, 1])
    result = chain.apply(np.arange(6, dtype=np.float32).reshape(1, 2, 3))
    assert chain.outer.shape == (1, 3, 2)
    assert np.frombuffer(result.data, np.float32).tolist() == [0, 3, 1, 4, 2, 5]
    with pytest.raises(UserError, match=r"'y'.*dst_perm"):
        out_of((1, 2, 3), dst_perm=[0, 1])


@pytest.mark.parametrize(("signed", "offset"), [(False, 0), (True, 128)])
def test_a_u8_output_is_the_grids_own_codes(signed, offset, heard):
    grid = Grid(IntType(8, signed), float(np.float32(0.0371)), 17)
    codes = np.arange(256) - offset
    result = out_of((256,), grid, output_dtype="U8").apply(grid.dequantize(codes))
    assert (result.dtype, result.tolist()) == (np.uint8, list(range(256)))
    assert f"(code - {17 + offset})" in heard.notes[0]


def test_a_16_bit_output_keeps_its_range_as_u8():
    grid = Grid(IntType(16, False), 0.5, 257 * 40)
    values = grid.dequantize(np.array([0, 257 * 40, 65535]))
    assert out_of((3,), grid, output_dtype="U8").apply(values).tolist() == [0, 40, 255]


def test_an_output_without_a_grid_is_cast():
    classes = np.array([3, 300])
    assert out_of((2,), dtype="int64", output_dtype="U8").apply(classes).tolist() == [3, 255]
    assert out_of((2,), dtype="int64", output_dtype="FP32").apply(classes).dtype == np.float32


def test_an_outputs_tensor_layout_moves_nothing():
    assert out_of(IMAGE, tensor_layout="NHWC").steps == ()


def test_a_processor_for_a_missing_tensor_is_refused():
    config = BuildConfig(input_processors=[InputProcessor()], output_processors=[OutputProcessor("logit")])
    check_processor_names(config, ["x"], ["logit"])
    with pytest.raises(UserError, match=r"output_processors\[0\].*Did you mean 'logits'"):
        check_processor_names(config, ["x"], ["logits"])
