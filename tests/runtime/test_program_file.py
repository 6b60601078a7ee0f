import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest

from qforge.core.errors import UserError
from qforge.lowering.qdq import for_nominal_npu
from qforge.runtime.instructions import Memory, Region
from qforge.runtime.program_file import load_executable, save_executable
from qforge.runtime.simulator import run
from tests.lowering.plans import sample_for
from tests.programs import load_program


def test_a_loaded_program_is_the_saved_one(built, tmp_path):
    loaded = load_program(built.program_path)
    assert (loaded.ops, loaded.tensors, loaded.inputs) == (
        built.program.ops,
        built.program.tensors,
        built.program.inputs,
    )
    sample = sample_for(built.model)
    np.testing.assert_equal(run(loaded, sample), run(built.program, sample))
    executable = load_executable(built.program_path)
    assert (
        executable.groups[0].variants[0].schedule
        == for_nominal_npu(built.program).groups[0].variants[0].schedule
    )
    save_executable(executable, tmp_path / "again.qfx")
    assert (tmp_path / "again.qfx").read_bytes() == built.program_path.read_bytes()


def test_any_changed_byte_or_truncation_is_refused(built):
    content = built.program_path.read_bytes()
    for position in [*range(64), *np.random.default_rng(0).integers(len(content), size=100)]:
        changed = bytearray(content)
        changed[position] ^= 0x10
        for damaged in (bytes(changed), content[:position]):
            with pytest.raises(UserError, match=r"damaged|not a qforge program|is in format"):
                load_program(damaged)


def test_a_newer_file_asks_for_an_upgrade(built):
    content = built.program_path.read_bytes()
    with pytest.raises(UserError, match=r"format 2.*Upgrade"):
        load_program(content[:8] + b"\x02" + content[9:])


def test_a_vendor_file_is_recognised_under_any_name(tmp_path):
    graph = onnx.helper.make_graph([onnx.helper.make_node("neu mode", ["x"], ["y"])], "g", [], [])
    (tmp_path / "renamed.qfx").write_bytes(onnx.helper.make_model(graph).SerializeToString())
    with pytest.raises(UserError, match=r"renamed\.qfx was compiled by Pulsar2"):
        load_program(tmp_path / "renamed.qfx")


def test_a_missing_file_or_a_folder_is_named(tmp_path):
    for path in (tmp_path / "absent.qfx", tmp_path):
        with pytest.raises(UserError, match=path.name):
            load_program(path)


@pytest.mark.parametrize("change", [{"kind": "teleport"}, {"inputs": ("nowhere",)}])
def test_an_intact_file_with_a_broken_graph_is_refused(built, tmp_path, change):
    executable = load_executable(built.program_path)
    ops = executable.groups[0].program.ops
    ops[0] = replace(ops[0], **change)
    save_executable(executable, tmp_path / "broken.qfx")
    with pytest.raises(UserError, match="not a valid program"):
        load_program(tmp_path / "broken.qfx")


@pytest.mark.parametrize(
    "change",
    [{"kind": "teleport"}, {"op": 10**6}, {"write": Region.dense(Memory.CHIP, 0, (1,), np.dtype(object))}],
)
def test_an_intact_file_with_a_broken_instruction_is_refused(built, tmp_path, change):
    executable = load_executable(built.program_path)
    instructions = executable.groups[0].variants[0].schedule.instructions
    instructions[0] = instructions[0]._replace(**change)
    save_executable(executable, tmp_path / "broken.qfx")
    with pytest.raises(UserError, match="not a valid program"):
        load_executable(tmp_path / "broken.qfx")


def test_a_failed_save_leaves_the_earlier_file(built, tmp_path, monkeypatch):
    path = tmp_path / "model.qfx"
    path.write_bytes(b"earlier")
    monkeypatch.setattr("hashlib.sha256", None)
    with pytest.raises(TypeError):
        save_executable(for_nominal_npu(built.program), path)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"earlier"]


def test_running_a_program_needs_neither_torch_nor_the_compiler(built):
    script = (
        "import sys, qforge; qforge.InferenceSession(sys.argv[1]);"
        "print({'torch', 'onnxruntime', 'qforge.lowering', 'qforge.config'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, built.program_path]).strip() == b"set()"
