import json

import numpy as np
import onnx
import pytest

from qforge.config import load_config
from qforge.config.inputs import input_processor
from qforge.config.schema import ColorSpace
from qforge.data import open_calibration, open_evaluation
from qforge.models import resolve_model
from qforge.models.metadata import Stated, read_metadata
from qforge.pipeline import stages
from tests.data.datasets import encoded, noise, npy, pack, spec

NAMES = {"names": "{0: 'person', 1: \"potter's wheel\"}"}
YOLOV5 = NAMES | {"stride": "32"}
YOLO11 = YOLOV5 | {"author": "Ultralytics", "task": "detect", "imgsz": "[640, 640]"}
IMAGENET = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
UNIT = {"mean": "(0.485, 0.456, 0.406)", "std": "(0.229, 0.224, 0.225)"}


@pytest.mark.parametrize(
    ("metadata", "classifies", "expected"),
    [
        (YOLOV5, False, ([0], [255], "letterbox")),
        (YOLO11, False, ([0], [255], "letterbox")),
        (YOLO11 | {"task": "classify"}, True, ([0], [255], "center_crop")),
        (YOLO11 | {"description": "Ultralytics rt-detr-l model"}, False, ([0], [255], "stretch")),
        (YOLOV5, True, (*IMAGENET, "center_crop")),
        (UNIT | {"crop_pct": "0.95"}, True, (*IMAGENET, "center_crop")),
        ({"Mean": "123.675, 116.28, 103.53", "Std": "58.395 57.12 57.375"}, True, (*IMAGENET, None)),
        ({"image_mean": "[0.5]", "image_std": "0.5"}, True, ([127.5], [127.5], None)),
        ({"preprocessor_config": json.dumps({"do_normalize": False})}, True, ([0], [255], None)),
        ({"Image.NominalPixelRange": "Normalized_1_1"}, True, ([127.5], [127.5], None)),
        ({"mean": "[0, 0, 0]", "std": "[1, 1, 1]"}, True, ([], [], None)),
    ],
)
def test_what_exporters_state(metadata, classifies, expected):
    stated = read_metadata(metadata, classifies=classifies)
    assert (stated.mean, stated.std, stated.fit) == expected


@pytest.mark.parametrize(
    "text", ["", "nan", "[0]", "[[1]]", "(" * 9999, "-" * 9999 + "1", "open('x')", "{1: {}}"]
)
def test_nonsense_states_nothing(text):
    assert read_metadata({"mean": text, "std": text, "crop_pct": text}, classifies=False) == Stated()


@pytest.fixture
def settings(tmp_path):
    def write(metadata, *overrides, body="y = Conv(x, w)", side=""):
        model = onnx.parser.parse_model(
            f'<ir_version: 8, opset_import: ["": 17]> g (float[1,3,4,4] x{side}) => (float[1,1,4,4] y)'
            f"<float[1,3,1,1] w = {{1, -2, 3}}> {{ {body} }}"
        )
        onnx.helper.set_model_props(model, metadata)
        onnx.save(model, tmp_path / "m.onnx")
        data = [f"calibration.dataset={tmp_path}/d", f"eval.dataset={tmp_path}/d"]
        words = {word.partition("=")[0]: word for word in (f"input={tmp_path}/m.onnx", *data, *overrides)}
        return load_config(list(words.values()))

    pack(tmp_path / "d", {"0.png": encoded(noise(2, 4))})
    return write


def test_metadata_prepares_calibration_and_evaluation(settings):
    config = resolve_model(settings(YOLOV5))
    expected = np.pad(noise(2, 4), [(1, 1), (0, 0), (0, 0)], constant_values=114).transpose(2, 0, 1) / 255
    for samples in (opener(config, [spec(1, 3, 4, 4)]) for opener in (open_calibration, open_evaluation)):
        np.testing.assert_allclose(next(iter(samples))["x"][0], expected, rtol=1e-6)
    assert config.eval.class_names == ["person", "potter's wheel"]
    assert resolve_model(config) == config


def test_metadata_builds_what_typed_values_build(settings, tmp_path):
    typed = ["calibration.mean=[0,0,0]", "calibration.std=[255,255,255]", "calibration.color=RGB"]
    for name, metadata, overrides in (
        ("read", YOLO11, []),
        ("typed", {}, [*typed, "calibration.fit=letterbox"]),
    ):
        stages.build(settings(metadata, *overrides, "target=ax650", f"output_dir={tmp_path}/{name}"))
    for file in ("compiled.qfx", "axera/pulsar2.json"):
        assert (tmp_path / "read" / file).read_bytes() == (tmp_path / "typed" / file).read_bytes()


def test_typed_values_win(settings):
    typed = [
        "calibration.mean=[9]",
        "calibration.fit=stretch",
        "calibration.color=BGR",
        "eval.class_names=[a]",
    ]
    config = settings(YOLO11, *typed)
    assert resolve_model(config) == config


def test_arrays_and_models_that_scale_their_own_input_get_no_mean(settings, tmp_path):
    arrays = pack(tmp_path / "e", {"0.npy": npy(np.ones((1, 3, 4, 4)))})
    assert resolve_model(settings(YOLOV5, f"calibration.dataset={arrays}")).calibration.std is None
    config = resolve_model(settings(YOLOV5, body="scaled = Div(x, w)  y = Conv(scaled, w)"))
    assert (config.calibration.std, config.calibration.fit) == (None, "letterbox")


def test_only_the_image_among_several_inputs_is_normalised(settings, tmp_path):
    both = pack(tmp_path / "e", {"x/0.png": encoded(noise(2, 4)), "size/0.npy": npy([[4, 2]])})
    config = resolve_model(settings(UNIT, f"calibration.dataset={both}", side=", float[1,2] size"))
    image, size = (input_processor(config, name) for name in ("x", "size"))
    assert (image.mean, image.std, image.tensor_format) == (*IMAGENET, ColorSpace.RGB)
    assert (size.std, size.tensor_format) == ([], ColorSpace.AutoColorSpace)


def test_rotated_boxes_are_judged_as_plain_tensors(settings):
    for task, expected in (("obb", "tensors"), ("detect", "auto")):
        assert resolve_model(settings(YOLO11 | {"task": task})).eval.task == expected


def test_the_anchors_are_read_from_the_decoding_that_is_cut_off(settings):
    body = """y = Conv(x, w)  square = Pow(y, y)
        large = Constant<value = float[1,3,1,1,2] {7, 8, 9, 10, 11, 12}>()  a = Mul(square, large)
        small = Constant<value = float[1,3,1,1,2] {1, 2, 3, 4, 5, 6}>()  shape = Shape(y)
        grid = Expand(small, shape)  b = Mul(square, grid)"""
    for given, expected in (([], list(range(1, 13))), ([3, 4], [3, 4])):
        config = settings({}, "output_names=[y]", f"eval.anchors={given}", body=body)
        assert resolve_model(config).eval.anchors == expected
