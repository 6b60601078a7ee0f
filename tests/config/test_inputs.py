import pytest

from qforge.config.inputs import input_config, input_processor, output_processor, parse_input_shapes
from qforge.config.schema import (
    BuildConfig,
    CalibrationConfig,
    ColorSpace,
    DataFormat,
    InputProcessor,
    InputQuantConfig,
    Layout,
    OutputProcessor,
    QuantConfig,
)
from qforge.core.errors import UserError

ENTRIES = [
    InputQuantConfig("a", "a.tar", calibration_mean=[1], calibration_std=[2]),
    InputQuantConfig("DEFAULT", "d.tar"),
]


def test_a_named_entry_beats_default():
    outputs = [OutputProcessor("y", dst_perm=[1, 0]), OutputProcessor("DEFAULT", dst_perm=[0, 1])]
    config = BuildConfig(quant=QuantConfig(input_configs=ENTRIES), output_processors=outputs)
    assert input_config(config, "a") == ENTRIES[0]
    assert input_config(config, "b") == InputQuantConfig("b", "d.tar")
    assert [output_processor(config, name).dst_perm for name in "yz"] == [[1, 0], [0, 1]]
    assert input_config(BuildConfig(), "a") is None


@pytest.mark.parametrize("entries", [[], ENTRIES])
def test_the_shorthand_beats_every_entry(entries):
    shorthand = CalibrationConfig("s.zip", 5, [3], [4], DataFormat.Numpy, ColorSpace.BGR)
    config = BuildConfig(quant=QuantConfig(input_configs=entries), calibration=shorthand)
    assert input_config(config, "a") == InputQuantConfig("a", "s.zip", DataFormat.Numpy, 5, [3], [4])
    assert input_processor(config, "a") == InputProcessor("a", ColorSpace.BGR, mean=[3], std=[4])


def test_mean_and_std_fall_back_separately():
    config = BuildConfig(
        quant=QuantConfig(input_configs=ENTRIES), input_processors=[InputProcessor(mean=[0])]
    )
    assert input_processor(config, "a") == InputProcessor("a", mean=[0], std=[2])


def test_yuv_is_always_nhwc():
    config = BuildConfig(
        input_processors=[InputProcessor(src_format=ColorSpace.YUV420SP, src_layout=Layout.NCHW)]
    )
    assert input_processor(config, "a").src_layout == Layout.NHWC


def test_input_shapes():
    assert parse_input_shapes(" in:0:1x3 ; b:2,输入:4X5;") == {"in:0": (1, 3), "b": (2,), "输入": (4, 5)}
    assert parse_input_shapes("") == {}


@pytest.mark.parametrize("text", ["1x3", "a:", "a:1x", "a:-1x3", "a:0x3", "a:1,3", "a:1;a:2"])
def test_bad_input_shapes(text):
    with pytest.raises(UserError, match="input_shapes"):
        parse_input_shapes(text)
