"""What an exporter wrote into an ONNX file's metadata about the model's images and classes."""

import ast
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from qforge.config.schema import ColorSpace
from qforge.data.names import listed_names

_IMAGENET = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
_PIXEL_RANGES = {  # ONNX's own keys for images
    "nominalrange_0_255": ([0.0], [1.0]),
    "normalized_0_1": ([0.0], [255.0]),
    "normalized_1_1": ([127.5], [127.5]),
}
_PAIRS = (
    ("image_mean", "image_std"),
    ("mean", "std"),
    ("norm_mean", "norm_std"),
    ("normalize_mean", "normalize_std"),
    ("input_mean", "input_std"),
)
_NESTED = ("pretrained_cfg", "data_config", "preprocessor_config", "preprocess_cfg")
_COLOR_KEYS = ("image.bitmappixelformat", "color_format", "color_order", "channel_order")
_LONGEST_VALUE = 2 << 20


@dataclass(frozen=True)
class Stated:
    mean: list[float] = field(default_factory=list)
    """On the 0..255 scale; so is `std`."""
    std: list[float] = field(default_factory=list)
    color: ColorSpace | None = None
    fit: str | None = None
    crop_ratio: float | None = None
    class_names: list[str] = field(default_factory=list)
    rotated_boxes: bool = False


def read_metadata(metadata: Mapping[str, str], *, classifies: bool) -> Stated:
    """A value that makes no sense counts as not stated. No value is ever executed."""
    values = {key.casefold(): _literal(text) for key, text in metadata.items()}
    for key in _NESTED:
        if isinstance(nested := values.get(key), dict):
            values = nested | values
    stated = Stated(class_names=_class_names(values))
    if (
        stated.class_names
        and "names" in values
        and ("stride" in values or values.get("author") == "Ultralytics")
    ):
        stated = _of_ultralytics(stated, values, classifies)
    if normalisation := _normalisation(values):
        stated = replace(stated, mean=normalisation[0], std=normalisation[1], color=ColorSpace.RGB)
    if (ratio := _numbers(values.get("crop_pct"))) and 0.01 <= ratio[0] <= 1:
        stated = replace(stated, fit="center_crop", crop_ratio=ratio[0])
    for key in _COLOR_KEYS:
        if order := re.fullmatch("(RGB|BGR)8?", str(values.get(key)).upper()):
            stated = replace(stated, color=ColorSpace(order[1]))
    return stated


def _of_ultralytics(stated: Stated, values: dict[str, Any], classifies: bool) -> Stated:
    """Its exports do not state their preprocessing, but it is the same for all of a task."""
    stated = replace(stated, mean=[0.0], std=[255.0], color=ColorSpace.RGB, fit="letterbox")
    if values.get("task") == "obb":
        return replace(stated, rotated_boxes=True)
    if values.get("task") == "classify":
        return replace(stated, fit="center_crop", crop_ratio=1.0)
    if "task" not in values and classifies:  # YOLOv5's classifiers
        return replace(stated, mean=_IMAGENET[0], std=_IMAGENET[1], fit="center_crop", crop_ratio=1.0)
    if re.search("rt-?detr", str(values.get("description")), re.IGNORECASE):
        return replace(stated, fit="stretch")
    return stated


def _normalisation(values: dict[str, Any]) -> tuple[list[float], list[float]] | None:
    rescale = _numbers(values.get("rescale_factor"))
    unit = (
        1.0 if values.get("do_rescale") is False else 1 / rescale[0] if rescale and rescale[0] > 0 else None
    )
    if values.get("do_normalize") is False:
        return [0.0], [round(unit or 255.0, 4)]
    for mean_key, std_key in _PAIRS:
        mean, std = _numbers(values.get(mean_key)), _numbers(values.get(std_key))
        if not mean or not std or min(std) <= 0:
            continue
        if unit is None and mean_key == "mean" and set(std) == {1} and not any(mean):
            return None  # ambiguous: timm means pixels of 0..1 by this, and others 0..255
        unit = unit or (255.0 if max(*std, *mean) <= 1 else 1.0)
        return [round(x * unit, 4) for x in mean], [round(x * unit, 4) for x in std]
    return _PIXEL_RANGES.get(str(values.get("image.nominalpixelrange")).casefold())


def _class_names(values: dict[str, Any]) -> list[str]:
    for key in ("names", "id2label", "class_names", "classes", "labels"):
        if names := listed_names(values.get(key)):
            return names
    return []


def _numbers(value: object) -> list[float]:
    items = value if isinstance(value, list | tuple) else re.split(r"[\s,]+", str(value).strip("[]() "))
    with suppress(ValueError, TypeError, OverflowError):
        numbers = [float(item) for item in items]
        return numbers if all(map(math.isfinite, numbers)) else []
    return []


def _literal(text: str) -> object:
    """Exporters write JSON, or what Python's `str` gives."""
    if len(text) <= _LONGEST_VALUE:
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(text)
    return text
