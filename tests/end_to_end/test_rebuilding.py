"""Building into a folder that already holds a build, and files of the user's."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

from qforge.config import load_config
from qforge.core.build_files import LOG_FILE, STAGING_FOLDER
from qforge.core.errors import UserError
from qforge.pipeline import stages
from qforge.pipeline.planned_files import planned_files
from tests.end_to_end.project import TINY, contents

OWN_FILES = {"notes.txt": b"mine", "axera/notes.txt": b"mine too"}


@pytest.fixture
def earlier(qforge):
    qforge(*TINY, "output_dir=out")
    for name, data in OWN_FILES.items():
        Path("out", name).write_bytes(data)
    return contents("out")


def test_a_new_build_replaces_the_earlier_one_and_keeps_the_users_files(qforge, earlier):
    qforge(*TINY, "output_dir=out", "target=generic", "quant.weight_bits=4")
    now = contents("out")
    assert now["quant/model.qdq.onnx"] != earlier["quant/model.qdq.onnx"]
    assert "axera/pulsar2.json" not in now
    assert OWN_FILES.items() <= now.items()


@pytest.mark.parametrize(
    ("name", "target"),
    [("axera/pulsar2.float.json", "ax650"), ("report.html", "generic"), ("c/main.c", "generic")],
)
def test_the_users_work_stops_a_build_before_it_starts(qforge, earlier, name, target, monkeypatch):
    Path("out", name).parent.mkdir(exist_ok=True)
    Path("out", name).write_bytes(b"mine")
    monkeypatch.setattr(stages, "prepare", None)
    assert f"out/{name}" in qforge(*TINY, "output_dir=out", f"target={target}", status=2).err
    assert contents("out") == earlier | {name: b"mine"}


@pytest.mark.parametrize("target", ["ax650", "ascend310b", "grus", "generic"])
def test_the_files_that_are_checked_first_are_those_that_a_build_writes(qforge, target):
    arguments = [*TINY, "output_dir=out", f"target={target}", "quant=minmax", "quant.precision_analysis=true"]
    qforge(*arguments)
    written = {name for name in contents("out") if "/calibration/" not in name} - {"build_context.json"}
    planned = set(planned_files(load_config(arguments)))
    assert written <= planned and all(name.startswith("report_photos/") for name in planned - written)


def test_a_build_that_fails_at_its_last_stage_changes_nothing(qforge, earlier, monkeypatch):
    def fail(*_):
        raise UserError("the disk is full")

    monkeypatch.setattr(stages, "build_context", fail)
    qforge(*TINY, "output_dir=out", "quant=minmax", "quant.weight_bits=4", status=2)
    assert contents("out") == earlier


def test_ctrl_c_changes_nothing_and_the_curves_were_on_disk_before_it(earlier):
    command = [sys.executable, "-m", "qforge", *TINY, "output_dir=out", "quant=adaround"]
    with subprocess.Popen(
        [*command, "quant.finetune_block_size=1", "quant.finetune_epochs=300"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # background jobs ignore it
    ) as build:
        log = Path("out", STAGING_FOLDER, LOG_FILE)
        while not (log.exists() and " dB " in log.read_text()):  # the first of three blocks
            assert build.poll() is None
            time.sleep(0.01)
        build.send_signal(signal.SIGSTOP)
        try:
            newest = max(Path("out/tensorboard").rglob("events.*"), key=lambda path: path.stat().st_mtime)
            tags = [
                value.tag for event in EventFileLoader(str(newest)).Load() for value in event.summary.value
            ]
        finally:
            build.send_signal(signal.SIGINT)
            build.send_signal(signal.SIGCONT)
        errors = build.communicate()[1]
    assert tags.count("AdaRound/stem/reconstruction") > 1
    assert (build.returncode, errors.strip()) == (130, "Interrupted.")
    assert {name: data for name, data in contents("out").items() if name[0] != "."} == earlier
    assert {path.name for path in Path("out").glob(".*")} <= {".checkpoint"}


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("compare out --output_dir results", "results/compare.csv"),
        ("run --model out/compiled.qfx --random_input --output_dir results", "results/scores.bin"),
    ],
)
def test_other_commands_replace_only_their_own_results(qforge, earlier, command, name):
    qforge(*command.split())
    qforge(*command.split())
    Path(name).write_bytes(b"edited")
    assert f"{name} has been changed" in qforge(*command.split(), status=2).err
    Path(name).unlink()
    Path(name).write_bytes(b"mine")
    assert f"{name} is not marked" in qforge(*command.split(), status=2).err
    assert Path(name).read_bytes() == b"mine"
