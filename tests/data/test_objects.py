"""Every format of label gives the same objects, worked out by hand for a photo of 40 x 20."""

import json

import numpy as np
import pytest
from PIL import Image

from qforge.config.schema import BuildConfig, EvalConfig
from qforge.core.errors import UserError
from qforge.data import open_evaluation
from tests.data.datasets import calibration, encoded, evaluation, noise, pack, spec

PHOTO = encoded(noise(20, 40))
INPUT = spec(1, 3, 16, 16)
BOXES = [[10, 5, 30, 15], [0, 0, 8, 4]]
YOLO = "1 0.5 0.5 0.5 0.5\n0 0.1 0.1 0.2 0.2\n"
VOC = """<?xml version="1.0" encoding="utf-8"?><annotation><size><width>40</width><height>20</height></size>
<object><name>dog</name><part><name>head</name><bndbox><xmin>1</xmin></bndbox></part>
<bndbox><xmin>10</xmin><ymin>5</ymin><xmax>30.0</xmax><ymax> 15 </ymax></bndbox></object>
<object><name>cat</name><difficult>1</difficult>
<bndbox><xmin>0</xmin><ymin>0</ymin><xmax>8</xmax><ymax>4</ymax></bndbox></object></annotation>"""
YAML = b"path: ../datasets/gone\ntrain: images/train\nval: images/val\nnames:\n  0: cat\n  1: dog\n"


def coco(scale=1, **changes):
    size = {"width": 40 * scale, "height": 20 * scale}
    dog = {"image_id": 9, "category_id": 18, "bbox": [10 * scale, 5 * scale, 20 * scale, 10 * scale]}
    cat = {"image_id": 9, "category_id": 3, "bbox": [0, 0, 8 * scale, 4 * scale], "iscrowd": 1}
    document = {
        "images": [{"id": 9, "file_name": "a.png", **size}, {"id": 4, "file_name": "b.png", **size}],
        "categories": [{"id": 18, "name": "dog"}, {"id": 3, "name": "cat"}],
        "annotations": [dog | changes, cat],
    }
    return json.dumps(document).encode()


def photos(folder):
    return {f"{folder}a.png": PHOTO, f"{folder}b.png": PHOTO}


def with_yolo(text):
    return photos("images/val/") | {"labels/val/a.txt": text.encode()}


def truth_of(tmp_path, files, **settings):
    config = BuildConfig(eval=EvalConfig(pack(tmp_path / "d.tar", files), **settings))
    return open_evaluation(config, [INPUT]).truth


TRAINING = {"images/train/b.png": PHOTO, "labels/train/b.txt": YOLO.encode()}
LAYOUTS = {
    "yolo": (with_yolo(YOLO) | TRAINING | {"data.yaml": YAML}, ["", "/data.yaml"]),
    "yolo-list": (
        with_yolo(YOLO)
        | {"d.yml": b"val: v.txt\nnames: [cat, dog]", "v.txt": b"./images/val/a.png\nimages/val/b.png"},
        ["/d.yml"],
    ),
    "roboflow": (
        photos("valid/images/")
        | {"valid/labels/a.txt": YOLO.encode(), "data.yaml": b"val: ../valid/images\nnames: ['cat', 'dog']"},
        ["", "/data.yaml"],
    ),
    "darknet": (photos("") | {"a.txt": YOLO.encode(), "b.txt": b"", "classes.txt": b"cat\r\ndog\r\n"}, [""]),
    "coco": (
        photos("val2017/")
        | {"annotations/instances_val2017.json": coco(), "annotations/captions.json": b"{}"},
        ["", "/annotations/instances_val2017.json"],
    ),
    "coco-resized": (photos("") | {"c.png": PHOTO, "_annotations.coco.json": coco(3)}, [""]),
    "voc": (
        photos("JPEGImages/")
        | {"JPEGImages/c.png": PHOTO, "Annotations/a.xml": VOC.encode(), "ImageSets/Main/val.txt": b"a\nb\n"},
        [""],
    ),
}


@pytest.mark.parametrize(("files", "entries"), LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_gives_the_same_objects(tmp_path, heard, files, entries):
    folder = pack(tmp_path / "d", files)
    for location in [folder + entry for entry in entries] + [pack(tmp_path / "d.zip", files)] * (
        "" in entries
    ):
        samples = evaluation(location, INPUT)
        marked, background = samples.truth.photos
        np.testing.assert_allclose(marked.boxes, BOXES, atol=1e-9)
        assert (marked.labels.tolist(), list(samples.truth.class_names)) == ([1, 0], ["cat", "dog"])
        assert (background.boxes.shape, samples.labels) == ((0, 4), None)
        assert samples.subset([1]).truth.photos == [background]
    assert not heard.warnings


def test_labels_are_found_from_the_folder_of_images_and_a_yaml_calibrates_on_train(tmp_path):
    folder = pack(tmp_path / "d", LAYOUTS["yolo"][0])
    assert evaluation(f"{folder}/images/val", INPUT).truth.photos[0].labels.tolist() == [1, 0]
    assert calibration(f"{folder}/data.yaml", INPUT).names == ["b.png"]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff1 0.5 0.5 0.5 0.5\r\n\r\n0\t0.1\t0.1\t0.2\t0.2 \r\n",
        "1 0,5 0,5 0,5 0,5\n0;0,1;0,1;0,2;0,2",
        "1,0.5,0.5,0.5,0.5\n0, .1, .1, .2, .2",
        "# class x y w h\n1.0 5e-1 0.5 0.5 0.5 0.93\n0.000000e+00 0.1 0.1 0.2 0.2 0.4",
        "1 0.25 0.25 0.75 0.25 0.5 0.75\n0 0.1 0.1 0.2 0.2",
    ],
)
def test_yolo_rows_as_tools_save_them(tmp_path, text):
    np.testing.assert_allclose(truth_of(tmp_path, with_yolo(text)).photos[0].boxes, BOXES, atol=1e-9)


