"""The same two objects, written out in each detector's layout, for a picture of 64 by 64."""

import numpy as np
import pytest
import torch
from torchvision.ops import batched_nms

from qforge.tasks.boxes import Boxes, suppress
from qforge.tasks.detection import likeness
from tests.tasks.evidence import task_for

CORNERS, SCORES, CLASSES = np.array([[8.0, 16, 24, 48], [40, 36, 60, 44]]), [0.9, 0.6], [2, 0]
PLACES = 64 + 16 + 4


def table(places):
    """Centres, sizes and three class scores. The objects are at the places 3 and 9."""
    rng = np.random.default_rng(0)
    boxes = np.c_[rng.uniform(4, 60, (places, 2)), rng.uniform(2, 20, (places, 2))]
    scores = rng.uniform(0, 0.003, (places, 3))
    boxes[[3, 9]] = np.c_[(CORNERS[:, :2] + CORNERS[:, 2:]) / 2, CORNERS[:, 2:] - CORNERS[:, :2]]
    scores[[3, 9], CLASSES] = SCORES
    return boxes, scores


def with_objectness(boxes, scores):
    return np.c_[boxes, scores.max(1), scores / scores.max(1, keepdims=True)][None]


def yolox():
    boxes, scores = table(PLACES)
    cells = np.concatenate([np.indices((n, n))[::-1].reshape(2, -1).T for n in (8, 4, 2)])
    strides = np.repeat([8, 16, 32], [64, 16, 4])[:, None]
    return {
        "y": with_objectness(np.c_[boxes[:, :2] / strides - cells, np.log(boxes[:, 2:] / strides)], scores)
    }


def detr(no_object):
    boxes, scores = table(20)
    logits = np.log(np.c_[scores, 1 - scores.sum(1)] if no_object else scores / (1 - scores))
    return {"logits": logits[None], "pred_boxes": boxes[None] / 64}


