import numpy as np
import pytest

from qforge.config.schema import ConstProcessor, OpProcessor
from qforge.core.errors import UserError
from qforge.core.graph import attribute, constant_of, shape_of
from tests.frontend.models import assert_canonical, build, canonical, ops, random_feed, run

NEW = np.float32([[1, 2, 3], [4, 5, 6]])


def patched_sum(**processor):
    proto = build("g (float[2,3] x) => (float[2,3] y) { y = Add(x, offset) }", offset=(2, 3))
    model = canonical(proto, const_processors=[ConstProcessor(**{"name": "offset", **processor})])
    return run(model, {"x": np.zeros((2, 3), np.float32)})[0]


def test_constants_are_replaced_inline_and_from_each_kind_of_file(tmp_path):
    NEW.tofile(tmp_path / "c.bin")
    np.save(tmp_path / "c.npy", NEW.astype(np.float64))
    np.savetxt(tmp_path / "c.txt", NEW, header="a comment")
    (tmp_path / "excel.TXT").write_bytes(b"\xef\xbb\xbf1,2,3\r\n4, 5, 6\r\n")
    np.testing.assert_array_equal(patched_sum(data=[1, 2, 3, 4, 5, 6]), NEW)
    for name in ("c.bin", "c.npy", "c.txt", "excel.TXT"):
        np.testing.assert_array_equal(patched_sum(data_path=str(tmp_path / name)), NEW)


def test_data_path_beats_data_with_a_warning(tmp_path, heard):
    np.save(tmp_path / "c.npy", NEW)
    np.testing.assert_array_equal(patched_sum(data=[9] * 6, data_path=str(tmp_path / "c.npy")), NEW)
    assert "data is ignored" in heard.warnings[0]


def test_bad_constant_patches_are_explained(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}] * 6), allow_pickle=True)
    np.save(tmp_path / "turned.npy", NEW.T)
    (tmp_path / "words.txt").write_text("one two")
    for processor, message in [
        ({"name": "ofset", "data": [1]}, "Did you mean 'offset'"),
        ({"data": [1, 2]}, r"2 values for a tensor of shape \[2, 3\]"),
        ({}, "either data or data_path"),
        ({"data_path": str(tmp_path / "turned.npy")}, r"the shape \[3, 2\]"),
        ({"data_path": "c.csv"}, r"must end in \.bin"),
        *(
            ({"data_path": str(tmp_path / n)}, f"cannot read.*{n}")
            for n in ("objects.npy", "words.txt", "no.bin")
        ),
    ]:
        with pytest.raises(UserError, match=message):
            patched_sum(**processor)


def test_a_constant_node_is_replaced_too():
    proto = build(
        "g (float[6] x) => (float[A,B] y) { s = Constant<value=int64[2]{2,3}>() y = Reshape(x, s) }"
    )
    model = canonical(proto, const_processors=[ConstProcessor("s", [3, 2])])
    assert shape_of(model.graph.outputs[0]) == (3, 2)
    with pytest.raises(UserError, match="whole numbers"):
        canonical(proto, const_processors=[ConstProcessor("s", [1.5, 4])])


def test_freezing_an_input_decides_a_branch():
    text = """g (float[4] x, int64 rate) => (float[4] y) {
        wide = Equal(rate, sixteen)
        y = If(wide) <then_branch = a () => (float[4] p) { p = Relu(x) },
                      else_branch = b () => (float[4] q) { q = Tanh(x) }>
    }"""
    model = canonical(build(text, sixteen=16000), const_processors=[ConstProcessor("rate", [8000])])
    assert ops(model) == ["Tanh"] and len(model.graph.inputs) == 1


def pooled(opset=11):
    text = """g (float[1,32,11,11] x) => (float[1,K] y) {
        [conv] c = Conv(x, w)
        [shift] s = Add(c, b)
        [MaxPool_3] p = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(s)
        [Flatten_4] y = Flatten(p)
    }"""
    return build(text, opset, w=(32, 32, 1, 1), b=(32, 1, 1))


@pytest.mark.parametrize("field", ["op_processors", "quant_op_processors"])
def test_the_example_in_pulsar2s_manual(field):
    assert shape_of(canonical(pooled()).graph.outputs[0]) == (1, 1152)
    patches = [
        OpProcessor("MaxPool_3", {"ceil_mode": 0.0}),
        OpProcessor("Flatten_4", {"shape": [0.0, 800.0]}),
    ]
    model = canonical(pooled(), **{field: patches})
    assert run(model, random_feed(model))[0].shape == shape_of(model.graph.outputs[0]) == (1, 800)
    assert constant_of(model.graph.node("Flatten_4").inputs[1]).tolist() == [0, 800]
    assert_canonical(model)


def test_quant_op_processors_find_a_fused_node_by_any_original_name():
    model = canonical(pooled(), quant_op_processors=[OpProcessor("shift", {"strides": [2, 2]})])
    assert attribute(model.graph.node("conv"), "strides") == (2, 2)
    assert shape_of(model.graph.outputs[0]) == (1, 288)
    with pytest.raises(UserError, match="no attribute 'strides'"):
        canonical(pooled(), op_processors=[OpProcessor("shift", {"strides": [2, 2]})])


@pytest.mark.parametrize("field", ["op_processors", "quant_op_processors"])
@pytest.mark.parametrize(
    ("name", "attrs", "message"),
    [
        ("MaxPool3", {"ceil_mode": 0}, "Did you mean 'MaxPool_3'"),
        ("MaxPool_3", {"ceilmode": 0}, "Did you mean 'ceil_mode'"),
        ("MaxPool_3", {"ceil_mode": 0.5}, "of type INT"),
        ("MaxPool_3", {"strides": 2}, "must be a list"),
        ("MaxPool_3", {"strides": [2]}, "'MaxPool_3'.*does not fit"),
        ("Flatten_4", {"shape": [0, 7]}, "'Flatten_4'.*does not fit"),
    ],
)
def test_bad_node_patches_are_explained(field, name, attrs, message):
    with pytest.raises(UserError, match=message):
        canonical(pooled(), **{field: [OpProcessor(name, attrs)]})
