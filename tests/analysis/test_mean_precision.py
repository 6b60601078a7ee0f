"""mAP, photo by photo, against pycocotools on a whole dataset."""

import numpy as np
import pytest
from pycocotools import mask as run_lengths
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from qforge.analysis.box_labels import BoxLabels, BoxScores
from qforge.analysis.scores import Scores
from qforge.analysis.verdict import Verdict
from qforge.core.errors import UserError
from qforge.data.fitting import Geometry
from qforge.data.objects.truth import GroundTruth, Object, Photo
from tests.tasks.evidence import task_for
from tests.tasks.test_detection import CORNERS, LAYOUTS, ROWS

AS_IS = Geometry((64, 64), (64, 64), (0, 0))
HALVED = Geometry((128, 96), (64, 48), (0, 8))


def dataset(seed, count=12, noise=1.5):
    """Photos, and a model's rows for each: its objects found roughly and twice, and some boxes of nothing."""
    rng, jitter, photos, answers = np.random.default_rng(seed), np.random.default_rng(seed), [], []
    for _ in range(count):
        starts = rng.uniform(10, 25, (8, 2))
        boxes, labels = np.c_[starts, starts + rng.uniform(12, 25, (8, 2))], rng.integers(4, size=8)
        real = rng.integers(5)
        objects = zip(labels.tolist(), map(tuple, HALVED.to_photo(boxes[:real])), strict=False)
        photos.append(Photo(HALVED, [Object(*each, crowd=rng.random() < 0.15) for each in objects]))
        guesses = np.tile(boxes, (2, 1)) + noise * jitter.uniform(-1, 1, (16, 4))
        answers.append({"y": np.c_[guesses, rng.uniform(0.1, 1, 16), np.tile(labels, 2)]})
    return photos, answers


def scored(photos, exact, found=None, **truth):
    task = task_for(exact[0])
    scores = BoxScores(BoxLabels.of(task, GroundTruth(photos, [], **truth), exact))
    for pair in zip(exact, found or exact, strict=True):
        scores.add(*pair)
    return scores


def by_pycocotools(photos, answers):
    def record(photo, label, box):
        return {
            "image_id": photo,
            "category_id": int(label),
            "bbox": [*box[:2], *np.subtract(box[2:], box[:2])],
        }

    objects = [(n, each) for n, photo in enumerate(photos) for each in photo.objects]
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": n} for n in range(len(photos))],
        "categories": [{"id": n} for n in range(4)],
        "annotations": [
            record(n, each.label, each.box) | {"id": number, "area": 1, "iscrowd": each.crowd}
            for number, (n, each) in enumerate(objects, 1)
        ],
    }
    truth.createIndex()
    rows = [(n, row) for n, each in enumerate(answers) for row in each["y"]]
    found = [record(n, row[5], HALVED.to_photo(row[:4])) | {"score": row[4]} for n, row in rows]
    evaluation = COCOeval(truth, truth.loadRes(found), "bbox")
    for step in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
        step()
    return 100 * evaluation.stats[:2]


@pytest.mark.parametrize("seed", range(4))
def test_map_is_that_of_pycocotools_for_the_photos_and_for_any_draw_from_them(seed):
    photos, answers = dataset(seed)
    scores = scored(photos, answers)
    matches, metrics = scores.boxes.found, scores.as_metrics()
    assert [metrics["map"], metrics["map50"]] == pytest.approx(by_pycocotools(photos, answers))
    assert np.mean([each["map"] for each in metrics["classes"]]) == pytest.approx(metrics["map"])
    drawn = np.sort(np.random.default_rng(seed).integers(12, size=12))
    expected = by_pycocotools([photos[n] for n in drawn], [answers[n] for n in drawn])[0]
    assert matches.resampled(np.bincount(drawn, minlength=12)[None]) == pytest.approx([expected])


def test_the_margin_is_twice_the_spread_of_the_loss_over_datasets():
    pairs = [scored(*dataset(seed, 20), dataset(seed, 20, noise=2)[1]).boxes for seed in range(16)]
    spread = np.std([each.loss for each in pairs], ddof=1)
    assert np.mean([each.margin for each in pairs[:4]]) == pytest.approx(2 * spread, rel=0.4)
    assert scored(*dataset(0)).boxes.margin == 0


def grade(boxes):
    return Verdict(Scores(None, [], True, samples=40, boxes=boxes))


