"""`qforge inspect`: what a .qfx holds."""

from pathlib import Path

from qforge.cli.flags import Parser


def inspect(arguments: list[str]) -> None:
    parser = Parser("qforge inspect", "Print a compiled model's inputs, outputs, sizes and memory by node.")
    parser.add_argument("model", type=Path, metavar="MODEL", help="A .qfx file.")
    parser.add_argument("--disassemble", "-d", action="store_true", help="Also print every instruction.")
    options = parser.parse(arguments)
    from qforge.runtime.listing import listing
    from qforge.runtime.program_file import load_executable

    for line in listing(load_executable(options.model), options.disassemble):
        print(line)
