"""Bad input ends with exit 2 and one message that names the cause, before any calibration."""

import sys
import tarfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import pytest

from qforge.core import events
from tests.end_to_end.project import TINY, model_from, write_samples


class Stages(events.Sink):
    def __init__(self):
        self.started = []

    @contextmanager
    def progress(self, title, total):
        self.started.append(title)
        yield lambda done: None


@pytest.fixture
def refusal(qforge):
    """The message for a build of the tiny model with these settings changed."""

    def message(*changes):
        settings = dict(word.split("=", 1) for word in (*TINY, "output_dir=out", *changes))
        stages = Stages()
        with events.listening(stages):
            err = qforge(*map("=".join, settings.items()), status=2).err
        assert err.startswith("error: ")
        assert err.count("error: ") == 1
        assert "Calibrating" not in stages.started
        assert not Path("out").exists()
        return err

    return message


def test_a_missing_model(refusal):
    assert "absent.onnx" in refusal("input=absent.onnx")


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_truncated_model(refusal, kept):
    whole = Path("model.onnx").read_bytes()
    Path("cut.onnx").write_bytes(whole[: int(len(whole) * kept)])
    assert "cut.onnx" in refusal("input=cut.onnx")


def test_an_empty_archive(refusal):
    tarfile.TarFile("empty.tar", "w").close()
    assert "empty.tar" in refusal("calibration.dataset=empty.tar")


@pytest.mark.parametrize("key", ["calibration.dataset", "eval.dataset"])
def test_missing_data(refusal, key):
    assert "absent.zip" in refusal(f"{key}=absent.zip")


def test_a_wrong_shape(refusal):
    write_samples("wide", shape=(1, 3, 8, 9))
    message = refusal("calibration.dataset=wide")
    assert all(text in message for text in ("0.npy", "9", "image"))


def test_nan_in_the_last_sample(refusal):
    sample = np.load("samples/15.npy")
    sample[0, 1, 2, 3] = np.nan
    np.save("samples/15.npy", sample)
    message = refusal()
    assert "15.npy" in message
    assert "NaN" in message


def test_an_unknown_key(refusal):
    message = refusal("quant.wieght_bits=4")
    assert "wieght_bits" in message
    assert "weight_bits" in message


def test_an_unknown_preset(refusal):
    assert "adaround" in refusal("quant=adarund")


def test_an_absent_device(refusal):
    assert "cuda:99 is absent" in refusal("quant.device=cuda:99")


def test_an_output_folder_that_is_a_file(refusal):
    assert "model.onnx" in refusal("output_dir=model.onnx")


def test_all_unsupported_nodes_are_listed_at_once(refusal, qforge):
    text = """
    odd (float[1, 3, 8, 8] image) => (float[1, 4] y) <float[1, 4, 8, 8] b, float[1, 4, 8, 8] c> {
        a = Conv (image, w)
        [first] b = acme.Warp (a)
        [second] c = acme.Twist (b)
        [third] d = Det (c)
        y = MatMul (d, m)
    }"""
    onnx.save(model_from(text, w=(4, 3, 1, 1), m=(4, 4)), "odd.onnx")
    for message in (refusal("input=odd.onnx"), qforge("check", "--input", "odd.onnx", status=2).err):
        assert all(word in message for word in ("first", "Warp", "second", "Twist", "third", "Det"))


def test_a_plug_in_that_fails_to_import_is_shown_with_its_line(refusal, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("faulty_plug_in.py").write_text("x = 1\ny = z\n")
    message = refusal("plugins=[faulty_plug_in]")
    assert "plugins: importing 'faulty_plug_in' raised NameError" in message and "line 2" in message
