import shutil

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from qforge.analysis import predictions
from qforge.core import events
from qforge.data.images import ImageDecoder
from qforge.engine import verify
from qforge.frontend import passes
from qforge.quant import observers, ranges
from tests import stopping
from tests.analysis.builds import normal, project, weights
from tests.export.models import as_written
from tests.reuse.results import results, spy

IMAGES = {"calibration__format": "Image", "calibration__mean": [128.0], "calibration__std": [64.0]}


@pytest.fixture
def stored(private_cache):
    return lambda: sorted((private_cache / "results").iterdir())


@pytest.fixture
def pictured(cnn):
    """Its data is eight images."""
    shutil.rmtree(cnn.folder / "data")
    (cnn.folder / "data").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (8, 12, 10, 3), np.uint8)):
        Image.fromarray(pixels).save(cnn.folder / f"data/{number}.jpg")
    return cnn


def agrees_with_an_uncached_build(made, **settings):
    made.build("cached", **settings)
    made.build("uncached", cache__enabled=False, **settings)
    return results(made.folder / "cached") == results(made.folder / "uncached")


def test_a_warm_build_repeats_no_work_and_gives_the_same_bytes(pictured, monkeypatch, private_cache):
    stages = [
        (passes, "_canonical"),
        (ImageDecoder, "pixels"),
        (verify, "_compare"),
        (ranges.Ranges, "_show"),
    ]
    calls = [spy(monkeypatch, *stage) for stage in (*stages, (predictions, "predictions"))]
    pictured.build("uncached", cache__enabled=False, **IMAGES)
    assert [len(each) for each in calls] == [1, 8, 1, 1, 1]
    assert not list(private_cache.iterdir())
    pictured.build("cold", **IMAGES)
    pictured.build("warm", **IMAGES)
    assert [len(each) for each in calls] == [2, 16, 2, 2, 2]
    uncached, cold, warm = (results(pictured.folder / name) for name in ("uncached", "cold", "warm"))
    assert uncached == cold == warm


def test_large_weights_come_back_from_the_cache(tmp_path):
    model = as_written("g (float[1,160] x) => (float[1,128] y) { y = MatMul(x, w) }", w=weights(160, 128))
    made = project(tmp_path, model, normal(x=(1, 160)))
    made.build()
    assert agrees_with_an_uncached_build(made)
    np.testing.assert_allclose(
        made.run(tmp_path / "cached/frontend/optimized.onnx")["y"], made.run()["y"], atol=1e-5
    )


def test_one_pass_serves_every_calibration_method(cnn, monkeypatch):
    cnn.build(quant__calibration_method="Percentile")
    shown = spy(monkeypatch, ranges.Ranges, "_show")
    for method in ("MSE", "KL", "MinMax"):
        assert agrees_with_an_uncached_build(cnn, quant__calibration_method=method, quant__per_channel=False)
    assert len(shown) == 3  # the uncached builds'


def redraw_an_image(made):
    Image.new("RGB", (9, 9), "white").save(made.folder / "data/2.jpg")


def double_a_weight(made):
    model = onnx.load(made.model)
    tensor = model.graph.initializer[0]
    tensor.CopyFrom(onnx.numpy_helper.from_array(2 * onnx.numpy_helper.to_array(tensor), tensor.name))
    onnx.save(model, made.model)


def test_no_change_is_served_an_old_result(pictured):
    settings = IMAGES | {"quant__calibration_method": "Percentile", "quant__observer__percentile": 99.0}
    pictured.build("cached", **settings)
    for change in (
        redraw_an_image,
        double_a_weight,
        {"calibration__std": [32.0]},
        {"calibration__fit": "center_crop"},
        {"calibration__size": 3},
        {"calibration__shuffle": True},
        {"quant__observer__bins": 512},
        {"output_names": ["t"]},
    ):
        before = results(pictured.folder / "cached")["quant/plan.safetensors"]
        settings |= (change(pictured) or {}) if callable(change) else change
        assert agrees_with_an_uncached_build(pictured, **settings), change
        assert results(pictured.folder / "cached")["quant/plan.safetensors"] != before, change


def test_other_arithmetic_is_observed_again(cnn, monkeypatch):
    shown = spy(monkeypatch, ranges.Ranges, "_show")
    cnn.build()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    cnn.build()
    assert len(shown) == 2


def test_a_plugin_that_gathers_for_itself_sees_the_samples_every_time(cnn, monkeypatch):
    seen = []

    class Counting(observers.Observer):
        def update(self, values):
            seen.append(len(values))

    monkeypatch.setitem(observers.OBSERVERS, "Counting", Counting)
    counting = {"quant__calibration_method": "Counting", "plugins": [__name__]}
    cnn.build()
    cnn.build(**counting)
    once = len(seen)
    cnn.build(**counting)
    assert len(seen) == 2 * once > 0


def test_a_cached_stage_still_warns(cnn, monkeypatch):
    monkeypatch.setattr(passes, "split_off_host_tail", lambda graph: events.warn("odd mask"))
    cnn.build()
    monkeypatch.delattr(passes, "_canonical")
    with events.listening(heard := events.Recorder()):
        cnn.build()
    assert heard.warnings.count("odd mask") == 1


def test_damaged_entries_are_made_again(pictured, stored):
    pictured.build(**IMAGES)
    whole = {file: file.read_bytes() for file in stored()}
    for file, data in whole.items():
        file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert agrees_with_an_uncached_build(pictured, **IMAGES)
    assert {file: file.read_bytes() for file in stored()} == whole


@pytest.mark.parametrize("fault", ["Not a directory", "nearly full"])
def test_a_cache_that_cannot_be_written_costs_one_note(cnn, monkeypatch, heard, fault):
    if fault == "nearly full":
        usage = shutil.disk_usage(cnn.folder)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10**6))
    else:
        monkeypatch.setenv("QFORGE_CACHE", str(cnn.model))
    assert agrees_with_an_uncached_build(cnn)
    assert sum(fault in note for note in heard.notes) == 1


def test_the_cache_keeps_to_its_size(pictured, stored):
    pictured.build(**IMAGES)
    assert sum(file.stat().st_size for file in stored()) > 8000
    pictured.build(cache__size_gb=8e-6, **IMAGES)
    assert sum(file.stat().st_size for file in stored()) <= 8000


def test_parallel_builds_share_a_cache_that_is_being_trimmed(pictured):
    pictured.build("alone", cache__enabled=False, **IMAGES)
    builds = [
        stopping.start(lambda size=size: pictured.build(f"{size}", cache__size_gb=size, **IMAGES))
        for size in (1, 2, 0)
    ]
    assert [stopping.wait(build) for build in builds] == [0, 0, 0]
    assert all(results(pictured.folder / name) == results(pictured.folder / "alone") for name in "120")
