import random
import shutil
import signal
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from qforge.core import events
from qforge.engine.ops import registry
from qforge.pipeline import stages
from qforge.quant import method
from qforge.quant.reconstruct import Reconstruction
from qforge.reuse import software
from tests import stopping
from tests.analysis.builds import normal, project, weights
from tests.export.models import as_written
from tests.reuse.results import results, spy

BLOCKS = 5  # four layers, and the pooling ahead of the last
SOLVE = {
    "target_hardware": "GENERIC",
    "compiler__emit_c": False,
    "quant__weight_bits": 4,
    "quant__enable_solver": True,
}
LEARN = SOLVE | {
    "quant__finetune_epochs": 6,
    "quant__finetune_block_size": 2,
    "quant__finetune__holdout": 0.0,
}
NO_SOLVER = {"quant__enable_solver": False, "quant__init": "nearest"}
METHODS = {
    "solve": SOLVE,
    "qdrop and lsq": LEARN | {"quant__enable_qdrop": True, "quant__enable_lsq": True},
    "adaround alone": LEARN | {"quant__enable_adaround": True} | NO_SOLVER,
    "auto": SOLVE | {"quant__enable_auto": True, "quant__auto__tries": 2},
}  # fmt: skip


@pytest.fixture
def residual(tmp_path):
    model = as_written(
        """g (float[1,3,6,6] x) => (float[1,5] y) {
            a = Conv <pads = [1, 1, 1, 1]> (x, w1)  b = Relu(a)
            c = Conv <pads = [1, 1, 1, 1]> (b, w2)  d = Relu(c)  e = Conv(d, w3)  f = Add(e, b)
            p = GlobalAveragePool(f)  q = Flatten(p)  y = MatMul(q, w4)
        }""",
        w1=weights(4, 3, 3, 3), w2=weights(4, 4, 3, 3, seed=1), w3=weights(4, 4, 1, 1), w4=weights(4, 5),
    )  # fmt: skip
    return project(tmp_path, model, normal(x=(1, 3, 6, 6)))


@contextmanager
def interrupted_after(blocks):
    cross, crossed = Reconstruction._fit_block, []

    def counting(self, block, before):
        if len(crossed) == blocks:
            raise KeyboardInterrupt
        crossed.append(block)
        return cross(self, block, before)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Reconstruction, "_fit_block", counting)
        yield


@pytest.mark.parametrize("name", METHODS)
def test_a_build_stopped_after_every_block_fits_each_once_and_gives_the_same_bytes(
    residual, name, monkeypatch
):
    settings = METHODS[name] | {"cache__enabled": False}
    fitted = spy(monkeypatch, Reconstruction, "_fit_block")
    residual.build("unbroken", **settings)
    blocks = len(fitted)
    assert blocks >= 3
    for _ in range(blocks - 1):
        with interrupted_after(1):
            residual.build(**settings)
    residual.build(**settings)
    assert len(fitted) == 2 * blocks
    assert results(residual.folder / "out") == results(residual.folder / "unbroken")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)])
def test_a_build_killed_at_random_ends_with_the_same_bytes(residual, number, status):
    settings, folder = METHODS["qdrop and lsq"], residual.folder
    residual.build("unbroken", **settings)

    def count():
        (moments := stopping.Moments()).during(lambda: residual.build(**settings))
        (folder / "moments").write_text(str(moments.count))

    assert stopping.run(count) == 0
    total = int((folder / "moments").read_text())
    chance = random.Random(number.value)
    for third in range(3):
        shutil.rmtree(folder / "out")
        moments = stopping.Moments(int((third + chance.random()) / 3 * (total - 10)) + 1, number)
        assert stopping.run(lambda: moments.during(lambda: residual.build(**settings))) == status  # noqa: B023
        residual.build(**settings)
        assert results(folder / "out") == results(folder / "unbroken")
        assert not list((folder / "out").glob(".*"))


def change_a_weight(made):
    """In the last layer, and too slightly to move a code."""
    model = onnx.load(made.model)
    tensor = model.graph.initializer[-1]
    array = onnx.numpy_helper.to_array(tensor).copy()
    array.flat[0] = np.nextafter(array.flat[0], np.float32(0))
    tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    onnx.save(model, made.model)


def swap_two_samples(made):
    """No range changes."""
    for number in (0, 1):
        np.savez(made.folder / f"data/0{number}.npz", **made.samples[1 - number])


