import re

import numpy as np
import pytest

from qforge.core.errors import CheckFailed, UserError
from qforge.targets.ascend.operators import DebugOptions, debug_case, describe_file, write_case
from qforge.targets.ascend.operators.case import DTYPES
from qforge.targets.ascend.operators.case_data import case_arrays
from qforge.targets.ascend.operators.comparison import compare
from qforge.targets.ascend.operators.launching import cpp_type
from qforge.targets.ascend.operators.loading import load_case
from tests.targets.ascend.operators.cases import save, save_add_case, save_case, scalar, tensor

X = {"name": "x", "dtype": "float16", "param_type": "input", "shape": [2], "data_file": "x.bin"}


def test_the_usual_add_kernel_runs_unchanged(tmp_path, heard):
    case = save_add_case(tmp_path)
    case.write_text(case.read_text().replace("}\n ]", "},\n ]"))
    (result,) = debug_case(case, DebugOptions(output_dir=tmp_path / "out"))
    assert (result.elements, result.largest_error) == (16384, 0)
    assert (tmp_path / "out/z.actual.bin").read_bytes() == (tmp_path / "output_z.bin").read_bytes()
    assert "in 8 blocks" in heard.notes[0]


def test_a_whole_number_of_blocks_may_have_a_point(tmp_path):
    case = load_case(save(tmp_path, {"op_type": "a", "params": [X], "kernel_info": {"block_num": 8.0}}))
    assert repr(case.blocks) == "8"


def test_too_few_blocks_leave_outputs_unwritten(tmp_path, heard):
    with pytest.raises(CheckFailed, match="golden data in z"):
        debug_case(save_add_case(tmp_path), DebugOptions(block_num=4))
    assert "8,192 of 16,384 values differ; largest error inf; first at [0, 8192]: nan" in heard.notes[1]


def test_every_dtype_as_a_scalar_and_as_a_tensor(tmp_path):
    values = {
        name: 1.5 if "float" in name else 1 if name == "bool" else np.iinfo(name).max for name in DTYPES
    }
    params = [scalar(f"in_{name}", name, value) for name, value in values.items()]
    params += [
        tensor(tmp_path, name, "output", np.array([value], DTYPES[name])) for name, value in values.items()
    ]
    arguments = [f"{cpp_type(name)} in_{name}" for name in DTYPES] + [
        f"GM_ADDR out_{name}" for name in DTYPES
    ]
    body = "".join(f"*(DTYPE_{name.upper()}*)out_{name} = in_{name};" for name in DTYPES)
    results = debug_case(
        save_case(tmp_path, params, f'extern "C" void abs({", ".join(arguments)}) {{{body}}}', "abs")
    )
    assert [result.largest_error for result in results] == [0] * 13


@pytest.mark.parametrize("again", ["", "GM_ADDR same,"])
def test_a_tensor_list_added_in_place(tmp_path, again):
    parts = [np.ones((2, 3), np.int32), np.full(4, 5, np.int32)]
    params = [
        tensor(tmp_path, "total", "input", np.int32([100])),
        tensor(tmp_path, "total", "output", np.int32([100 + 2 * 1 + 4 * 5])),
        [tensor(tmp_path, f"part{at}", "input", part) for at, part in enumerate(parts)],
    ]
    source = f"""#include "kernel_operator_list_tensor_intf.h"
    void probe(GM_ADDR total, {again} GM_ADDR parts) {{
        ListTensorDesc list(parts);
        for (uint32_t i = 0; i < list.GetSize(); ++i) {{
            TensorDesc<int32_t> part;
            list.GetDesc(part, i);
            *(int32_t*)total += part.GetShape(0) * *list.GetDataPtr<int32_t>(i);
        }}
    }}"""
    assert debug_case(save_case(tmp_path, params, source))[0].largest_error == 0


