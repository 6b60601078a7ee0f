"""Whole builds for a user's own target."""

import numpy as np
import pytest
import torch

import qforge
from qforge import targets
from qforge.engine.ops import registry
from tests.analysis.builds import normal, project, sqnr, weights
from tests.export.models import as_written


class WithAFile(qforge.Target):
    def write_handoff(self, build, folder):
        (folder / "ops.txt").write_text(" ".join(node.op_type for node in build.qdq_model.graph))
        return [qforge.NextStep("Run the maker's tool.", "maker ops.txt")]


def plugged_in(name):
    """A config may name another target only if it has plug-ins. The fixture stands in for them."""
    return {"target_hardware": name, "plugins": ["math"]}


@pytest.fixture
def made(tmp_path, monkeypatch):
    """Our lowering has no Asinh."""
    monkeypatch.setattr(targets, "_factories", dict(targets._factories))
    monkeypatch.setattr(registry, "_builders", dict(registry._builders))
    qforge.register_op("Asinh")(lambda node: torch.asinh)
    qforge.register_target("mine", lambda config: WithAFile(qforge.Scheme("mine")))
    qforge.register_target("bare", lambda config: qforge.Target(qforge.Scheme("bare"), hardware=None))

    def with_op(op_type):
        text = f"g (float[1,6] x) => (float[1,6] y) {{ a = MatMul(x, w) b = {op_type}(a) y = MatMul(b, w) }}"
        return project(tmp_path, as_written(text, w=weights(6, 6)), normal(64, x=(1, 6)))

    return with_op


def test_an_op_that_our_lowering_lacks_costs_only_the_program(made, heard):
    built = made("Asinh")
    result = built.build(**plugged_in("mine"))
    out = result.output_dir
    assert not list(out.glob("*.qfx")) and "latency_ms" not in result.metrics
    assert any("no .qfx" in note and "Asinh" in note for note in heard.notes) and not heard.warnings
    assert "Asinh" in (out / "ops.txt").read_text() and "maker ops.txt" in (out / "report.html").read_text()
    assert sqnr(built.run()["y"], built.run(out / "quant/model.qdq.onnx")["y"]) > 25


def test_only_a_target_with_hardware_is_lowered(made):
    built = made("Tanh")
    assert not list(built.build("bare", **plugged_in("bare")).output_dir.glob("*.qfx"))
    out = built.build("mine", **plugged_in("mine")).output_dir
    np.testing.assert_allclose(
        built.run(out / "compiled.qfx")["y"], built.run(out / "quant/model.qdq.onnx")["y"], atol=0.05
    )


@pytest.mark.parametrize(
    ("target", "message"), [("mine", "simulator has no Asinh"), ("bare", "no integer program")]
)
def test_c_source_needs_the_program(made, target, message):
    with pytest.raises(qforge.UserError, match=message):
        made("Asinh").build(**plugged_in(target), compiler__emit_c=True)
