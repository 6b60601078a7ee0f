"""Scores a detector's boxes against a dataset's labelled objects."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from qforge.analysis import coco_matching as coco
from qforge.analysis.mean_precision import Matches, MeanPrecision
from qforge.core import events
from qforge.core.graph import Sample
from qforge.data import GroundTruth
from qforge.data.objects.truth import Photo
from qforge.tasks.boxes import CONFIDENT, MOST_KEPT, Boxes, overlaps
from qforge.tasks.detection import Detection
from qforge.tasks.outlines import Keypoints, Masks

_LEAST_SCORE = 0.001
_COCO_IDS = [n for n in range(1, 91) if n not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
_DECIDING_PHOTOS, _MEASURING_PHOTOS = 8, 32
_MOST_SIZE_ERROR_RATIO = 3
_FEWEST_MEASURED = 10


@dataclass(frozen=True)
class BoxLabels:
    """A dataset's objects in the classes of one model."""

    task: Detection
    photos: Sequence[Photo]
    names: dict[int, str]

    @classmethod
    def of(cls, task: Detection, truth: GroundTruth, float_results: Iterable[Sample]) -> "BoxLabels | None":
        """`float_results` are read only if the shapes do not show the model's classes or anchors."""
        used = {each.label for photo in truth.photos for each in photo.objects if not each.crowd}
        if not used:
            events.note("No photo of eval.dataset has a labelled object, so there is no mAP.")
            return None
        options = _numberings(truth, task.layout.classes)
        how = next(iter(options))
        if len(options) > 1 or task.layout.guesses_anchors:
            found = (boxes for results in float_results for boxes in task.decode(results, CONFIDENT))
            count = _MEASURING_PHOTOS if task.layout.guesses_anchors else _DECIDING_PHOTOS
            pairs = list(islice((p for p in zip(truth.photos, found, strict=False) if p[0].objects), count))
            if task.layout.guesses_anchors and _have_wrong_sizes(pairs):
                events.warn(
                    "There is no mAP: with YOLOv5's standard anchors, the float model's boxes have the wrong "
                    "sizes. Set eval.anchors, or give the whole model and cut it with output_names."
                )
                return None
            how = max(options, key=lambda how: sum(_hits(*pair, options[how]) for pair in pairs))
        if how:
            events.note(f"The model's classes are taken to be {how}, as its boxes then fit the labels best.")
        numbers, limit = options[how], task.layout.classes or np.inf
        if beyond := sorted(label for label in used if numbers[label] >= limit):
            events.warn(
                f"The model's last class is {limit - 1}, so eval.dataset's objects with a label from "
                f"{beyond[0]} on are left out. Labels count from 0."
            )
        if len(beyond) == len(used):
            return None
        photos = [
            replace(
                photo, objects=[replace(o, label=n) for o in photo.objects if (n := numbers[o.label]) < limit]
            )
            for photo in truth.photos
        ]
        return cls(task, photos, dict(zip(numbers, truth.class_names, strict=False)))


def _numberings(truth: GroundTruth, classes: int | None) -> dict[str, Sequence[int]]:
    """The model's class for each label, in each way that its number of classes allows."""
    count = max(len(truth.class_names), *(each.label + 1 for photo in truth.photos for each in photo.objects))
    options: dict[str, Sequence[int]] = {"": range(count)}
    others = {
        "the dataset's category ids": list(truth.category_ids),
        "COCO's 91 category ids": _COCO_IDS if classes in (None, 91, 92) else [],
        "COCO's category ids less one": [n - 1 for n in _COCO_IDS] if classes in (None, 90) else [],
        "counted from 1": list(range(1, count + 1)) if classes in (None, count + 1) else [],
    }
    for how, numbers in others.items():
        if classes != count and len(numbers) >= count and max(numbers) < (classes or np.inf):
            options[how] = numbers
    return options


def _hits(photo: Photo, boxes: Boxes, numbers: Sequence[int]) -> int:
    placed = overlaps(photo.boxes, photo.geometry.to_photo(boxes.corners)) > 0.5
    return int((placed & (np.take(numbers, photo.labels)[:, None] == boxes.classes)).any(1).sum())