def test_polygons_keypoints_and_crowds(tmp_path):
    def first(files):
        return truth_of(tmp_path, files).photos[0].objects[0]

    outline = [[10, 5], [30, 5], [20, 15]]
    assert first(with_yolo("1 0.25 0.25 0.75 0.25 0.5 0.75")).polygons[0].tolist() == outline
    assert first(with_yolo("0 .5 .5 .5 .5 .25 .5 2 0 0 0")).keypoints.tolist() == [[10, 10, 2], [0, 0, 0]]
    flat = with_yolo("0 .5 .5 .5 .5 .25 .5") | {"data.yaml": b"names: [a]\nkpt_shape: [1, 2]"}
    assert first(flat).keypoints.tolist() == [[10, 10, 2]]
    files = photos("") | {"c.json": coco(segmentation=[[10, 5, 30, 5, 20, 15]], keypoints=[10, 10, 1])}
    assert (first(files).polygons[0].tolist(), first(files).keypoints.tolist()) == (outline, [[10, 10, 1]])
    assert truth_of(tmp_path, files).category_ids == [3, 18]
    for crowded in (files, LAYOUTS["voc"][0]):
        assert truth_of(tmp_path, crowded).photos[0].crowd.tolist() == [False, True]


@pytest.mark.parametrize("layout", ["yolo", "coco", "voc"])
def test_classes_follow_the_models_names(tmp_path, heard, layout):
    files = LAYOUTS[layout][0]
    assert truth_of(tmp_path, files, class_names=["Dog", "bus", "cat"]).photos[0].labels.tolist() == [0, 2]
    assert truth_of(tmp_path, files, class_names=["kitten", "dog"]).photos[0].labels.tolist() == [1, 0]
    assert not heard.warnings
    assert truth_of(tmp_path, files, class_names=["a", "b", "dog"]).photos[0].labels.tolist() == [2]
    assert "such as 'cat'" in heard.warnings[0]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (with_yolo(YOLO + "1 0.5 0.5"), r"a\.txt in .*line 3: .* is not `class"),
        (with_yolo("1 20 10 20 10"), "line 1: coordinates must be shares"),
        (with_yolo("1 nan .5 .5 .5"), "line 1: coordinates"),
        (with_yolo("1.5 .5 .5 .5 .5"), "line 1: 1.5 is not a class"),
        (with_yolo("2 .5 .5 .5 .5") | {"data.yaml": YAML}, "names 2 classes"),
        (photos("") | {"c.json": coco(category_id=5)}, r"annotations\[0\].*5 is not among"),
        (photos("") | {"c.json": coco(bbox=[1, 2])}, r"annotations\[0\].*bbox"),
        (photos("") | {"c.json": coco()[:-9]}, r"c\.json.*not valid JSON"),
        (photos("") | {"a.xml": VOC.replace("<xmax>8</xmax>", "").encode()}, r"a\.xml.*object 2"),
        (photos("") | {"a.xml": VOC[:-9].encode()}, "not well-formed"),
        (photos("") | {"a.xml": b'<!DOCTYPE a [<!ENTITY b "c">]><annotation/>'}, "entities"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_label_is_named_and_stops_only_a_task_that_needs_it(tmp_path, heard, files, message):
    with pytest.raises(UserError, match=message):
        truth_of(tmp_path, files)
    assert truth_of(tmp_path, files, task="embedding") is None


def test_captions_are_no_boxes(tmp_path, heard):
    assert truth_of(tmp_path, photos("") | {"a.txt": b"a dog on a red sofa"}) is None
    assert "not read as boxes" in heard.warnings[0]


def test_a_yaml_downloads_nothing(tmp_path):
    (tmp_path / "d.yaml").write_text(f"val: images/val\ndownload: |\n  open('{tmp_path}/ran', 'w')\n")
    with pytest.raises(UserError, match=r"val: there is no .*nothing is downloaded"):
        evaluation(str(tmp_path / "d.yaml"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("fit", ["stretch", "letterbox", "center_crop"])
def test_the_geometry_leads_from_the_input_back_to_the_upright_photo(tmp_path, fit, kind):
    upright = np.zeros((80, 160), np.uint8)
    upright[20:50, 60:100] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    path = pack(tmp_path / "d", {"a.tif": encoded(np.rot90(upright), kind, exif=exif)})
    samples = evaluation(path, spec(1, 1, 64, 64), fit=fit)
    rows, columns = np.nonzero(next(iter(samples))["x"][0, 0] > 127)
    [geometry] = samples.geometries()
    box = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    assert geometry.size == (160, 80)
    np.testing.assert_allclose(geometry.to_photo(box), [60, 20, 100, 50], atol=1.3)


def test_a_batched_model_never_counts_a_photo_twice(tmp_path, heard):
    samples = evaluation(
        pack(tmp_path / "d", with_yolo(YOLO) | {"images/val/c.png": PHOTO}), spec(2, 3, 4, 4)
    )
    assert (len(samples), len(samples.truth.photos)) == (1, 2)
