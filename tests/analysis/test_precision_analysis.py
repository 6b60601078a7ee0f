import re

import numpy as np
import pytest

from qforge.frontend.reference import ReferenceSession
from qforge.quant.plan_file import load_plan
from tests.analysis.builds import small_cnn, table_rows

TABLE = "quant/debug/precision_analysis_table.txt"


def cosine(a, b):
    return float(np.sum(a * b, dtype=np.float64) / np.linalg.norm(a) / np.linalg.norm(b))


def analysed(cnn, **settings):
    return table_rows(
        cnn.build(quant__precision_analysis=True, quant__protect=False, **settings).output_dir / TABLE
    )


@pytest.mark.parametrize("mode", ["Reference", "NPUBackend"])
def test_per_layer_isolates_an_error_that_end_to_end_carries_on(tmp_path, heard, mode):
    cnn = small_cnn(tmp_path, outlier=100)
    alone = analysed(cnn, quant__precision_analysis_mode=mode)
    carried = analysed(cnn, quant__precision_analysis_mode=mode, quant__precision_analysis_method="EndToEnd")
    assert list(alone) == list(carried) == ["first", "second", "squash", "third"]
    assert float(alone["second"]["Cosin"]) < 0.98 < 0.9995 < float(alone["third"]["Cosin"])
    assert alone["first"] | {"Cosin": "", "MSE": ""} == {
        "Operator": "first", "Type": "Conv+Relu", "Output Tensor": "r1", "Shape": "(1, 8, 8, 8)",
        "DType": "FP32", "QDType": "U8", "Cosin": "", "MSE": "",
    }  # fmt: skip

    # The first four calibration samples: the fourth file is held out.
    exact, found = (
        cnn.run(path)["y"][[0, 1, 2, 4]] for path in (None, tmp_path / "out/quant/model.qdq.onnx")
    )
    assert float(carried["third"]["Cosin"]) == pytest.approx(cosine(exact, found), abs=2e-4)
    assert float(carried["third"]["MSE"]) == pytest.approx(np.square(exact - found).mean(), rel=0.02)
    assert len(heard.scalars["precision_analysis/EndToEnd_sqnr_db"]) == 4
    assert f"[EndToEnd {mode}]" in (tmp_path / "out" / TABLE).read_text(encoding="utf-8")


@pytest.mark.parametrize("method", ["PerLayer", "EndToEnd"])
def test_the_backend_mode_runs_the_integer_program(tmp_path, monkeypatch, method):
    from qforge.runtime import simulator

    execute = simulator.execute
    monkeypatch.setattr(simulator, "execute", lambda *op: np.zeros_like(execute(*op)))
    cnn = small_cnn(tmp_path)
    for mode, is_sound in (("Reference", True), ("NPUBackend", False)):
        rows = analysed(cnn, quant__precision_analysis_mode=mode, quant__precision_analysis_method=method)
        assert (float(rows["third"]["Cosin"]) > 0.99) == is_sound


def test_input_sample_dir_gives_the_analysed_sample(tmp_path):
    cnn = small_cnn(tmp_path)
    (tmp_path / "probe").mkdir()
    faint = cnn.samples[0]["x"] / 50
    faint.tofile(tmp_path / "probe/x.bin")
    rows = analysed(cnn, quant__input_sample_dir=tmp_path / "probe")

    plan = load_plan(tmp_path / "out/quant/plan.safetensors")
    before, after = plan.tensor_grid("c2"), plan.tensor_grid("t")
    c2 = ReferenceSession(cnn.model, ["c2"]).run({"x": faint})["c2"]
    by_hand = after.dequantize(after.quantize(np.tanh(before.dequantize(before.quantize(c2)))))
    assert float(rows["squash"]["Cosin"]) == pytest.approx(cosine(np.tanh(c2), by_hand), abs=2e-5)
    assert float(rows["squash"]["Cosin"]) < 0.95


def test_names_stay_text(tmp_path):
    name = '[bold]"]卷积<b>\n--> x'
    rows = analysed(small_cnn(tmp_path, first=name))
    graph = (tmp_path / "out/quant/debug/precision_analysis.mmd").read_text(encoding="utf-8")
    assert repr(name) in rows
    label = re.search(r'n0\["([^"<>\n]*)<br/>', graph)[1]
    assert re.sub(r"#(\d+);", lambda code: chr(int(code[1])), label) == name
    assert re.findall(r"(\w+) --> (\w+)", graph) == [("n0", "n1"), ("n1", "n2"), ("n2", "n3")]
