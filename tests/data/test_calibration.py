from collections import OrderedDict

import numpy as np
import pytest

from qforge.config.schema import BuildConfig, DataFormat, InputQuantConfig
from qforge.core.errors import UserError
from qforge.data import arrays, open_calibration, open_sample_dir
from tests.data.datasets import calibration, firsts, flat, npy, npz, pack, spec

NUMPY = {"format": DataFormat.Numpy}
A, B = spec(1, name="a"), spec(1, name="b")


def numbered(pattern, numbers, offset=0):
    return {pattern.format(number): npy([number + offset], "f4") for number in numbers}


def per_input(*entries):
    config = BuildConfig()
    config.quant.input_configs = [InputQuantConfig(*entry) for entry in entries]
    return open_calibration(config, [A, B])


@pytest.mark.parametrize(("size", "count"), [(None, 32), (3, 3), (-1, 40), (99, 40)])
def test_size_takes_the_same_files_again_and_again(tmp_path, size, count):
    path = pack(tmp_path / "d.tar.gz", numbered("{:02}.NPY", range(39, -1, -1)))
    samples = calibration(path, spec(1), size=size, **NUMPY)
    assert len(samples) == count
    assert firsts(samples) == sorted(set(firsts(calibration(path, spec(1), size=size, **NUMPY))))


@pytest.mark.parametrize("dtype", ["<f4", ">f4", "f8", "f2", "u1"])
@pytest.mark.parametrize("order", "CF")
def test_arrays_however_they_were_saved(tmp_path, dtype, order):
    values = np.arange(6).reshape(1, 2, 3).astype(dtype, order=order)
    files = {
        "0.npy": npy(values),
        "1.npy": npy(values[0]),
        "2.npz": npz(arr_0=values),
        "3.npy": npy({"x": values}),
    }
    samples = list(calibration(pack(tmp_path / "d.tar", files), spec(1, 2, 3), **NUMPY))
    assert len(samples) == 4
    for sample in samples:
        np.testing.assert_array_equal(sample["x"], values.astype("f4"), strict=True)
        assert sample["x"].flags.writeable and sample["x"].flags.c_contiguous


def test_the_format_chooses_among_the_members(tmp_path, heard):
    files = {"0.png": flat(1, "L"), "0.npy": npy([[[2]]], "i4"), "0.bin": np.int64(3).tobytes()}
    path, target = pack(tmp_path / "d", files), spec(1, 1, 1, 1, dtype="int64")
    assert [firsts(calibration(path, target, format=kind)) for kind in DataFormat] == [[1], [2], [3], [2]]
    assert not heard.warnings


def test_arrays_are_found_without_a_format_and_are_not_normalised(tmp_path, heard):
    path = pack(tmp_path / "d", numbered("{}.npy", [7]))
    assert firsts(calibration(path, spec(1), mean=[0], std=[1], **NUMPY)) == [7]
    assert not heard.warnings
    assert firsts(calibration(path, spec(1), mean=[5], format=DataFormat.Binary)) == [7]
    assert "reading it as Numpy" in heard.warnings[0] and "not applied" in heard.warnings[1]


@pytest.mark.parametrize(
    "data",
    [
        npz(a=[2**40], b_0=True),
        npy({"a": np.array([2**40]), "b:0": np.bool_(True)}),
        npy(OrderedDict({"b:0": True, "a": np.array([2**40])})),
    ],
    ids=["npz", "dict", "ordered-dict"],
)
def test_one_member_feeds_several_integer_inputs(tmp_path, data):
    path = pack(tmp_path / "d", {"0.npz" if data.startswith(b"PK") else "0.npy": data})
    inputs = spec(1, name="a", dtype="int64"), spec(name="b:0", dtype="bool")
    (sample,) = calibration(path, *inputs, format=DataFormat.NumpyObject)
    assert {name: array.tolist() for name, array in sample.items()} == {"a": [2**40], "b:0": True}


def test_a_pickle_runs_nothing(tmp_path):
    class CreatesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    with pytest.raises(UserError, match=r"0\.npy.*open, which is never loaded"):
        calibration(pack(tmp_path / "d", {"0.npy": npy({"x": CreatesAFile()})}), spec(1), **NUMPY)
    assert not (tmp_path / "created").exists()


