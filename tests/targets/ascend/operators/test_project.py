import ast
import json
import subprocess

import numpy as np
import pytest

from qforge.core.errors import UserError
from qforge.targets.ascend.operators import debug_case, generate_project, load_definitions
from qforge.targets.ascend.operators.launching import INCLUDE_FOLDER
from qforge.targets.ascend.operators.project import FRAMEWORKS
from qforge.targets.ascend.operators.rendering import cpp_literal
from qforge.targets.ascend.operators.vocabulary import FORMATS
from tests.targets.ascend.operators.cases import operator, save, tensor

AWKWARD = 'a"); \\ ??/ ${x} {{ y }}\n*/ 模型1'
ATTRIBUTES = [
    {"name": "sizes", "type": "list_int", "param_type": "optional", "default_value": [1, 2]},
    {"name": "float", "type": "float", "default_value": 2},
    {"name": "mode", "type": "string", "default_value": AWKWARD},
]


@pytest.fixture
def definitions(tmp_path):
    inputs = [
        {"name": name, "type": ["fp16", "fp32"], "param_type": name} for name in ("required", "optional")
    ]
    return load_definitions(save(tmp_path, operator(attr=ATTRIBUTES, input_desc=inputs)))


@pytest.mark.parametrize(
    ("framework", "file", "text"),
    [
        ("onnx", "onnx_plugin/scale_custom_plugin.cc", 'ValuesOf<int64_t>(attribute["ints"])'),
        ("tf", "tf_plugin/tensorflow_scale_custom_plugin.cc", "FrameworkType(TENSORFLOW)"),
        ("Caffe", "caffe_plugin/custom.proto", "repeated int64 sizes = 1;"),
        ("PyTorch", "pytorch/scale_custom_binding.cpp", "(Tensor required, Tensor? optional, int[] sizes,"),
        ("ms", "mindspore/scale_custom_op.py", "DataType.F32_Default, DataType.F32_Default"),
    ],
)
def test_each_framework_gets_its_part(definitions, tmp_path, framework, file, text):
    generate_project(definitions, tmp_path, framework, ["Ascend910B3", "ai_core-ascend310p1"])
    assert text in (tmp_path / "framework" / file).read_text()
    assert len(list((tmp_path / "framework").iterdir())) == 1
    presets = json.loads((tmp_path / "CMakePresets.json").read_text())["configurePresets"][0]
    assert presets["cacheVariables"]["ASCEND_COMPUTE_UNIT"] == "ascend910b;ascend310p"
    for script in tmp_path.rglob("*.py"):
        ast.parse(script.read_text())


def test_a_generated_project_runs_a_fixed_order_case_once_its_kernel_is_filled_in(
    definitions, tmp_path, heard
):
    generate_project(definitions, tmp_path)
    assert "ListInt({1, 2})" in (tmp_path / "op_host/scale_custom.cpp").read_text()
    kernel = tmp_path / "op_kernel/scale_custom.cpp"
    body = """for (int i = AscendC::GetBlockIdx(); i < tilingData.length && !optional_in; i += 8)
        y_out_gm.SetValue(i, required_in_gm.GetValue(i) * tilingData.attr_float); //"""
    kernel.write_text(kernel.read_text().replace("// Compute", body))
    x = np.arange(20, dtype=np.float16).reshape(4, 5)
    left_out = {"name": "optional", "param_type": "optional", "shape": None, "data_file": "", "ignore": True}
    case = {
        "op_type": "ScaleCustom",
        "inputs": [tensor(tmp_path, "required", "required", x), left_out],
        "outputs": [tensor(tmp_path, "y", "required", x * 2) | {"format": "ND", "ignore": False}],
        "attrs": [
            {"name": "mode", "dtype": "str", "value": AWKWARD},
            {"name": "sizes", "dtype": "list_int", "value": [4]},
        ],
    }
    (result,) = debug_case(save(tmp_path, case, "case.json"))
    assert (result.elements, result.largest_error, heard.warnings) == (20, 0, [])


def test_the_projects_of_real_files_compile(test_data, tmp_path, heard):
    files = sorted(test_data.glob("corpus/ascend/ir_*.json"))
    operators = list({each.op_type: each for file in files for each in load_definitions(file)}.values())
    for framework in FRAMEWORKS:
        generate_project(operators, tmp_path / framework, framework)
    names = {tensor.name.upper() for each in operators for tensor in each.inputs + each.outputs}
    lines = [f"#define DTYPE_{name} float" for name in names]
    lines += ["#define STANDIN_FORMATS " + ",".join(f"FORMAT_{name}" for name in FORMATS.values())]
    for index, source in enumerate(sorted(tmp_path.glob("onnx/op_*/*.cpp"))):
        lines += [f"#define {name} {name}{index}" for name in ("Tile", "InferShape", "InferDataType")]
        lines += [f'#include "{source}"']
    header = '#include "kernel_operator.h"\n'
    command = [
        "c++",
        "-std=c++17",
        "-fsyntax-only",
        "-w",
        "-D__NPU_ARCH__=2201",
        f"-I{INCLUDE_FOLDER}",
        "-xc++",
        "-",
    ]
    result = subprocess.run(command, input=header + "\n".join(lines), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[:2000]


def test_text_stays_text():
    literal = cpp_literal(AWKWARD)
    assert literal.count('"') == 2 and literal.isascii() and "\n" not in literal
    assert ast.literal_eval("b" + literal).decode() == AWKWARD  # Python's escapes are C's


def test_the_users_work_is_not_overwritten(definitions, tmp_path):
    generate_project(definitions, tmp_path)
    generate_project(definitions, tmp_path)
    (kernel := tmp_path / "op_kernel/scale_custom.cpp").write_text("mine")
    with pytest.raises(UserError, match="--overwrite"):
        generate_project(definitions, tmp_path)
    assert kernel.read_text() == "mine"
    generate_project(definitions, tmp_path, overwrite=True)
    assert "GET_TILING_DATA" in kernel.read_text()


def test_one_operator_of_several(tmp_path):
    definitions = load_definitions(save(tmp_path, [operator(), operator(op="Other")]))
    names = generate_project(definitions, tmp_path / "out", only="Other")
    assert "op_host/other.cpp" in names and not any("scale" in name for name in names)


@pytest.mark.parametrize(
    ("operators", "options", "message"),
    [
        ([operator(), operator(op="If")], {}, "C\\+\\+ reserves"),
        ([operator(op="ABc"), operator(op="ABC"), operator(op="Abc")], {}, "share the file"),
        ([operator(attr=[{"name": "t", "type": "tensor"}])], {}, "make it an input"),
        ([operator(attr=[{"name": "t", "type": "list_list_int"}])], {"framework": "caffe"}, "cannot pass"),
        ([operator()], {"framework": "onxx"}, "Did you mean 'onnx'"),
        ([operator()], {"chips": ['x"']}, "not of the families"),
    ],
)
def test_a_refusal_writes_nothing(tmp_path, operators, options, message):
    with pytest.raises(UserError, match=message):
        generate_project(load_definitions(save(tmp_path, operators)), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
