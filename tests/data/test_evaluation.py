import pytest

from qforge.config.schema import BuildConfig, EvalConfig
from qforge.core.errors import UserError
from qforge.data import open_evaluation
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
        ("a 1.png 7\r猫.PNG\u30000", "utf-8"),
        ("文件,标签\na 1.png，7\n猫.PNG，0\n", "utf-8"),
        ("7 a 1.png\n0 val/猫.PNG\n", "utf-8"),
        ("7,a 1\n0,猫\n", "utf-8"),
        ("a 1.png 7 great white shark\n猫.PNG 0 tench\n", "utf-8"),
        ("a 1.png,Boeing 737,7,0.98\n猫.PNG,cat,0,0.5\n", "utf-8"),
        (",file,label\n0,a 1.png,7\n1,猫.PNG,0\n", "utf-8"),
        ("1 a 1.png 7\n2 猫.PNG 0\n", "utf-8"),
        ("image,width,class_id,fold\na 1.png,640,7,1\n猫.PNG,480,0,2\n", "utf-8"),
        ("n01 a 1.png 7\nn02 猫.PNG 0\n", "utf-8"),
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
        ("a 1.png 7\n猫.PNG cat\n", "line 2: expected a file's name and its class number"),
        ("猫.PNG -1\na 1.png 7", "line 1: expected"),
        ("猫.PNG 1.5\na 1.png 7", "line 1: expected"),
        ("猫.PNG 1,000\n", "line 1: .* several numbers"),
        ("猫.PNG 3 4\na 1.png 7 9", "line 1: .* several numbers"),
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
    assert evaluation(pack(tmp_path / "e", in_folders("2/0.png", "10/0.png"))).labels == [2, 10]


def test_an_image_outside_the_class_folders_is_pointed_out(tmp_path, heard):
    assert evaluation(pack(tmp_path / "d", in_folders("cat/0.png", "dog/0.png", "x.png"))).labels is None
    assert "x.png" in heard.warnings[0]


def test_size_is_spread_over_the_class_folders(tmp_path):
    names = [f"{label}/{index}.png" for label in range(4) for index in range(1 if label == 1 else 5)]
    path = pack(tmp_path / "d.tar", in_folders(*names))
    assert evaluation(path, size=2).labels == [0, 3]
    assert evaluation(path, size=7).labels == [0, 0, 1, 2, 2, 3, 3]
    assert evaluation(path, size=99).names == names


def test_size_is_spread_over_a_flat_dataset(tmp_path):
    files = {f"{number}.png": flat(number // 5, "L") for number in range(20)}
    files["labels.txt"] = "".join(f"{number}.png {number // 5}\n" for number in range(20)).encode()
    path = pack(tmp_path / "d", files)
    samples = evaluation(path, size=4)
    assert firsts(samples) == samples.labels == [0, 1, 2, 3]
    assert evaluation(path, size=4, spread=False).labels == [0, 0, 0, 0]


@pytest.mark.parametrize("encoding", ["utf-16", "gbk"])
def test_a_label_file_that_is_not_utf_8_is_named(tmp_path, encoding):
    with pytest.raises(UserError, match=r"labels\.txt.*line 1.*Save the file as UTF-8"):
        evaluation(pack(tmp_path / "d", IMAGES | {"labels.txt": "文件 0".encode(encoding)}))


@pytest.mark.parametrize(
    "text",
    [
        "a 1.png a red bus\n猫.PNG a cat\n",
        "a 1.png 0.25\n猫.PNG -1.5\n",
        "a 1.png 10 20 30 40 2\n猫.PNG 1 2 3 4 0\n",
        "0,a 1.png,bus\n1,猫.PNG,cat\n",
        "other.png 1\n",
    ],
)
def test_labels_of_another_task_are_not_fatal(tmp_path, heard, text):
    assert evaluation(pack(tmp_path / "d", IMAGES | {"labels.txt": text.encode()})).labels is None
    assert "is not used" in heard.warnings[0]


def test_bad_labels_do_not_stop_a_task_that_needs_none(tmp_path, heard):
    path = pack(tmp_path / "d", IMAGES | {"labels.txt": b"a 1.png 7"})
    samples = open_evaluation(BuildConfig(eval=EvalConfig(path, task="embedding")), [spec(1, 3, 2, 2)])
    assert (len(samples), samples.labels) == (2, None)
    assert "no row for" in heard.warnings[0]


def test_val_txt_chooses_and_labels_the_files(tmp_path):
    files = {f"val/{number}.png": flat(number, "L") for number in range(4)}
    path = pack(tmp_path / "d", files | {"val.txt": b"3.png 9\n1.png 8\n", "train.txt": b"0.png 1"})
    for location in (path, f"{path}/val.txt"):
        samples = evaluation(location)
        assert (firsts(samples), samples.labels) == ([1, 3], [8, 9])
    (tmp_path / "d/val.txt").write_text("9 val/3.png\n8 val/7.png\n")
    with pytest.raises(UserError, match=r"val\.txt, line 2: there is no file"):
        evaluation(f"{path}/val.txt")


def test_labels_that_are_names_follow_the_models_order(tmp_path):
    def labels(name, files):
        settings = EvalConfig(pack(tmp_path / name, files), class_names=["sea lion", "dog", "cat"])
        return open_evaluation(BuildConfig(eval=settings), [spec(1, 3, 2, 2)]).labels

    assert labels("d", in_folders("Cat/0.png", "sea_lion/0.png")) == [2, 0]
    assert labels("e", IMAGES | {"labels.csv": "a 1.png,sea lion\n猫.PNG,cat".encode()}) == [0, 2]


@pytest.mark.parametrize(
    ("names", "used", "labels"),
    [
        (["train/0.png", "val/1.png"], ["val/1.png"], None),
        (
            ["train/a/0.png", "train/b/1.png", "val/a/2.png", "val/b/3.png"],
            ["val/a/2.png", "val/b/3.png"],
            [0, 1],
        ),
        (["images/train2017/0.png", "images/val2017/1.png"], ["images/val2017/1.png"], None),
        (["bus/0.png", "train/1.png"], None, [0, 1]),
        (["mask/1.jpg", "no_mask/1.jpg", "other/1.jpg"], None, [0, 1, 2]),
        (["batch_1/0.png", "batch_2/1.png"], None, None),
        (["2024-01-30/0.png", "2024-02-01/1.png"], None, None),
        (["images/0.png", "images2/1.png"], None, None),
        (["images/0.png", "masks/0.png"], ["images/0.png"], None),
    ],
)
def test_only_folders_that_are_classes_give_labels(tmp_path, names, used, labels):
    samples = evaluation(pack(tmp_path / "d", in_folders(*names)))
    assert (samples.names, samples.labels) == (used or names, labels)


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
    for folder, files in (("images", {"0.png": flat(0)}), ("arrays", {"0.npy": npy([1])})):
        with pytest.raises(UserError, match=r"2 inputs.*\.npz"):
            evaluation(pack(tmp_path / folder, files), *inputs)
