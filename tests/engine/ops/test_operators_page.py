import numpy as np
import onnx

from qforge.engine.ops import registry
from scripts.write_ops_page import LISTED_OPS, PAGE, engine_sources, render
from tests.engine.ops.running import parse, run


def test_the_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == render(), "run: python scripts/write_ops_page.py"


def test_every_onnx_op_on_an_axera_list_gets_through_the_engine():
    listed = set(filter(onnx.defs.has, LISTED_OPS))
    assert len(listed) > 80 and not listed - engine_sources().keys()


def test_the_example_on_the_page_runs(monkeypatch):
    monkeypatch.setattr(registry, "_builders", {})
    exec(PAGE.read_text(encoding="utf-8").split("```python")[1].split("```")[0], {})
    model = parse("example (float[1] x) => (float[1] y) { y = qforge.ScaledTanh<alpha = 2.0>(x) }")
    model.graph[0].domain = "my.ops"
    np.testing.assert_allclose(run(model, {"x": np.float32([1])})[0], 2 * np.tanh(1), rtol=1e-6)
