import json
import random
from contextlib import suppress
from pathlib import Path

import pytest

from qforge.config.loading import load_with_flags
from qforge.config.schema import (
    BuildConfig,
    DataFormat,
    DataType,
    InputQuantConfig,
    LayerConfig,
    NPUMode,
    OpProcessor,
    QuantConfig,
)
from qforge.config.tree import to_data
from qforge.core.errors import UserError

SAMPLES = Path(__file__).parent / "samples"
EXPECTED = BuildConfig(
    input="模型.onnx",
    target_hardware="AX620E",
    npu_mode=NPUMode.NPU2,
    input_shapes="image:1x3x8x8;state:1x4",
    quant=QuantConfig(
        calibration_method="MSE",
        enable_solver=True,
        precision_analysis=True,
        refine_weight_threshold=1e-5,
        input_configs=[
            InputQuantConfig("image", "s3://bucket/a#b.tar", DataFormat.Image, -1, [127.5, 0, -1]),
            InputQuantConfig("1.10", calibration_format=DataFormat.Numpy),
        ],
        layer_configs=[
            LayerConfig(start_tensor_names=["013"], end_tensor_names=["DEFAULT"], data_type=DataType.U16)
        ],
    ),
    op_processors=[OpProcessor("pool", {"ceil_mode": 1, "pads": [0, 1], "alpha": 0.5, "mode": "edge"})],
)
each_format = pytest.mark.parametrize("suffix", ["json", "yaml", "toml", "prototxt"])


def sample(suffix):
    return (SAMPLES / f"build.{suffix}").read_text(encoding="utf-8")


def line_of(text, word):
    """As it stands in a message. Python's TOML parser keeps no lines."""
    return "" if "[[" in text else ":" + str(text[: text.index(word)].count("\n") + 1)


@pytest.fixture
def load(tmp_path):
    def load(content, suffix="json"):
        path = tmp_path / f"c.{suffix}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_with_flags(path, {})

    return load


@each_format
@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: "# 量化配置 淺\n".encode("gbk") + text.encode(),
    ],
    ids=["plain", "bom", "crlf", "gbk_comment"],
)
def test_every_format_gives_the_same_config(load, heard, suffix, save):
    config = load(save(sample(suffix)), suffix)
    assert config == EXPECTED
    assert config.npu_mode is NPUMode.NPU2
    assert not heard.warnings


def test_lenient_json(load):
    config = load(
        '// a\n{\u3000"input": "a//b/*c*/#d,]", /* "seed": 1,\n */ "output_names": ["x", 7,], # "\n}'
    )
    assert (config.input, config.output_names, config.seed) == ("a//b/*c*/#d,]", ["x", "7"], 0)


def test_protobuf_spellings(load, heard):
    config = load(
        '{"outputName": "", "npuMode": " npu3", "seed": "7", "work_dir": null,'
        ' "inputProcessors": [{"src_dtype": "DefaultDataType"}]}'
    )
    assert (config.output_name, config.npu_mode, config.seed) == ("compiled.axmodel", "NPU3", 7)
    assert config.input_processors[0].src_dtype is None
    (warning,) = heard.warnings
    assert "work_dir has no value" in warning


def test_yaml_anchors_and_merges(load):
    text = "quant:\n input_configs:\n - &a {tensor_name: a, calibration_size: 4}\n - {<<: *a, tensor_name: b}"
    assert load(text, "yaml").quant.input_configs[1] == InputQuantConfig("b", calibration_size=4)


@each_format
def test_bad_value_names_file_line_field_and_nearest(load, suffix):
    text = sample(suffix).replace("Numpy", "Nunpy")
    expected = (
        rf"c\.{suffix}{line_of(text, 'Nunpy')}: quant.input_configs\[1\].calibration_format.*mean 'Numpy'"
    )
    with pytest.raises(UserError, match=expected):
        load(text, suffix)


@each_format
def test_rule_between_fields_names_the_line(load, suffix):
    text = sample(suffix).replace("NPU2", "NPU3")
    with pytest.raises(UserError, match=rf"{suffix}{line_of(text, 'NPU3')}: npu_mode: AX620E has no NPU3"):
        load(text, suffix)


@each_format
def test_a_misspelt_key_is_refused_with_the_nearest(load, suffix):
    text = sample(suffix).replace("calibration_size", "calibraton_size")
    expected = rf"{suffix}{line_of(text, 'calibraton')}: .*calibraton_size.*mean 'calibration_size'"
    with pytest.raises(UserError, match=expected):
        load(text, suffix)


