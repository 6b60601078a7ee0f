"""What holds for the folder of every target."""

import numpy as np
import pytest

from qforge.config.ascend import AscendConfig
from qforge.config.gx import GxConfig
from qforge.config.schema import BuildConfig
from qforge.core.graph import move_to_cpu
from qforge.export.qdq import to_qdq
from qforge.frontend.reference import ReferenceSession
from qforge.targets import select_target
from qforge.targets.target import Handoff
from tests.graphs import calibrated, parse, random_samples

TEXT = """g (float[1,2,4] x) => (float[1,2,4] y, float[1,2,4] side) {
    side = Conv(x, w)  head = Conv(side, w)
    [decode] gate = Sigmoid(head)  swish = Mul(head, gate)  y = Add(swish, anchors)
}"""


def hand_off(folder, chip, seed=1, compiler="none"):
    """The plan is always the same, whatever samples go with it."""
    config = BuildConfig(
        target_hardware=chip, gx=GxConfig(compiler=compiler), ascend=AscendConfig(layer_cases=True)
    )
    target = select_target(config)
    model = target.adapt(parse(TEXT, w=(2, 2, 1), anchors=(2, 4)))
    move_to_cpu(model.graph, [node for node in model.graph if "head" in [v.name for v in node.inputs]])
    plan = calibrated(model, random_samples(model, 4), target.scheme)
    build = Handoff(config, model, plan, to_qdq(model, plan), random_samples(model, 2, seed))
    steps = target.write_handoff(build, folder)
    return (
        build,
        steps,
        {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*") if path.is_file()},
    )


@pytest.mark.parametrize("chip", ["AX650", "ASCEND310P", "GRUS", "LEO", "APUS", "HEXAGON"])
def test_no_byte_depends_on_the_users_samples(tmp_path, monkeypatch, chip):
    monkeypatch.setenv("PATH", str(tmp_path))  # as where no vendor's tool is installed
    first, second = (hand_off(tmp_path / str(seed), chip, seed, compiler="auto")[2] for seed in (1, 2))
    assert first == second


def test_apus_says_that_it_needs_real_samples_when_it_is_left_to_the_user(tmp_path, heard):
    build, (step, _), _ = hand_off(tmp_path, "APUS")
    assert "gxnpuc -q" in step.command and "your own samples" in heard.warnings[0]
    assert len((tmp_path / "gx/samples.txt").read_text().splitlines()) == len(build.samples)


@pytest.mark.parametrize(("chip", "folder"), [("AX650", "axera"), ("ASCEND310P", "ascend"), ("GRUS", "gx")])
def test_the_cpus_part_finishes_what_the_chips_part_starts(tmp_path, heard, chip, folder):
    build, steps, _ = hand_off(tmp_path, chip)
    assert any(f"{folder}/cpu_part.onnx" in step.text for step in steps) and heard.warnings == []
    sample = build.samples[0]
    expected = ReferenceSession(build.qdq_model, ["head", "y"]).run(sample)
    on_chip = ReferenceSession(tmp_path / "axera/model.qdq.onnx").run(sample) if chip == "AX650" else expected
    found = ReferenceSession(tmp_path / folder / "cpu_part.onnx").run({"head": on_chip["head"]})
    assert list(found) == ["y"]
    np.testing.assert_array_equal(found["y"], expected["y"])


def test_what_gxnpuc_has_compiled_needs_no_command_and_no_samples(tmp_path):
    compiler = tmp_path / "gxnpuc"
    compiler.write_text(
        '#!/bin/sh\nif [ "$1" = -q ]; then test -s samples.txt && echo [] > quant.yaml; fi\ntouch model.h\n'
    )
    compiler.chmod(0o755)
    _, (step, _), files = hand_off(tmp_path / "a", "APUS", compiler=str(compiler))
    assert "has compiled gx/model.h" in step.text and not step.command
    assert files == hand_off(tmp_path / "b", "APUS", seed=2, compiler=str(compiler))[2]
