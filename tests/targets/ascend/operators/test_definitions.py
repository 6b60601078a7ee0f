import re
import zipfile

import onnx_ir as ir
import openpyxl
import pytest

from qforge.core.errors import UserError
from qforge.targets.ascend.operators import definition_for, load_definitions, write_definition
from qforge.targets.ascend.operators.vocabulary import FORMATS, snake_case
from tests.targets.ascend.operators.cases import operator, save

HEADER = [
    "Op",
    "Classify",
    "Name",
    "Type",
    "Type Range",
    "Required",
    "Doc",
    "Attr_Default_value",
    "Format",
    "Group",
]


def load(folder, **changes):
    return load_definitions(save(folder, operator(**changes)))[0]


def workbook(folder, rows, title="Op"):
    book = openpyxl.Workbook()
    book.active.title = "Rules"
    sheet = book.create_sheet(title)
    for row in [["IR"], HEADER, ["算子名称", "类别", "名称"], *rows]:
        sheet.append(row)
    sheet.merge_cells("A1:J1")
    book.save(folder / "ops.xlsx")
    return folder / "ops.xlsx"


def test_real_files_load_and_survive_being_written(test_data, tmp_path, heard):
    files = sorted(test_data.glob("corpus/ascend/ir_*.json"))
    by_name = {each.op_type: each for file in files for each in load_definitions(file)}
    assert len(files) == 21
    for definition in by_name.values():
        write_definition(definition, tmp_path / "again.json")
        assert load_definitions(tmp_path / "again.json") == [definition]
    jagged = by_name["DenseToJagged"]
    assert len(set(zip(jagged.inputs[0].dtypes, jagged.inputs[1].dtypes, strict=True))) == 5 * 2
    assert jagged.outputs[0].dtypes == jagged.inputs[0].dtypes
    assert by_name["Eye"].attributes[2].default == []
    assert by_name["SegmentSumCsr"].attributes[0].type == "int"


@pytest.mark.parametrize(
    ("prefix", "count", "kind"), [("singleop", 3, "ATC single"), ("stcase", 2, "msopst")]
)
def test_look_alikes_are_named(test_data, prefix, count, kind):
    files = list(test_data.glob(f"corpus/ascend/{prefix}_*.json"))
    assert len(files) == count
    for file in files:
        with pytest.raises(UserError, match=kind):
            load_definitions(file)


@pytest.mark.parametrize(
    ("entry", "dtypes", "formats"),
    [
        ({"type": ["half", "float"]}, ("float16", "float32"), ("ND", "ND")),
        ({"type": "bf16", "format": ["nchw", "NHWC"]}, ("bfloat16",) * 2, ("NCHW", "NHWC")),
        ({"type": "IndexNumberType", "format": "HWCN"}, ("int32", "int64"), ("HWCN",) * 2),
        ({"type": ["I8_5HD", "F16_Default"]}, ("int8", "float16"), ("NC1HWC0", "ND")),
    ],
)
def test_types_pair_with_formats(tmp_path, entry, dtypes, formats):
    (x,) = load(tmp_path, input_desc=[{"name": "x"} | entry]).inputs
    assert (x.dtypes, x.formats, x.param_type) == (dtypes, formats, "required")


def test_the_later_of_two_names_wins(tmp_path, heard):
    twice = [{"name": "x", "type": "int8"}, {"name": "x", "type": ["int8", "bool"], "param_type": "maybe"}]
    (only,) = load_definitions(save(tmp_path, [operator(), operator(input_desc=twice)]))
    assert [(x.dtypes, x.param_type) for x in only.inputs] == [(("int8", "bool"), "required")]
    assert len(heard.warnings) == 3


