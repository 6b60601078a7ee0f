"""Datasets as people lay them out give the right samples, or a refusal."""

import numpy as np
import pytest

from qforge.config.schema import ColorSpace, DataFormat
from qforge.core.errors import UserError
from qforge.data.constant import refuse_constant
from tests.data.datasets import calibration, encoded, evaluation, firsts, flat, noise, npy, npz, pack, spec

PIXEL = spec(1, 1, 1, 1)
A, B = spec(1, name="a"), spec(1, name="b")


def arrays(count, pattern="{}.npy"):
    return {pattern.format(number): npy([[[number]]], "f4") for number in range(count)}


def pictures(count, pattern="{}.png", start=100):
    return {pattern.format(number): flat(start + number, "L") for number in range(count)}


def test_stray_files_of_another_format_are_left_out(tmp_path):
    assert firsts(calibration(pack(tmp_path / "d", arrays(5) | {"preview.png": flat(9)}), PIXEL)) == [
        *range(5)
    ]
    photos = pack(tmp_path / "e", pictures(4) | {"mean.npy": npy([1]), "index.bin": b""})
    assert firsts(calibration(photos, PIXEL)) == firsts(evaluation(photos, PIXEL)) == [100, 101, 102, 103]
    no_images = pack(tmp_path / "f", pictures(3) | {"0.npy": npy([7])})
    assert firsts(calibration(no_images, spec(1))) == [7]


def test_two_formats_of_similar_number_need_a_choice(tmp_path):
    path = pack(tmp_path / "d", arrays(2) | {"preview.png": flat(9, "L")})
    with pytest.raises(UserError, match=r"preview\.png.*calibration\.format"):
        calibration(path, PIXEL)
    assert firsts(calibration(path, PIXEL, format=DataFormat.Image)) == [9]


@pytest.mark.parametrize(
    ("photos", "others"),
    [
        ("images/{}.png", "annotations/{}.png"),
        ("val2017/{}.png", "annotations/x{}.png"),
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png"),
        ("rgb/a{}.png", "depth/b{}.png"),
        ("leftImg8bit/ulm/u_{}_leftImg8bit.png", "gtFine/ulm/u_{}_gtFine_color.png"),
        ("set/{}.jpg", "set_mask/{}_mask.png"),
        ("img/{}.png", "alphas/{}.png"),
        ("{}.png", "masks/{}.png"),
        ("{}.png", "{}_mask.png"),
        ("img_{}.png", "depth_{}.png"),
        ("{}.jpg", "{}.png"),
        ("s{}/image.png", "s{}/label.png"),
        ("images/{}.png", "depth/{}.npy"),
    ],
)
def test_what_is_kept_beside_the_photos_is_left_out(tmp_path, photos, others):
    path = pack(tmp_path / "d.tar", pictures(3, photos) | pictures(3, others, start=0))
    assert firsts(calibration(path, PIXEL)) == firsts(evaluation(path, PIXEL)) == [100, 101, 102]


@pytest.mark.parametrize(
    "patterns",
    [
        ["masks/{}.png"],
        ["photo/{}.png", "sketch/{}.png"],
        ["mask/a{}.png", "face/b{}.png"],
        ["with_mask/{}.png", "without_mask/{}.png"],
        ["ski mask/{}.jpg", "cat/{}.jpg"],
        ["cat_{}.png", "gas_mask_{}.png"],
        ["images/a{}.png", "night/b{}.png"],
    ],
)
def test_photos_are_not_taken_for_masks(tmp_path, patterns):
    files = {name: data for pattern in patterns for name, data in pictures(3, pattern).items()}
    assert len(calibration(pack(tmp_path / "d.tar", files), PIXEL)) == len(files)


def test_calibration_keeps_off_the_validation_split(tmp_path):
    path = pack(tmp_path / "d", pictures(2, "train/{}.png") | pictures(2, "val/{}.png", start=0))
    assert firsts(calibration(path, PIXEL)) == [100, 101]


@pytest.mark.parametrize("pattern", ["s{n}/{name}.npy", "{name}/{n}.npy", "{n}_{name}.npy", "{name}-{n}.npy"])
@pytest.mark.parametrize("names", [("a", "b"), ("mask", "mask_2"), ("input:0", "Depth")])
def test_files_go_to_the_input_that_they_are_named_after(tmp_path, pattern, names):
    files = {
        pattern.format(n=n, name=name.replace(":", "_").lower()): npy([n + offset], "f4")
        for n in (11, 12, 100)
        for name, offset in zip(names, (0, 1000), strict=True)
    }
    path, inputs = pack(tmp_path / "d", files), [spec(1, name=name) for name in names]
    for samples in (calibration(path, *inputs), evaluation(path, *inputs)):
        assert [firsts(samples, name) for name in names] == [[11, 12, 100], [1011, 1012, 1100]]
        assert samples.labels is None


def test_a_dump_of_tensors_gives_a_lone_input_its_own(tmp_path):
    files = {f"{n}/{name}.npy": npy([n + (name != "x") * 10]) for n in range(2) for name in ("h", "x", "y")}
    assert firsts(calibration(pack(tmp_path / "d", files), spec(1))) == [0, 1]


