"""A few seconds of `scripts/fuzz`, and each kind of fault that it has found."""

import io
import pickle
import subprocess
import sys
import tarfile
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

from qforge.config import load_config
from qforge.config.schema import ConstProcessor
from qforge.core.errors import UserError
from qforge.core.graph import TensorSpec
from qforge.data.archive import open_archive
from qforge.data.arrays import ArrayDecoder
from qforge.data.pickled import read_array_dict
from qforge.frontend.processors import replace_constants
from qforge.quant.plan_file import load_plan
from scripts.fuzz.datasets import zipped
from scripts.fuzz.programs import plan_file, program_file, stored_plan, stored_program, use_program

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the fuzzer's caps need Linux")
DECODER = ArrayDecoder([TensorSpec("x", (2,), np.dtype(np.float32))])


def python(*arguments):
    """In a process of its own, as the caps apply to a whole process."""
    done = subprocess.run([sys.executable, *arguments], cwd=Path(__file__).parents[1], capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    return done.stdout.decode().splitlines()


def test_no_reader_has_a_fault():
    lines = python("-m", "scripts.fuzz", "--inputs", "6")
    assert len(lines) > 20 and all(line.endswith(" 0 faults") for line in lines)


def test_the_fuzzer_notices_a_crash_a_hang_and_a_huge_allocation():
    script = """
from qforge import UserError
from scripts.fuzz import trial
trial.CPU_SECONDS = 0.1
def hang():
    while True: pass
def refuse(size):
    try: int(bytearray(size))
    except Exception: raise UserError from None
for read in (lambda: [][0], hang, lambda: refuse(2 << 30), lambda: refuse(1)):
    print(trial.attempt(read).fault.partition(" ")[0])
"""
    assert python("-c", script) == ["IndexError", "_OutOfTime", "MemoryError", ""]


@pytest.mark.parametrize(("kind", "size"), [(b"0", -512), (b"0", -1), (b"x", 2**40), (b"L", 2**40)])
@pytest.mark.parametrize("first", [True, False])
def test_a_tar_header_with_an_impossible_size(tmp_path, kind, size, first):
    entry = tarfile.TarInfo("b.npy")
    entry.type, entry.size = kind, size
    before = b"" if first else tarfile.TarInfo("a.npy").tobuf()
    (tmp_path / "a.tar").write_bytes(before + entry.tobuf(tarfile.GNU_FORMAT) + bytes(1024))
    with pytest.raises(UserError, match=r"a\.tar: a header gives the size"):
        open_archive(str(tmp_path / "a.tar"))


def test_a_negative_size_in_an_extended_tar_header(tmp_path):
    entry = tarfile.TarInfo("b.npy")
    entry.pax_headers = {"size": "-1536"}
    (tmp_path / "a.tar").write_bytes(tarfile.TarInfo("a.npy").tobuf() + entry.tobuf() + bytes(1024))
    with pytest.raises(UserError, match=r"a\.tar"):
        open_archive(str(tmp_path / "a.tar"))


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_zip_method_that_unpacks_without_a_bound(tmp_path, method):
    content = zipped({"x.npy": b""}, method)
    (tmp_path / "a.zip").write_bytes(content)
    for read in (lambda: open_archive(str(tmp_path / "a.zip")), lambda: DECODER.decode("a.npz", content)):
        with pytest.raises(UserError, match="Deflate"):
            read()


@pytest.mark.parametrize("shape", [(True, 2), (0, 2**62, 2**62), (0, 10**30), (1,) * 99])
def test_a_shape_that_no_array_has(shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream := io.BytesIO(), header)
    with pytest.raises(UserError, match="no array can have its shape"):
        DECODER.decode("a.npy", stream.getvalue() + bytes(8))


@pytest.mark.parametrize(
    "content",
    [
        b"Nr\xff\xff\xff\x7f.",
        b"\x96" + (2**40).to_bytes(8, "little"),
        b"})" + b"q\0h\0\x86" * 99 + b"Ns.",
        b"})" + b"\x85" * 150_000 + b"Ns.",
        b"N" * 300_000,
    ],
    ids=["far memo", "long bytes", "key that doubles", "deep key", "endless"],
)
def test_a_pickle_that_would_exhaust_the_unpickler(content):
    with pytest.raises(UserError, match="not a pickled dict"):
        read_array_dict(io.BytesIO(content))


@pytest.mark.parametrize("protocol", [3, 4])
@pytest.mark.parametrize("kind", [dict, OrderedDict])
def test_our_pickle_reader_agrees_with_pythons(protocol, kind):
    values = [
        np.arange(6, dtype=">i2").reshape(2, 3).T,
        np.ones(70_000, bool),
        np.float16(2),
        0.5,
        2**40,
        True,
    ]
    entries = kind({f"输入{index}": value for index, value in enumerate(values + [np.zeros(0)] * 300)})
    content = pickle.dumps(np.array(entries), protocol)
    np.testing.assert_equal(read_array_dict(io.BytesIO(content)), dict(pickle.loads(content).item()))


@pytest.mark.parametrize(("descr", "shape"), [("<f4", (2**40,)), ("<f4", (10**30,)), ("i1,i1", (2,))])
def test_a_constants_file_with_a_false_header(tmp_path, descr, shape):
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": descr, "fortran_order": False, "shape": shape})
        file.write(bytes(8))
    value = ir.val("x", ir.DataType.INT64, [2])
    processor = ConstProcessor("x", data_path=str(tmp_path / "a.npy"))
    with pytest.raises(UserError, match=r"cannot read .*a\.npy"):
        replace_constants(ir.Graph([value], [value], nodes=[]), [processor])


def test_overrides_that_hydra_would_trip_over():
    assert load_config(["~experiment=1", "seed=3"]).seed == 3
    with pytest.raises(UserError, match=r"as in quant\.input_configs\.0\.calibration_size"):
        load_config(["quant.input_configs.calibration_size=8"])
    for override in ("model=18", "quant=null", "hydra/launcher=true"):
        with pytest.raises(UserError, match="takes a name"):
            load_config([override])


def put(data, path, value):
    *steps, last = (int(step) if step.isdigit() else step for step in path.split())
    for step in steps:
        data = data[step]
    data[last] = value


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("groups image scale", 0, "positive FP32"),
        ("groups image scale", float("nan"), "positive FP32"),
        ("groups image scale", "1", "one number"),
        ("groups image zero_point", 256, "not U8"),
        ("groups image dtype bits", 2**40, "up to 16 bits"),
        ("weights conv_a dtype bits", 4, "not S4"),
        ("weights conv_a axis", 1, "do not go together"),
        ("datapath grid_mantissa", [], "mantissa"),
        ("half_tensors", [None], "no proper name"),
    ],
)
def test_a_plan_with_an_impossible_value(tmp_path, path, value, message):
    header, arrays = stored_plan()
    put(header, path, value)
    (tmp_path / "plan").write_bytes(plan_file(header, arrays))
    with pytest.raises(UserError, match=message):
        load_plan(tmp_path / "plan")


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("variants 1 batch", 9, "batch of 9"),
        ("variants 1 latency_ms", "soon", "soon"),
        ("variants 1 schedule sizes arena", 2**40, "bytes of arena"),
        ("variants 1 schedule sizes chip", 8, "outside its memory"),
        ("variants 1 schedule instructions 0", ["transfer", "vector0", 999], "wait for ever"),
        ("variants 1 schedule instructions 0", ["transfer\n", "vector0", 0], "no engine"),
        ("variants 1 schedule instructions 0 3", ["chip", 0, [2**40], [0], "int8"], "outside its memory"),
        ("variants 1 schedule instructions 0 2", [], "IndexError"),
        ("program inputs 0 chain steps", [{"step": "Pad", "amounts": [2**20] * 8, "value": 0}], "padding"),
        ("program inputs 0 chain steps", [{"step": "Transpose", "perm": [9]}], "axes"),
        ("program tensors", 3, "AttributeError"),
    ],
)
def test_a_program_with_a_right_checksum_and_a_wrong_value(path, value, message):
    structure, arrays = stored_program()
    put(structure["groups"][0], path, value)
    with pytest.raises(UserError, match=f"not a valid program.*{message}"):
        use_program(program_file(structure, arrays))


@pytest.mark.parametrize("change", [{"strides": [2**20] * 2}, {"kernel": [2**31, 2], "dilations": [0, 1]}])
def test_a_window_far_larger_than_its_input(change):
    structure, arrays = stored_program()
    instructions = structure["groups"][0]["variants"][1]["schedule"]["instructions"]
    next(each for each in instructions if each[1] == "pool")[4].update(change)
    with pytest.raises(UserError, match=r"times larger|must be positive"):
        use_program(program_file(structure, arrays))
