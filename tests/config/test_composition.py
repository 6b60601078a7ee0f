import json
from pathlib import Path

import pytest
from hydra import compose, initialize
from hydra.core.config_store import ConfigStore

from qforge.config import load_config
from qforge.config.loading import load_with_flags
from qforge.config.methods import SWITCHES
from qforge.config.paths import CONF
from qforge.config.schema import BuildConfig, ModelConfig, QuantConfig
from qforge.core.errors import UserError

PRESETS = [
    f"{group}={path.stem}" for group in ("quant", "target") for path in sorted((CONF / group).glob("*.yaml"))
]
FILE = {
    "input": "m.onnx",
    "target_hardware": "AX620E",
    "npu_mode": "NPU2",
    "quant": {
        "calibration_method": "KL",
        "enable_lsq": True,
        "input_configs": [{"calibration_dataset": "d.tar"}],
    },
}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, content=""):
    Path(path).parent.mkdir(exist_ok=True, parents=True)
    Path(path).write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def test_the_default_is_the_demo_with_the_schema_defaults(tmp_path):
    config = load_config()
    switches = {f"enable_{name}": True for name in ("rotation", "splitting", "balancing", "solver")}
    solve = QuantConfig(calibration_method="Fisher", **switches)
    assert config == BuildConfig(model=ModelConfig("demo"), quant=solve, output_dir=config.output_dir)
    assert config.output_dir.startswith("outputs/")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("preset", [name for name in PRESETS if name not in ("quant=solve", "target=ax650")])
def test_every_preset_changes_something(preset):
    assert load_config([preset, "output_dir=o"]) != load_config(["output_dir=o"])


@pytest.mark.parametrize(
    ("quant", "typed", "solves"),
    [
        ({"calibration_method": "KL", "enable_smooth_quant": False}, {}, True),
        ({"calibration_method": "KL", "enable_smooth_quant": True}, {}, False),
        ({"calibration_method": "KL", "enable_solver": False}, {}, False),
        ({"calibration_method": "KL"}, {"quant.enable_solver": "false"}, False),
    ],
)
def test_a_file_that_chooses_no_method_gets_the_solver(quant, typed, solves):
    file = write("c.json", {"quant": quant})
    for config in (load_config(file, [f"{k}={v}" for k, v in typed.items()]), load_with_flags(file, typed)):
        assert (config.quant.enable_solver, config.quant.calibration_method) == (solves, "KL")
        assert not config.quant.enable_rotation


@pytest.mark.parametrize("preset", [name for name in PRESETS if name.startswith("quant=")])
def test_a_preset_overrides_every_switch_of_a_file(preset):
    file = write("c.json", {"quant": dict.fromkeys([*SWITCHES, "enable_auto"], True)})
    assert load_config(file, [preset]).quant == load_config([preset]).quant


def test_the_file_beats_default_groups():
    config = load_config(write("c.json", FILE))
    assert (config.target_hardware, config.quant.calibration_method, config.quant.enable_lsq) == (
        "AX620E",
        "KL",
        True,
    )
    assert (config.input, config.model.source) == ("m.onnx", "")


def test_typed_groups_beat_the_file_and_typed_values_beat_groups():
    typed = [
        "quant.calibration_method=mse",
        "quant=minmax",
        "target=ax650",
        "quant.input_configs[0].calibration_size=3",
    ]
    config = load_config([*typed, f"config={write('配置 1.json', FILE)}"])
    assert (config.target_hardware, config.quant.calibration_method, config.quant.enable_lsq) == (
        "AX650",
        "MSE",
        False,
    )
    assert config.npu_mode == "NPU2"  # no group sets it
    assert config.quant.input_configs[0].calibration_size == 3


def test_the_demo_never_runs_with_a_file():
    assert load_config(write("c.json", {"seed": 1})).model.source == ""
    with pytest.raises(UserError, match="demo"):
        load_config("c.json", ["model=demo"])


def test_text_in_a_file_is_not_interpolated():
    names = ["${oc.env:HOME}", "\\${seed}", "a\\\\${", "b\\"]
    assert load_config(write("c.json", {"output_names": names})).output_names == names


