"""The subcommands. Each imports the heavy stages only once its arguments are known to be good."""

import argparse
import shutil
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path

from qforge.cli.compare import compare
from qforge.cli.flags import Parser, parse_setting_flags
from qforge.cli.inspect import inspect
from qforge.cli.operators import op
from qforge.cli.startup import prepare_process
from qforge.cli.terminal import Terminal
from qforge.config.loading import load_with_flags
from qforge.config.schema import BuildConfig, HardwareType, PrecisionAnalysisMode
from qforge.config.validation import validate
from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.messages import explaining_os_errors


def start_build(config: BuildConfig, warnings: Sequence[str] = ()) -> None:
    """`warnings` are those of reading the config, which belong in the report too."""
    if not config.input and not config.model.source:
        raise UserError("No model is given. Set `input` in the config file or on the command line.")
    prepare_process()
    from qforge.pipeline import stages

    stages.build(config, warnings)


def build(arguments: list[str]) -> None:
    file, flags = parse_setting_flags(
        "build", "Quantize and compile a model. Flags beat the file.", arguments
    )
    with events.listening(terminal := Terminal()):
        config = load_with_flags(file, flags)
    start_build(config, terminal.warnings)


def check(arguments: list[str]) -> None:
    about = "Validate a config. With --input, also report what the target lacks for that model."
    file, flags = parse_setting_flags("check", about, arguments)
    with_model = "input" in flags
    if file is None and not with_model:
        raise UserError("Nothing to check. Give --config FILE, --input MODEL or both.")
    with events.listening(Terminal()):
        config = load_with_flags(file, flags, find_files=with_model)
        if not with_model:
            validate(config)
            source = "The config on standard input" if file == "-" else file
            events.note(f"{source} is valid. Add --input MODEL to check it against the model.")
            return
    from qforge.pipeline import stages

    stages.check(config)


def run(arguments: list[str]) -> None:
    parser = Parser("qforge run", "Run a float, Q/DQ or compiled model on .bin files.")
    add = parser.add_argument
    switch: dict = {"nargs": "?", "const": True, "default": False, "type": _boolean, "metavar": "true|false"}
    add("--model", type=Path, required=True, help="An .onnx or .qfx file.")
    add("--input_dir", type=Path, help="Holds a .bin file for each input.")
    add("--output_dir", type=Path, required=True, help="Gets a .bin file for each output.")
    add(
        "--list",
        dest="list_file",
        type=Path,
        metavar="FILE",
        help="Each line names a subfolder of both folders.",
    )
    add("--random_input", **switch, help="Make up the inputs.")
    add("--batch_size", type=_at_least(0), metavar="N", help="The number of samples in each file.")
    add("--enable_perlayer_output", dest="per_layer", **switch, help="Also write each layer's output.")
    add(
        "--mode",
        choices=list(map(str, PrecisionAnalysisMode)),
        default="Reference",
        help="How to run a Q/DQ model.",
    )
    add("--group_index", type=_at_least(0), default=0, metavar="N", help="Which group of shapes to use.")
    add(
        "--target_hardware",
        type=str.upper,
        choices=list(map(str, HardwareType)),
        help="The chip, for a Q/DQ model.",
    )
    add("--config", metavar="FILE", help="A Pulsar2 config, for its processors and shapes.")
    add("--seed", type=_at_least(0), default=0, metavar="N", help="Seeds --random_input.")
    options = parser.parse(arguments)
    if options.input_dir is None and not options.random_input:
        parser.error("Give --input_dir or --random_input")
    with events.listening(Terminal()):
        options.config = None if options.config is None else load_with_flags(options.config, {})
        from qforge.lowering.qdq import compile_qdq
        from qforge.runtime.bin_files import run_files

        run_files(**vars(options), compile_qdq=compile_qdq)


def init(arguments: list[str]) -> None:
    parser = Parser("qforge init", "Write a commented starter config from a model's inputs.")
    parser.add_argument("model", type=Path, metavar="MODEL", help="An ONNX file.")
    parser.add_argument(
        "--output", "-o", type=Path, metavar="FILE", help="Default: the model's name with .json."
    )
    options = parser.parse(arguments)
    destination = options.output or Path(f"{options.model.stem}.json")
    from qforge.config.starter import write_starter_config

    with events.listening(Terminal()):
        write_starter_config(options.model, destination)
        events.note(
            f"Wrote {destination}. Fill in its calibration data, then pass it to `qforge build --config`."
        )


def copy_demo(arguments: list[str]) -> None:
    parser = Parser("qforge copy-demo", "Copy the demo's model and data, to practise on.")
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="It must not exist yet.")
    folder = parser.parse(arguments).folder
    from qforge.models import DEMO

    with explaining_os_errors(f"Cannot make the folder {folder}"):
        shutil.copytree(DEMO.path.parent, folder)
    print(f"Copied the demo to {folder}: {', '.join(sorted(file.name for file in folder.iterdir()))}.")


def install_rknn(arguments: list[str]) -> None:
    parser = Parser("qforge install-rknn", "Install Rockchip's toolkit, in an environment of its own.")
    parser.add_argument("--python", default=sys.executable, help="The Python to make it from: 3.12 or older.")
    python = parser.parse(arguments).python
    from qforge.targets.rockchip.toolkit import install

    with events.listening(Terminal()):
        install(python)


def version(arguments: list[str]) -> None:
    Parser("qforge version", "Print the version.").parse(arguments)
    print(f"qforge {metadata.version('qforge')}")


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "1", "false", "0"):
        raise argparse.ArgumentTypeError(f"expected true or false, not {text!r}")
    return text.lower() in ("true", "1")


def _at_least(minimum: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}")
        return int(text)

    return whole_number


COMMANDS: dict[str, Callable[[list[str]], int | None]] = {
    "build": build,
    "check": check,
    "run": run,
    "compare": compare,
    "inspect": inspect,
    "init": init,
    "copy-demo": copy_demo,
    "install-rknn": install_rknn,
    "op": op,
    "version": version,
    "--version": version,
}