BAD_MEMBERS = [
    ("npy", npy([[0, np.nan]]), r"NaN at \[0, 1\]"),
    ("bin", np.float32([np.nan, 0]).tobytes(), r"NaN at \[0, 0\]"),
    ("npy", npy([[0, 1e300]]), "cannot hold"),
    ("npy", npy(np.zeros((9, 2, 2))), "Save it in that shape"),
    ("npy", npy([["a", "b"]]), "not real numbers"),
    ("npy", npy([[0.0, 0.0]])[:-1], "cut short"),
    ("npy", b"1,2", "not a .npy"),
    ("npy", npy({"y": np.zeros(2), "z": np.zeros(2)}), "no array for the input 'x'"),
    ("npy", npy({"x": "text"}), "'x' is a str"),
    ("npy", npy({"x": np.array([None])}), "holds object"),
    ("npy", npy([None, None]), "another kind of object"),
    ("npz", npz(x=np.zeros(2))[:-30], "not a whole .npz"),
    ("bin", bytes(4), "has 4 bytes.*takes 8"),
]


@pytest.mark.parametrize(("ending", "data", "cause"), BAD_MEMBERS, ids=[case[2] for case in BAD_MEMBERS])
def test_a_bad_member_is_named_on_opening(tmp_path, ending, data, cause):
    with pytest.raises(UserError, match=rf"bad\.{ending} in .*d\.tar: .*{cause}"):
        calibration(pack(tmp_path / "d.tar", {f"bad.{ending}": data}), spec(1, 2), **NUMPY)


def test_an_additive_mask_keeps_its_infinity(tmp_path):
    (sample,) = calibration(pack(tmp_path / "d", {"0.npy": npy([0, -np.inf])}), spec(2))
    assert sample["x"].tolist() == [0, -np.inf]


@pytest.mark.parametrize("value", [0.5, 2**31, np.inf])
def test_an_integer_input_takes_only_what_it_can_hold(tmp_path, value):
    with pytest.raises(UserError, match="int32, which cannot hold"):
        calibration(pack(tmp_path / "d", {"0.npy": npy([value])}), spec(1, dtype="int32"), **NUMPY)


def test_dynamic_shapes_in_the_data_ask_for_a_shape(tmp_path):
    path = pack(tmp_path / "d", {"5.npy": npy(np.zeros((1, 5, 8))), "9.npy": npy(np.zeros((1, 9, 8)))})
    with pytest.raises(UserError, match=r"9\.npy.*\[1, 9, 8\].*takes \[1, 5, 8\].*input_shapes"):
        calibration(path, spec(1, 5, 8), **NUMPY)


def test_an_npz_that_unpacks_too_far_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "MAX_MEMBER_BYTES", 1 << 20)
    with pytest.raises(UserError, match="limit of 1 MiB"):
        calibration(pack(tmp_path / "d", {"0.npz": npz(x=np.zeros(1 << 18))}), spec(1), **NUMPY)


@pytest.mark.parametrize(
    ("name", "whole"),
    [("0.npy", npy([1.0])), ("0.npy", npy({"x": np.ones(1)})), ("0.npz", npz(x=np.ones(1)))],
    ids=["array", "dict", "npz"],
)
@pytest.mark.filterwarnings("ignore")
def test_a_changed_byte_gives_a_sample_or_a_user_error(name, whole):
    rng = np.random.default_rng(0)
    refused = 0
    for position in range(len(whole)):
        data = bytearray(whole)
        data[position] = rng.integers(256)
        try:
            assert arrays.ArrayDecoder([spec(1)]).decode(name, bytes(data))["x"].dtype == np.float32
        except UserError:
            refused += 1
    assert refused > len(whole) / 3


def test_inputs_are_paired_by_name_not_by_place(tmp_path, heard):
    first = pack(tmp_path / "a.tar", numbered("left/{}.npy", [0, 1, 2, 3]))
    second = pack(tmp_path / "b.zip", {f"right/{n}.bin": np.float32(n + 10).tobytes() for n in (3, 1, 2)})
    samples = per_input(("a", first, DataFormat.Numpy, 2), ("DEFAULT", second, DataFormat.Binary, -1))
    assert (firsts(samples, "a"), firsts(samples, "b")) == ([1, 3], [11, 13])
    assert "smallest, 2" in heard.warnings[0] and "'0', for one, is not" in heard.warnings[1]