def test_a_project_with_the_older_tiling_macros(tmp_path, heard):
    for folder in ("project/op_host", "project/op_kernel"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "project/op_host/count_custom.cpp").write_text("""
    #include "register/tilingdata_base.h"
    #include "tiling/platform/platform_ascendc.h"
    namespace optiling {
    BEGIN_TILING_DATA_DEF(Data)
    TILING_DATA_FIELD_DEF(uint32_t, total);
    END_TILING_DATA_DEF;
    REGISTER_TILING_DATA_CLASS(CountCustom, Data)
    static ge::graphStatus Tile(gert::TilingContext* context) {
        Data data;
        data.set_total(context->GetInputShape(0)->GetOriginShape().GetShapeSize() +
            *context->GetAttrs()->GetInt(0));
        data.SaveToBuffer(context->GetRawTilingData()->GetData(), context->GetRawTilingData()->GetCapacity());
        context->GetRawTilingData()->SetDataSize(data.GetDataSize());
        context->SetBlockDim(3);
        context->SetTilingKey(7);
        return ge::GRAPH_SUCCESS;
    }}
    namespace ops {
    struct CountCustom : OpDef {
        CountCustom(const char* name) : OpDef(name)
        { Attr("extra").Int(); AICore().SetTiling(optiling::Tile); }
    };
    OP_ADD(CountCustom);
    }""")
    (tmp_path / "project/op_kernel/count_custom.cpp").write_text("""#include "kernel_operator.h"
    void count_custom(GM_ADDR x, GM_ADDR y, GM_ADDR workspace, GM_ADDR tiling) {
        GET_TILING_DATA(data, tiling);
        if (TILING_KEY_IS(7)) y[AscendC::GetBlockIdx()] = data.total;
    }""")
    case = {
        "op_type": "CountCustom",
        "inputs": [tensor(tmp_path, "x", "required", np.zeros((2, 3)))],
        "outputs": [tensor(tmp_path, "y", "required", np.uint8([16] * 3))],
        "attrs": [{"name": "extra", "dtype": "int", "value": 10}],
    }
    assert debug_case(save(tmp_path, case), DebugOptions(project=tmp_path / "project"))[0].largest_error == 0
    with pytest.raises(UserError, match="names no kernel"):
        debug_case(tmp_path / "file.json")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("void probe(GM_ADDR x) { Softmax(x); }", r"(?s)does not compile.*kernel\.cpp:3.*Softmax"),
        ("void probe(GM_ADDR x, GM_ADDR y) {}", "takes 2 arguments, but the case gives 1"),
        ("void probe(int x) {}", "x is a tensor, but the kernel takes a scalar"),
    ],
)
def test_a_kernel_that_does_not_fit_is_the_users_error(tmp_path, source, message):
    with pytest.raises(UserError, match=message):
        debug_case(save_case(tmp_path, [X], source, gen_data=True))


def test_data_comes_from_the_script_or_at_random(tmp_path, heard):
    script = "import sys; open(sys.argv[2] + '/x.bin', 'wb').write(bytes([0, 60] * 2)); open(sys.argv[1])"
    (tmp_path / "make.py").write_text(script)
    params = [X, X | {"name": "y", "param_type": "output"}]

    def arrays(folder, **more):
        return case_arrays(load_case(save_case(tmp_path, params, "", **more)), tmp_path / folder, 60)

    assert [array.tolist() for array in arrays("a", gen_data=True, data_script="make.py")] == [[1, 1]] * 2
    x, golden = arrays("b", gen_data=True)
    assert x[0] != x[1] and golden is None
    with pytest.raises(UserError, match=r"x\.bin does not exist"):
        arrays("c", gen_data=False, data_script="make.py")
    (tmp_path / "x.bin").write_bytes(bytes(3))
    with pytest.raises(UserError, match="has 3 bytes"):
        arrays("d")
    (tmp_path / "make.py").write_text("raise SystemExit('no luck')")
    with pytest.raises(UserError, match=r"failed\.\nno luck"):
        arrays("e", gen_data=True, data_script="make.py")


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ([X | {"dtype": "float17"}], "Did you mean 'float16'"),
        ([X | {"shape": [-1]}], "params[0].shape: expected a list of lengths"),
        ([X | {"shape": [1 << 20, 1 << 20]}], "over 2 GiB"),
        ([X | {"param_type": "inout"}], "input or output"),
        ([X | {"data_value": 1}], "null shape and no data_file"),
        ([X | {"data_file": None}], "needs a data_file"),
        ([scalar("n", "uint8", 256)], "fits uint8"),
        ([scalar("n", "int", 1) | {"param_type": "output"}], "only an input"),
        ([X, X | {"param_type": "output", "shape": [3]}], "in place"),
        ([[X, X | {"param_type": "output"}]], "all inputs or all outputs"),
        ([], "from 1 to 256"),
    ],
)
def test_bad_cases_are_explained(tmp_path, params, message):
    with pytest.raises(UserError, match=re.escape(message)):
        describe_file(save_case(tmp_path, params, ""))


def test_a_written_case_reads_back(tmp_path):
    inputs = {"/a/b": np.arange(6).reshape(2, 3).T, ".a.b": np.float16([1])}
    case = load_case(write_case(tmp_path, "Conv2D", inputs, {"y": np.int8([3])}))
    assert [array.tolist() for array in case_arrays(case, tmp_path, 1)] == [
        [[0, 3], [1, 4], [2, 5]],
        [1],
        [3],
    ]
    assert case.kernel_sources == ("conv2_d.cpp",)


def test_comparison():
    golden = np.float16([1, 100, np.nan, np.inf, np.inf])
    actual = np.float16([1.01, 100.06, np.nan, np.inf, 5])
    assert compare("y", actual, golden).mismatches == 2
    assert compare("y", actual, golden, atol=0.1).mismatches == 1
    assert compare("y", actual, golden, rtol=0).mismatches == 3
    assert compare("y", np.int64([2**62 + 1]), np.int64([2**62])).mismatches == 1
    assert compare("y", np.int8([-128]), np.int8([127])).largest_error == 255
