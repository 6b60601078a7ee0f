from itertools import count
from pathlib import Path

import pytest

from qforge.core.next_step import NextStep
from qforge.report import progress
from qforge.report.console import ConsoleSink


def test_a_repeated_warning_is_shown_once_and_as_text(capsys):
    sink = ConsoleSink()
    sink.warn("[/bold] :smile: 层")
    sink.warn("[/bold] :smile: 层")
    assert capsys.readouterr().err.count("[/bold] :smile: 层") == 1


def test_a_terminal_gets_a_bar_with_the_title_as_text(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with ConsoleSink().progress("[/red]层", 4) as advance:
        advance(1)
    assert "[/red]层: 0/4" in capsys.readouterr().out


def test_a_job_inside_another_shares_its_line_under_a_short_name(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    sink = ConsoleSink()
    with sink.progress("Fitting layers", 4), sink.progress("LSQ /a/a.0/conv/Conv", 9):
        sink.note("redraws the bar")
        sink.warn("odd")
    lines = [line for line in capsys.readouterr().out.splitlines() if "LSQ" in line]
    assert lines and all("Fitting layers: 0/4 (LSQ a.0/conv: 0/9)" in line for line in lines)


@pytest.mark.parametrize(
    ("node", "short"),
    [
        ("/layer1/layer1.0/conv1/Conv", "layer1.0/conv1"),
        ("/blocks/blocks.1/blocks.1.0/conv_dw/Conv", "blocks.1.0/conv_dw"),
        ("/fc/Gemm", "fc"),
        ("/MatMul", "/MatMul"),
        ("Conv_12", "Conv_12"),
        ("x" * 40 + "end", "..." + "x" * 26 + "end"),
    ],
)
def test_short_names(node, short):
    assert progress.short_name(node) == short


def test_a_pipe_gets_lines_with_the_time_left(capsys, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    sink = ConsoleSink()
    with monkeypatch.context() as patch:
        patch.setattr(progress.time, "monotonic", count(progress.time.monotonic(), 60).__next__)
        with sink.progress("Calibrating", 4) as advance:
            advance(1)
    assert capsys.readouterr().out == "Calibrating: 1/4, 180 s left\n"


def test_the_summary_cuts_no_long_name_and_shows_the_worst_part(capsys, tmp_path):
    name, figures = "/model/" + "very_long/" * 20, {"sqnr_db": 31.0, "cosine": 0.99}
    slices = {f"part{number}": {"sqnr_db": 40.0 - number, "cosine": 1.0} for number in range(7)}
    sizes = {"float_weight_bytes": 4, "weight_bytes": 1}
    metrics = {
        "outputs": {name: figures | {"slices": slices}},
        "sizes": sizes,
        "wide_macs": 0,
        "diagnoses": [],
    }
    ConsoleSink().summary(metrics, tmp_path, [], 1.0)
    shown = capsys.readouterr().out
    assert f"Output {name}  SQNR 31.0 dB, cosine 0.99000" in shown
    assert "worst of 7 parts  SQNR 34.0 dB, cosine 1.00000 (part6)" in shown and "part0" not in shown


@pytest.mark.parametrize(
    ("verdict", "overrides", "ending"),
    [
        ("good", ["a=[1]"], "Next: Compile it.\n  cd 'my out'\n  make\n"),
        ("degraded", ["a=[1]", "b=2"], "with these settings added:\n  'a=[1]' b=2\n"),
        ("broken", [], "Next: Open my out/report.html, which shows the error of each layer.\n"),
    ],
)
def test_only_a_good_model_is_sent_on_to_the_chip(capsys, verdict, overrides, ending):
    metrics = {"verdict": verdict, "diagnoses": [{"overrides": overrides}]}
    ConsoleSink().point_onwards(
        metrics, Path("my out"), [NextStep("Compile it.", "make"), NextStep("Later.")]
    )
    assert capsys.readouterr().out.endswith(ending)