CHANGES = {
    "nothing": lambda made, patch: {},
    "resume": lambda made, patch: {"resume": False},
    "seed": lambda made, patch: {"seed": 1},
    "setting": lambda made, patch: {"quant__solver__damping": 0.5},
    "model": lambda made, patch: change_a_weight(made),
    "data": lambda made, patch: swap_two_samples(made),
    "version": lambda made, patch: patch.setattr(software, "_installation", lambda: "another"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_never_resumes(residual, change, monkeypatch):
    with interrupted_after(2):
        residual.build(**SOLVE)
    settings = SOLVE | (CHANGES[change](residual, monkeypatch) or {})
    fitted = spy(monkeypatch, Reconstruction, "_fit_block")
    residual.build(**settings)
    assert len(fitted) == (BLOCKS - 2 if change == "nothing" else BLOCKS)


PLUGIN = """
import dataclasses, pathlib, shared_constants
from qforge import register_method
from qforge.methods.bias_correction import BiasCorrection

@register_method("mine")
class Mine(BiasCorrection):
    @dataclasses.dataclass
    class Options:
        table: pathlib.Path | None = None
"""


@pytest.mark.parametrize(
    ("edited", "left"),
    [
        ("notes.txt", BLOCKS - 2),
        ("my_method.py", BLOCKS),
        ("shared_constants.py", BLOCKS),
        ("table.txt", BLOCKS),
    ],
)
def test_edited_plugin_code_or_data_never_resumes(residual, monkeypatch, request, edited, left):
    (residual.folder / "my_method.py").write_text(PLUGIN)
    (residual.folder / "shared_constants.py").write_text("")
    monkeypatch.syspath_prepend(residual.folder)
    request.addfinalizer(lambda: method.METHODS.pop("mine"))
    request.addfinalizer(lambda: [sys.modules.pop(name) for name in ("my_method", "shared_constants")])
    settings = SOLVE | {"plugins": ["my_method"], "quant__extra_methods": ["mine"]}
    (residual.folder / "table.txt").write_text("")
    settings["quant__plugin_settings"] = {"mine": {"table": str(residual.folder / "table.txt")}}
    with interrupted_after(2):
        residual.build(**settings)
    with (residual.folder / edited).open("a") as file:
        file.write("GAIN = 2\n")
    fitted = spy(monkeypatch, Reconstruction, "_fit_block")
    residual.build(**settings)
    assert len(fitted) == left


def test_a_kernel_without_a_source_file_never_resumes(residual, monkeypatch):
    typed = {"__name__": "notebook"}
    exec("def relu(x): return x.clamp(min=0)", typed)
    monkeypatch.setitem(registry._builders, ("", "Relu"), lambda node: typed["relu"])
    with interrupted_after(2):
        residual.build(**SOLVE)
    fitted = spy(monkeypatch, Reconstruction, "_fit_block")
    residual.build(**SOLVE)
    assert len(fitted) == BLOCKS


def test_a_damaged_checkpoint_is_fitted_again(residual):
    residual.build("unbroken", **SOLVE)
    with interrupted_after(3):
        residual.build(**SOLVE)
    file = min((residual.folder / "out/.checkpoint").iterdir())
    file.write_bytes(file.read_bytes()[:-9] + bytes(range(9)))
    residual.build(**SOLVE)
    assert results(residual.folder / "out") == results(residual.folder / "unbroken")


def test_a_failure_after_the_last_block_costs_no_fit_and_loses_no_warning(residual, monkeypatch):
    cross = Reconstruction._fit_block
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Reconstruction, "_fit_block", lambda *given: events.warn("odd block") or cross(*given))
        patch.setattr(stages, "to_qdq", lambda *_: 1 / 0)
        residual.build(**SOLVE)
    walks = spy(monkeypatch, Reconstruction, "_walk")
    with events.listening(heard := events.Recorder()):
        residual.build(**SOLVE)
    assert not walks
    assert heard.warnings.count("odd block") == BLOCKS
    assert f"Resuming: {BLOCKS} of {BLOCKS} blocks are in the checkpoint." in heard.notes


def test_the_checkpoint_holds_each_layer_once(residual, monkeypatch):
    with pytest.raises(ZeroDivisionError):
        monkeypatch.setattr(stages, "to_qdq", lambda *_: 1 / 0)
        residual.build(**SOLVE)
    files = list((residual.folder / "out/.checkpoint").iterdir())
    assert sorted(file.read_bytes().count(b"/codes") for file in files) == [0, 1, 1, 1, 1]


def test_a_loaded_module_that_cannot_be_read_does_not_fail_a_build_and_is_never_trusted(
    tmp_path, monkeypatch
):
    looping = tmp_path / "mine.py"
    looping.symlink_to(looping)  # unreadable to root too
    monkeypatch.setitem(sys.modules, "mine", SimpleNamespace(__file__=str(looping)))
    assert software.software([]) != software.software([])
