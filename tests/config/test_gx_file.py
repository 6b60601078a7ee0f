import io
import sys

import pytest

from qforge.cli import main
from qforge.cli.flags import parse_setting_flags
from qforge.config import load_config
from qforge.config.gx import GxConfig
from qforge.config.loading import load_with_flags
from qforge.core.errors import UserError

LEO = """CORENAME: LEO_MPE
MODEL_FILE: net.onnx
INPUT_OPS: {x: [1, 784], h: [1, 8]}
OUTPUT_OPS: [result, 12]
COMPRESS: true
COMPRESS_QUANT_BITS: 5
COMPRESS_TYPE: GAUSSIAN
NPU_UNIT: NPU64
OUTPUT_FILE: net.npu
OUTPUT_TYPE: raw
MODEL_INFO: v2
SPACE_OPTIMIZATION: 1
MEAN_SHRINK_OPS: [mean]
FUSE_BN: true
seed: 3
"""


def loaded(tmp_path, text):
    (tmp_path / "config.yaml").write_text(text)
    return load_with_flags(tmp_path / "config.yaml", {})


def test_each_key_becomes_a_setting(tmp_path, heard):
    config = loaded(tmp_path, LEO)
    assert (config.target_hardware, config.input, config.seed) == ("LEO_MPE", "net.onnx", 3)
    assert (config.input_shapes, config.output_names) == ("x:1x784;h:1x8", ["result", "12"])
    assert config.gx == GxConfig(
        compress_quant_bits=5,
        compress_type="GAUSSIAN",
        npu_unit="NPU64",
        output_file="net.npu",
        output_type="raw",
        model_info="v2",
        space_optimization=1,
        mean_shrink_ops=["mean"],
    )
    assert heard.warnings == []


def test_nothing_is_compressed_unless_the_file_says_so(tmp_path):
    settings = loaded(tmp_path, "CORENAME: GRUS\nFP16_OUT_OPS: [y]").gx
    assert settings == GxConfig(compress=False, conv2d_compress=False, fp16_out_ops=["y"])


def test_standard_input_and_the_memory_flag(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(LEO.encode())))
    config = load_with_flags(*parse_setting_flags("build", "", ["--config", "-", "-m"]))
    assert (config.gx.npu_unit, config.gx.memory_info) == ("NPU64", True)


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        ("FUSE_BN: false", "FUSE_BN has no effect: BatchNormalization is folded"),
        ("PB_FILE: frozen.pb", "not an ONNX file"),
        ("OUTPUT_FILE: ../out/net.h", "net.h is written to gx/"),
    ],
)
def test_a_key_without_its_effect_says_why(tmp_path, heard, line, warning):
    loaded(tmp_path, f"CORENAME: GRUS\n{line}")
    assert [":2: " in text and warning in text for text in heard.warnings] == [True]


@pytest.mark.parametrize("line", ["CORENAME: FORNAX", "INPUT_OPS: [x]", "COMPRESS_QUANT_BITS: 3", "gx: 1"])
def test_a_bad_value_names_its_line(tmp_path, line):
    with pytest.raises(UserError, match=r"config\.yaml:2: "):
        loaded(tmp_path, f"MODEL_FILE: net.onnx\n{line}")


@pytest.mark.parametrize("start", ["CORENAME: GRUS", "target_hardware: GRUS"])
def test_no_file_may_name_the_program_to_run(tmp_path, start):
    (tmp_path / "config.yaml").write_text(f"{start}\ngx: {{compiler: ./mine}}")
    with pytest.raises(UserError, match=r"gx\.compiler: this runs code"):
        load_config(tmp_path / "config.yaml")


@pytest.mark.parametrize("name", ["grus_mnist.yaml", "leo_mnist.yaml"])
def test_the_makers_own_files_pass_check(test_data, name):
    assert main(["check", "--config", str(test_data / "corpus" / "gx" / name)]) == 0
