"""The CANN operator project for a set of definitions."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qforge.core.errors import UserError, did_you_mean
from qforge.targets.ascend.operators import vocabulary
from qforge.targets.ascend.operators.definition import AttributeDefinition, OperatorDefinition
from qforge.targets.ascend.operators.rendering import cpp_literal, render, write_files
from qforge.targets.ascend.operators.vocabulary import DEFAULT_CHIP, chip_family

_FRAMEWORK_FILES = {
    "onnx": {"onnx_plugin/{}_plugin.cc": "onnx_plugin.cc"},
    "tensorflow": {"tf_plugin/tensorflow_{}_plugin.cc": "tensorflow_plugin.cc"},
    "caffe": {"caffe_plugin/{}_plugin.cc": "caffe_plugin.cc"},
    "pytorch": {"pytorch/{}_binding.cpp": "pytorch_binding.cpp"},
    "mindspore": {"mindspore/{}_op.py": "mindspore_op.py"},
    "aclnn": {},
}
_PLUGINS = {"onnx": "onnx", "tensorflow": "tf", "caffe": "caffe"}
_FRAMEWORK_NICKNAMES = {"tf": "tensorflow", "ms": "mindspore", "torch": "pytorch"}
FRAMEWORKS = tuple(_FRAMEWORK_FILES)

_RESERVED_NAMES = re.compile(
    "alignas|alignof|and|asm|auto|bitand|bitor|bool|break|case|catch|char|class|compl|const|constexpr|continue|"
    "decltype|default|delete|do|double|else|enum|explicit|export|extern|false|float|for|friend|goto|half|if|"
    "inline|int|long|main|mutable|namespace|new|noexcept|not|nullptr|operator|or|private|protected|public|"
    "register|return|short|signed|sizeof|static|struct|switch|template|this|throw|true|try|typedef|typeid|"
    "typename|union|unsigned|using|virtual|void|volatile|while|xor|(and|not|or|xor)_eq|static_assert|"
    "(const|dynamic|reinterpret|static)_cast|thread_local"
)


def generate_project(
    definitions: Sequence[OperatorDefinition],
    folder: Path,
    framework: str = "onnx",
    chips: Sequence[str] = (DEFAULT_CHIP,),
    only: str | None = None,
    overwrite: bool = False,
) -> list[str]:
    """Returns the files' names. A file that exists with other content is the user's work, and stops it."""
    names = [definition.op_type for definition in definitions]
    if only is not None and only not in names:
        raise UserError(f"No operator {only!r} is defined, only {', '.join(names)}.")
    files = _project_files(
        [definition for definition in definitions if only in (None, definition.op_type)],
        _framework(framework),
        list(dict.fromkeys(map(chip_family, chips))),
    )
    changed = [
        name
        for name, text in files.items()
        if (folder / name).is_file() and (folder / name).read_bytes() != text.encode()
    ]
    if changed and not overwrite:
        raise UserError(
            f"{folder} already has other versions of {', '.join(changed)}. "
            "Choose another --output_dir, or pass --overwrite to replace them."
        )
    write_files(folder, files)
    return sorted(files)


def _framework(name: str) -> str:
    framework = _FRAMEWORK_NICKNAMES.get(name.lower(), name.lower())
    if framework not in FRAMEWORKS:
        raise UserError(
            f"The framework {name!r} is not one of {', '.join(FRAMEWORKS)}.{did_you_mean(name, FRAMEWORKS)}"
        )
    return framework


def _project_files(operators: list[OperatorDefinition], framework: str, chips: list[str]) -> dict[str, str]:
    by_stem = _by_file_stem(operators)
    shared: dict[str, Any] = {
        "operators": by_stem,
        "chips": chips,
        "plugin": _PLUGINS.get(framework),
        "ge_type": vocabulary.ge_type,
        "attribute_call": _attribute_call,
        "mindspore_type": _mindspore_type,
    }
    templates = {
        "build.sh": "build.sh",
        "CMakePresets.json": "presets.json",
        "CMakeLists.txt": "root.cmake",
        "op_host/CMakeLists.txt": "host.cmake",
        "op_kernel/CMakeLists.txt": "kernel.cmake",
    }
    if framework in _PLUGINS:
        templates[f"framework/{_PLUGINS[framework]}_plugin/CMakeLists.txt"] = "plugin.cmake"
    if framework == "caffe":
        templates["framework/caffe_plugin/custom.proto"] = "caffe.proto"
    files = {name: render(f"project/{template}", **shared) for name, template in templates.items()}
    per_operator = {
        "op_host/{}.cpp": "host.cpp",
        "op_kernel/{}.cpp": "kernel.cpp",
        "op_kernel/{}_tiling.h": "tiling.h",
        **{f"framework/{name}": template for name, template in _FRAMEWORK_FILES[framework].items()},
    }
    for stem, operator in by_stem.items():
        _require_fit(operator, framework)
        for name, template in per_operator.items():
            files[name.format(stem)] = render(f"project/{template}", op=operator, stem=stem, **shared)
    return files


def _by_file_stem(operators: list[OperatorDefinition]) -> dict[str, OperatorDefinition]:
    by_stem: dict[str, OperatorDefinition] = {}
    for operator in operators:
        stem = vocabulary.snake_case(operator.op_type)
        if _RESERVED_NAMES.fullmatch(stem):
            raise UserError(
                f"The kernel of {operator.op_type} would be named {stem}, which C++ reserves. "
                f"Call the operator {operator.op_type}Custom."
            )
        if stem in by_stem:
            raise UserError(
                f"{by_stem[stem].op_type} and {operator.op_type} would share the file {stem}.cpp."
            )
        by_stem[stem] = operator
    return by_stem


def _require_fit(operator: OperatorDefinition, framework: str) -> None:
    """Caffe's protobuf and the aclnn call behind PyTorch carry only plain values and flat lists."""
    for attribute in operator.attributes if framework in ("caffe", "pytorch") else ():
        kind = attribute.type.removeprefix("list_")
        fits = kind in ("int", "float", "bool", "string")
        if not fits or (framework, attribute.type) == ("pytorch", "list_string"):
            raise UserError(
                f"{operator.op_type}: {framework} cannot pass {attribute.name}, of type {attribute.type}."
            )


def _attribute_call(attribute: AttributeDefinition) -> str:
    """As in `ListInt({1, 1})`. OpDef has no call for a type, which travels as its number."""
    kind, default = attribute.type, attribute.default
    if kind.endswith("tensor"):
        raise UserError(
            f"An Ascend C operator cannot have the tensor attribute {attribute.name}; make it an input."
        )
    if default is None:
        argument = ""
    elif kind == "type":
        argument = vocabulary.ge_type(default)
    elif kind == "list_type":
        argument = "{" + ", ".join(map(vocabulary.ge_type, default)) + "}"
    else:
        argument = cpp_literal(default)
    return f"{kind.replace('type', 'int').title().replace('_', '')}({argument})"


def _mindspore_type(dtype: str, format_name: str) -> str:
    pairs = {"BF16": "bfloat16", **vocabulary.MINDSPORE_DTYPES}.items()
    short = next((short for short, full in pairs if full == dtype), None)
    layout = next(
        (short for short, full in vocabulary.MINDSPORE_LAYOUTS.items() if full == format_name), None
    )
    if short is None or layout is None:
        raise UserError(f"MindSpore has no name for {dtype} in the format {format_name}.")
    return f"{short}_{layout}"
