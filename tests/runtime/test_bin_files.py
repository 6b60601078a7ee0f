import json

import numpy as np
import onnx
import pytest

from qforge.config.schema import BuildConfig, InputProcessor
from qforge.core.errors import UserError
from qforge.frontend.reference import ReferenceSession
from qforge.lowering.qdq import compile_qdq
from qforge.runtime.bin_files import run_files
from qforge.runtime.simulator import run
from tests.lowering.plans import proto_of, sample_for

KINDS = ["float_path", "qdq_path", "program_path"]


def write_inputs(folder, *samples):
    folder.mkdir(parents=True)
    for name, file in (("in/image:0", "in_image_0.bin"), ("gain", "gain.bin")):
        np.stack([sample[name] for sample in samples]).tofile(folder / file)
    return folder


def floats(path):
    return np.fromfile(path, np.float32)


def expected_of(built, kind, sample):
    if kind == "program_path":
        return run(built.program, sample)
    return ReferenceSession(getattr(built, kind)).run(sample)


@pytest.fixture
def folders(built, tmp_path):
    return {
        "input_dir": write_inputs(tmp_path / "in", sample_for(built.model)),
        "output_dir": tmp_path / "out",
    }


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_model_writes_its_outputs(built, folders, kind, heard):
    run_files(model=getattr(built, kind), **folders)
    expected = expected_of(built, kind, sample_for(built.model))
    written = {path.name: path.read_bytes() for path in folders["output_dir"].iterdir()}
    assert written == {"out_0.bin": expected["out.0"].tobytes(), "out_0_2.bin": expected["out_0"].tobytes()}
    assert not heard.warnings


@pytest.mark.parametrize("kind", KINDS)
def test_tensor_names_never_become_paths(built, folders, kind):
    run_files(model=getattr(built, kind), per_layer=True, **folders)
    layers = folders["output_dir"] / "layers"
    index = json.loads((layers / "index.json").read_text())
    names = ["/a/b:0", "a.b", "a_b", "../0"]
    assert [index[name]["file"] for name in names] == ["_a_b_0.bin", "a_b.bin", "a_b_2.bin", "___0.bin"]
    expected = ReferenceSession(built.model, names).run(sample_for(built.model))
    for name in names:
        found = floats(layers / index[name]["file"]).reshape(index[name]["shape"])
        np.testing.assert_allclose(found, expected[name], atol=0.1)


@pytest.mark.parametrize("encoding", ["utf-16", "gbk"])
def test_a_list_must_be_utf8(built, tmp_path, encoding):
    (tmp_path / "list.txt").write_bytes("样本\n".encode(encoding))
    with pytest.raises(UserError, match=r"list\.txt.*as UTF-8"):
        run_files(
            model=built.program_path, random_input=True, output_dir=tmp_path, list_file=tmp_path / "list.txt"
        )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_list_names_subfolders_of_both_folders(built, tmp_path, encoding):
    samples = {"0": sample_for(built.model), "样本/1": sample_for(built.model, 1)}
    for name, sample in samples.items():
        write_inputs(tmp_path / "in" / name, sample)
    (tmp_path / "list.txt").write_bytes("0 \r\n\r\n样本\\1\r\n".encode(encoding))
    run_files(
        model=built.program_path,
        input_dir=tmp_path / "in",
        output_dir=tmp_path / "out",
        list_file=tmp_path / "list.txt",
    )
    for name, sample in samples.items():
        assert (tmp_path / "out" / name / "out_0.bin").read_bytes() == run(built.program, sample)[
            "out.0"
        ].tobytes()


@pytest.mark.parametrize(
    "entry", ["../beside", "a/../../beside", "..\\beside", "{root}/beside", "C:\\x", "link", "a\0"]
)
def test_list_entries_cannot_leave_the_folders(built, tmp_path, entry):
    for name in ("out", "beside"):
        (tmp_path / name).mkdir()
    (tmp_path / "out/link").symlink_to(tmp_path / "beside")
    (tmp_path / "list.txt").write_text(f"fine\n{entry.format(root=tmp_path)}\n")
    with pytest.raises(UserError, match="line 2"):
        run_files(
            model=built.program_path,
            random_input=True,
            output_dir=tmp_path / "out",
            list_file=tmp_path / "list.txt",
        )
    assert not list(tmp_path.rglob("*.bin"))


def test_a_wrong_size_is_named_before_anything_is_written(built, tmp_path):
    for name in "01":
        write_inputs(tmp_path / name, sample_for(built.model))
    (tmp_path / "1/gain.bin").write_bytes(b"123")
    (tmp_path / "list.txt").write_text("0\n1")
    with pytest.raises(UserError, match=r"1/gain\.bin has 3 bytes.*takes 12: float32 \[1, 3, 1, 1\]"):
        run_files(
            model=built.program_path,
            input_dir=tmp_path,
            output_dir=tmp_path / "out",
            list_file=tmp_path / "list.txt",
        )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", KINDS)