ROWS = np.c_[CORNERS, SCORES, CLASSES]
LAYOUTS = {
    "YOLOv5": {"y": with_objectness(*table(3 * PLACES))},
    "YOLOv8": {"y": np.hstack(table(PLACES)).T[None]},
    "YOLOv8 with mask coefficients": {"y": np.c_[*table(PLACES), np.linspace([-2] * 5, 2, PLACES)].T[None]},
    "YOLOX": yolox(),
    "RT-DETR": {"y": (np.hstack(table(20)) / [64, 64, 64, 64, 1, 1, 1])[None]},
    "DETR": detr(no_object=True),
    "DETR with sigmoids": detr(no_object=False),
    "boxes and scores": dict(zip(("boxes", "scores"), (part.T[None] for part in table(PLACES)), strict=True)),
    "listed boxes of YOLOv10": {"y": np.r_[ROWS, np.tile([1, 1, 2, 2, 0.001, 1], (18, 1))][None]},
    "listed boxes after an NMS": {"y": np.c_[[0, 0], CORNERS, CLASSES, SCORES]},
    "listed boxes in three outputs": {
        "labels": np.array(CLASSES),
        "boxes": CORNERS,
        "scores": np.array(SCORES),
    },
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_gives_the_objects(name):
    task = task_for(LAYOUTS[name])
    assert task.name == "detection" and name.startswith(task.layout.name)
    [found] = task.decode(LAYOUTS[name], 0.25)
    np.testing.assert_allclose(found.corners, CORNERS, atol=1e-3)
    np.testing.assert_allclose(found.scores, SCORES, atol=1e-5)
    assert found.classes.tolist() == CLASSES


def test_a_box_counts_by_its_overlap_its_score_and_its_class():
    box = Boxes(np.array([[0.0, 0, 100, 10]]), np.array([0.8]), np.array([1]))
    moved = Boxes(np.array([[0.0, 0, 72.5, 10]]), np.array([0.6]), np.array([1]))
    assert likeness(box, box) == 1 and likeness(box, moved) == pytest.approx(0.5 * 0.75)
    assert likeness(box, box._replace(classes=np.array([2]))) == 0


def test_a_new_box_costs_as_much_as_a_lost_one():
    task, both = task_for({"y": ROWS}), {"y": ROWS}
    assert (
        task.compare(both, {"y": ROWS[:1]}).agreement == task.compare({"y": ROWS[:1]}, both).agreement == 50
    )


@pytest.mark.parametrize("seed", range(5))
def test_suppression_agrees_with_torchvision(seed):
    rng = np.random.default_rng(seed)
    starts = rng.uniform(0, 20, (90, 2))
    boxes = Boxes(
        np.c_[starts, starts + rng.uniform(20, 30, (90, 2))], rng.random(90), rng.integers(3, size=90)
    )
    kept = batched_nms(*map(torch.tensor, boxes[:3]), 0.6).numpy()
    np.testing.assert_array_equal(suppress(boxes).scores, boxes.scores[kept])


@pytest.mark.parametrize("name", [name for name in LAYOUTS if "NMS" not in name and "three" not in name])
def test_a_batch_in_half_precision_with_its_channels_last(name):
    outputs = {key: np.concatenate([array, array]).astype(np.float16) for key, array in LAYOUTS[name].items()}
    task = task_for(outputs, inputs={"image": np.zeros((2, 64, 64, 3))})
    np.testing.assert_allclose([b.corners for b in task.decode(outputs, 0.25)], [CORNERS] * 2, atol=0.1)


def test_one_list_for_a_whole_batch_is_sorted_by_picture():
    outputs = {"y": np.c_[[1, 0], CORNERS, CLASSES, SCORES]}
    task = task_for(outputs, inputs={"image": np.zeros((2, 3, 64, 64))})
    assert [boxes.classes.tolist() for boxes in task.decode(outputs, 0.25)] == [[0], [2]]


def test_normalised_boxes_are_scaled_by_the_width_and_the_height():
    task = task_for(LAYOUTS["DETR"], inputs={"image": np.zeros((1, 3, 64, 128))})
    np.testing.assert_allclose(
        task.decode(LAYOUTS["DETR"], 0.25)[0].corners, CORNERS * [2, 1, 2, 1], atol=1e-3
    )


def test_a_list_of_nothing_but_padding_is_taken_to_be_in_pixels():
    [found] = task_for({"y": np.zeros((1, 20, 6))}).decode({"y": ROWS[None]}, 0.25)
    np.testing.assert_array_equal(found.corners, CORNERS)


@pytest.mark.parametrize(("places", "objectness"), [(PLACES, False), (3 * PLACES, True)])
def test_a_model_of_one_class(places, objectness):
    boxes, scores = table(places)
    columns = boxes, scores.max(1, keepdims=True)
    outputs = {"y": with_objectness(*columns) if objectness else np.hstack(columns).T[None]}
    task = task_for(outputs)
    assert task.layout.classes == 1 and task.decode(outputs, 0.25)[0].scores == pytest.approx(SCORES)


def test_keypoints_that_stray_count_against_a_model_whose_boxes_are_right():
    exact = {"y": np.c_[ROWS, CORNERS[:, :2], [1, 1]][None][..., [*range(9), 6, 7, 8]]}
    found = {"y": exact["y"].copy()}
    found["y"][0, 0, [6, 9]] += 60
    task = task_for(exact)
    assert task.compare(exact, found).agreement == 100 == task.compare_outlines(exact, exact).agreement
    assert task.compare_outlines(exact, found).agreement == 50


def test_so_do_masks():
    exact = {"y": np.c_[ROWS, [1, 1]][None], "prototypes": np.ones((1, 1, 16, 16))}
    found = {**exact, "y": np.c_[ROWS, [1, -1]][None]}
    assert task_for(exact).compare_outlines(exact, found).agreement == 50


def test_a_view_tells_what_became_of_each_box():
    rows = np.array([[10 * n, 0, 10 * n + 8, 10, 0.9, n] for n in range(5)])
    changed = rows.copy()
    changed[0, 4], changed[1, 2], changed[2, 4] = 0.2, 16, 0.06  # fainter, narrower, and all but gone
    [view] = task_for({"y": rows}).views({"y": rows[:4]}, {"y": changed})
    fates = (view.kept[1], view.moved[1], view.lost, view.new)
    assert [boxes.classes.tolist() for boxes in fates] == [[0, 3], [1], [2], [4]]


@pytest.mark.parametrize("listed", [False, True])
def test_rotated_boxes_are_not_taken_for_upright_ones(listed):
    (boxes, scores), angles = table(PLACES), np.linspace(-np.pi / 4, 3 * np.pi / 4, PLACES)
    rows = np.c_[boxes, scores.max(1), scores.argmax(1), angles] if listed else np.c_[boxes, scores, angles].T
    assert task_for({"y": rows[None]}, "Concat") is None
