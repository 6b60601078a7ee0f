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
