"""What is written and refused, with no gxnpuc or with a script that stands in for it."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import yaml
from tensorboard.compat.proto import graph_pb2

from qforge.config import BuildConfig
from qforge.config.gx import GxConfig
from qforge.core.errors import UserError
from qforge.core.graph import npu_nodes, on_cpu
from qforge.targets import select_target
from qforge.targets.gx.cores import LIMITS
from qforge.targets.gx.lowering import RULES
from qforge.targets.target import Handoff
from tests.graphs import calibrated, parse, random_samples
from tests.targets.gx.models import model_of


def target_for(core="GRUS", **settings):
    return select_target(BuildConfig(target_hardware=core, gx=GxConfig(**{"compiler": "none"} | settings)))


def handed_off(folder, core="GRUS", model="flatten_dense", gain=1, quant=(), **settings):
    target = target_for(core, **settings)
    model = target.adapt(model_of(model))
    samples = [{"x": np.abs(sample["x"]) * gain} for sample in random_samples(model, 4)]
    plan = calibrated(model, samples, target.scheme, **dict(quant))
    target.write_handoff(Handoff(target.config, model, plan, model, samples), folder)
    graph = graph_pb2.GraphDef.FromString((folder / "gx" / "model.pb").read_bytes())
    return yaml.safe_load((folder / "gx" / "config.yaml").read_text()), {n.name: n for n in graph.node}, plan


def stand_in(folder, commands):
    (folder / "gxnpuc").write_text(f"#!/bin/sh\n{commands}\n")
    (folder / "gxnpuc").chmod(0o755)
    return str(folder / "gxnpuc")


def test_the_weights_lie_on_the_grid_that_gxnpuc_is_given(tmp_path, heard):
    config, nodes, _ = handed_off(tmp_path, quant={"enable_solver": True})
    assert len(config["WEIGHT_MIN_MAX"]) == 2
    for name, (low, high) in config["WEIGHT_MIN_MAX"].items():
        codes = (
            (np.frombuffer(nodes[name].attr["value"].tensor.tensor_content, "<f4") - low) * 255 / (high - low)
        )
        np.testing.assert_allclose(codes, np.rint(codes).clip(0, 255), atol=1e-3)
    assert "Transpose" not in {node.op for node in nodes.values()}
    interface = json.loads((tmp_path / "gx" / "interface.json").read_text())
    assert interface["inputs"] == {"x": {"name": "x", "shape": [1, 5, 6, 3], "transpose": [0, 2, 3, 1]}}
    assert not any("gxnpuc" in note for note in heard.notes)  # the build's last lines say what to run


@pytest.mark.parametrize(
    ("core", "settings", "types"),
    [
        ("GRUS", {}, ["U8", "U8"]),
        ("GRUS", {"compress": False, "conv2d_compress": False}, []),
        ("LEO", {"compress_quant_bits": 5}, ["U5"]),
        ("APUS", {}, ["S16", "S8"]),
    ],
)
def test_compression_sets_the_weight_types(tmp_path, core, settings, types):
    config, _, plan = handed_off(tmp_path, core, **settings)
    assert [str(layer.dtype) for layer in plan.weights.values()] == types
    assert all(config[key.upper()] == value for key, value in settings.items())


def test_settings_reach_gxnpuc(tmp_path):
    leo = {"npu_unit": "NPU64", "output_type": "raw", "output_file": "a.bin", "compress_type": "GAUSSIAN"}
    leo |= {"space_optimization": 1, "model_info": "a: b"}
    for core, settings in (("LEO_MPE", leo), ("GRUS", {"fp16_out_ops": ["y"]})):
        config, _, _ = handed_off(tmp_path, core, **settings)
        assert {key: config[key.upper()] for key in settings} == settings


def test_a_mean_divides_first_when_named_or_when_its_sum_is_large(tmp_path, heard):
    def averages(**options):
        return "Mean" in {
            node.op for node in handed_off(tmp_path, model="squeeze_excite", **options)[1].values()
        }

    assert averages()
    assert not averages(mean_shrink_ops=["m"])
    assert not averages(gain=5e3)
    assert heard.warnings == []
    averages(gain=1e6)
    assert "will overflow on the chip: " in heard.warnings[0]


def test_log_and_softmax_become_one_op_which_only_leo_runs():
    for core in ("GRUS", "LEO"):
        graph = target_for(core).adapt(model_of("log_of_softmax")).graph
        assert [(node.op_type, on_cpu(node)) for node in graph] == [
            ("Conv", False),
            ("LogSoftmax", core == "GRUS"),
        ]


@pytest.mark.parametrize(
    ("core", "shape", "body", "limit"),
    [
        ("APUS", [1, 2], "y = Exp (x)", "listed-op"),
        ("GRUS", [1, 2], "y = Pow (x, x)", "constant-operand"),
        ("GRUS", [1, 1, 2, 2, 2], "y = MaxPool <kernel_shape=[2,2,2]> (x)", "window-rank"),
        ("APUS", [2, 1, 4], "y = AveragePool <kernel_shape=[2]> (x)", "batch"),
    ],
)
def test_a_broken_limit_is_named(core, shape, body, limit):
    target = target_for(core)
    model = target.adapt(parse(f"g (float{shape} x) => (float[] y) {{ {body} }}"))
    assert target.unsupported(model)[npu_nodes(model.graph)[0].name].endswith(f"[{limit}]")


@pytest.mark.parametrize(
    "settings",
    [
        {"npu_unit": "NPU64"},
        {"output_file": "../model.h"},
        {"model_info": 'a"b'},
        {"compiler": "./no-such-gxnpuc"},
        {"fp16_out_ops": ["z"]},
        {"mean_shrink_ops": ["z"]},
    ],
)
def test_a_bad_setting_is_refused_before_any_work(settings):
    with pytest.raises(UserError, match=f"gx.{next(iter(settings))}: "):
        target_for(**settings).adapt(model_of("flatten_dense"))


@pytest.mark.parametrize(
    ("commands", "time_limit", "message"),
    [
        (
            "echo noise; echo 'AssertionError: [ERROR] too big' >&2; exit 1",
            60,
            r"status 1:\n  \[ERROR\] too big\n",
        ),
        ("exec sleep 60", 0.05, "Raise gx.time_limit"),
        ("true", 60, "did not write model.h"),
    ],
)
def test_a_failing_compiler_is_explained(tmp_path, commands, time_limit, message):
    with pytest.raises(UserError, match=message):
        handed_off(tmp_path, compiler=stand_in(tmp_path, commands), time_limit=time_limit)


def test_the_memory_table_is_printed_on_request(tmp_path, heard):
    for asked in (False, True):
        handed_off(tmp_path, compiler=stand_in(tmp_path, "touch model.h; echo the table"), memory_info=asked)
        assert ("the table" in heard.notes) == asked


def test_the_manual_names_every_op_and_limit():
    words = set(
        re.findall(
            r"[\w-]+", (Path(__file__).parents[3] / "docs/reference/gx.md").read_text(encoding="utf-8")
        )
    )
    assert {*RULES, *LIMITS} <= words
