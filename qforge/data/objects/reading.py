"""From whichever labels a dataset has to its ground truth, in the model's classes and the photos' pixels."""

from collections.abc import Sequence
from dataclasses import replace

from qforge.core import events
from qforge.core.errors import UserError
from qforge.data.archive import Archive
from qforge.data.fitting import Geometry
from qforge.data.objects.coco import read_coco
from qforge.data.objects.label_files import spelled
from qforge.data.objects.truth import Annotations, GroundTruth, Marked, Photo
from qforge.data.objects.voc import read_voc
from qforge.data.objects.yolo import read_yolo


def find_annotations(
    archive: Archive, members: Sequence[str], model_names: Sequence[str]
) -> Annotations | None:
    """COCO's file comes first: only it has crowds, and a dataset's YOLO files are often made from it."""
    found = read_coco(archive, members) or read_yolo(archive, members) or read_voc(archive, members)
    return found and _in_model_classes(found, model_names)


def ground_truth(
    annotations: Annotations, members: Sequence[str], geometries: Sequence[Geometry]
) -> GroundTruth:
    photos = [
        _photo(member, annotations.by_member[member], geometry)
        for member, geometry in zip(members, geometries, strict=True)
    ]
    return GroundTruth(photos, annotations.class_names, annotations.category_ids)


def _photo(member: str, marked: Marked, geometry: Geometry) -> Photo:
    """The photo may have been resized since it was labelled."""
    width, height = geometry.size
    frame = marked.frame or geometry.size
    if width != height and frame == (height, width) and marked.objects:
        raise UserError(
            f"{member} is {width}x{height} when upright, but was labelled as {height}x{width}. "
            "Remove its EXIF rotation, or label it upright."
        )
    return Photo(geometry, [each.scaled(width / frame[0], height / frame[1]) for each in marked.objects])


def _in_model_classes(found: Annotations, model_names: Sequence[str]) -> Annotations:
    if not model_names or not found.class_names:
        return replace(found, class_names=found.class_names or model_names)
    known = {spelled(name): label for label, name in enumerate(model_names)}
    labels = [known.get(spelled(name)) for name in found.class_names]
    used = {each.label for marked in found.by_member.values() for each in marked.objects}
    unknown = [found.class_names[label] for label in sorted(used) if labels[label] is None]
    renamed = len(labels) == len(model_names) and all(new in (None, old) for old, new in enumerate(labels))
    if renamed:  # as `motorbike` for `motorcycle`
        return found
    if unknown and len(unknown) == len(used):
        events.warn(
            f"No class of the labels, such as {unknown[0]!r}, is the model's; they are matched by order."
        )
        return found
    if unknown:
        events.warn(
            f"The model lacks {len(unknown)} of the labels' classes, such as {unknown[0]!r}: left out."
        )
    by_member = {
        member: replace(
            marked,
            objects=[
                replace(each, label=label)
                for each in marked.objects
                if (label := labels[each.label]) is not None
            ],
        )
        for member, marked in found.by_member.items()
    }
    return Annotations(by_member, model_names)