def test_only_a_loss_beyond_chance_counts_against_the_verdict():
    photos, answers = dataset(0, 40)
    one_is_missed = scored(photos, answers, [{"y": a["y"][: 16 * (n > 2)]} for n, a in enumerate(answers)])
    assert one_is_missed.boxes.loss > 1 and grade(one_is_missed).grade == "good"
    verdict = grade(scored(photos, answers, dataset(0, 40, noise=2.3)[1]))
    assert verdict.grade == "degraded" and "mAP falls from" in verdict.reason


def test_labels_that_the_float_model_does_not_fit_give_no_good_verdict():
    verdict = grade(scored([Photo(AS_IS, [Object(1, (0, 0, 5, 5))])], [{"y": ROWS}]))
    assert verdict.grade == "degraded" and "labels or the preprocessing are wrong" in verdict.reason


def detr(classes, answers):
    logits = np.full((1, 20, classes + 1), -9.0)
    logits[..., -1], logits[0, [3, 9], answers] = 0, 9
    return {"logits": logits, "pred_boxes": LAYOUTS["DETR"]["pred_boxes"]}


@pytest.mark.parametrize(
    ("outputs", "labels", "category_ids"),
    [
        (detr(91, [1, 90]), [0, 79], ()),
        (detr(91, [1, 90]), [1, 90], ()),
        (detr(91, [1, 79]), [1, 79], ()),
        (detr(80, [0, 79]), [0, 79], ()),
        (detr(8, [3, 7]), [0, 1], (3, 7)),
        (detr(2, [0, 1]), [0, 1], (1, 2)),
        ({"y": np.c_[ROWS[:, :5], [1, 13]]}, [0, 11], ()),
    ],
)
def test_a_model_may_number_its_classes_by_category_ids(outputs, labels, category_ids):
    photo = Photo(AS_IS, [Object(label, tuple(box)) for label, box in zip(labels, CORNERS, strict=True)])
    assert scored([photo], [outputs], category_ids=category_ids).boxes.exact.map == pytest.approx(100)


def test_objects_of_classes_that_the_model_lacks_are_left_out():
    photo = Photo(AS_IS, [Object(2, tuple(CORNERS[0])), Object(7, tuple(CORNERS[1]))])
    assert scored([photo], [LAYOUTS["YOLOv8"]]).boxes.exact.map == pytest.approx(100)


def outlined(form):
    """The top 23 of the box's 32 rows, in a photo twice as large."""
    mask = np.zeros((96, 128), np.uint8, "F")
    mask[16:62, 16:48] = 1
    edges = np.flatnonzero(np.diff(mask.ravel("F"))) + 1
    counts = {
        "listed": np.diff([0, *edges, mask.size]).tolist(),
        "packed": run_lengths.encode(mask)["counts"].decode(),
        "too short": [5, 5],
        "too long": "oooooo0",
    }
    shape = {"polygons": [np.array([[16, 16], [48, 16], [48, 62], [16, 62]])]}
    shape = {"run_lengths": {"size": [96, 128], "counts": counts[form]}} if form in counts else shape
    return Photo(HALVED, [Object(2, (16, 16, 48, 80), **shape)])


SEGMENTER = {"y": np.c_[ROWS, [1, 1]][None], "prototypes": np.ones((1, 1, 16, 16))}


@pytest.mark.parametrize("form", ["polygon", "listed", "packed"])
def test_a_mask_with_an_iou_of_072_passes_half_of_the_thresholds(form):
    metrics = scored([outlined(form)], [SEGMENTER]).as_metrics()
    assert [metrics[key] for key in ("map", "mask_map", "mask_map50")] == pytest.approx([100, 50, 100])


@pytest.mark.parametrize("form", ["too short", "too long"])
def test_damaged_run_lengths_are_refused(form):
    with pytest.raises(UserError, match="run lengths"):
        scored([outlined(form)], [SEGMENTER])


def test_keypoints_are_scored_by_their_similarity():
    """An error of 10 pixels, with a spread of 1/2 and an area of 150, is exp(-1/3), or 0.72."""
    points = np.array([[20.0, 20, 2], [0, 0, 0]])
    photo = Photo(HALVED, [Object(2, (16, 16, 48, 80), keypoints=points, area=150)])
    exact, found = ({"y": np.c_[ROWS[:1], [[x, 18, 1, 60, 60, 1]]][None]} for x in (10, 15))
    metrics = scored([photo], [exact], [found]).as_metrics()
    assert [metrics["float_pose_map"], metrics["pose_map"]] == pytest.approx([100, 50])
