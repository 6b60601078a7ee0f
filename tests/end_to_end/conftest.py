from types import SimpleNamespace

import onnx
import pytest

from qforge.cli import main
from tests.end_to_end.project import classifier, write_samples


@pytest.fixture
def qforge(tmp_path, monkeypatch, capfd):
    """Types a command line, in a folder that holds `model.onnx` and `samples/`."""
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier(), "model.onnx")
    write_samples("samples")

    def command(*arguments, status=0):
        returned = main(arguments)
        out, err = capfd.readouterr()
        assert returned == status, out + err
        assert "Traceback" not in out + err
        return SimpleNamespace(out=out, err=err)

    return command
