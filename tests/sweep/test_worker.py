import os
import signal
import subprocess
from pathlib import Path

import pytest

from qforge.cli import main
from tests.sweep.stand_in import BUGGY, ENDLESS, KILLED, REFUSED, command, read


def test_every_kind_of_failure_is_recorded_and_the_sweep_goes_on(sweep, capfd):
    assert sweep(f"seed={REFUSED},0,{KILLED},{BUGGY},1") == 1
    trials = read("trial")
    assert trials[0] == {
        "number": 0,
        "overrides": ["output_dir=out", f"seed={REFUSED}"],
        "sweep": trials[1]["sweep"],
        "status": 2,
        "error": "No good.",
    }
    assert [trial["status"] for trial in trials] == [2, 0, 1, 1, 0]
    assert "signal 9" in trials[2]["error"]
    assert [trial["error"] for trial in trials[3:]] == ["KeyError: 'oops'", None]
    assert "3 of 5 trials failed: 0, 2, 3." in capfd.readouterr().err
    first, second, third, fourth, fifth = (seen["pid"] for seen in read("seen"))
    assert first == second == third
    assert len({os.getpid(), third, fourth, fifth}) == 4


def test_users_code_is_gone_before_the_next_trial(sweep):
    assert sweep("plugins=[mine],[]") == 0
    assert len({seen["pid"] for seen in read("seen")}) == 2


@pytest.mark.parametrize("ending", ["Ctrl-C", "kill"])
def test_the_worker_ends_with_the_sweep(ending):
    arguments = command("output_dir=out", f"seed={ENDLESS},0")
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        assert "Waiting.\n" in process.stdout
        if ending == "Ctrl-C":
            os.killpg(process.pid, signal.SIGINT)
        else:
            process.kill()
        process.communicate(timeout=60)  # the pipe closes only when the worker is gone too
    assert process.returncode == (130 if ending == "Ctrl-C" else -9)
    assert Path("out/0/cleaned").exists() == (ending == "Ctrl-C")
    assert [(trial["status"], trial["error"]) for trial in read("trial")] == [
        (1, "The trial has not finished.")
    ]


def test_a_real_trial_gives_the_same_bytes_after_other_trials():
    small = ["calibration.size=4", "eval.size=8", "cache.enabled=false", "eval.search_share=0.5"]
    assert main(["-m", "quant=solve,minmax,solve", "output_dir=out", *small]) == 0
    first, other, again = (Path(f"out/{n}/compiled.qfx").read_bytes() for n in range(3))
    assert first == again != other
    assert read("metrics")[0]["search"] == read("metrics")[2]["search"]
