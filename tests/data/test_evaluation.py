import pytest

from qforge.core.errors import UserError
from tests.data.datasets import evaluation, firsts, flat, npy, npz, pack, spec

IMAGES = {"val/a 1.png": flat(1, "L"), "val/猫.PNG": flat(2, "L")}


def in_folders(*names):
    return {name: flat(0) for name in names}


def test_no_dataset_and_no_labels(tmp_path):
    assert evaluation("") is None
    assert evaluation(pack(tmp_path / "d", IMAGES)).labels is None


def test_images_are_prepared_as_for_calibration(tmp_path):
    assert firsts(evaluation(pack(tmp_path / "d", IMAGES), mean=[3], std=[2])) == [-1, -0.5]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("val/a 1.png 7\nval/猫.PNG 0\n", "utf-8"),
        ("猫.PNG\t0\r\n\r\na 1.png\t7", "utf-8-sig"),
        ("a 1.png 7\r猫.PNG\u30000", "utf-16"),
        ("文件,标签\na 1.png，7\n猫.PNG，0\n", "gbk"),
        ('Labels\n"name";"label"\n"a 1.png";"7";\n"猫.PNG";"0";\n;;\n', "utf-8"),
        ("# classes\n./val/a 1.png, 7.0  # a seven\nC:\\data\\val\\猫.png , 00\n", "utf-8"),
        ("a 1 7\n猫 0\n猫 0\n", "utf-8"),
    ],
)
def test_labels_as_people_save_them(tmp_path, heard, text, encoding):
    path = pack(tmp_path / "d.zip", IMAGES | {"Labels.txt": text.encode(encoding)})
    assert evaluation(path).labels == [7, 0]
    assert not heard.warnings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a 1.png 7\n", "no row for val/猫.PNG"),
        ("a 1.png 7\n猫.PNG cat\n", "line 2: expected a file's name and then its class number"),
        ("0 猫.PNG\n", "line 1: expected"),
        ("猫.PNG -1\n", "line 1: expected"),
        ("猫.PNG 1.5\n", "line 1: expected"),
        ("猫.PNG 1,000\n", "line 1: expected"),
        ("猫.PNG 0\n猫.PNG 1\n", "line 2: .* has the label 0 on an earlier line"),
    ],
)
def test_bad_labels_are_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        evaluation(pack(tmp_path / "d", IMAGES | {"labels.txt": text.encode()}))


def test_a_row_never_labels_its_namesake_in_another_folder(tmp_path, heard):
    files = in_folders("cat/1.png", "dog/2.png") | {"labels.txt": b"dog/1.png 9\ncat/1.png 5\n2.png 4\n"}
    assert evaluation(pack(tmp_path / "d", files)).labels == [5, 4]
    assert "line 1, 'dog/1.png 9'" in heard.warnings[0]


def test_class_folders_count_in_sorted_order_unless_they_are_numbers(tmp_path):
    named = pack(tmp_path / "d.tar", in_folders("val/dog/0.png", "val/cat/old/0.png", "val/cat/1.png"))
    assert evaluation(named).labels == [0, 0, 1]
    assert evaluation(pack(tmp_path / "e", in_folders("2/0.png", "10/0.png"))).labels == [10, 2]


def test_an_image_outside_the_class_folders_is_pointed_out(tmp_path, heard):
    assert evaluation(pack(tmp_path / "d", in_folders("cat/0.png", "dog/0.png", "x.png"))).labels is None
    assert "x.png" in heard.warnings[0]


def test_size_is_spread_over_the_class_folders(tmp_path):
    names = [f"{label}/{index}.png" for label in range(4) for index in range(1 if label == 1 else 5)]
    path = pack(tmp_path / "d.tar", in_folders(*names))
    assert evaluation(path, size=2).labels == [0, 2]
    assert evaluation(path, size=7).labels == [0, 0, 1, 2, 2, 3, 3]
    assert evaluation(path, size=99).names == names


def test_size_takes_the_first_of_a_flat_dataset(tmp_path):
    samples = evaluation(pack(tmp_path / "d", IMAGES | {"labels.txt": b"a 1.png 7"}), size=1)
    assert (firsts(samples), samples.labels) == ([1], [7])


def test_a_batched_model_never_counts_a_label_twice(tmp_path, heard):
    path = pack(tmp_path / "d", in_folders("0/a.png", "1/a.png", "2/a.png"))
    samples = evaluation(path, spec(2, 3, 2, 2))
    assert (len(samples), len(list(samples)), samples.labels) == (1, 1, [0, 1])
    assert "2 of 3" in heard.warnings[0]
    with pytest.raises(UserError, match="less than a batch of 4"):
        evaluation(path, spec(4, 3, 2, 2))


def test_several_inputs_come_from_npz_files(tmp_path):
    inputs = spec(1, name="a"), spec(1, name="b")
    samples = evaluation(
        pack(tmp_path / "d", {"0.npz": npz(a=[1], b=[2]), "labels.txt": b"0.npz 3"}), *inputs
    )
    assert (firsts(samples, "a"), firsts(samples, "b"), samples.labels) == ([1], [2], [3])
    for folder, files in (("images", IMAGES), ("arrays", {"0.npy": npy([1])})):
        with pytest.raises(UserError, match=r"2 inputs.*\.npz"):
            evaluation(pack(tmp_path / folder, files), *inputs)
