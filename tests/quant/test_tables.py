import numpy as np
import onnx
import onnxruntime
import pytest

from tests.analysis.builds import project, sqnr
from tests.methods.transformers import WIDTH, WORDS, exported, samples_for
from tests.programs import load_program

SOLVE = {f"quant__enable_{name}": True for name in ("rotation", "splitting", "balancing", "solver")}


@pytest.fixture(scope="module", params=["tied_llama", "bert"])
def built(request, tmp_path_factory):
    made = project(tmp_path_factory.mktemp("built"), exported(request.param), samples_for(request.param))
    made.build(target_hardware="AX650", **SOLVE)
    return made


def tables_in(path):
    arrays = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    return [data for data in arrays if data.size == WORDS * WIDTH]


def test_a_table_is_stored_once_and_in_8_bits(built):
    for file in ("quant/model.qdq.onnx", "axera/model.qdq.onnx"):
        assert [table.itemsize for table in tables_in(built.folder / "out" / file)] == [1]
    program = built.folder / "out/compiled.qfx"
    tables = {
        data.tobytes() for data in load_program(program).constants.values() if data.size == WORDS * WIDTH
    }
    assert [len(table) for table in tables] == [WORDS * WIDTH]
    assert program.read_bytes().count(tables.pop()) == 1


def test_each_row_uses_all_the_codes(built):
    [table] = tables_in(built.folder / "out/axera/model.qdq.onnx")
    assert (np.abs(table).max(1) == 127).all()


def test_the_model_still_computes_the_same(built):
    exact = built.run()["y"]
    np.testing.assert_allclose(built.run(built.folder / "out/frontend/optimized.onnx")["y"], exact, atol=1e-3)
    for file in ("quant/model.qdq.onnx", "compiled.qfx"):
        assert sqnr(exact, built.run(built.folder / "out" / file)["y"]) > 20


def test_onnx_runtimes_optimiser_leaves_the_answers_alone(built):
    file = built.folder / "out/quant/model.qdq.onnx"
    session = onnxruntime.InferenceSession(file)
    optimised = np.concatenate([session.run(None, sample)[0] for sample in built.samples])
    assert np.linalg.norm(built.run(file)["y"] - optimised) < 0.03 * np.linalg.norm(optimised)


def test_the_reported_size_counts_a_tied_table_once(tmp_path):
    sizes = []
    for family in ("llama", "tied_llama"):
        made = project(tmp_path / family, exported(family), samples_for(family, 4))
        sizes.append(
            made.build(quant__enable_auto=True, quant__auto__sqnr_db=0).metrics["sizes"]["weight_bytes"]
        )
    assert sizes[0] - sizes[1] == WORDS * WIDTH


def test_a_type_that_the_user_gives_a_table_holds(tmp_path):
    made = project(tmp_path, exported("bert"), samples_for("bert", 4))
    made.build(quant__layer_configs=[{"op_type": "Gather", "output_data_type": "U16"}])
    assert [table.dtype for table in tables_in(tmp_path / "out/quant/model.qdq.onnx")] == [np.uint16]
