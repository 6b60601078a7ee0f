"""Whole builds on a full disk, in a read-only folder, and beside another build."""

import os
import resource
import signal
import tempfile
from pathlib import Path

import pytest

from qforge.pipeline import stages
from tests import stopping
from tests.analysis.builds import small_cnn
from tests.end_to_end.project import contents
from tests.reuse.results import results

CHANGED = {"quant__enable_solver": True}
_NOBODY = 65534


def visible(folder):
    return {name: data for name, data in contents(folder).items() if not name.startswith(".checkpoint/")}


@pytest.mark.parametrize("room", [300, 1500, 6000, 20000])
def test_a_full_disk_is_named_and_damages_nothing(cnn, room, capsys):
    """The kernel refuses to write beyond `room` bytes of any file, much as a full disk does."""
    cnn.build()
    earlier = contents(cnn.folder / "out")
    reader, writer = os.pipe()

    def cramped():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        pytest.MonkeyPatch().setattr("sys.stderr", os.fdopen(writer, "w"))
        cnn.build(**CHANGED)

    status = stopping.run(cramped)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        said = pipe.read()
    assert status == 2, said
    assert f"error: output_dir: cannot write to {cnn.folder / 'out'}: File too large" in said
    assert "Traceback" not in said
    assert visible(cnn.folder / "out") == earlier
    cnn.build(**CHANGED)
    cnn.build("roomy", **CHANGED)
    assert results(cnn.folder / "out") == results(cnn.folder / "roomy")


@pytest.mark.parametrize("part", ["", "quant/debug"])
def test_a_read_only_folder_is_named_and_left_alone(part, capfd):
    with tempfile.TemporaryDirectory() as name:  # others may not enter `tmp_path`
        made, folder = small_cnn(Path(name)), Path(name, "out")
        made.build()
        earlier = contents(folder)
        for path in (Path(name), *Path(name).rglob("*")):
            path.chmod(0o555 if path == folder / part else 0o777)

        def unprivileged():
            if os.getuid() == 0:  # to whom nothing is read-only
                os.setuid(_NOBODY)
            made.build()

        assert stopping.run(unprivileged) == 2
        assert f"output_dir: cannot write to {folder / part}" in capfd.readouterr().err
        assert contents(folder) == earlier


def test_a_second_build_is_refused_and_the_first_goes_on(cnn, capfd, monkeypatch):
    cnn.build("alone")
    to_qdq = stages.to_qdq

    def pausing():
        monkeypatch.setattr(
            stages, "to_qdq", lambda *given: signal.raise_signal(signal.SIGSTOP) or to_qdq(*given)
        )
        cnn.build()

    first = stopping.start(pausing)
    os.waitpid(first, os.WUNTRACED)
    try:
        assert stopping.run(lambda: cnn.build(resume=False, **CHANGED)) == 2
    finally:
        os.kill(first, signal.SIGCONT)
    assert stopping.wait(first) == 0
    assert "another build is writing to" in capfd.readouterr().err
    assert results(cnn.folder / "out") == results(cnn.folder / "alone")