def test_paths_resolve_against_the_working_directory_then_the_file():
    for path in ("m.onnx", "sub/m.onnx", "sub/d.tar", "sub/out/keep"):
        write(path)
    config = load_config(write("sub/c.json", FILE | {"output_dir": "out"}), ["eval.dataset=nowhere"])
    assert (config.input, config.quant.input_configs[0].calibration_dataset) == ("m.onnx", "sub/d.tar")
    assert (config.output_dir, config.eval.dataset) == ("out", "nowhere")


def test_values_need_no_quoting():
    config = load_config(
        [
            "input=模型 (1)'s=,.onnx",
            "input_shapes=a:1x3;b:1x2,c:4",
            "work_dir=1e3",
            "output_dir=runs/${seed}",
            "output_names=[/a/b:0,输出]",
            "plugins=mine",
            "npu_mode=npu2",
            "calibration.mean=1,2,3",
            "quant.plugin_settings.alpha=0.5",
            "quant.state_pairs={h_out:h}",
            "quant.layer_configs=[{op_type:Conv,data_type:U16}]",
        ]
    )
    assert (config.input, config.model.source) == ("模型 (1)'s=,.onnx", "")
    assert (config.input_shapes, config.work_dir, config.output_dir) == ("a:1x3;b:1x2,c:4", "1e3", "runs/0")
    assert (config.output_names, config.plugins, config.npu_mode) == (["/a/b:0", "输出"], ["mine"], "NPU2")
    assert config.calibration.mean == [1, 2, 3]
    assert (config.quant.plugin_settings, config.quant.state_pairs) == ({"alpha": 0.5}, {"h_out": "h"})
    assert config.quant.layer_configs[0].data_type == "U16"


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        (["model=resnet18"], ModelConfig("timm", "resnet18.a1_in1k")),
        (["model=timm/resnet50.a1_in1k"], ModelConfig("timm", "timm/resnet50.a1_in1k")),
        (
            ["model=torchvision", "model.name=vgg11", "model.pretrained=false"],
            ModelConfig("torchvision", "vgg11", False),
        ),
    ],
)
def test_a_model_by_name_displaces_the_files_input(typed, expected):
    config = load_config(write("c.json", FILE), typed)
    assert (config.model, config.input) == (expected, "")


def test_own_groups_and_experiments(heard):
    write("mine/quant/mine.yaml", "defaults: [mse, _self_]\nweight_bits: 3")
    write("mine/experiment/e.yaml", "# @package _global_\ndefaults:\n- override /quant: mine\nseed: 5")
    config = load_config(write("c.json", FILE), ["experiment=e"], config_dir="mine")
    assert (config.quant.weight_bits, config.quant.calibration_method, config.seed) == (3, "MSE", 5)
    write("mine/quant/kl.yaml", "weight_bits: 3")
    load_config(["quant=kl"], config_dir="mine")
    assert "kl.yaml is hidden" in heard.warnings[0]


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("quant=adarund", "mean 'adaround'"),
        ("quant.weight_bit=4", "mean 'weight_bits'"),
        ("+weight_bits=4", "mean 'quant.weight_bits'"),
        ("quant.weight_bits=x", "quant.weight_bits"),
        ("quant.weight_bits=4,8", "multirun"),
        ("quant.input_configs.calibration_size=8", "Say which entry"),
        ("seed=(", r"seed=\("),
        ("output_dir=${nope}", "nope"),
        ("model=m.onnx", "input=m.onnx"),
        ("model=resnet18 input=m.onnx", "Choose one"),
        ("model.name=vgg11", "model=timm"),
        ("config=absent.json", "absent.json"),
        ("quant=misspelt", "mean 'weight_bits'"),
        ("quant=number", "YAML file of settings"),
    ],
)
def test_mistakes_are_user_errors(typed, message):
    write("mine/quant/misspelt.yaml", "weight_bit: 3")
    write("mine/quant/number.yaml", "3")
    with pytest.raises(UserError, match=message):
        load_config(typed.split(), config_dir="mine")


def test_inside_another_hydra_app(monkeypatch):
    store = ConfigStore.instance()
    monkeypatch.setattr(store, "repo", dict(store.repo))
    store.store("config", {"theirs": 1})
    with initialize(version_base="1.3"):
        assert load_config(["model=vgg11"]).model.name == "vgg11"
        assert compose("config") == {"theirs": 1}
    assert "model" not in store.repo
