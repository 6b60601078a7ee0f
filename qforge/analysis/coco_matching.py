"""Matches one photo's boxes, masks or keypoints to its labels, by COCO's rules and with its code."""

import io
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from typing import Any, Literal

import numpy as np
from PIL import Image
from pycocotools import mask as run_lengths
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from qforge.core.errors import UserError
from qforge.data.fitting import Geometry
from qforge.data.images import MAX_PIXELS
from qforge.data.objects.truth import Object
from qforge.tasks.boxes import MOST_KEPT
from qforge.tasks.outlines import BODY_SHARE_OF_BOX

Kind = Literal["bbox", "segm", "keypoints"]
Record = dict[str, Any]
"""An annotation or a result, as a COCO file has them."""

THRESHOLDS = 10
"""The number of IoU thresholds, from 0.5 to 0.95."""
ANSWER = np.dtype(
    [
        ("photo", "i4"),
        ("label", "i4"),
        ("score", "f4"),
        ("hit", "?", THRESHOLDS),
        ("ignored", "?", THRESHOLDS),
    ]
)
"""All that is kept of a detection."""
WANTED = np.dtype([("photo", "i4"), ("label", "i4")])
"""An object that should be found."""


def evaluator(kind: Kind, labels: Iterable[int], most: int, *datasets: COCO) -> COCOeval:
    """A COCO evaluator for one photo, with objects of all sizes in one class of area."""
    evaluation = COCOeval(*datasets, iouType=kind)
    settings = evaluation.params
    settings.imgIds, settings.catIds, settings.maxDets = [0], sorted(set(labels)), [most]
    settings.areaRng, settings.areaRngLbl = [[0, math.inf]], ["all"]
    return evaluation


def match(
    kind: Kind,
    photo: int,
    truth: Sequence[Record],
    found: Sequence[Record],
    spreads: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Gives an array of `ANSWER` and one of `WANTED`."""
    labels = (record["category_id"] for record in (*truth, *found))
    with redirect_stdout(io.StringIO()):  # it prints its timings
        most = 20 if kind == "keypoints" else MOST_KEPT
        evaluation = evaluator(kind, labels, most, _dataset(truth), _dataset(found))
        evaluation.params.kpt_oks_sigmas = spreads
        evaluation.evaluate()
    answers, wanted = [], []
    for each in filter(None, evaluation.evalImgs):
        label, outcomes = each["category_id"], (each["dtMatches"].T > 0, each["dtIgnore"].T)
        answers += [(photo, label, *row) for row in zip(each["dtScores"], *outcomes, strict=True)]
        wanted += [(photo, label)] * int(np.sum(each["gtIgnore"] == 0))
    return np.array(answers, ANSWER), np.array(wanted, WANTED)


def _dataset(records: Sequence[Record]) -> COCO:
    dataset = COCO()
    dataset.dataset = {
        "images": [{"id": 0, "height": 0, "width": 0}],  # masks carry their own size
        "categories": [],
        "annotations": [{"id": n, "image_id": 0, "area": 1, **each} for n, each in enumerate(records, 1)],
    }
    dataset.createIndex()
    return dataset


def box_record(corners: Iterable[float]) -> Record:
    left, top, right, bottom = map(float, corners)
    return {"bbox": [left, top, max(right - left, 0), max(bottom - top, 0)]}


def mask_record(mask: np.ndarray) -> Record:
    return {"segmentation": run_lengths.encode(np.asfortranarray(mask, np.uint8))}


def keypoint_record(points: np.ndarray) -> Record:
    return {"keypoints": np.c_[points, np.ones(len(points))].ravel().tolist()}


def true_boxes(objects: Iterable[Object]) -> Iterator[Record]:
    return (
        {"category_id": each.label, "iscrowd": int(each.crowd), **box_record(each.box)} for each in objects
    )


def true_keypoints(objects: Sequence[Object], count: int) -> Iterator[Record]:
    for each, record in zip(objects, true_boxes(objects), strict=True):
        is_labelled = each.keypoints is not None and len(each.keypoints) == count
        points = np.asarray(each.keypoints) if is_labelled else np.zeros((count, 3))
        yield record | {
            "keypoints": points.ravel().tolist(),
            "num_keypoints": int((points[:, 2] > 0).sum()),
            "area": each.area or BODY_SHARE_OF_BOX * math.prod(record["bbox"][2:]),
        }


def true_masks(objects: Sequence[Object], geometry: Geometry, size: tuple[int, int]) -> Iterator[Record]:
    """In the pixels of the model's input, so that a large photo costs no more than a small one."""
    for each, record in zip(objects, true_boxes(objects), strict=True):
        if each.run_lengths:
            canvas = Image.new("L", size[::-1])
            mask = Image.fromarray(_decoded(each.run_lengths))
            canvas.paste(mask.resize(geometry.resized, Image.Resampling.NEAREST), geometry.padding)
            yield record | mask_record(np.asarray(canvas))
            continue
        outlines = [polygon for polygon in each.polygons if len(polygon) >= 3]
        if not outlines:  # mark it as a crowd, so that detections in its box are ignored
            record["iscrowd"], outlines = 1, [np.take(each.box, [[0, 1], [2, 1], [2, 3], [0, 3]])]
        placed = [
            (p.clip(0, geometry.size) * geometry.scale + geometry.padding).ravel().tolist() for p in outlines
        ]
        yield record | {"segmentation": run_lengths.merge(run_lengths.frPyObjects(placed, *size))}


def _decoded(encoded: Record) -> np.ndarray:
    """The library trusts what it is given, so the lengths are checked first."""
    try:
        height, width = map(int, encoded["size"])
        if min(height, width) < 1 or height * width > MAX_PIXELS:
            raise ValueError(f"its size is {width}x{height}")
        if isinstance(counts := encoded["counts"], str):
            packed: Any = {"size": [height, width], "counts": counts.encode("ascii")}
            mask = run_lengths.decode(packed)
            # Lengths that are too short leave the mask's end unwritten.
            if mask.sum() != run_lengths.area(packed):
                raise ValueError("its lengths do not add up to its size")
            return mask
        if sum(counts) != height * width:
            raise ValueError("its lengths do not add up to its size")
        return np.repeat(np.arange(len(counts), dtype=np.uint8) % 2, counts).reshape(width, height).T.copy()
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise UserError(f"eval.dataset has a mask whose run lengths cannot be read: {error}.") from error
