"""Pre- and postprocessing as plain data: the steps between the caller's array and the model's.

Arithmetic is FP32, one operation at a time in the order written, so any port gives the same bytes.
No step depends on the batch size.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, get_args

import numpy as np

from qforge.core.graph import TensorSpec


@dataclass(frozen=True)
class YuvToColor:
    """From packed YUV to NHWC pixels in 0..255. Pixels that share a chroma sample each take it as it is."""

    packing: str
    matrix: Sequence[float]
    """Y, U, V and bias for each output channel in turn."""

    def apply(self, array: np.ndarray) -> np.ndarray:
        y, u, v = (plane.astype(np.float32)[..., None] for plane in self._planes(array))
        from_y, from_u, from_v, bias = np.array(self.matrix, np.float32).reshape(-1, 4).T
        return np.clip(np.rint(y * from_y + u * from_u + v * from_v + bias), 0, 255)

    def _planes(self, array: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if self.packing in ("YUV420SP", "YVU420SP"):
            height = array.shape[1] * 2 // 3
            luma, chroma = array[:, :height, :, 0], array[:, height:, :, 0].repeat(2, axis=1)
        elif self.packing == "YUYV422":
            luma, chroma = array[..., 0], array[..., 1]
        else:
            luma, chroma = array[..., 1], array[..., 0]
        first, second = chroma[..., 0::2].repeat(2, axis=2), chroma[..., 1::2].repeat(2, axis=2)
        return (luma, second, first) if self.packing == "YVU420SP" else (luma, first, second)


@dataclass(frozen=True)
class Demosaic:
    """From an NHWC BGGR mosaic to colour, bilinearly. The border is copied from within, as in OpenCV."""

    bgr: bool

    def apply(self, array: np.ndarray) -> np.ndarray:
        mosaic = array[..., 0].astype(np.int32)
        own = mosaic[:, 1:-1, 1:-1]
        row = mosaic[:, 1:-1, :-2] + mosaic[:, 1:-1, 2:]
        column = mosaic[:, :-2, 1:-1] + mosaic[:, 2:, 1:-1]
        corners = mosaic[:, :-2, :-2] + mosaic[:, :-2, 2:] + mosaic[:, 2:, :-2] + mosaic[:, 2:, 2:]
        beside, above = (row + 1) // 2, (column + 1) // 2
        around, diagonal = (row + column + 2) // 4, (corners + 2) // 4

        y, x = np.indices(own.shape[1:]) + 1
        site = 2 * (y % 2) + x % 2  # blue, green beside blue, green beside red, red
        blue = np.choose(site, [own, beside, above, diagonal])
        green = np.choose(site, [around, own, own, around])
        red = np.choose(site, [diagonal, above, beside, own])
        inner = np.stack([blue, green, red] if self.bgr else [red, green, blue], axis=-1)
        return np.pad(inner, [(0, 0), (1, 1), (1, 1), (0, 0)], mode="edge").astype(array.dtype)


@dataclass(frozen=True)
class Transpose:
    perm: Sequence[int]

    def apply(self, array: np.ndarray) -> np.ndarray:
        return array.transpose(self.perm)


@dataclass(frozen=True)
class Trim:
    amounts: Sequence[int]
    """Elements to drop at the start and at the end of each axis in turn."""

    def apply(self, array: np.ndarray) -> np.ndarray:
        ends = zip(self.amounts[0::2], self.amounts[1::2], array.shape, strict=True)
        return array[tuple(slice(start, size - end) for start, end, size in ends)]


@dataclass(frozen=True)
class Pad:
    amounts: Sequence[int]
    """Elements to add at the start and at the end of each axis in turn."""
    value: int

    def apply(self, array: np.ndarray) -> np.ndarray:
        return np.pad(array, np.reshape(self.amounts, (-1, 2)), constant_values=self.value)


@dataclass(frozen=True)
class Dequantize:
    scale: float
    zero_point: int

    def apply(self, array: np.ndarray) -> np.ndarray:
        return (array.astype(np.int64) - self.zero_point).astype(np.float32) * np.float32(self.scale)


@dataclass(frozen=True)
class Normalize:
    mean: Sequence[float]
    """One value for each slice along `axis`, or one for all; so is `std`."""
    std: Sequence[float]
    axis: int

    def apply(self, array: np.ndarray) -> np.ndarray:
        along_axis = [-1 if axis == self.axis else 1 for axis in range(array.ndim)]
        mean, std = (np.array(values, np.float32).reshape(along_axis) for values in (self.mean, self.std))
        return (array.astype(np.float32) - mean) / std


@dataclass(frozen=True)
class Quantize:
    """Gives codes that are still floats. A later Cast saturates them."""

    scale: float
    zero_point: int

    def apply(self, array: np.ndarray) -> np.ndarray:
        return np.rint(array.astype(np.float32) / np.float32(self.scale)) + np.float32(self.zero_point)


@dataclass(frozen=True)
class Cast:
    """To an integer type it rounds ties to even and saturates, and NaN becomes 0."""

    dtype: str

    def apply(self, array: np.ndarray) -> np.ndarray:
        if np.dtype(self.dtype).kind not in "iu" or array.dtype.kind == "b":
            return array.astype(self.dtype)
        limits = np.iinfo(self.dtype)
        if array.dtype.kind in "iu":
            own = np.iinfo(array.dtype)
            return np.clip(array, max(limits.min, own.min), min(limits.max, own.max)).astype(self.dtype)
        highest = np.nextafter(float(limits.max + 1), 0)  # a 64-bit maximum is not itself a double
        return np.clip(np.rint(np.nan_to_num(array.astype(np.float64))), limits.min, highest).astype(
            self.dtype
        )


Step = YuvToColor | Demosaic | Transpose | Trim | Pad | Dequantize | Normalize | Quantize | Cast
_STEP_TYPES = {kind.__name__: kind for kind in get_args(Step)}


def in_words(step: Step) -> str:
    match step:
        case YuvToColor(packing):
            return f"convert {packing} to colour"
        case Demosaic(bgr):
            return f"demosaic to {'BGR' if bgr else 'RGB'}"
        case Transpose(perm):
            return f"transpose by {list(perm)}"
        case Trim(amounts):
            return f"trim by {list(amounts)}"
        case Pad(amounts, value):
            return f"pad by {list(amounts)} with {value}"
        case Dequantize(scale, zero_point):
            return f"subtract {zero_point} and multiply by {scale:g}"
        case Normalize(mean, std):
            means, stds = (", ".join(f"{value:g}" for value in values) for values in (mean, std))
            return f"subtract the mean [{means}] and divide by the std [{stds}]"
        case Quantize(scale, zero_point):
            return f"divide by {scale:g}, round and add {zero_point}"
    return f"convert to {step.dtype}"


@dataclass(frozen=True)
class Chain:
    outer: TensorSpec
    """What the caller feeds to an input's chain, or receives from an output's."""
    steps: tuple[Step, ...] = ()

    def apply(self, array: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            for step in self.steps:
                array = step.apply(array)
        return np.asarray(array, order="C")

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.outer.name,
            "shape": list(self.outer.shape),
            "dtype": self.outer.dtype.name,
            "steps": [{"step": type(step).__name__, **asdict(step)} for step in self.steps],
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Chain":
        """Raises KeyError or TypeError on what `to_json` did not write."""
        steps = [dict(step) for step in fields["steps"]]
        return cls(
            TensorSpec(fields["name"], tuple(fields["shape"]), np.dtype(fields["dtype"])),
            tuple(_STEP_TYPES[step.pop("step")](**step) for step in steps),
        )
