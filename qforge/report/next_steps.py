"""The commands that follow a build, read from the files that its target wrote so that they cannot differ."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import yaml

from qforge.targets.gx.compiler import CONFIG_FILE


class Step(NamedTuple):
    text: str
    command: str = ""


def next_steps(folder: Path) -> Iterator[Step]:
    """Commands start in the output folder."""
    if (folder / "axera/build.sh").is_file():
        yield Step(
            "Copy axera/ to where Pulsar2 runs, and compile it for the board. axera/build.sh does the same.",
            _command_of(folder / "axera/build.sh"),
        )
    if (folder / "ascend/atc.sh").is_file():
        yield Step(
            "Copy ascend/ to a machine with CANN, and convert it to model.om. ascend/atc.sh does the same.",
            _command_of(folder / "ascend/atc.sh"),
        )
    if (folder / "gx" / CONFIG_FILE).is_file():
        yield _gx_step(folder / "gx")
    if (folder / "c/main.c").is_file():
        yield Step(
            "Compile the C source, and run it on a folder that holds a .bin file for each input.",
            "cc -O2 c/*.c -lm -o model && ./model inputs results",
        )
    for program in folder.glob("*.qfx"):
        yield Step(
            "Try the integer program on this machine. It is our own format, which no board loads.",
            f"qforge run --model {shlex.quote(f'./{program.name}')} --random_input --output_dir results",
        )


def _command_of(script: Path) -> str:
    command = script.read_text(encoding="utf-8").partition("\nexec ")[2].removesuffix(' "$@"\n')
    return f"(cd {script.parent.name} && {command})"


def _gx_step(folder: Path) -> Step:
    settings = yaml.safe_load((folder / CONFIG_FILE).read_bytes())
    output = settings["OUTPUT_FILE"]
    if (folder / output).is_file():
        return Step(
            f"gxnpuc has compiled gx/{output}. Add it to the firmware; gx/interface.json has its layouts."
        )
    if "QUANT_FILE" in settings:
        return Step(
            "Install gxnpuc and build again: our scales reach APUS only if qforge runs it. "
            "By hand, as here, it takes its own.",
            f"(cd gx && gxnpuc -q {CONFIG_FILE} && gxnpuc {CONFIG_FILE})",
        )
    return Step(f"Compile gx/{output} with gxnpuc.", f"(cd gx && gxnpuc {CONFIG_FILE})")
