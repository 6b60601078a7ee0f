import shutil
from collections import Counter

import numpy as np
import pytest

from qforge.core.errors import UserError
from qforge.core.graph import TensorSpec
from qforge.data import open_calibration, open_evaluation
from qforge.data.subsets import draw, split_for_search
from tests.analysis.builds import small_cnn, sqnr

X = TensorSpec("x", (1, 3, 8, 8), np.dtype("float32"))


@pytest.fixture
def cnn(tmp_path):
    return small_cnn(tmp_path)


def test_with_shuffle_the_seed_chooses_the_calibration_samples(cnn):
    def chosen(size=3, **settings):
        samples = open_calibration(cnn.config(calibration__size=size, **settings), [X])
        for name, sample in zip(samples.names, samples, strict=True):
            assert np.array_equal(sample["x"], cnn.samples[int(name[:2])]["x"])
        return tuple(samples.names)

    assert chosen(seed=5) == ("00.npz", "01.npz", "02.npz")
    draws = [chosen(seed=seed, calibration__shuffle=True) for seed in range(5)]
    assert len(set(map(frozenset, draws))) > 3
    assert chosen(size=6, seed=4, calibration__shuffle=True)[:3] == draws[4]


def test_a_stream_is_drawn_in_one_stretch():
    draws = [draw([f"{n}.npy" for n in range(10)], 4, seed, streaming=True) for seed in range(60)]
    assert {tuple(places) for places in draws} == {tuple(range(start, start + 4)) for start in range(7)}


def test_the_search_split_spans_the_classes_and_ignores_the_seed(cnn):
    for number in range(24):
        (folder := cnn.folder / f"val/{number % 3}").mkdir(parents=True, exist_ok=True)
        np.save(folder / f"{number}.npy", np.full(X.shape, number, np.float32))

    def parts(seed):
        whole = open_evaluation(cnn.config(eval__dataset=cnn.folder / "val", seed=seed), [X])
        return split_for_search(whole, 0.25, streaming=False)

    rest, search = parts(0)
    assert Counter(search.labels) == {0: 2, 1: 2, 2: 2}
    numbers = [int(sample["x"].max()) for sample in (*rest, *search)]
    assert sorted(numbers) == list(range(24))
    assert [number % 3 for number in numbers] == rest.labels + search.labels
    assert parts(1)[1].names == search.names


def test_the_search_share_is_scored_apart(cnn):
    data = shutil.copytree(cnn.folder / "data", cnn.folder / "val")
    metrics = cnn.build(eval__dataset=data, eval__search_share=0.25).metrics
    exact, rounded = cnn.run()["y"], cnn.run(cnn.folder / "out/quant/model.qdq.onnx")["y"]
    parts = split_for_search(open_evaluation(cnn.config(eval__dataset=data), [X]), 0.25, streaming=False)
    for scores, part, count in zip((metrics, metrics["search"]), parts, (6, 2), strict=True):
        rows = [int(name[:2]) for name in part.names]
        assert scores["samples"] == count
        assert scores["outputs"]["y"]["sqnr_db"] == pytest.approx(sqnr(exact[rows], rounded[rows]), abs=0.02)


def test_a_share_that_cannot_be_had_is_refused(cnn):
    with pytest.raises(UserError, match=r"set eval\.dataset"):
        cnn.build(eval__search_share=0.5)
    with pytest.raises(UserError, match="of 8 samples leaves"):
        cnn.build(eval__dataset=cnn.folder / "data", eval__search_share=0.01)