@pytest.mark.parametrize(
    ("names", "dtype", "message"),
    [
        (["s0/left.npy", "s0/right.npy", "s1/left.npy", "s1/right.npy"], "float32", "would feed 2 inputs"),
        (["left/0.npy", "right/0.npy"], "float32", "would feed 2 inputs"),
        (["0.npy", "1.npy"], "int64", "would feed 2 inputs"),
        (["s0/a.npy", "s0/c.npy"], "float32", "none for the input 'b'"),
        (["s0/a.npy", "s1/a.npy"], "float32", "none for the input 'b'"),
    ],
)
def test_inputs_never_share_a_file_that_is_meant_for_one(tmp_path, names, dtype, message):
    with pytest.raises(UserError, match=message):
        calibration(pack(tmp_path / "d", dict.fromkeys(names, npy([1]))), A, spec(1, name="b", dtype=dtype))


def test_frames_come_in_numeric_order_and_in_one_stretch(tmp_path):
    path, state = pack(tmp_path / "d.zip", arrays(30, "frame_{}.npy")), spec(1, name="h")
    [steps] = calibration(path, PIXEL, state, state_pairs={"out": "h"}, size=12).sequences()
    assert firsts(steps) == list(range(12))


STACK = np.arange(10 * 12, dtype="f4").reshape(10, 3, 2, 2)


@pytest.mark.parametrize(
    ("files", "inside"),
    [
        ({"all.npy": npy(STACK)}, ""),
        ({"all.npy": npy(STACK)}, "/all.npy"),
        ({"all.npy": npy(STACK[:, None])}, ""),
        ({"all.npz": npz(images=STACK, labels=np.arange(10))}, "/all.npz"),
        ({"2.npy": npy(STACK[:6]), "10.npy": npy(STACK[6:9]), "11.npy": npy(STACK[9])}, ""),
    ],
)
def test_a_stack_is_a_sample_a_row(tmp_path, files, inside):
    path = pack(tmp_path / "d", files) + inside
    samples = calibration(path, spec(1, 3, 2, 2))
    np.testing.assert_array_equal(np.concatenate([sample["x"] for sample in samples]), STACK)
    assert firsts(calibration(path, spec(1, 3, 2, 2), size=2)) == [0, 8 * 12]


def test_stacks_fill_batches_and_several_inputs_and_have_labels(tmp_path):
    path = pack(tmp_path / "d", {"all.npy": npy(STACK), "labels.npy": npy(np.arange(10)[::-1])})
    np.testing.assert_array_equal([s["x"] for s in calibration(path, spec(5, 3, 2, 2))], np.split(STACK, 2))
    assert evaluation(path, size=2).labels == [9, 1]
    both = pack(tmp_path / "e", {"0.npz": npz(a=[[1], [2]], b=[[3], [4]])})
    for samples in (calibration(both, A, B), calibration(f"{both}/0.npz", A, B)):
        assert (firsts(samples, "a"), firsts(samples, "b")) == ([1, 2], [3, 4])


def test_one_line_says_what_was_taken_and_how(tmp_path, heard):
    path = pack(tmp_path / "d", pictures(5))
    calibration(path, spec(1, 3, 2, 2), size=2, mean=[1, 2, 3.5], std=[255], color=ColorSpace.BGR)
    assert heard.notes == [
        f"Calibration data: 2 of 5 images in {path}, "
        "as BGR with mean [1,2,3.5], std [255,255,255] and fit=stretch."
    ]


@pytest.mark.parametrize(
    ("files", "inputs"),
    [
        ({"0.png": flat(0)}, [spec(1, 3, 4, 4)]),
        ({f"{n}.png": encoded(np.zeros((2, n), np.uint8)) for n in (1, 4)}, [spec(1, 3, 4, 4)]),
        ({f"{n}.png": encoded(noise(4, 4)) for n in range(4)}, [spec(1, 3, 4, 4)]),
        ({"0.npy": npy(np.zeros(4))}, [spec(4)]),
        ({f"{n}.npz": npz(a=np.zeros(4), b=np.ones(4)) for n in (0, 1)}, [spec(4, name=n) for n in "ab"]),
    ],
    ids=["black", "letterboxed", "copies", "zeros", "two-inputs"],
)
def test_constant_data_is_refused(tmp_path, files, inputs):
    with pytest.raises(UserError, match="is constant"):
        refuse_constant(calibration(pack(tmp_path / "d", files), *inputs, fit="letterbox"))


def test_a_constant_side_input_is_no_constant_data(tmp_path):
    files = {f"{n}.npz": npz(ids=[n, 9], mask=[1, 1], types=[0, 0]) for n in range(5)}
    samples = calibration(pack(tmp_path / "d", files), *(spec(2, name=n) for n in ("ids", "mask", "types")))
    refuse_constant(samples)
    refuse_constant(samples.subset([0]))
    assert firsts(samples, "mask") == [1] * 5