def test_batch_size_is_the_number_of_samples_in_each_file(built, tmp_path, kind):
    samples = [sample_for(built.model, seed) for seed in range(3)]
    input_dir = write_inputs(tmp_path / "in", *samples)
    run_files(model=getattr(built, kind), input_dir=input_dir, output_dir=tmp_path, batch_size=3)
    expected = [expected_of(built, kind, sample)["out.0"] for sample in samples]
    np.testing.assert_array_equal(floats(tmp_path / "out_0.bin"), np.ravel(expected))


def test_random_inputs_are_seeded_and_kept(built, tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        run_files(model=built.program_path, random_input=True, seed=seed, output_dir=tmp_path / name)
    run_files(model=built.program_path, input_dir=tmp_path / "a/inputs", output_dir=tmp_path / "replay")
    a, b, c, replay = ((tmp_path / name / "out_0_2.bin").read_bytes() for name in ("a", "b", "c", "replay"))
    assert a == b == replay != c


def test_npu_backend_runs_a_qdq_model_in_integers(built, folders):
    compiled = []

    def compiling(*arguments):
        compiled.append(compile_qdq(*arguments))
        return compiled[0]

    run_files(model=built.qdq_path, mode="NPUBackend", compile_qdq=compiling, **folders)
    assert "requantize" in {each.kind for each in compiled[0].groups[0].variants[0].schedule.work}
    expected = run(built.program, sample_for(built.model))["out_0"]
    assert (folders["output_dir"] / "out_0_2.bin").read_bytes() == expected.tobytes()


def test_open_shapes_come_from_the_config(tmp_path):
    model = tmp_path / "open.onnx"
    onnx.save(proto_of("g (float[N,T] x) => (float[N,T] y) { y = Neg(x) }"), model)
    with pytest.raises(UserError, match=r"input_shapes=x:1x\d+.*--config"):
        run_files(model=model, random_input=True, output_dir=tmp_path)
    config = BuildConfig(input_shapes="x:2x5")
    run_files(model=model, random_input=True, output_dir=tmp_path, config=config, batch_size=4)
    assert floats(tmp_path / "y.bin").size == 20
    np.testing.assert_array_equal(floats(tmp_path / "y.bin"), -floats(tmp_path / "inputs/x.bin"))
    with pytest.raises(UserError, match="not a multiple of the model's own batch size, 2"):
        run_files(model=model, random_input=True, output_dir=tmp_path, config=config, batch_size=3)


@pytest.mark.parametrize(
    ("kind", "arguments", "warning"),
    [
        ("float_path", {"mode": "NPUBackend"}, "is a float model"),
        ("float_path", {"config": BuildConfig(input_processors=[InputProcessor("gain")])}, "processors"),
        ("program_path", {"config": BuildConfig()}, "--config is not used"),
        ("qdq_path", {"target_hardware": "AX650"}, "--target_hardware"),
        ("program_path", {"seed": 3}, "--seed"),
        ("program_path", {"random_input": True}, "--input_dir"),
    ],
)
def test_an_argument_without_effect_says_why(built, folders, heard, kind, arguments, warning):
    run_files(model=getattr(built, kind), **folders, **arguments)
    (only,) = heard.warnings
    assert warning in only


def test_nan_in_an_input_warns(built, folders, heard):
    np.float32([np.nan] * 3).tofile(folders["input_dir"] / "gain.bin")
    run_files(model=built.program_path, **folders)
    assert "gain.bin holds NaN" in heard.warnings[0]


@pytest.mark.parametrize(
    ("argument", "value", "message"),
    [
        ("group_index", 1, "groups of shapes"),
        ("input_dir", None, "--input_dir or --random_input"),
        ("input_dir", "absent", r"'in/image:0'.*absent/in_image_0\.bin: No such file"),
        ("model", "absent.onnx", "absent.onnx does not exist"),
        ("model", "empty.qfx", "not a qforge program"),
        ("list_file", "absent.txt", "Cannot read the list"),
        ("list_file", "empty.qfx", "is empty"),
        ("output_dir", "empty.qfx", "Cannot use .*empty.qfx"),
    ],
)
def test_bad_arguments_are_named(built, folders, tmp_path, argument, value, message):
    (tmp_path / "empty.qfx").touch()
    arguments = {
        "model": built.program_path,
        **folders,
        argument: tmp_path / value if isinstance(value, str) else value,
    }
    with pytest.raises(UserError, match=message):
        run_files(**arguments)


def test_an_output_never_overwrites_an_input(tmp_path):
    onnx.save(proto_of('g (float[1] "a.b") => (float[1] a_b) { a_b = Neg("a.b") }'), tmp_path / "m.onnx")
    np.float32([1]).tofile(tmp_path / "a_b.bin")
    with pytest.raises(UserError, match="would overwrite the input"):
        run_files(model=tmp_path / "m.onnx", input_dir=tmp_path, output_dir=tmp_path)
