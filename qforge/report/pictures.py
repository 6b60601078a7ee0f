"""The report's pictures. A photo is a file beside the page, so that a page that is mailed carries none."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from qforge.analysis.gallery import SCORE_EDGES, Gallery
from qforge.analysis.judge import Judge
from qforge.analysis.scores import Scores
from qforge.core.build_files import photo_files
from qforge.data import SampleSet
from qforge.report.charts import Axis
from qforge.tasks.boxes import Boxes
from qforge.tasks.views import BoxView, DecisionView, MapView, View

_LONGEST_SIDE = 640
_MOST_CAPTIONS = 8
_REGION_COLOURS = np.array([(40, 120, 255), (0, 200, 140), (255, 200, 0), (170, 90, 255), (0, 210, 230)])
_CHANGE_COLOUR = (255, 40, 40)


class Mark(NamedTuple):
    """A box, in % of its photo."""

    left: float
    top: float
    width: float
    height: float
    fate: str
    caption: str
    is_captioned: bool


@dataclass(frozen=True)
class Picture:
    name: str
    remark: str
    size: tuple[int, int]
    photo: str
    overlay: str = ""
    sides: tuple[list[Mark], ...] = ()
    """The float model's boxes, and the quantized one's."""


def write_pictures(judge: Judge, scores: Scores, names: Mapping[int, str], folder: Path) -> list[Picture]:
    """Empty unless the samples are photos."""
    pictures, samples = [], judge.samples
    if not isinstance(samples, SampleSet) or scores.gallery.seen != len(samples) * samples.members_per_sample:
        return []
    for rank, (place, view) in enumerate(scores.gallery.worst):
        # The last batch may have been filled up with the first photos again.
        if place >= len(samples.names) or (found := samples.fitted_photo(place)) is None:
            continue
        (pixels, geometry), (photo, overlay) = found, photo_files(rank)
        whole = Image.fromarray(pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., 0])
        start = np.maximum(geometry.padding, 0)
        window = (*start.tolist(), *np.minimum(start + geometry.resized, whole.size).tolist())
        shown = whole.crop(window)
        shown.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        (folder / photo).parent.mkdir(exist_ok=True)
        shown.save(folder / photo, quality=85)
        if isinstance(view, MapView):
            _overlay(view).resize(whole.size, Image.Resampling.NEAREST).crop(window).save(folder / overlay)
        pictures.append(
            Picture(
                PurePath(samples.names[place]).name,
                _remark(view, names, samples.labels[place] if samples.labels else None),
                geometry.size if min(geometry.padding) >= 0 else shown.size,
                photo,
                overlay if isinstance(view, MapView) else "",
                _sides(view, names, window) if isinstance(view, BoxView) else (),
            )
        )
    return pictures


def _remark(view: View, names: Mapping[int, str], label: int | None) -> str:
    if isinstance(view, BoxView):
        fates = {"lost": view.lost, "new": view.new, "moved": view.moved[0], "kept": view.kept[0]}
        return ", ".join(f"{len(boxes.scores)} {fate}" for fate, boxes in fates.items() if len(boxes.scores))
    if isinstance(view, DecisionView):
        before, after, truth = (names.get(n or 0, f"class {n}") for n in (view.before, view.after, label))
        return f"{before} in float, now {after}" + f"; the label is {truth}" * (label is not None)
    if isinstance(view, MapView) and view.regions is not None:
        return f"{view.harm:.2g}% of the pixels changed"
    return f"a mean error of {view.harm:.2g}% of the range"


def _sides(view: BoxView, names: Mapping[int, str], window: tuple[int, ...]) -> tuple[list[Mark], ...]:
    """Boxes that changed are drawn last, and so on top. In a crowded photo only those get captions."""
    origin, extent = np.tile(window[:2], 2), np.tile(np.subtract(window[2:], window[:2]), 2)

    def marks(boxes: Boxes, fate: str) -> Iterator[Mark]:
        corners = (100 * (np.nan_to_num(boxes.corners) - origin) / extent).clip(0, 100).tolist()
        is_captioned = len(boxes.scores) <= _MOST_CAPTIONS // (2 if fate == "kept" else 1)
        for (left, top, right, bottom), score, label in zip(
            corners, boxes.scores, boxes.classes, strict=True
        ):
            caption = f"{names.get(label, f'#{label}')} {score:.2f}"
            yield Mark(left, top, max(right - left, 0), max(bottom - top, 0), fate, caption, is_captioned)

    return tuple(
        [*marks(view.kept[side], "kept"), *marks(view.moved[side], "moved"), *marks(own, fate)]
        for side, (own, fate) in enumerate([(view.lost, "lost"), (view.new, "new")])
    )


def _overlay(view: MapView) -> Image.Image:
    """The float model's regions are tinted, and what changed is red."""
    pixels = np.zeros((*view.change.shape, 4), np.uint8)
    if view.regions is not None:
        pixels[..., :3] = _REGION_COLOURS[(view.regions.astype(int) - 1) % len(_REGION_COLOURS)]
        pixels[..., 3] = 100 * (view.regions > 0)
    changed = view.change > 0
    pixels[changed, :3], pixels[changed, 3] = _CHANGE_COLOUR, 230 * view.change[changed]
    return Image.fromarray(pixels)


def precision_charts(scores: Scores) -> list[dict[str, Any]]:
    """Precision against recall, averaged over the classes, at two IoU thresholds."""
    if scores.boxes is None:
        return []
    both, recalls = (scores.boxes.boxes.exact, scores.boxes.boxes.found), range(101)
    return [
        {
            "title": f"Precision by recall, at an IoU of {overlap}",
            "x": Axis(0, 100, most_ticks=5),
            "x_title": "Recall (%)",
            "y": Axis(0, 100, upright=True, most_ticks=5),
            "curves": [list(zip(recalls, each.precision[row].mean(1), strict=True)) for each in both],
        }
        for row, overlap in ((0, 0.5), (5, 0.75))
    ]


def score_charts(gallery: Gallery) -> list[dict[str, Any]]:
    if not gallery.score_counts.any():
        return []
    steps = np.repeat(SCORE_EDGES, 2)
    chart = {
        "title": "Boxes by score",
        "x": Axis(0, 1, most_ticks=5),
        "x_title": "Score",
        "y": Axis(0, 1.05 * gallery.score_counts.max(), upright=True, most_ticks=5, least_step=1),
        "curves": [list(zip(steps, [0, *np.repeat(row, 2), 0], strict=True)) for row in gallery.score_counts],
    }
    return [chart]
