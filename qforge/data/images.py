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

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".gif")
MAX_PIXELS = 80_000_000
MODES = {1: "L", 3: "RGB", 4: "RGBA"}
"""Pillow's mode for each number of channels that a model may have."""

_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "PPM", "GIF")
_LETTERBOX_GREY = 114  # as the YOLO family pads
_FILTER = Image.Resampling.BILINEAR


@dataclass(frozen=True)
class ImageDecoder:
    """Gives one image of the input's batch."""

    spec: TensorSpec
    channels_last: bool
    bgr: bool
    mean: np.ndarray
    std: np.ndarray
    fit: str
    crop_ratio: float

    def decode(self, name: str, data: bytes) -> Sample:
        return self.normalise(self.pixels(data))

    def pixels(self, data: bytes) -> np.ndarray:
        """Upright and fitted, in 8 bits: [height, width, channels]."""
        shape = self.spec.shape[-3:]
        height, width, channels = shape if self.channels_last else (*shape[1:], shape[0])
        with _opened(data) as image:
            ImageOps.exif_transpose(image, in_place=True)
            fitted = self._fit(_in_mode(image, MODES[channels]), width, height)
            return np.asarray(fitted).reshape(height, width, channels)

    def normalise(self, pixels: np.ndarray) -> Sample:
        channels = pixels.shape[-1]
        if self.bgr and channels >= 3:
            pixels = pixels[..., [2, 1, 0, 3][:channels]]
        values = (pixels - self.mean) / self.std
        if self.spec.dtype.kind in "biu":
            values = np.rint(values)
        return {
            self.spec.name: as_input_type(
                values if self.channels_last else values.transpose(2, 0, 1), self.spec
            )
        }

    def check(self, name: str, data: bytes) -> dict[str, Shape]:
        with _opened(data) as image:
            image.draft(None, (1, 1))  # a JPEG is then read to its end, but at an eighth of its size
            image.load()
        return {self.spec.name: self.spec.shape[-3:]}

    def _fit(self, image: Image.Image, width: int, height: int) -> Image.Image:
        if self.fit == "center_crop":
            return _center_crop(image, width, height, self.crop_ratio)
        if self.fit == "letterbox":
            return _letterbox(image, width, height)
        return image.resize((width, height), _FILTER)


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
        raise UserError("it is damaged, or is not an image.") from error
    except (OSError, ValueError, SyntaxError, EOFError, TypeError) as error:
        raise UserError(f"the image is damaged ({error}).") from error


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip at 255 rather than scale
        image = Image.fromarray(np.clip(np.rint(np.asarray(image) / 257), 0, 255).astype(np.uint8))
    converted = image.convert(mode)
    # Pillow weights colours by alpha when it resizes, but to a model they are four plain channels.
    return Image.merge("CMYK", converted.split()) if mode == "RGBA" else converted


def _center_crop(image: Image.Image, width: int, height: int, crop_ratio: float) -> Image.Image:
    """torchvision's Resize then CenterCrop, in one step so that a very thin image costs nothing."""
    zoom = max(int(width / crop_ratio) / image.width, int(height / crop_ratio) / image.height)
    zoomed_width, zoomed_height = (int(side * zoom + 1e-6) for side in image.size)
    left, top = round((zoomed_width - width) / 2), round((zoomed_height - height) / 2)
    box = (
        left * image.width / zoomed_width,
        top * image.height / zoomed_height,
        (left + width) * image.width / zoomed_width,
        (top + height) * image.height / zoomed_height,
    )
    return image.resize((width, height), _FILTER, box)


def _letterbox(image: Image.Image, width: int, height: int) -> Image.Image:
    zoom = min(width / image.width, height / image.height)
    inner = image.resize((max(1, round(image.width * zoom)), max(1, round(image.height * zoom))), _FILTER)
    canvas = Image.new(image.mode, (width, height), (_LETTERBOX_GREY,) * len(image.getbands()))
    canvas.paste(inner, ((width - inner.width) // 2, (height - inner.height) // 2))
    return canvas
