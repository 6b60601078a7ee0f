"""`qforge op`: Ascend operator definitions and debug cases."""

import argparse
from collections.abc import Callable
from pathlib import Path

from qforge.cli.flags import Parser
from qforge.cli.terminal import Terminal
from qforge.core import events

_CHIPS = "ascend910b (the default), ascend310b or ascend310p"


def op(arguments: list[str]) -> int | None:
    parser = Parser("qforge op", "Work with Ascend operator files. Each action has its own --help.")
    parser.add_argument("action", choices=list(_ACTIONS))
    with events.listening(Terminal()):
        _ACTIONS[parser.parse(arguments[:1]).action](arguments[1:])
    return None


def _check(arguments: list[str]) -> None:
    parser = _parser("check", "Validate an operator definition (JSON or Excel) or a debug case.")
    parser.add_argument("--output_dir", help=argparse.SUPPRESS)  # so that one command line fits every action
    options = parser.parse(arguments)
    file = options.file
    if options.output_dir:
        events.warn("--output_dir is not used: `op check` writes nothing.")
    from qforge.targets.ascend.operators import describe_file

    events.note(f"{describe_file(file)}\n{file} is valid.")


def _generate(arguments: list[str]) -> None:
    parser = _parser("generate", "Write the CANN operator project for a definition.")
    add = parser.add_argument
    add("--output_dir", type=Path, metavar="D", help="Default: a new folder named after the file.")
    add(
        "--framework",
        default="onnx",
        help="onnx (the default), tensorflow, caffe, pytorch, mindspore or aclnn.",
    )
    add("--chip", default="ascend910b", help=f"{_CHIPS}; several with commas.")
    add("--op", metavar="NAME", help="Only this one of the file's operators.")
    add("--overwrite", action="store_true", help="Replace files that have been changed since.")
    options = parser.parse(arguments)
    from qforge.targets.ascend.operators import generate_project, load_definitions

    folder = options.output_dir or Path(f"{options.file.stem}_project")
    definitions = load_definitions(options.file)
    chips = options.chip.split(",")
    names = generate_project(definitions, folder, options.framework, chips, options.op, options.overwrite)
    events.note("\n  ".join([f"Wrote {folder}:", *names]))


def _debug(arguments: list[str]) -> None:
    parser = _parser("debug", "Compile and run a case's kernel, and its data_script, on this machine's CPU.")
    add = parser.add_argument
    add("--output_dir", type=Path, metavar="D", help="Gets the kernel's outputs.")
    add("--project", type=Path, metavar="D", help="The operator project, for a case that names no kernel.")
    add("--chip", help=f"{_CHIPS}.")
    add("--block_num", type=_between(int, 1, 65535), metavar="N", help="The number of blocks to launch.")
    add("--timeout", type=_between(float, 0.001, 1e6), metavar="SECONDS", help="Default: 60.")
    add("--rtol", type=_between(float, 0, 1e6), metavar="X", help="The relative error to allow.")
    add("--atol", type=_between(float, 0, 1e30), metavar="X", help="The absolute error to allow.")
    given = {name: value for name, value in vars(parser.parse(arguments)).items() if value is not None}
    from qforge.targets.ascend.operators import DebugOptions, debug_case

    debug_case(given.pop("file"), DebugOptions(**given))


def _parser(action: str, description: str) -> Parser:
    parser = Parser(f"qforge op {action}", description)
    parser.add_argument("file", type=Path, metavar="FILE")
    return parser


def _between(kind: type[float], lowest: float, highest: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not lowest <= kind(text) <= highest:
            raise argparse.ArgumentTypeError(f"must be from {lowest:g} to {highest:g}")
        return kind(text)

    return number


_ACTIONS = {"check": _check, "generate": _generate, "debug": _debug}
