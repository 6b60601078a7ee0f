"""Bringing a photo to the size of a model's input, and the model's coordinates back to the photo."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

_LETTERBOX_GREY = 114  # as the YOLO family pads
_ONE = 2048  # OpenCV's weights have 11 bits


@dataclass(frozen=True)
class Geometry:
    """Where a photo lies in the model's input. Each pair is horizontal, then vertical."""

    size: tuple[int, int]
    """The size of the photo, after any EXIF rotation."""
    resized: tuple[int, int]
    padding: tuple[int, int]
    """The padding to the left and above, in the input's pixels; negative where the photo is cropped."""

    @property
    def scale(self) -> tuple[float, float]:
        return self.resized[0] / self.size[0], self.resized[1] / self.size[1]

    def to_photo(self, points: np.ndarray) -> np.ndarray:
        """Maps input pixels to the photo's. The last axis holds x and y, once or more, as in a box."""
        pairs = points.shape[-1] // 2
        return (points - np.tile(self.padding, pairs)) / np.tile(self.scale, pairs)


@dataclass(frozen=True)
class Fit:
    """`calibration.fit`, `.crop_ratio` and `.resize`."""

    kind: str = "stretch"
    crop_ratio: float = 1.0
    library: str = "pillow"

    def geometry(self, size: tuple[int, int], width: int, height: int) -> Geometry:
        if self.kind == "center_crop":  # torchvision's Resize, then CenterCrop
            zoom = max(int(width / self.crop_ratio) / size[0], int(height / self.crop_ratio) / size[1])
            across, down = (int(side * zoom + 1e-6) for side in size)
            return Geometry(size, (across, down), (round((width - across) / 2), round((height - down) / 2)))
        if self.kind == "letterbox":
            zoom = min(width / size[0], height / size[1])
            across, down = (max(1, round(side * zoom)) for side in size)
            return Geometry(size, (across, down), ((width - across) // 2, (height - down) // 2))
        return Geometry(size, (width, height), (0, 0))

    def apply(self, image: Image.Image, width: int, height: int) -> np.ndarray:
        """Only what the input shows is computed, so that cropping a very thin image costs nothing."""
        geometry = self.geometry(image.size, width, height)
        (left, top), (across, down) = geometry.padding, geometry.resized
        columns = range(max(-left, 0), min(across, width - left))
        rows = range(max(-top, 0), min(down, height - top))
        resize = _as_opencv if self.library == "opencv" else _as_pillow
        canvas = np.full((height, width, len(image.getbands())), _LETTERBOX_GREY, np.uint8)
        shown = canvas[top + rows.start : top + rows.stop, left + columns.start : left + columns.stop]
        shown[...] = resize(image, geometry.resized, columns, rows).reshape(shown.shape)
        return canvas


def _as_pillow(image: Image.Image, resized: tuple[int, int], columns: range, rows: range) -> np.ndarray:
    left, right = (column * image.width / resized[0] for column in (columns.start, columns.stop))
    top, bottom = (row * image.height / resized[1] for row in (rows.start, rows.stop))
    return np.asarray(
        image.resize((len(columns), len(rows)), Image.Resampling.BILINEAR, (left, top, right, bottom))
    )


def _as_opencv(image: Image.Image, resized: tuple[int, int], columns: range, rows: range) -> np.ndarray:
    """`cv2.resize` with INTER_LINEAR, in its fixed-point arithmetic: two taps an axis, at any scale."""
    pixels = np.atleast_3d(np.asarray(image))
    across, down = _taps(image.width, resized[0], columns), _taps(image.height, resized[1], rows)
    total = np.int32(2)
    for row, row_weight in down:
        line = sum(pixels[np.ix_(row, column)] * weight[:, None] for column, weight in across)
        total = total + (row_weight[:, None, None] * (line >> 4) >> 16)
    return np.asarray(total >> 2, np.uint8)


def _taps(size: int, resized: int, places: range) -> list[tuple[np.ndarray, np.ndarray]]:
    centres = ((np.array(places) + 0.5) * (size / resized) - 0.5).astype(np.float32)
    before = np.floor(centres)
    beyond = centres - before
    return [
        (np.clip(before.astype(np.int64) + step, 0, size - 1), np.rint(weight * _ONE).astype(np.int32))
        for step, weight in enumerate((1 - beyond, beyond))
    ]
