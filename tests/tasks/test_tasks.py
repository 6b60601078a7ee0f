import numpy as np
import pytest

from qforge.core.errors import UserError
from qforge.tasks.decisions import softmax
from qforge.tasks.parts import find_parts
from qforge.tasks.task import Tally
from tests.export.models import as_written
from tests.tasks.evidence import task_for

RNG = np.random.default_rng(0)
NOISE = RNG.normal(size=(1, 12, 128))
PEAKED = NOISE + 9 * np.eye(128)[RNG.integers(128, size=12)]
RAMP = np.broadcast_to(np.linspace(0, 1, 64), (1, 1, 64, 64))
HALVES = np.concatenate([RAMP, 1 - RAMP], 1)


@pytest.mark.parametrize(
    ("outputs", "last_op", "name"),
    [
        ({"y": PEAKED[:, 0]}, "FullyConnected", "classification"),
        ({"y": softmax(NOISE[:, 0, :3])}, "Softmax", "classification"),
        ({"y": np.array([[0.9]])}, "Sigmoid", "classification"),
        ({"logits": NOISE[:, 0, :2]}, "FullyConnected", "classification"),
        ({"y": NOISE[:, 0]}, "FullyConnected", "embedding"),
        ({"y": PEAKED[:, 0].clip(0)}, "GlobalAveragePool", "embedding"),
        ({"y": NOISE}, "LayerNormalization", "embedding"),
        ({"y": PEAKED}, "FullyConnected", "sequence"),
        ({"y": softmax(PEAKED)}, "Softmax", "sequence"),
        ({"y": RAMP}, "Conv", "dense"),
        ({"y": HALVES}, "Conv", "dense"),
        ({"y": NOISE[:, 0, :4]}, "FullyConnected", None),  # a regression
        ({"y": NOISE}, "FullyConnected", None),
        ({"y": RNG.normal(size=(1, 1, 64, 64))}, "Conv", None),
        ({"y": RNG.normal(size=(1, 32, 16, 16))}, "Conv", None),
    ],
)
def test_the_task_is_inferred(outputs, last_op, name):
    task = task_for(outputs, last_op)
    assert (task and task.name) == name


def test_a_task_that_cannot_read_the_outputs_is_refused():
    with pytest.raises(UserError, match=r"eval.task: detection needs .* 'y' \[1, 128\]"):
        task_for({"y": NOISE[:, 0]}, name="detection")


@pytest.mark.parametrize("noise", [0.15, 0.5])
def test_the_chance_of_a_changed_class_comes_to_the_share_that_changes(noise):
    rng = np.random.default_rng(1)
    exact = 6 * rng.normal(size=(20000, 10))
    tally = task_for({"logits": exact}).compare({"logits": exact}, {"logits": rng.normal(exact, noise)})
    assert tally.loss == pytest.approx(100 - tally.agreement, rel=0.25)


def test_many_changed_decisions_overrule_a_low_estimate():
    task = task_for({"logits": PEAKED[:, 0]})
    assert task.loss(Tally(count=1000, agreed=900, lost=10)) == pytest.approx(8)  # 100 less 2·√100, of 1,000
    assert task.loss(Tally(count=10, agreed=9, lost=0.1)) == pytest.approx(1)


def test_a_probability_is_a_decision_at_one_half():
    exact, found = np.array([[0.9], [0.55], [0.1]]), np.array([[0.8], [0.45], [0.1]])
    tally = task_for({"y": exact}, "Sigmoid").compare({"y": exact}, {"y": found})
    assert (tally.count, tally.agreed, tally.lost) == (3, 2, pytest.approx(0.2))


def test_ctc_strings_are_compared_and_not_their_frames():
    def frames(*path):
        return {"logits": 20.0 * np.eye(12)[None, list(path)]}

    exact = frames(0, 3, 3, 0, 0, 5, 0, 0)
    task = task_for(exact)
    later, doubled = frames(0, 0, 3, 0, 0, 5, 5, 0), frames(0, 3, 3, 0, 3, 5, 0, 0)
    assert task.compare(exact, later) == Tally(1, 1, 0)
    assert task.compare(exact, doubled) == Tally(1, 0, pytest.approx(1))


def test_tokens_are_compared_one_by_one():
    found = PEAKED.copy()
    found[0, :3] = PEAKED[0, 3:6]
    assert task_for({"y": PEAKED}).compare({"y": PEAKED}, {"y": found}).agreement == 75


def test_an_embedding_is_judged_by_direction_and_without_its_padding():
    mask = {"attention_mask": np.array([[1, 1, 0]])}
    exact, found = np.array([[[1.0, 0], [1, 0], [1, 0]]]), np.array([[[5.0, 0], [0.6, 0.8], [-1, 0]]])
    task = task_for({"embeddings": exact}, inputs=mask)
    assert task.compare({"embeddings": exact} | mask, {"embeddings": found}).agreement == pytest.approx(80)


def test_masks_and_class_maps_get_an_iou_and_pictures_a_psnr():
    half, more = (RAMP > 0.5) * 1.0, (RAMP > 0.25) * 1.0
    assert task_for({"y": half}, "Sigmoid").compare({"y": half}, {"y": more}).agreement == pytest.approx(
        200 / 3
    )
    shifted = HALVES + np.array([0.5, 0])[:, None, None]  # a quarter of the pixels change class
    assert task_for({"y": HALVES}, "Conv").compare({"y": HALVES}, {"y": shifted}).agreement == pytest.approx(
        60
    )
    picture = task_for({"y": RAMP}, "Conv")
    assert "PSNR of 40.0 dB" in picture.describe(picture.compare({"y": RAMP}, {"y": RAMP + 0.01}))


def test_parts_are_found_through_casts_and_before_a_topk():
    model = as_written(
        """g (float[1,4,8] x) => (float16[1,64] joined, float[1,4,2] best) {
            big = Exp(x)  small = Sigmoid(x)  both = Concat <axis = 1> (big, small)
            turned = Transpose <perm = [0, 2, 1]> (both)  flat = Flatten(turned)
            joined = Cast <to = 10> (flat)
            scores = Tanh(x)  top, index = TopK(scores, two)  rows = Neg(x)
            best = GatherElements <axis = 2> (rows, index)
        }""",
        two=[2],
    )
    assert [(part.tensor, part.output) for part in find_parts(model.graph, ())] == [
        *(("big", "joined"), ("small", "joined"), ("rows", "best"), ("scores", "best"))
    ]
