"""The pictures of dense maps and of classifiers. A detector's are looked at in test_browser.py."""

import re

import numpy as np
import onnx
import onnx_ir as ir
from PIL import Image

import qforge
from tests.analysis.squares import write_photos
from tests.export.models import as_written


def test_the_overlay_of_a_mask_lies_on_the_photo(tmp_path):
    model = as_written(
        "g (float[1,3,64,64] x) => (float[1,1,64,64] y) { logits = Conv(x, w, b)  y = Sigmoid(logits) }",
        w=np.reshape([20.0, -10, -10], (1, 3, 1, 1)),
        b=np.array([-6.0]),
    )
    onnx.save(ir.to_proto(model), tmp_path / "red.onnx")
    settings = "quant=minmax quant.activation_bits=4 calibration.fit=letterbox calibration.std=[255,255,255]"
    files = (
        f"input={tmp_path}/red.onnx",
        f"calibration.dataset={write_photos(tmp_path / 'photos', 24, seed=0)}",
    )
    result = qforge.build(qforge.load_config([*files, *settings.split(), f"output_dir={tmp_path}/out"]))
    assert result.metrics["task"] == "dense"
    photo, overlay = (
        np.asarray(Image.open(result.output_dir / "report_photos" / name), int)
        for name in ("1.jpg", "1.overlay.png")
    )
    is_red = 2 * photo[..., 0] - photo[..., 1] - photo[..., 2] > 76
    assert photo.shape == (32, 64, 3) and is_red.any() and np.mean((overlay[..., 3] > 0) == is_red) > 0.97
    assert (overlay[..., :3] == (255, 40, 40)).all(-1).any()


def test_a_classifiers_changed_decisions_are_shown_until_a_build_has_none(tmp_path):
    common = ["quant=minmax", "calibration.size=8", "eval.size=40", f"output_dir={tmp_path}"]
    metrics = qforge.build(qforge.load_config([*common, "target=generic", "quant.weight_bits=2"])).metrics
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    changed = round(40 - 0.4 * metrics["agreement"])
    shown = re.findall(r"class (\d) in float, now class (\d); the label is class \d", page)
    assert f"changed on {changed} of 40" in page and all(before != after for before, after in shown)
    assert 0 < len(shown) == min(changed, 8) == len(list(tmp_path.glob("report_photos/*.jpg")))
    assert qforge.build(qforge.load_config(common)).metrics["agreement"] == 100
    assert not (tmp_path / "report_photos").exists()
