import numpy as np
import onnx_ir as ir
import pytest

import qforge
from qforge.config.methods import CropSettings
from qforge.core import events
from qforge.core.graph import TensorSpec
from qforge.quant import crops
from qforge.quant.crops import WithCrops
from qforge.quant.layerwise.statistics import Accumulator
from tests.graphs import calibrated, contents, parse, random_samples, sqnr_db

FLOAT = np.dtype("float32")
RAMP = np.broadcast_to(np.linspace(0, 1, 64, dtype=FLOAT), (1, 3, 48, 64))  # each pixel tells its column


def views(sample, count=1, seed=0, **settings):
    specs = [TensorSpec(name, array.shape, array.dtype) for name, array in sample.items()]
    return WithCrops([sample] * count, specs, CropSettings(**settings), seed)


def classifier():
    return parse(
        "g (float[1,3,32,32] x) => (float[1,16,4,4] y)"
        " { h = Conv <strides = [4, 4]> (x, a)  r = Relu(h)  y = Conv <strides = [2, 2]> (r, b) }",
        a=(16, 3, 4, 4),
        b=(16, 16, 2, 2),
    )


@pytest.mark.parametrize(("count", "fill_to", "total"), [(3, 0, 3), (3, 3, 3), (3, 4, 6), (3, 9, 9)])
def test_every_sample_has_as_many_views(count, fill_to, total):
    samples = views({"x": RAMP}, count, fill_to=fill_to)
    assert len(samples) == len(list(samples)) == total


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_a_crop_shows_the_chosen_share_of_the_image_and_every_other_is_mirrored(order):
    image, other = RAMP.transpose(order), np.arange(4)
    original, *cropped = views({"x": image, "k": other}, fill_to=7, smallest=0.5, largest=0.5)
    assert original["x"] is image
    for number, crop in enumerate(cropped):
        row = crop["x"].transpose(np.argsort(order))[0, 0, 0]
        assert row[-1] - row[0] == pytest.approx(0.5 if number % 2 else -0.5, abs=0.03)
        assert row.min() >= 0 and row.max() <= 1
        assert crop["k"] is other


def test_the_images_of_a_pair_get_the_same_crop_on_every_pass_and_the_seed_chooses_it():
    pair = {"left": RAMP, "right": RAMP}
    samples = views(pair, fill_to=2)
    first, again, reseeded = (list(each)[1] for each in (samples, samples, views(pair, seed=1, fill_to=2)))
    assert np.array_equal(first["left"], first["right"])
    assert np.array_equal(first["left"], again["left"])
    assert not np.array_equal(first["left"], reseeded["left"])


@pytest.mark.parametrize("array", [RAMP[:, :1], RAMP[0], RAMP[..., :8], RAMP.astype(np.int64)])
def test_what_is_no_colour_image_is_left_alone_with_a_note(array):
    heard = events.Recorder()
    with events.listening(heard):
        assert len(views({"x": array}, fill_to=5)) == 1
    assert "no crops" in heard.notes[0]


def test_the_solver_never_sees_a_crop_of_a_held_out_image(monkeypatch):
    seen, add_means = [], Accumulator.add_means
    monkeypatch.setattr(
        Accumulator, "add_means", lambda self, x, y: (seen.append(x.shape[1]), add_means(self, x, y))
    )
    learning = {"enable_adaround": True, "finetune_epochs": 1, "finetune": {"holdout": 0.25}}
    calibrated(classifier(), random_samples(classifier(), 4), crops={"fill_to": 12}, **learning)
    assert seen == [9, 9]


def test_crops_help_the_solver_when_images_are_few():
    model, samples = classifier(), random_samples(classifier(), 17)
    few, filled = (
        calibrated(model, samples[:1], weight_bits=3, enable_solver=True, crops={"fill_to": count})
        for count in (0, 16)
    )
    assert sqnr_db(model, filled, samples[1:]) > sqnr_db(model, few, samples[1:]) + 0.2


@pytest.mark.parametrize("change", [{"fill_to": 6}, {"smallest": 0.1}, {"largest": 0.5}, {"mirror": False}])
def test_each_setting_changes_the_plan(change):
    samples = random_samples(classifier(), 2)
    before, after = (
        contents(calibrated(classifier(), samples, enable_solver=True, crops={"fill_to": 4} | extra))
        for extra in ({}, change)
    )
    assert before != after


@pytest.mark.parametrize("protect", [False, True])
@pytest.mark.parametrize(("task", "expected"), [("sequence", {False}), ("tensors", {False, True})])
def test_a_line_of_text_is_never_mirrored(tmp_path, monkeypatch, task, expected, protect):
    flips, enlarged = set(), crops._enlarged
    monkeypatch.setattr(crops, "_enlarged", lambda *given: flips.add(given[-1]) or enlarged(*given))
    reader = parse(
        "g (float[1,3,32,32] x) => (float[1,4,12] y) { h = Conv <strides = [32, 8]> (x, a)"
        "  t = Transpose <perm = [0, 2, 3, 1]> (h)  s = Constant <value_ints = [1, 4, 12]> ()"
        "  y = Reshape(t, s) }",
        a=(12, 3, 8, 8),
    )
    ir.save(reader, tmp_path / "reader.onnx")
    np.save(tmp_path / "lines.npy", np.concatenate([each["x"] for each in random_samples(reader, 2)]))
    files = f"input={tmp_path}/reader.onnx calibration.dataset={tmp_path}/lines.npy output_dir={tmp_path}/out"
    settings = f"{files} eval.task={task} quant.crops.fill_to=6 quant.protect={protect}"
    qforge.build(qforge.load_config(settings.split()))
    assert flips == expected
