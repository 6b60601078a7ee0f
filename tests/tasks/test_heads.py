"""Heads before their decoding, for a picture of 64 by 96, with one object whose box is worked out by hand."""

from dataclasses import replace

import numpy as np
import pytest

from qforge.analysis.box_labels import BoxLabels
from qforge.data.fitting import Geometry
from qforge.data.objects.truth import GroundTruth, Object, Photo
from qforge.tasks import choose_task
from tests.tasks.evidence import evidence, task_for

IMAGE = {"image": np.zeros((2, 3, 64, 96), np.float32)}
GRIDS = [(8, 12), (4, 6), (2, 3)]
SURE = np.log(9)  # the logit of 0.9


def maps(name, usual, special):
    """The object is in the second picture, at stride 16, in row 1 and column 2: around (40, 24)."""
    rng = np.random.default_rng(0)
    levels = [np.reshape(usual, (-1, 1, 1)) + rng.normal(0, 0.3, (2, len(usual), *grid)) for grid in GRIDS]
    levels[1][1, :, 1, 2] = special
    return {f"{name}{level}": array for level, array in enumerate(levels)}


def scores(classes):
    return [-8] * classes, [*[-8] * (classes - 1), SURE]


def yolov5(classes):
    """Its second anchor at this stride is 62 by 45, and a logit of 0 keeps that size and the centre."""
    nothing, sure = [0, 0, 0, 0, -8, *[-1] * classes], [0, 0, 0, 0, 30, *scores(classes)[1]]
    return maps("y", nothing * 3, nothing + sure + nothing), [9, 1.5, 71, 46.5]


def distances(classes, joined):
    bins = [1] * 64, 40 * np.eye(16)[[1, 1, 2, 0]].ravel()
    if joined:
        return maps("y", *(np.r_[a, b] for a, b in zip(bins, scores(classes), strict=True))), [24, 8, 72, 24]
    return maps("box", *bins) | maps("class", *scores(classes)), [24, 8, 72, 24]


def yolox(classes, squashed):
    special = [0.5, 0.5, np.log(2), 0, 30, *scores(classes)[1]]
    outputs = maps("y", [0.3, 0.3, 1, 1, -8, *[-3] * classes], special)
    for array in outputs.values() if squashed else ():
        array[:, 4:] = 1 / (1 + np.exp(-array[:, 4:]))
    return outputs, [24, 16, 56, 32]


CASES = {
    "YOLOv5": yolov5,
    "YOLOv8 joined": lambda classes: distances(classes, joined=True),
    "YOLOv8 apart": lambda classes: distances(classes, joined=False),
    "YOLO26": lambda n: (maps("box", [2] * 4, [1, 1, 2, 0]) | maps("class", *scores(n)), [24, 8, 72, 24]),
    "YOLOX": lambda classes: yolox(classes, squashed=True),
    "YOLOX in logits": lambda classes: yolox(classes, squashed=False),
}


def found_in(outputs):
    task = task_for(outputs, inputs=IMAGE)
    first, second = task.decode(outputs, 0.25)
    assert not len(first.scores)
    return task.layout, second


# 21 and 43 classes give YOLOv8's width to YOLOX and YOLOv5, or theirs to it. 4 and 64 are a box's widths.
@pytest.mark.parametrize("classes", [1, 4, 21, 43, 64, 80])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_head_gives_the_object(name, order, classes):
    outputs, corners = CASES[name](classes)
    layout, found = found_in({n: a.transpose(order).astype(np.float16) for n, a in reversed(outputs.items())})
    assert layout.name.startswith(name.split()[0] + "'s heads") and layout.classes == classes
    np.testing.assert_allclose(found.corners, [corners], atol=0.02)
    assert found.scores == pytest.approx([0.9], abs=1e-3) and found.classes.tolist() == [classes - 1]


def test_the_levels_may_be_joined_already():
    outputs, corners = distances(3, joined=True)
    _, found = found_in({"y": np.concatenate([a.reshape(2, 67, -1) for a in outputs.values()], 2)})
    np.testing.assert_allclose(found.corners, [corners], atol=1e-3)


def test_a_pose_head_gives_keypoints():
    layout, found = found_in(distances(1, joined=True)[0] | maps("points", [0] * 6, [0.25, 1, 3, -1, 0, 3]))
    assert layout.outline.points(found).tolist() == [[[40, 48], [0, 16]]]


def test_a_segment_head_gives_a_mask_within_the_box():
    prototypes = np.ones((2, 2, 16, 24))
    prototypes[:, 1, :, 12:] = 3  # from x = 48 on
    outputs = distances(3, joined=False)[0] | maps("weights", [0, 0], [2, -1]) | {"prototypes": prototypes}
    layout, found = found_in(outputs)
    expected = np.zeros((64, 96), bool)
    expected[8:24, 24:48] = True
    np.testing.assert_array_equal(list(layout.outline.draw(outputs, 1, found)), [expected])


@pytest.mark.parametrize("channels", [68, 144, 255])
@pytest.mark.parametrize("rectified", [False, True])
def test_a_pyramid_of_features_is_no_detector(channels, rectified):
    features = maps("y", np.random.default_rng(1).normal(size=channels), 0)
    outputs = {name: array.clip(0) if rectified else array for name, array in features.items()}
    assert getattr(task_for(outputs, inputs=IMAGE), "name", "") != "detection"


def test_a_head_of_rotated_boxes_is_not_taken_for_one_of_upright_ones():
    assert task_for(distances(3, joined=False)[0] | maps("angle", [0], [1]), inputs=IMAGE) is None


def test_anchors_of_its_own_give_a_yolov5_its_sizes(heard):
    outputs, standard = yolov5(3)
    for anchors, corners in ((range(2, 38, 2), [31, 14, 49, 34]), ([5, 6], standard)):
        task = choose_task("auto", replace(evidence(outputs, inputs=IMAGE), anchors=anchors))
        np.testing.assert_allclose(task.decode(outputs, 0.25)[1].corners, [corners], atol=1e-3)
    assert heard.warnings == ["eval.anchors is not used: it has 2 numbers, and the heads need 18."]


@pytest.mark.parametrize(("box", "has_map"), [((10, 1, 73, 49), True), ((20, 9, 62, 41), False)])
def test_there_is_no_map_if_the_labels_show_that_the_standard_anchors_are_wrong(heard, box, has_map):
    outputs, _ = yolov5(3)
    whole = Geometry((96, 64), (96, 64), (0, 0))
    truth = GroundTruth([Photo(whole, []), Photo(whole, [Object(2, box)])] * 10, [])
    assert bool(BoxLabels.of(task_for(outputs, inputs=IMAGE), truth, [outputs] * 10)) == has_map
    assert any("Set eval.anchors" in warning for warning in heard.warnings) != has_map
