"""From an image file to a model's input: decode, fit, order the channels, normalise."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from qforge.core.errors import UserError
from qforge.core.graph import Sample, TensorSpec
from qforge.data.arrays import Shape, as_input_type
from qforge.data.fitting import Fit, Geometry

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".gif")
MAX_PIXELS = 80_000_000
MODES = {1: "L", 3: "RGB", 4: "RGBA"}
"""Pillow's mode for each number of channels that a model may have."""

_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "PPM", "GIF")
_BITS_PER_SAMPLE, _ORIENTATION = 258, 274  # TIFF's and EXIF's tags


@dataclass(frozen=True)
class ImageDecoder:
    """Decodes one file into one image of the input's batch."""

    spec: TensorSpec
    channels_last: bool
    bgr: bool
    mean: np.ndarray
    std: np.ndarray
    fit: Fit

    def decode(self, name: str, data: bytes) -> Sample:
        return self.normalise(self.pixels(data))

    def pixels(self, data: bytes) -> np.ndarray:
        """Upright and fitted, in 8 bits: [height, width, channels]."""
        height, width, channels = self._shape
        with _opened(data) as image:
            full_scale = _full_scale(image)
            ImageOps.exif_transpose(image, in_place=True)
            converted = _in_mode(_in_8_bits(image, full_scale), MODES[channels])
            return self.fit.apply(converted, width, height).reshape(height, width, channels)

    def geometry(self, data: bytes) -> Geometry:
        height, width, _ = self._shape
        with _opened(data) as image:
            if image.format == "TIFF":  # Pillow rotates these itself, as it loads them
                image.load()
            on_its_side = image.getexif().get(_ORIENTATION) in (5, 6, 7, 8)
            return self.fit.geometry(
                (image.height, image.width) if on_its_side else image.size, width, height
            )

    def only_colour(self, data: bytes) -> tuple[int, ...] | None:
        """The colour of an image that has only one."""
        with _opened(data) as image:
            channels = _in_mode(_in_8_bits(image, _full_scale(image)), MODES[self._shape[2]]).split()
        used = [np.flatnonzero(channel.histogram()) for channel in channels]
        return tuple(int(values[0]) for values in used) if all(len(values) == 1 for values in used) else None

    def normalise(self, pixels: np.ndarray) -> Sample:
        channels = pixels.shape[-1]
        if self.bgr and channels >= 3:
            pixels = pixels[..., [2, 1, 0, 3][:channels]]
        planes = np.ascontiguousarray(pixels.transpose(2, 0, 1))  # NumPy is slow along an axis of three
        values = (planes - self.mean[:, None, None]) / self.std[:, None, None]
        if self.spec.dtype.kind in "biu":
            values = np.rint(values)
        return {
            self.spec.name: as_input_type(
                values.transpose(1, 2, 0) if self.channels_last else values, self.spec
            )
        }

    def check(self, name: str, data: bytes) -> dict[str, Shape]:
        with _opened(data) as image:
            image.draft(None, (1, 1))  # a JPEG is then read to its end, but at an eighth of its size
            image.load()
            _in_8_bits(image, _full_scale(image))
        return {self.spec.name: self.spec.shape[-3:]}

    @property
    def _shape(self) -> Shape:
        shape = self.spec.shape[-3:]
        return shape if self.channels_last else (*shape[1:], shape[0])


def peak_of_16_bits(data: bytes) -> int | None:
    """The largest value of an image with 16 bits a channel; None for any other."""
    with _opened(data) as image:
        if image.mode.startswith("I"):
            return int(np.asarray(image).max()) if _full_scale(image) == 65535 else None
        if (data[24] if image.format == "PNG" else _tiff_bits(image)) != 16:  # byte 24 is PNG's bit depth
            return None
        return (
            int(np.asarray(image.convert("RGB")).max()) << 8 | 255
        )  # of colours, Pillow keeps the high byte


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    too_large = f"it has more than the limit of {MAX_PIXELS:,} pixels."
    try:
        # Pillow warns of odd metadata, and of sizes that are refused here anyway.
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(io.BytesIO(data), formats=_FORMATS) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise UserError(too_large)
            yield image
    except Image.DecompressionBombError as error:
        raise UserError(too_large) from error
    except UnidentifiedImageError as error:
        raise UserError("it is damaged, or is not an image of a kind that can be read.") from error
    except (OSError, ValueError, SyntaxError, EOFError, TypeError) as error:
        raise UserError(f"the image is damaged ({error}).") from error


def _tiff_bits(image: Image.Image) -> int:
    return int(np.max(getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, 0)))


def _full_scale(image: Image.Image) -> int:
    """The value of white in an image with more than 8 bits a channel."""
    return 4095 if _tiff_bits(image) == 12 else 65535


def _in_8_bits(image: Image.Image, full_scale: int) -> Image.Image:
    """Pillow would clip deeper pixels at 255 rather than scale them."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    low, high = values.min(), values.max()
    if image.mode == "F":
        # A maximum a little above 1 could mean either range, or no picture at all, such as a depth in metres.
        full_scale = 255 if high > 1.001 and (high > 32 or (values == np.rint(values)).all()) else 1
    if not -0.001 <= low / full_scale <= high / full_scale <= 1.001:
        raise UserError(
            f"its pixels run from {low:.5g} to {high:.5g}, so nothing says which value is white. Save it "
            "with 8 bits, or as floats of 0..1, or give .npy arrays that are ready for the model."
        )
    return Image.fromarray(np.rint(values * (255 / full_scale)).astype(np.uint8))


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    converted = image.convert(mode)
    # Pillow weights colours by alpha when it resizes, but to a model they are four plain channels.
    return Image.merge("CMYK", converted.split()) if mode == "RGBA" else converted
