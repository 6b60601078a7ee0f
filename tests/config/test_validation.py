from pathlib import Path

import numpy as np
import pytest

from qforge.config import validate
from qforge.config.inert import INERT
from qforge.config.schema import BuildConfig, DataType, InputProcessor, LayerConfig, QuantConfig
from qforge.config.tree import walk
from qforge.config.validation import checked
from qforge.core.errors import UserError
from qforge.pipeline.unused import warn_about_unused_settings


def test_a_config_made_in_python_gets_its_types(heard):
    config = BuildConfig(
        input=Path("m.onnx"), target_hardware="m57", quant=QuantConfig(calibration_method="kl")
    )
    config.quant.layer_configs.append(LayerConfig(op_type="Conv", data_type="u16"))
    config.calibration.mean = np.array([1, 2])
    valid = validate(config)
    assert (valid.input, valid.target_hardware, valid.quant.calibration_method) == ("m.onnx", "M57", "KL")
    assert valid.quant.layer_configs[0].data_type is DataType.U16
    assert valid.calibration.mean == [1.0, 2.0]
    assert config.target_hardware == "m57"
    assert not heard.warnings


def test_a_misspelt_attribute_is_an_error():
    config = BuildConfig()
    config.quant.weight_bit = 4
    with pytest.raises(UserError, match="mean 'weight_bits'"):
        validate(config)


def test_plugins_may_add_names():
    config = BuildConfig(target_hardware="MyChip", quant=QuantConfig(calibration_method="MinMaxx"))
    with pytest.raises(UserError, match=r"(?s)MyChip.*mean 'MinMax'"):
        validate(config)
    config.plugins = ["mine"]
    assert validate(config) == config


@pytest.mark.parametrize(
    ("chip", "good", "bad"),
    [("AX650", 3, 4), ("ax620e", 2, 3), ("M57", 1, 2), ("AX615", 2, 3), ("AX8860", 4, 3)],
)
def test_npu_mode_must_exist_on_the_chip(chip, good, bad):
    assert checked({"target_hardware": chip, "npu_mode": f"NPU{good}"}).npu_mode == f"NPU{good}"
    with pytest.raises(UserError, match=f"has no NPU{bad}"):
        checked({"target_hardware": chip, "npu_mode": f"NPU{bad}"})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"output_name": "../x.axmodel"}, "without a folder"),
        ({"seed": None}, "seed: needs a value"),
        ({"input_processors": [{"tensor_name": ""}]}, "tensor_name: is empty"),
        ({"output_dir": ""}, "output_dir: is empty"),
        ({"input_shapes": "1x3"}, "input_shapes: '1x3'"),
        ({"model": {"source": "timm"}}, "model.name"),
        ({"quant": {"device": "gpu"}}, "quant.device"),
        ({"quant": {"weight_bits": 1}}, "at least 2"),
        ({"calibration": {"size": 0}}, "-1 for all"),
        ({"calibration": {"std": [1, 0, 1]}}, "holds a 0"),
        ({"input_processors": [{"mean": [1, 2, 3], "std": [1, 2]}]}, "the mean has 3"),
        ({"quant": {"layer_configs": [{"data_type": "U16"}]}}, "selects nothing"),
        ({"quant": {"layer_configs": [{"layer_name": "a", "op_type": "Conv"}]}}, "two entries"),
        ({"input_processors": [{"src_format": "YUV420SP"}]}, "needs a csc_mode"),
        ({"input_processors": [{"csc_mode": "Matrix"}]}, "12 values"),
        ({"input_processors": [{"padding": [1]}]}, "begin and end"),
        ({"output_processors": [{"dst_perm": [0, 0]}]}, "each axis once"),
        ({"const_processors": [{"name": "w"}]}, "data or data_path"),
        ({"op_processors": [{"attrs": {"axis": 1}}]}, "op_name"),
        ({"compiler": {"static_batch_sizes": [2], "max_dynamic_batch_size": 4}}, "cannot be combined"),
        ({"compiler": {"check_tensor_black_list": ["("]}}, "regular expression"),
    ],
)
def test_rules(data, message):
    with pytest.raises(UserError, match=message):
        checked(data)


def test_repeated_entries_warn(heard):
    validate(BuildConfig(input_processors=[InputProcessor("a"), InputProcessor("a")]))
    assert heard.warnings == ["input_processors has 2 entries for 'a'; only the last is used."]


@pytest.mark.parametrize("key", INERT)
def test_a_setting_that_does_nothing_says_so(key, heard):
    settings = dict(walk())
    setting = settings[key]
    others = [choice for choice in setting.allowed if choice != setting.default]
    data = {} if setting.is_section else others[0] if others else int(setting.default != 1)
    parent, _, name = key.rpartition(".")
    data = {name: data}
    if parent:
        data = {parent: [data] if settings[parent].is_list else data}
    validate(checked(data))
    assert heard.warnings == [f"{key} has no effect here: {INERT[key]}."]


def test_constant_is_the_only_padding_mode():
    validate(checked({"input_processors": [{"padding_mode": "constant"}]}))
    with pytest.raises(UserError, match="padding_mode"):
        validate(checked({"input_processors": [{"padding_mode": "edge"}]}))


@pytest.mark.parametrize("key", ["fast_path", "tf32"])
def test_a_setting_for_cuda_warns_on_the_cpu(key, heard):
    for device in ("cuda:0", "cpu"):
        assert not heard.warnings
        quant = {"device": device, "enable_brecq": True, "finetune": {key: False}}
        warn_about_unused_settings(checked({"quant": quant}))
    assert heard.warnings == [f"These settings have no effect: quant.finetune.{key} (quant.device is cpu)."]
