"""What the segment and pose variants of a detector add to each box: a mask, or keypoints."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from PIL import Image
from pycocotools.cocoeval import Params

from qforge.core.graph import Sample
from qforge.tasks.boxes import Boxes, areas

BODY_SHARE_OF_BOX = 0.53
"""COCO scales a keypoint's error by the area of the mask. Without one, this share of the box is usual."""


@dataclass(frozen=True)
class Masks:
    """A box's extras weigh the channels of one shared map. Its mask is where their sum is positive."""

    name: ClassVar[str] = "masks"
    prototypes: str
    channels_last: bool
    width: int
    """The number of extras."""
    size: tuple[int, int]
    """The height and width of the model's input."""

    def draw(self, results: Sample, image: int, boxes: Boxes) -> Iterator[np.ndarray]:
        """Yields each box's mask at the input's size, cropped to the box."""
        assert boxes.extras is not None
        maps = results[self.prototypes][image].astype(np.float32)
        maps = maps if self.channels_last else np.ascontiguousarray(np.moveaxis(maps, 0, -1))
        frame = np.tile(self.size[::-1], 2)
        zoom = np.tile(maps.shape[1::-1], 2) / frame
        crops = np.rint(np.nan_to_num(boxes.corners).clip(0, frame)).astype(int)
        for cut, weights in zip(crops, boxes.extras, strict=True):
            mask, (left, top, right, bottom) = np.zeros(self.size, bool), cut
            if left < right and top < bottom:
                logits = Image.fromarray(maps @ weights.astype(np.float32))
                within = tuple(np.minimum(cut * zoom, logits.size * 2))
                part = logits.resize((right - left, bottom - top), Image.Resampling.BILINEAR, within)
                mask[top:bottom, left:right] = np.asarray(part) > 0
            yield mask

    def similarity(self, exact: Sample, found: Sample, image: int, ours: Boxes, theirs: Boxes) -> np.ndarray:
        """The IoU of each pair's masks."""
        pairs = zip(self.draw(exact, image, ours), self.draw(found, image, theirs), strict=True)
        return np.array([1 - (a ^ b).sum() / max((a | b).sum(), 1) for a, b in pairs])


@dataclass(frozen=True)
class Keypoints:
    """A box's extras are x and y for each point, in the input's pixels, and perhaps its visibility."""

    name: ClassVar[str] = "keypoints"
    count: int
    width: int
    """The number of extras."""

    @classmethod
    def among(cls, extras: np.ndarray, are_raw: bool = False) -> "Keypoints | None":
        """The keypoints' form, if the rows of extras fit one. A decoded visibility lies between 0 and 1."""
        width, thirds = extras.shape[1], extras[:, 2::3]
        if width and width % 3 == 0 and (are_raw or 0 <= thirds.min() <= thirds.max() <= 1):
            return cls(width // 3, width)
        return cls(width // 2, width) if width and width % 2 == 0 else None

    @property
    def spreads(self) -> np.ndarray:
        """Each point's tolerance: COCO's sigmas for its human skeleton, or else equal ones."""
        human = Params("keypoints").kpt_oks_sigmas
        return human if len(human) == self.count else np.full(self.count, 1 / self.count)

    def points(self, boxes: Boxes) -> np.ndarray:
        """[boxes, points, 2]"""
        return self._by_point(boxes)[..., :2]

    def similarity(self, exact: Sample, found: Sample, image: int, ours: Boxes, theirs: Boxes) -> np.ndarray:
        """COCO's keypoint similarity of each pair. Points are weighted by their float visibility."""
        distances = np.square(self.points(ours) - self.points(theirs)).sum(-1)
        room = 8 * self.spreads**2 * BODY_SHARE_OF_BOX * areas(ours.corners)[:, None]
        weights = self._by_point(ours)[..., 2:].prod(-1).clip(1e-6, 1)
        return np.nan_to_num((np.exp(-distances / (room + 1e-9)) * weights).sum(1) / weights.sum(1))

    def _by_point(self, boxes: Boxes) -> np.ndarray:
        assert boxes.extras is not None
        return boxes.extras.reshape(len(boxes.extras), self.count, self.width // self.count)


Outline = Masks | Keypoints