@pytest.mark.parametrize(
    ("kind", "written", "value"),
    [
        ("ListInt", "{1, 1}", [1, 1]),
        ("list_int", "{}", []),
        ("list_list_int", "[[0,1],[2,3]]", [[0, 1], [2, 3]]),
        ("list_string", '["a b", "c"]', ["a b", "c"]),
        ("bool", "FALSE", False),
        ("int", "2.0", 2),
        ("float", 1, 1.0),
        ("string", "", ""),
        ("int", "", None),
        ("type", "DT_FLOAT", "float32"),
    ],
)
def test_defaults_as_people_write_them(tmp_path, kind, written, value):
    (attribute,) = load(tmp_path, attr=[{"name": "a", "type": kind, "default_value": written}]).attributes
    assert repr(attribute.default) == repr(value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"op": "add_custom"}, "must start with a capital"),
        ({"op": 3}, "file.json:2: op: expected a line of text"),
        ({"input_desc": [{"name": "x"}]}, "input_desc[0]: x has no type"),
        ({"input_desc": ["x"]}, "expected an object"),
        ({"input_desc": [{"name": "x", "type": "fp16"}]}, "(x 1, y 2)"),
        ({"input_desc": [{"name": "x", "type": "flaot16"}]}, "Did you mean 'float16'"),
        ({"input_desc": [{"name": "x", "type": "int8", "format": "NCWH"}]}, "is not a format"),
        (
            {"input_desc": [{"name": "x", "type": ["int8"] * 2, "format": ["ND"] * 3}]},
            "2 types but 3 formats",
        ),
        ({"input_desc": [{"name": 'x");', "type": "int8"}]}, "C identifier"),
        ({"input_desc": [], "output_desc": []}, "neither inputs nor outputs"),
        ({"input_desc": [], "output_desc": [{"name": "y", "type": ["all"] * 50}]}, "over 1024"),
        ({"attr": [{"name": "a", "type": "int", "default_value": 1.5}]}, "not a value of type int"),
        ({"attr": [{"name": "a", "type": "list_int", "default_value": "{1}); }"}]}, "not a value"),
        ({"attr": [{"name": "a", "type": "dict"}]}, "must be one of int"),
        ({"op": "A" * (1 << 20)}, "over 1 MiB"),
    ],
)
def test_bad_definitions_are_explained(tmp_path, changes, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(tmp_path, **changes)


def test_a_workbook_like_the_vendors(tmp_path, heard):
    rows = [
        ["Pool", "INPUT", "x", "tensor", "fp16,int8", True, "", None, "NCHW、NHWC"],
        [None, "dynamic_output", "y", "tensor", "fp16, int8", True],
        [None, "REQUIRED_ATTR", "window", "ListInt", None, False, None, "{1,1}"],
        [None, "Attr", "whole", "bool", None, "FALSE", None, False],
        [],
        ["Pad", "Input", "x", "tensor", "fp16,fp32,int8", True],
        ["Pad", "Input", "paddings", "tensor", "IndexNumberType", False],
        ["Pad", "Output", "y", "tensor", None, True],
    ]
    pool, pad = load_definitions(workbook(tmp_path, rows))
    assert (pool.inputs[0].formats, pool.outputs[0].param_type) == (("NCHW", "NHWC"), "dynamic")
    assert [(a.param_type, a.default) for a in pool.attributes] == [("required", [1, 1]), ("optional", False)]
    assert (pad.inputs[1].param_type, pad.inputs[1].dtypes) == ("optional", ("int32", "int64") * 3)
    assert pad.outputs[0].dtypes == pad.inputs[0].dtypes
    assert any("different numbers of types" in warning for warning in heard.warnings)


def test_bad_workbooks_are_explained(tmp_path):
    with pytest.raises(UserError, match="row 4: Classify must be"):
        load_definitions(workbook(tmp_path, [["Pad", "inptu", "x"]]))
    with pytest.raises(UserError, match="no sheet named Op"):
        load_definitions(path := workbook(tmp_path, [], "Sheet1"))
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(UserError, match="not a readable"):
        load_definitions(path)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("large", bytes(17 << 20))
    with pytest.raises(UserError, match="over 16 MiB"):
        load_definitions(path)


def test_the_definition_of_a_node(tmp_path):
    x, index = ir.val("/a/x:0", ir.DataType.FLOAT), ir.val("i", ir.DataType.INT64)
    node = ir.node("GridSample", [x, None, index], {"mode": "linear", "pads": [1, 2], "gain": 0.5})
    write_definition(definition_for(node), tmp_path / "node.json")
    (definition,) = load_definitions(tmp_path / "node.json")
    assert definition.op_type == "GridSampleCustom"
    assert [x.param_type for x in definition.inputs] == ["required", "optional", "required"]
    assert (definition.inputs[0].dtypes, definition.inputs[2].dtypes) == (
        ("float16", "float32"),
        ("int64",) * 2,
    )
    assert {a.name: a.default for a in definition.attributes} == {
        "mode": "linear",
        "pads": [1, 2],
        "gain": 0.5,
    }
    assert definition_for(ir.node("my_gelu", [x], domain="lab")).op_type == "MyGelu"


def test_names_are_canns():
    names = ["AddCustom", "Conv2D", "LSTMCell", "ReduceSumV2", "QConvInt8"]
    assert list(map(snake_case, names)) == [
        "add_custom",
        "conv2_d",
        "lstm_cell",
        "reduce_sum_v2",
        "q_conv_int8",
    ]
    assert len(FORMATS) == 42
