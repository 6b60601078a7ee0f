from itertools import count

from qforge.report import console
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
    shown = capsys.readouterr().out
    assert "[/red]层" in shown
    assert "0/4" in shown


def test_a_log_gets_lines_with_the_time_left(capsys, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    sink = ConsoleSink()
    with monkeypatch.context() as patch:
        patch.setattr(console.time, "monotonic", count(console.time.monotonic(), 60).__next__)
        with sink.progress("Calibrating", 4) as advance:
            advance(1)
    assert capsys.readouterr().out == "Calibrating: 1/4, 180 s left\n"


def test_the_summary_cuts_no_long_name_and_counts_the_slices_that_it_leaves_out(capsys, tmp_path):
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
    assert "slice part6" in shown and "part0" not in shown and "3 better slices" in shown