def _have_wrong_sizes(pairs: Iterable[tuple[Photo, Boxes]]) -> bool:
    """Compares the usual error in a box's size with that in its centre, which does not depend on the anchors.

    However good a model is, their ratio is about 2 if each side of a box errs by itself.
    """
    errors = []
    for photo, boxes in pairs:
        found = photo.geometry.to_photo(boxes.corners)
        for true in photo.boxes if len(found) else ():
            near, far = np.hsplit((found - true) / np.tile(true[2:] - true[:2], 2).clip(1), 2)
            centres = np.abs(near + far).mean(1) / 2
            if centres[nearest := centres.argmin()] < 0.1:
                errors.append((np.abs(far - near)[nearest].mean(), centres[nearest]))
    if len(errors) < _FEWEST_MEASURED:
        return False
    of_size, of_centre = np.median(errors, 0)
    by_chance = 1 + 2 / len(errors) ** 0.5
    return bool(of_size > _MOST_SIZE_ERROR_RATIO * by_chance * max(of_centre, 0.005))


@dataclass
class BoxScores:
    """Takes the samples in their order, and keeps nothing of them but the matches."""

    labels: BoxLabels
    boxes: MeanPrecision = field(default_factory=MeanPrecision)
    outlines: MeanPrecision = field(default_factory=MeanPrecision)
    """It stays empty unless both the model and the labels have masks, or both have keypoints."""

    def __post_init__(self) -> None:
        outline = self.labels.task.layout.outline
        objects = (each for photo in self.labels.photos for each in photo.objects if not each.crowd)
        if isinstance(outline, Keypoints):
            shape = (outline.count, 3)
            is_labelled = any(np.shape(each.keypoints) == shape for each in objects)  # type: ignore[arg-type]
        else:
            is_labelled = any(each.polygons or each.run_lengths for each in objects)
        self._outline = outline if is_labelled else None

    def add(self, exact: Sample, found: Sample) -> None:
        self._match(exact, self.boxes.exact, self.outlines.exact)
        self._match(found, self.boxes.found, self.outlines.found)

    def measured(self) -> Iterator[tuple[str, MeanPrecision]]:
        """Each mAP that was measured, with the prefix of its figures: none for boxes, "mask" or "pose"."""
        kind = "mask" if isinstance(self._outline, Masks) else "pose"
        for name, each in (("", self.boxes), (kind, self.outlines)):
            if each.exact.photos and each.exact.by_label:
                yield name, each

    def as_metrics(self) -> dict[str, Any]:
        metrics: dict[str, Any] = {}
        for name, each in self.measured():
            metrics |= each.figures(name and f"{name}_")
        exact, found = self.boxes.exact, self.boxes.found
        classes = [
            {
                "class": label,
                "name": self.labels.names.get(label, f"class {label}"),
                "objects": len(photos),
                "map": float(found.precision[..., place].mean()),
                "float_map": float(exact.precision[..., place].mean()),
                "map50": float(found.precision[0, :, place].mean()),
                "float_map50": float(exact.precision[0, :, place].mean()),
            }
            for place, (label, (_, photos)) in enumerate(exact.by_label.items())
        ]
        return metrics | {"classes": classes}

    def _match(self, results: Sample, of_boxes: Matches, of_outlines: Matches) -> None:
        outline = self._outline
        for image, decoded in enumerate(self.labels.task.decode(results, _LEAST_SCORE)):
            place, boxes = of_boxes.photos, decoded.best(MOST_KEPT)
            objects, geometry = self.labels.photos[place].objects, self.labels.photos[place].geometry
            corners = np.nan_to_num(geometry.to_photo(boxes.corners)).clip(0, geometry.size * 2)
            answers = _records(boxes, map(coco.box_record, corners))
            of_boxes.add(*coco.match("bbox", place, list(coco.true_boxes(objects)), answers))
            if isinstance(outline, Masks):
                truth = list(coco.true_masks(objects, geometry, outline.size))
                answers = _records(boxes, map(coco.mask_record, outline.draw(results, image, boxes)))
                of_outlines.add(*coco.match("segm", place, truth, answers))
            elif outline:
                truth = list(coco.true_keypoints(objects, outline.count))
                points = np.nan_to_num(geometry.to_photo(outline.points(boxes)))
                answers = _records(boxes, map(coco.keypoint_record, points))
                of_outlines.add(*coco.match("keypoints", place, truth, answers, outline.spreads))


def _records(boxes: Boxes, shapes: Iterable[coco.Record]) -> list[coco.Record]:
    rows = zip(boxes.classes.tolist(), boxes.scores.tolist(), shapes, strict=True)
    return [{"category_id": label, "score": score, **shape} for label, score, shape in rows]
