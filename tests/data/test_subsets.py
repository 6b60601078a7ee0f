import shutil
from collections import Counter

import numpy as np
import pytest

from qforge.config.schema import BuildConfig, CalibrationConfig
from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.graph import TensorSpec
from qforge.data import open_calibration, open_evaluation, open_spare
from qforge.data.subsets import draw, split_for_search, spread
from tests.analysis.builds import small_cnn, sqnr
from tests.data.datasets import firsts, npy, pack, spec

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

    assert chosen(seed=5) == chosen(seed=6) == ("00.npz", "03.npz", "05.npz")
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


def moved_to_evaluation(cnn):
    """The project's samples, with other ones left to calibrate on."""
    data = shutil.copytree(cnn.folder / "data", cnn.folder / "val")
    for number, sample in enumerate(cnn.samples):
        np.savez(cnn.folder / f"data/{number:02}.npz", x=-sample["x"])
    return data


def test_the_search_share_is_scored_apart(cnn):
    data = moved_to_evaluation(cnn)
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
        cnn.build(eval__dataset=moved_to_evaluation(cnn), eval__search_share=0.01)


def numbered(tmp_path, count, **settings):
    dataset = pack(tmp_path / "data.tar", {f"{n:03}.npy": npy([[n, -1]], "f4") for n in range(count)})
    return BuildConfig(calibration=CalibrationConfig(dataset, **settings))


@pytest.mark.parametrize("shuffle", [False, True])
def test_spare_samples_are_those_that_calibration_left(tmp_path, shuffle):
    config = numbered(tmp_path, 40, size=8, shuffle=shuffle)
    taken = firsts(open_calibration(config, [spec(1, 2)]))
    with events.listening(heard := events.Recorder()):
        few, rest = (firsts(open_spare(config, [spec(1, 2)], most)) for most in (4, 100))
    assert sorted(taken + rest) == list(range(40))
    assert [rest.index(number) // 8 for number in few] == [0, 1, 2, 3]
    assert heard.warnings == heard.notes == []
    config.calibration.size = -1
    assert open_spare(config, [spec(1, 2)], 4) is None


def test_the_spare_samples_of_a_stream_are_the_stretch_that_follows(tmp_path):
    config = numbered(tmp_path, 12, size=5)
    config.quant.state_pairs = {"h_out": "h"}
    [sequence] = open_spare(config, [spec(1, 2), spec(1, name="h")], 3).sequences()
    assert firsts(sequence) == [5, 6, 7]


def test_a_spread_gives_each_group_its_share():
    random = np.random.default_rng(0)
    for _ in range(200):
        groups = random.integers(0, random.integers(1, 9), random.integers(1, 60)).tolist()
        count = int(random.integers(1, 70))
        places = spread(groups, count)
        assert places == sorted(set(places))
        assert len(places) == min(count, len(groups))
        shares = Counter(groups[place] for place in places)
        for group, size in Counter(groups).items():
            assert shares[group] >= min(size, max(shares.values()) - 1)


def test_a_spread_does_not_fall_in_step_with_classes_that_cycle():
    assert {place % 10 for place in spread([""] * 320, 32)} == set(range(10))


@pytest.mark.parametrize("pattern", ["{label}/{index}.npy", "{label}_{index}.npy"])
def test_a_dataset_sorted_by_class_gives_every_class(tmp_path, pattern):
    files = {
        pattern.format(label=label, index=index): npy([label], "f4")
        for label in range(8)
        for index in range(40)
    }
    config = BuildConfig(calibration=CalibrationConfig(pack(tmp_path / "d.tar", files)))
    assert Counter(firsts(open_calibration(config, [spec(1)]))) == dict.fromkeys(range(8), 4)
    config.calibration.spread = False
    assert firsts(open_calibration(config, [spec(1)])) == [0] * 32


def test_digests_follow_the_contents(tmp_path):
    files = {"a.npy": npy([1.0]), "b.npy": npy([2.0]), "c.npy": npy([1.0])}
    samples = open_calibration(
        BuildConfig(calibration=CalibrationConfig(pack(tmp_path / "d", files))), [spec(1)]
    )
    a, b, c = samples.digests
    assert a == c != b
    assert samples.subset([1]).digests == [b]
