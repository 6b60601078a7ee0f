"""Building again from a saved build."""

import json
from pathlib import Path

import pytest

from tests.end_to_end.project import TINY, contents

RESTART = ["input=out", "model_type=QuantAxModel", "output_dir=again"]
MEAN_AND_STD = "subtract the mean [1, 2, 3] and divide by the std [4, 4, 4]"
PER_INPUT = "quant.input_configs=[{tensor_name:image,calibration_mean:[1,2,3],calibration_std:[4,4,4]}]"


@pytest.mark.parametrize(
    "preprocessing",
    [
        ["calibration.mean=[1,2,3]", "calibration.std=[4,4,4]", "calibration.color=BGR"],
        [
            PER_INPUT,
            "input_processors=[{src_dtype:U8,src_layout:NHWC}]",
            "output_processors=[{dst_perm:[1,0]}]",
        ],
    ],
)
def test_a_restart_builds_in_what_the_saved_build_did(qforge, preprocessing):
    qforge(*TINY, "quant=minmax", "output_dir=out", *preprocessing)
    assert "mean [1.0, 2.0, 3.0]" in qforge(*RESTART).out
    qforge("input=again", "model_type=QuantAxModel", "output_dir=third")
    for name in ("compiled.qfx", "axera/pulsar2.json"):
        assert contents("third")[name] == contents("again")[name] == contents("out")[name]
    assert MEAN_AND_STD in qforge("inspect", "again/compiled.qfx").out


def test_a_new_source_format_keeps_the_mean_and_the_c_header_says_so(qforge):
    qforge(*TINY, "quant=minmax", "output_dir=out", PER_INPUT, "calibration.fit=letterbox")
    said = qforge(*RESTART, "target=generic", "input_processors=[{src_dtype:U8,src_layout:NHWC}]")
    assert "other preprocessing" not in said.out + said.err
    assert (
        f'"image": transpose by [0, 3, 1, 2], then {MEAN_AND_STD}' in Path("again/c/compiled.h").read_text()
    )
    config = json.loads(Path("again/build_context.json").read_text())["config"]
    assert config["calibration"]["fit"] == "letterbox"


def test_damage_to_any_saved_file_is_found(qforge):
    qforge(*TINY, "quant=minmax", "output_dir=out")
    assert "built in: nothing" in qforge("inspect", "out/compiled.qfx").out
    for name in ("quant/plan.safetensors", "frontend/optimized.onnx", "compiled.qfx"):
        whole = Path("out", name).read_bytes()
        Path("out", name).write_bytes(whole[:-100] + bytes(64) + whole[-36:])
        command = ["inspect", "out/compiled.qfx"] if name.endswith("qfx") else RESTART
        error = qforge(*command, status=2).err
        assert name in error and "checksum" in error
        Path("out", name).write_bytes(whole)