@pytest.mark.parametrize(
    ("settings", "meant"),
    [
        ({"quant": {"input_configs": [{"calibration_means": [1]}]}}, "calibration_mean"),
        ({"quant": {"input_configs": [{"mean": [1]}]}}, "calibration.mean"),
        ({"quant": {"layer_config": []}}, "layer_configs"),
        ({"layer_config": []}, "quant.layer_configs"),
        ({"quant": {"calibration_std": [1]}}, "quant.input_configs.calibration_std"),
        ({"quantization": {}}, "quant"),
        ({"Target-Hardware": "M57"}, "target_hardware"),
        ({"target": "M57"}, "target_hardware"),
        ({"input_processors": [{"sdt": [1]}]}, "std"),
        ({"compiler": {"sub_configs": [{"enable_tile_mod": True}]}}, "enable_tile_mode"),
        ({"CORENAME": "GRUS", "COMPRES": True}, "COMPRESS"),
    ],
)
def test_a_near_miss_is_refused(load, settings, meant):
    with pytest.raises(UserError, match=f"Did you mean.*'{meant}'"):
        load(json.dumps(settings))


def test_notes_and_keys_that_are_commented_out_only_warn(load, heard):
    keys = ["_comment", "comment", "_seed", "name", "description", "version", "author", "notes", "$schema"]
    assert load(json.dumps(dict.fromkeys(keys, "text"))) == load("{}")
    assert len(heard.warnings) == len(keys)


@pytest.mark.parametrize(
    ("suffix", "text"),
    [("json", '{"seed": 1,\n"seed": 2}'), ("yaml", "seed: 1\nseed: 2"), ("prototxt", "seed: 1\nseed: 2")],
)
def test_repeated_key_warns(load, heard, suffix, text):
    assert load(text, suffix).seed == 2
    assert ":2: seed is set twice" in heard.warnings[0]


ALIAS_BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25))
REFUSED = [
    ("json", '{"seed": 1\n"input": "a"}', ":2: expected ',' or '}'"),
    ("json", '{"quant": {\n', ":2: .*the end of the file"),
    ("json", '{"input": "C:\\models"}', "lone backslash"),
    ("json", '{"input": "C:\\new\\test.onnx"}', "backslash"),
    ("json", '{"input": "模型"}'.encode("gbk"), "input: .*UTF-8"),
    ("json", "{}".encode("utf-16"), "may be UTF-16. Save the file as UTF-8"),
    ("json", '{"seed": 1.5}', "seed: expected a whole number"),
    ("json", '{"seed": true}', "seed: expected a whole number"),
    ("json", '{"quant": {"finetune_lr": NaN}}', "finetune_lr: expected a number"),
    ("json", '{"quant": []}', "quant: expected a group"),
    ("json", '{"plugins": ["os"]}', "plugins: this runs code"),
    ("json", '{"eval": {"metric": "os:system"}}', "eval.metric: this runs code"),
    ("json", "[]", "named settings"),
    ("json", "// nothing", "empty"),
    ("json", " " * (2**20 + 1), "over 1 MiB"),
    ("json", "[" * 5000, "nested more than 32"),
    ("yaml", "[" * 40 + "]" * 40, "nested more than 32"),
    ("yaml", "a: &a [*a]", "nested more than 32"),
    ("yaml", ALIAS_BOMB, "more than 100,000 values"),
    ("yaml", "input: !!python/object/apply:os.getcwd []", "tag"),
    ("yaml", "quant:\n\tcheck: 1", ":2: "),
    ("toml", "a = " + "[" * 5000, "nested more than 32"),
    ("toml", "a" + ".a" * 5000 + " = 1", "nested more than 32"),
    ("toml", "seed = 1\ninput = a", "at line 2"),
    ("prototxt", "a {" * 5000, "nested more than 32"),
    ("prototxt", "op_processors { attrs { axis: 1 } }", "attrs is a Struct"),
    ("cfg", "input: a", "read as JSON"),
]


@pytest.mark.parametrize(("suffix", "text", "message"), REFUSED, ids=[f"{s}-{m}" for s, _, m in REFUSED])
def test_refused(load, suffix, text, message):
    with pytest.raises(UserError, match=message):
        load(text, suffix)


@each_format
def test_damaged_files_fail_only_as_user_errors(load, heard, suffix):
    rng, text, read = random.Random(0), sample(suffix), 0
    for _ in range(200):
        at = rng.randrange(len(text))
        with suppress(UserError):
            load(
                text[:at] + rng.choice(["", *"{}[]\"':,\\\n*&-=.0\0"]) + text[at + rng.randrange(12) :],
                suffix,
            )
            read += 1
    assert 0 < read < 200


def test_a_saved_config_reads_back(load, heard):
    assert load(json.dumps(to_data(EXPECTED))) == EXPECTED
    assert not heard.warnings


@pytest.mark.parametrize(
    ("name", "text"), [("a.yaml", "# c\nseed:\xa01\ninput: m.onnx"), ("a.toml", "# c\nseed =\xa01")]
)
def test_a_space_from_a_web_page_is_named(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8")
    with pytest.raises(UserError, match="Line 2 has a no-break"):
        load_with_flags(tmp_path / name, {})