def test_inputs_that_share_no_name_are_paired_in_order_if_they_can_be(tmp_path, heard):
    first = pack(tmp_path / "a", numbered("mel_{}.npy", [0, 1]))
    second = pack(tmp_path / "b", numbered("text_{}.npy", [0, 1], 10))
    assert firsts(per_input(("a", first, DataFormat.Numpy), ("b", second, DataFormat.Numpy)), "b") == [10, 11]
    assert "paired in name order" in heard.warnings[0]
    with pytest.raises(UserError, match="Cannot pair"):
        per_input(("a", first), ("b", pack(tmp_path / "c", numbered("text_{}.npy", [0]))))


def test_default_feeds_every_input_unless_each_has_a_folder(tmp_path):
    shared = calibration(pack(tmp_path / "d", numbered("{}.npy", [4])), A, B, **NUMPY)
    assert (firsts(shared, "a"), firsts(shared, "b")) == ([4], [4])
    files = numbered("set/a/{}.npy", [0, 1]) | numbered("set/b/{}.npy", [0, 1], 10)
    apart = calibration(pack(tmp_path / "e", files), A, B, **NUMPY)
    assert (firsts(apart, "a"), firsts(apart, "b")) == ([0, 1], [10, 11])


def test_rows_are_stacked_for_a_batched_model_but_not_mixed_with_batches(tmp_path):
    rows = {"0.npy": npy([[1, 2]]), "1.npy": npy([3, 4])}
    (sample,) = calibration(pack(tmp_path / "d", rows), spec(2, 2), **NUMPY)
    assert sample["x"].tolist() == [[1, 2], [3, 4]]
    with pytest.raises(UserError, match=r"2\.npy.*whole sample"):
        calibration(pack(tmp_path / "e", rows | {"2.npy": npy(np.eye(2))}), spec(2, 2), **NUMPY)


def test_every_input_needs_data_and_every_entry_an_input(tmp_path):
    path = pack(tmp_path / "d", numbered("{}.npy", [0]))
    with pytest.raises(UserError, match="'b' has no calibration data"):
        per_input(("a", path))
    with pytest.raises(UserError, match=r"input_configs\[1\].*no input 'B'. Did you mean 'b'"):
        per_input(("DEFAULT", path), ("B", path))


def test_a_streaming_model_gets_sequences_without_its_state(tmp_path):
    files = numbered("{}.npy", [0, 1]) | {"2.npy": npy([[2], [3], [4]]), "3.npy": npy([[5]])}
    path, inputs = pack(tmp_path / "d", files), (spec(1), spec(1, 8, name="h"))
    samples = calibration(path, *inputs, state_pairs={"h_out": "h"}, **NUMPY)
    assert [firsts(steps) for steps in samples.sequences()] == [[0, 1], [2, 3, 4], [5]]
    assert len(samples) == 6
    assert [{name: array.shape for name, array in step.items()} for step in samples] == [{"x": (1,)}] * 6
    with pytest.raises(UserError, match="state_pairs: the model has no input 'hh'"):
        calibration(path, *inputs, state_pairs={"h_out": "hh"}, **NUMPY)


def test_the_sequences_of_two_inputs_must_be_equally_long(tmp_path):
    path = pack(tmp_path / "d", {"0.npz": npz(a=np.zeros((3, 1)), b=np.zeros((2, 1)))})
    with pytest.raises(UserError, match=r"a sequence of 2, but .* a sequence of 3"):
        calibration(path, A, B, spec(1, name="h"), state_pairs={"h_out": "h"}, **NUMPY)


def test_a_sample_folder_has_a_file_for_each_input(tmp_path):
    path = pack(tmp_path / "d", {"_in_0.bin": np.int32([1, 2]).tobytes(), "b.npy": npy([3.0])})
    sample = open_sample_dir(path, [spec(1, 2, name="/in:0", dtype="int32"), B])
    assert {name: array.tolist() for name, array in sample.items()} == {"/in:0": [[1, 2]], "b": [3]}
    with pytest.raises(UserError, match=r"no a\.bin or a\.npy"):
        open_sample_dir(path, [A])
