import io
import struct
import tarfile
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from qforge.config.schema import BuildConfig, ColorSpace, InputProcessor, InputQuantConfig, Layout
from qforge.core.errors import UserError
from qforge.data import open_calibration
from tests.data.datasets import calibration, encoded, firsts, flat, noise, pack, spec

MEAN, STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
PIXEL = spec(1, 3, 1, 1)


@pytest.fixture
def read(tmp_path):
    def read_one(data, target=PIXEL, name="0.png", **settings):
        (sample,) = calibration(pack(tmp_path / "d.tar", {name: data}), target, **settings)
        assert (sample["x"].shape, sample["x"].dtype) == (target.shape, target.dtype)
        return sample["x"]

    return read_one


def normalised(data):
    pixels = np.asarray(Image.open(data).convert("RGB"))
    return ((pixels - np.float32(MEAN)) / np.float32(STD)).transpose(2, 0, 1)[None]


def test_an_image_of_the_models_size_is_only_normalised(read):
    jpeg = encoded(noise(16, 24), "JPEG")
    result = read(jpeg, spec(1, 3, 16, 24), "A.JPEG", mean=MEAN, std=STD)
    assert result.tobytes() == normalised(io.BytesIO(jpeg)).tobytes()


def test_the_first_imagenet_samples_by_name(test_data):
    path = test_data / "data/imagenet-calib.tar"
    samples = calibration(str(path), spec(1, 3, 224, 224), size=8, spread=False, mean=MEAN, std=STD)
    with tarfile.open(path) as tar:
        assert samples.names == sorted(name for name in tar.getnames() if name.endswith(".jpg"))[:8]
        for name, sample in zip(samples.names, samples, strict=True):
            np.testing.assert_array_equal(sample["x"], normalised(tar.extractfile(name)))


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (flat(70, "L"), [70, 70, 70]),
        (flat((70, 9), "LA"), [70, 70, 70]),
        (flat(1, "1"), [255, 255, 255]),
        (flat((10, 20, 30, 0), "RGBA"), [10, 20, 30]),
        (flat((10, 20, 30), "P"), [10, 20, 30]),
        (flat((255, 0, 0, 0), "CMYK", "JPEG"), [0, 255, 255]),
        (flat(257 * 100, "I;16"), [100, 100, 100]),
        (flat(257 * 100, "I;16B", "TIFF"), [100, 100, 100]),
        (flat((10, 20, 30), kind="BMP"), [10, 20, 30]),
    ],
    ids=["grey", "grey-alpha", "1-bit", "rgba", "palette", "cmyk", "16-bit", "16-bit-tiff", "bmp"],
)
def test_every_kind_of_pixel_becomes_8_bit_rgb(read, data, expected):
    assert read(data).ravel().tolist() == expected


RAMP = np.uint8([[0, 51, 102, 255]])


