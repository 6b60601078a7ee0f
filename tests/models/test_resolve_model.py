import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

from qforge.config.inputs import input_config, input_processor
from qforge.config.schema import (
    BuildConfig,
    CalibrationConfig,
    ColorSpace,
    EvalConfig,
    InputProcessor,
    InputQuantConfig,
    ModelConfig,
)
from qforge.core.errors import UserError
from qforge.data import open_calibration, open_evaluation
from qforge.models import DEMO, resolve_model
from qforge.models.named import models_folder
from tests.data.datasets import spec

DIGIT = [spec(1, 1, 28, 28, name="input")]


def session(path):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def named(source, name, pretrained=False, **settings):
    settings.setdefault("calibration", CalibrationConfig("images.tar"))
    return BuildConfig(model=ModelConfig(source, name, pretrained), **settings)


def test_the_demo_reads_its_held_out_digits(heard):
    empty = BuildConfig()
    config = resolve_model(empty)
    assert empty == BuildConfig()
    assert resolve_model(config) == config
    assert len(open_calibration(config, DIGIT)) == 128
    model, held_out = session(config.input), open_evaluation(config, DIGIT)
    answers = [model.run(None, sample)[0].argmax() for sample in held_out]
    assert len(answers) == 1000
    assert np.mean(np.equal(answers, held_out.labels)) >= 0.97
    assert sum(file.stat().st_size for file in DEMO.path.parent.iterdir()) < 1_000_000
    assert not heard.warnings


def test_the_users_settings_beat_the_demos(heard):
    config = resolve_model(
        BuildConfig(calibration=CalibrationConfig(size=5, mean=[1]), eval=EvalConfig("mine"))
    )
    entry = input_config(config, "input")
    assert (entry.calibration_size, entry.calibration_mean, entry.calibration_std) == (5, [1], DEMO.std)
    assert config.eval.dataset == "mine"
    assert "Your data goes to the demo" in heard.warnings[0]


def test_the_demo_never_stands_in_for_a_config_files_model():
    config = BuildConfig()
    config.quant.input_configs = [InputQuantConfig("images", "coco.tar")]
    with pytest.raises(UserError, match="No model is given"):
        resolve_model(config)


def test_a_model_file_is_left_alone(heard):
    assert resolve_model(BuildConfig(input="m.onnx")) == BuildConfig(input="m.onnx")
    assert not heard.warnings
    assert resolve_model(named("timm", "resnet18", input="m.onnx")).input == "m.onnx"
    assert "no effect" in heard.warnings[0]


def test_a_timm_model_is_exported_once_with_its_own_preprocessing(monkeypatch):
    import timm
    import torch

    config = resolve_model(named("timm", "test_convnext2.r160_in1k", seed=3))
    assert Path(config.input).is_relative_to(models_folder())
    processor = input_processor(config, "input")
    assert (processor.mean, processor.std, processor.tensor_format) == ([127.5] * 3, [127.5] * 3, "RGB")
    torch.manual_seed(3)
    module, image = timm.create_model("test_convnext2.r160_in1k").eval(), torch.randn(1, 3, 160, 160)
    (logits,) = session(config.input).run(None, {"input": image.numpy()})
    np.testing.assert_allclose(logits, module(image).detach(), atol=1e-4)

    monkeypatch.setitem(sys.modules, "timm", None)
    own = named("timm", "test_convnext2.r160_in1k", seed=3)
    own.quant.input_configs = [InputQuantConfig(calibration_mean=[1])]
    own.input_processors = [InputProcessor(tensor_format=ColorSpace.BGR)]
    again = resolve_model(own)
    processor = input_processor(again, "input")
    assert again.input == config.input
    assert (processor.mean, processor.std, processor.tensor_format) == ([1], [127.5] * 3, "BGR")
    with pytest.raises(UserError, match=r"qforge\[models\]"):
        resolve_model(named("timm", "test_convnext2.r160_in1k", seed=4))


def test_a_torchvision_model_is_exported_at_the_users_shape():
    config = resolve_model(named("torchvision", "squeezenet1_1", input_shapes="input:2x3x40x48"))
    assert session(config.input).get_inputs()[0].shape == [2, 3, 40, 48]
    assert input_config(config, "input").calibration_mean == [123.675, 116.28, 103.53]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (named("timm", "resnet18x"), "Did you mean 'resnet18'"),
        (named("timm", "resnet18.a1_in1"), "Did you mean 'resnet18.a1_in1k'"),
        (named("torchvision", "resnet19"), "no classifier 'resnet19'"),
        (named("torchvision", "resnet18.V9"), "resnet18.DEFAULT"),
        (named("torchvision", "squeezenet1_1", input_shapes="input:1x5x40x40"), "does not take the shape"),
        (named("timm", "resnet18", calibration=CalibrationConfig()), "calibration.dataset=PATH"),
        (named("", "resnet18"), "also set model.source"),
    ],
)
def test_a_bad_request_leaves_nothing_in_the_cache(config, message, tmp_path, monkeypatch):
    monkeypatch.setenv("QFORGE_CACHE", str(tmp_path))
    with pytest.raises(UserError, match=message):
        resolve_model(config)
    assert not list(tmp_path.glob("models/*"))


def test_pretrained_downloads_into_our_cache_and_a_failure_is_explained(monkeypatch):
    import torch
    from torchvision.models import WeightsEnum

    def offline(*_, **__):
        raise OSError(f"no network for {torch.hub.get_dir()}")

    monkeypatch.setattr(WeightsEnum, "get_state_dict", offline)
    with pytest.raises(UserError, match="trained weights of squeezenet1_1") as caught:
        resolve_model(named("torchvision", "squeezenet1_1", pretrained=True))
    assert str(models_folder()) in str(caught.value)
