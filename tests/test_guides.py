"""Follows each guide as its reader would, in an empty folder.

An `sh` block is run in a shell. A `text` block shows lines that the commands before it print, in that order,
with any figures and with `...` for anything. A block that follows "Save this as `NAME`:" is that file.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from tests.analysis.squares import NAMES, write_photos
from tests.export.models import as_written

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"(?:Save \w+ as `(\S+)`:\n\n)?^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def form_of(line):
    """A pattern for the same words, with any figures, spacing and table rules."""
    wildcards = {
        r"\.\.\.": ".*",
        r"-{3,}:?": "-+:?",
        r"[-+]?\d+(?:[.,]\d+)*": r"[-+]?[\d.,]+",
        r"\s+": r"\s+",
    }
    return "".join(
        next(
            (anything for token, anything in wildcards.items() if re.fullmatch(token, part)), re.escape(part)
        )
        for part in re.split(f"({'|'.join(wildcards)})", line.strip())
    )


def missing_lines(shown, printed):
    lines = iter(printed.splitlines())
    return [
        line
        for line in shown.splitlines()
        if line.strip() and not any(re.fullmatch(form_of(line), each.strip()) for each in lines)
    ]


@pytest.fixture
def follow(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{tmp_path / 'bin'}", prepend=os.pathsep)

    def guide(name):
        printed = ""
        for file, language, text in BLOCK.findall((ROOT / "docs" / name).read_text(encoding="utf-8")):
            if file:
                Path(file).parent.mkdir(parents=True, exist_ok=True)
                Path(file).write_text(text, encoding="utf-8")
            elif language == "sh":
                shell = subprocess.run(
                    ["sh", "-ec", text], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8"
                )
                printed = shell.stdout
                assert shell.returncode == 0 and "warning" not in printed.lower(), text + printed
            elif language == "text":
                assert not missing_lines(text, printed), printed
        return printed

    return guide


def test_only_figures_and_spacing_may_differ_from_the_output_shown():
    shown = "Top-1  float 98.8%\nVerdict: good ..."
    assert missing_lines(shown, "Built.\nTop-1     float 7%\nVerdict: good (dense).") == []
    assert missing_lines(shown, "Top-1 float 7%\nVerdict: broken (dense).") == ["Verdict: good ..."]
    assert missing_lines(shown, "Verdict: good (dense).\nTop-1 float 7%") == ["Verdict: good ..."]


def test_my_first_model(follow):
    assert follow("first-model.md") == "The digit is 4\n"


def write_yolov5(path):
    """Finds the squares of `write_photos`. It has YOLOv5's input, output and metadata."""
    centres = 80 * np.indices((8, 8))[::-1] + 40
    model = as_written(
        """g (float[1,3,640,640] images) => (float[1,64,8] output0) {
            contrasts = Conv <strides = [80, 80], dilations = [10, 10]> (images, w1)
            logits = Conv(contrasts, w2, b2)  scores = Sigmoid(logits)
            offsets = Conv(contrasts, w3)  boxes = Add(offsets, cells)
            joined = Concat <axis = 1> (boxes, scores)  columns = Reshape(joined, shape)
            output0 = Transpose <perm = [0, 2, 1]> (columns)
        }""",
        w1=np.ones((3, 3, 8, 8)) * (1.5 * np.eye(3) - 0.5)[..., None, None] / 64,
        w2=25 * np.r_[np.zeros((1, 3)), np.eye(3)][..., None, None],
        b2=np.array([4.0, -7, -7, -7]),
        w3=np.random.default_rng(0).normal(0, 0.1, (4, 3, 1, 1)),
        cells=np.r_[centres, np.full((2, 8, 8), 80.0)][None],
        shape=np.array([1, 8, 64]),
    )
    model.metadata_props.update(names=str(dict(enumerate(NAMES))), stride="32")
    onnx.save(ir.to_proto(model), path)


def test_my_detector_lost_accuracy(follow):
    write_yolov5("yolov5n.onnx")
    write_photos(Path("photos"), 12, seed=0)
    write_photos(Path("labelled"), 16, seed=1)
    assert "Verdict: good" in follow("detector-accuracy.md")
    assert Path("out/axera/cpu_part.onnx").exists()


def test_from_pulsar2_to_a_board(follow):
    Path("bin").mkdir()
    Path("bin/pulsar2").write_text('#!/bin/sh\necho "$@"')
    Path("bin/pulsar2").chmod(0o755)
    assert follow("pulsar2-to-board.md").startswith("build --config pulsar2.json --input model.qdq.onnx")


def test_my_own_method_and_a_sweep(follow):
    follow("own-method.md")
    rows = Path("outputs/compare.md").read_text(encoding="utf-8").splitlines()[2:]
    assert len({row.split("|")[-2] for row in rows}) == 4