@pytest.mark.parametrize(
    "data",
    [
        encoded(RAMP / np.float32(255), "TIFF"),
        encoded(np.float32(RAMP), "TIFF"),
        encoded(np.uint16(RAMP) * 257),
        encoded(RAMP * np.int32(257), "TIFF"),
        cv2.imencode(".png", np.dstack([np.uint16(RAMP) * 257] * 3))[1].tobytes(),
        b"P5 4 1 4095 " + np.array([0, 819, 1638, 4095], ">u2").tobytes(),
    ],
    ids=["float-0-1", "float-0-255", "16-bit", "16-in-32", "16-bit-colour", "12-bit-pgm"],
)
def test_deep_pixels_are_scaled(read, data):
    assert read(data, spec(1, 1, 1, 4)).ravel().tolist() == [0, 51, 102, 255]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (encoded(np.uint16(RAMP) * 16), "12-bit data"),
        (encoded(np.uint16(RAMP) * 4, "TIFF"), "10-bit data"),
        (encoded(np.uint16(RAMP)), "8-bit data"),
        (cv2.imencode(".png", np.dstack([np.uint16(RAMP) * 16] * 3))[1].tobytes(), "12-bit data"),
        (cv2.imencode(".tif", np.dstack([np.uint16(RAMP) * 16] * 3))[1].tobytes(), "12-bit data"),
        (encoded(np.float32([[-1, 1]]), "TIFF"), "from -1 to 1"),
        (encoded(np.float32([[0.5, 9.5]]), "TIFF"), "from 0.5 to 9.5"),
        (encoded(np.float32([[0, 4095]]), "TIFF"), "from 0 to 4095"),
        (encoded(np.float32([[0, np.nan]]), "TIFF"), "nan"),
        (encoded(np.int32([[0, 10**6]]), "TIFF"), "which value is white"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_deep_pixels_of_unknown_scale_are_refused(read, data, cause):
    with pytest.raises(UserError, match=rf"0\.png.*{cause}"):
        read(data)


def test_a_dark_16_bit_image_among_bright_ones_stays_dark(tmp_path):
    path = pack(tmp_path / "d", {"0.png": flat(257 * 3, "I;16"), "1.png": flat(257 * 200, "I;16")})
    assert firsts(calibration(path, PIXEL)) == [3, 200]


def test_images_are_resized_as_opencv_does(read):
    rng = np.random.default_rng(0)
    for height, width, *size in [(64, 48, 24, 32), (1, 1, 5, 5), *rng.integers(5, 90, (20, 4)).tolist()]:
        photo, target = noise(height, width), spec(1, size[1], size[0], 3)
        expected = cv2.resize(photo, size, interpolation=cv2.INTER_LINEAR)
        # OpenCV's own result differs by 1 between processors.
        np.testing.assert_allclose(read(encoded(photo), target, resize="opencv")[0], expected, atol=1, rtol=0)
    photo, target = noise(60, 120), spec(1, 20, 20, 3)
    small = cv2.resize(photo, (40, 20))
    cropped = read(encoded(photo), target, resize="opencv", fit="center_crop", crop_ratio=1.0)
    np.testing.assert_allclose(cropped[0], small[:, 10:30], atol=1, rtol=0)
    boxed = read(encoded(photo), target, resize="opencv", fit="letterbox")
    np.testing.assert_allclose(boxed[0, 5:15], cv2.resize(photo, (20, 10)), atol=1, rtol=0)
    assert np.abs(read(encoded(photo), spec(1, 20, 40, 3))[0] - small).mean() > 20


def test_exif_rotation_is_applied(read):
    exif = Image.Exif()
    exif[0x0112] = 6  # turn clockwise to view
    result = read(encoded(noise(2, 3), exif=exif), spec(1, 3, 3, 2))
    np.testing.assert_array_equal(result[0].transpose(1, 2, 0), np.rot90(noise(2, 3), -1))


@pytest.mark.parametrize(
    ("tensor_format", "src_format", "expected"),
    [
        ("AutoColorSpace", "AutoColorSpace", [9, 18, 27]),
        ("AutoColorSpace", "BGR", [29, 18, 7]),
        ("BGR", "RGB", [29, 18, 7]),
        ("RGB", "BGR", [9, 18, 27]),
    ],
)
def test_channels_are_ordered_before_the_mean(read, tensor_format, src_format, expected):
    processor = InputProcessor(tensor_format=ColorSpace(tensor_format), src_format=ColorSpace(src_format))
    assert read(flat((10, 20, 30)), processor=processor, mean=[1, 2, 3]).ravel().tolist() == expected


def test_the_color_shorthand_sets_the_order(read):
    assert read(flat((10, 20, 30)), color=ColorSpace.BGR).ravel().tolist() == [30, 20, 10]


def test_grey_rgba_and_integer_models(read, heard):
    assert read(flat((255, 0, 0)), spec(1, 1, 1, 1), mean=[6, 6, 6], std=[2]).item() == 35
    assert read(flat((1, 2, 3, 4), "RGBA"), spec(4, 1, 1)).ravel().tolist() == [1, 2, 3, 4]
    assert read(flat((0, 128, 255)), spec(1, 3, 1, 1, dtype="int8"), mean=[128]).ravel().tolist() == [
        -128,
        0,
        127,
    ]
    assert not heard.warnings
    read(flat(0), spec(1, 1, 1, 1), color=ColorSpace.RGB)
    assert "has 1 channel" in heard.warnings[0]


def test_nhwc_models_stated_or_evident(read):
    stated = read(encoded(noise(3, 3)), spec(1, 3, 3, 3), processor=InputProcessor(tensor_layout=Layout.NHWC))
    np.testing.assert_array_equal(stated[0], noise(3, 3))
    np.testing.assert_array_equal(read(encoded(noise(6, 8)), spec(1, 6, 8, 3))[0], noise(6, 8))


def test_stretch_center_crop_and_letterbox(read):
    stripes = encoded(np.uint8([[0, 0, 200, 200, 200, 200, 0, 0]] * 4))
    square = spec(1, 1, 4, 4)
    stretched = read(stripes, square)[0, 0]
    assert (stretched == stretched[0]).all() and stretched[0, 0] < 50 < 150 < stretched[0, 1]
    assert (read(stripes, square, fit="center_crop", crop_ratio=1.0) == 200).all()
    boxed = read(stripes, square, fit="letterbox")[0, 0]
    assert (boxed[[0, 3]] == 114).all() and (boxed[1:3] == stretched[0]).all()


@pytest.mark.parametrize(
    ("size", "resized", "corner"), [((75, 100), (42, 32), (7, 2)), ((61, 40), (32, 48), (2, 10))]
)
def test_center_crop_is_a_resize_of_the_shorter_side_then_a_crop(read, size, resized, corner):
    image = Image.fromarray(noise(*size))
    expected = image.resize(resized, Image.Resampling.BILINEAR).crop(
        (*corner, corner[0] + 28, corner[1] + 28)
    )
    result = read(encoded(image), spec(1, 28, 28, 3), fit="center_crop", crop_ratio=0.875)
    np.testing.assert_allclose(result[0], np.asarray(expected), atol=1, rtol=0)


@pytest.mark.parametrize("fit", ["stretch", "center_crop", "letterbox"])
def test_any_size_fits_any_model(read, fit):
    rng = np.random.default_rng(0)
    for height, width, *target in [(1, 3000, 9, 9), *rng.integers(1, 40, (30, 4)).tolist()]:
        white = encoded(np.full((height, width), 255, np.uint8))
        assert read(white, spec(1, 1, *target), fit=fit, crop_ratio=1.0).max() == 255


def test_a_batched_model_gets_its_last_batch_filled_from_the_start(tmp_path):
    path = pack(tmp_path / "d.tar", {f"{index}.png": flat(index, "L") for index in range(5)})
    samples = calibration(path, spec(3, 1, 1, 1))
    assert len(samples) == 2
    assert [sample["x"].ravel().tolist() for sample in samples] == [[0, 1, 2], [3, 4, 0]]


def test_the_run_time_mean_stands_in_for_a_missing_calibration_mean(tmp_path, heard):
    config = BuildConfig(input_processors=[InputProcessor(mean=[4])])
    config.quant.input_configs = [InputQuantConfig("x", pack(tmp_path / "d", {"0.png": flat(10, "L")}))]
    assert firsts(open_calibration(config, [PIXEL])) == [6]
    assert "as at run time" in heard.warnings[0]
    config.quant.input_configs[0].calibration_mean = [1]
    assert firsts(open_calibration(config, [PIXEL])) == [9]


def png_claiming(side):
    header = b"IHDR" + struct.pack(">II", side, side) + flat(0)[24:29]
    return flat(0)[:12] + header + struct.pack(">I", zlib.crc32(header)) + flat(0)[33:]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not an image"),
        (encoded(noise(64, 64), "JPEG")[:-300], "damaged"),
        (encoded(noise(64, 64))[:-300], "damaged"),
        (png_claiming(9_000), "limit of 80,000,000 pixels"),
        (png_claiming(60_000), "limit of 80,000,000 pixels"),
    ],
    ids=["empty", "cut-jpeg", "cut-png", "large", "bomb"],
)
def test_a_bad_image_is_named_on_opening(tmp_path, data, cause):
    with pytest.raises(UserError, match=rf"s/bad\.jpg in .*{cause}"):
        calibration(pack(tmp_path / "d.zip", {"s/a.png": flat(0), "s/bad.jpg": data}), PIXEL)


def test_settings_that_do_not_suit_the_input_are_refused(read):
    with pytest.raises(UserError, match="cannot take images"):
        read(flat(0), spec(1, 80))
    with pytest.raises(UserError, match="has 2 values, but the input has 3 channels"):
        read(flat(0), mean=[1, 2])
    with pytest.raises(UserError, match="uint8, which cannot hold"):
        read(flat(0), spec(1, 3, 1, 1, dtype="uint8"), mean=[128])
