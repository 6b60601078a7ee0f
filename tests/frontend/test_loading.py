from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from qforge.config.schema import BuildConfig
from qforge.core.errors import UserError
from qforge.core.graph import constant_of
from qforge.frontend import canonicalize, original_names, original_op_types, read_model, save_model, storage
from qforge.frontend.reference import ReferenceSession
from qforge.pipeline.loading import load_input
from tests.frontend.models import build, config, equivalent, ops, random_feed, run

DENSE = """g (float[1,256] x) => (float[1,128] y) {
    [product] p = MatMul(x, w)
    [bias] h = Add(p, b)
    [relu] y = Relu(h)
}"""


def dense():
    return build(DENSE, w=(256, 128), b=(128,))


def load(path, **settings):
    return canonicalize(read_model(Path(path)), config(**settings))


def save_external(folder):
    folder.mkdir(exist_ok=True)
    onnx.save(dense(), folder / "m.onnx", save_as_external_data=True, location="m.bin", size_threshold=0)
    return folder / "m.onnx"


def is_mapped(array):
    return isinstance(array, np.memmap) or (isinstance(array, np.ndarray) and is_mapped(array.base))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.onnx", None, "does not exist"),
        ("m.onnx", b"", "is empty"),
        ("m.onnx", dense().SerializeToString()[:5000], "truncated"),
        ("m.onnx", b"hello, world", "not an ONNX model"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("m.pt", b"PK\x03\x04" + bytes(40), "PyTorch"),
        ("m.axmodel", b"\xff" * 40, "compiled by Pulsar2"),
    ],
    ids=["missing", "empty", "truncated", "text", "lfs", "checkpoint", "axmodel"],
)
def test_bad_files_are_named(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        load(tmp_path / name)


def test_a_folder_or_no_input_is_refused(tmp_path):
    with pytest.raises(UserError, match="Cannot read"):
        load(tmp_path)
    with pytest.raises(UserError, match="No model"):
        load_input(BuildConfig(), None)


def test_a_compiled_axera_model_is_recognised_under_any_name(tmp_path):
    proto = dense()
    proto.graph.node[0].op_type = "neu mode"
    onnx.save(proto, tmp_path / "m.onnx")
    with pytest.raises(UserError, match="compiled by Pulsar2"):
        load(tmp_path / "m.onnx")


def test_a_tensor_shorter_than_its_shape_is_named(tmp_path):
    proto = dense()
    proto.graph.initializer[0].raw_data = bytes(8)
    onnx.save(proto, tmp_path / "m.onnx")
    with pytest.raises(UserError, match="'w' is damaged"):
        load(tmp_path / "m.onnx")


def test_external_data_is_found_from_another_folder(tmp_path, monkeypatch):
    save_external(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    model = load("model/m.onnx")
    feed = random_feed(model)
    np.testing.assert_allclose(run(model, feed)[0], run(dense(), feed)[0], atol=1e-4)
    np.testing.assert_allclose(
        ReferenceSession("model/m.onnx").run(feed)["y"], run(dense(), feed)[0], atol=1e-4
    )


def test_external_data_in_a_hub_cache_is_reached_through_links(tmp_path):
    save_external(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "m.bin"):
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "blobs" / name)
    assert ops(load(tmp_path / "snapshot" / "m.onnx")) == ["FullyConnected", "Relu"]


def test_missing_or_short_external_data_is_named(tmp_path):
    path = save_external(tmp_path)
    (tmp_path / "m.bin").write_bytes(bytes(100))
    with pytest.raises(UserError, match=r"m\.bin is truncated"):
        load(path)
    (tmp_path / "m.bin").unlink()
    with pytest.raises(UserError, match=r"m\.bin, which does not exist"):
        load(path)


@pytest.mark.parametrize("how", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(tmp_path, how):
    path = save_external(tmp_path / "model")
    moved = (path.parent / "m.bin").rename(tmp_path / "m.bin")
    (path.parent / "link.bin").symlink_to(moved)
    proto = onnx.load(path, load_external_data=False)
    for tensor in proto.graph.initializer:
        tensor.external_data[0].value = {"relative": "../m.bin", "absolute": str(moved), "link": "link.bin"}[
            how
        ]
    path.write_bytes(proto.SerializeToString())
    with pytest.raises(UserError, match="outside the model's folder"):
        load(path)


@pytest.mark.parametrize("limit", [storage.LARGEST_SINGLE_FILE, 1000])
def test_a_saved_model_reloads_unchanged_with_its_origins(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(storage, "LARGEST_SINGLE_FILE", limit)
    model = equivalent(dense(), tolerance=1e-4)
    save_model(model, tmp_path / "out" / "m.onnx")
    assert (tmp_path / "out" / "m.onnx.data").exists() == (limit == 1000)

    again = load(tmp_path / "out" / "m.onnx")
    assert ir.to_proto(again) == ir.to_proto(model)
    assert original_names(again.graph[0]) == ["product", "bias"]
    assert original_op_types(again.graph[0]) == ["MatMul", "Add"]
    assert original_names(again.graph[1]) == ["relu"]
    feed = random_feed(model)
    np.testing.assert_array_equal(run(onnx.load(tmp_path / "out" / "m.onnx"), feed), run(model, feed))


def test_save_tensors_data_maps_the_weights_from_work_dir(tmp_path):
    onnx.save(dense(), tmp_path / "m.onnx")
    plain = constant_of(load(tmp_path / "m.onnx", work_dir=str(tmp_path / "w")).graph.initializers["w"])
    assert not is_mapped(plain) and not (tmp_path / "w").exists()

    model = load(tmp_path / "m.onnx", work_dir=str(tmp_path / "w"), onnx_opt={"save_tensors_data": True})
    assert (tmp_path / "w" / "frontend" / "tensors.data").stat().st_size == plain.nbytes
    assert is_mapped(constant_of(model.graph.initializers["w"]))
    np.testing.assert_array_equal(constant_of(model.graph.initializers["w"]), plain)


def test_reference_session_returns_inner_tensors():
    proto = dense()
    model = ir.from_proto(proto)
    feed = random_feed(model)
    results = ReferenceSession(model, ["p", "y"]).run(feed)
    weights = onnx.numpy_helper.to_array(proto.graph.initializer[0])
    np.testing.assert_allclose(results["p"], feed["x"] @ weights, atol=1e-4)
    assert list(results) == ["p", "y"] and ir.to_proto(model).graph == ir.to_proto(ir.from_proto(proto)).graph


@pytest.mark.slow
def test_no_stage_hits_the_2_gb_protobuf_limit(tmp_path):
    side, layers = 14_000, 3  # 2.35 GB, in a sparse file
    size = side * side * 4
    steps = " ".join(f"t{i + 1} = Gemm<transB=1>(t{i}, w{i})" for i in range(layers))
    proto = build(f"g (float[1,{side}] t0) => (float[1,{side}] t{layers}) {{ {steps} }}")
    with (tmp_path / "weights").open("wb") as file:
        file.truncate(layers * size)
        for i in range(layers):
            file.seek(i * size)
            file.write(np.float32(2).tobytes())
            tensor = proto.graph.initializer.add(
                name=f"w{i}", data_type=1, dims=[side, side], data_location=1
            )
            for key, value in {"location": "weights", "offset": i * size, "length": size}.items():
                tensor.external_data.add(key=key, value=str(value))
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())

    save_model(load(tmp_path / "m.onnx"), tmp_path / "saved.onnx")
    results = ReferenceSession(tmp_path / "saved.onnx").run({"t0": np.ones((1, side), np.float32)})
    (tmp_path / "saved.onnx.data").unlink()
    assert results["t3"][0, :2].tolist() == [8, 0]
