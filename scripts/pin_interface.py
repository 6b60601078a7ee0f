"""Writes tests/public/interface.txt: the Python names, settings, presets and flags that must keep working.

Run it after adding one. It refuses to drop a line, unless it is given --allow-removal.
"""

import argparse
import contextlib
import dataclasses
import inspect
import io
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import qforge
from qforge.cli.commands import COMMANDS
from qforge.config.paths import CONF
from qforge.config.tree import walk
from qforge.core.plan import IntType
from qforge.data import Geometry
from qforge.pipeline.stages import BuildResult
from qforge.quant.block_method import BlockProblem
from qforge.quant.graph_pass import GraphProblem
from qforge.quant.layerwise.method import LayerProblem, Rounding
from qforge.quant.layerwise.statistics import Statistics
from qforge.quant.learning.rounding import Progress
from qforge.runtime import session
from qforge.targets.target import Handoff
from qforge.tasks.task import Evidence

PIN = Path(__file__).parents[1] / "tests/public/interface.txt"

# Parameters from this one on are ours alone, and may change.
_FIRST_INTERNAL = {"build": "earlier_warnings", "Scheme": "latency_ms", "Hardware": "constants"}
_MEMBERS = {
    qforge.InferenceSession: "run get_inputs get_outputs get_providers get_session_options",
    qforge.Observer: "update range",
    qforge.GraphPass: "rewrite",
    qforge.LayerMethod: "fit options",
    qforge.BlockMethod: "fit",
    qforge.WeightRounding: "start rate soft_steps hard_steps penalty curves "
    "learns_grids learns_zero_points drops_activations rate_decays",
    qforge.Loss: "compute",
    qforge.Target: "write_handoff",
    qforge.Task: "recognise compare describe",
    qforge.Tally: "count agreed lost agreement loss",
    # The rest reach users as arguments and results. Users never import or construct them.
    BuildResult: "output_dir metrics",
    session.NodeArg: "name dtype shape",
    IntType: "bits signed qmin qmax",
    Rounding: "steps scale zero_point bias ideal",
    LayerProblem: "name dtype weight bias least_scale statistics "
    "round dequantize bounds spread collect with_corrected_bias",
    Statistics: "input_mean input_covariance error_mean error_covariance",
    GraphProblem: "measure divide reader_ranges writer_ranges rescaled copy",
    BlockProblem: "name layers free_groups draft outputs error",
    Progress: "done beta strength",
    Evidence: "outputs results shape values",
    Geometry: "size resized padding scale to_photo",
    Handoff: "config float_model qdq_model samples",
}
_PYAXENGINE = (
    "InferenceSession SessionOptions get_all_providers get_available_providers "
    "axengine_provider_name axclrt_provider_name"
)


def interface() -> list[str]:
    return sorted({*_python(), *_settings(), *_presets(), *_flags()})


def _python() -> Iterator[str]:
    for name in qforge.__all__:
        yield f"python qforge.{name}{_signature(getattr(qforge, name))}"
    for owner, members in _MEMBERS.items():
        fields = (
            [field.name for field in dataclasses.fields(owner)] if dataclasses.is_dataclass(owner) else []
        )
        for name in members.split():
            if name in fields or hasattr(owner, name):
                yield f"python {owner.__name__}.{name}{_signature(getattr(owner, name, None))}"
    for name in filter(vars(session).__contains__, _PYAXENGINE.split()):
        yield f"python {session.__name__}.{name}"


def _signature(value: Any) -> str:
    """Names, order and defaults, without the annotations."""
    if not callable(value) or (isinstance(value, type) and issubclass(value, Exception)):
        return ""
    parameters = []
    for name, each in inspect.signature(value).parameters.items():
        if name == _FIRST_INTERNAL.get(value.__name__):
            break
        is_object = dataclasses.is_dataclass(each.default) or inspect.isroutine(each.default)
        default = ... if is_object else each.default
        parameters.append(each.replace(annotation=each.empty, default=default))
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def _settings() -> Iterator[str]:
    return (f"setting {key}" for key, setting in walk() if not setting.is_section)


def _presets() -> Iterator[str]:
    return (f"preset {path.parent.name}={path.stem}" for path in CONF.glob("*/*.yaml"))


def _flags() -> Iterator[str]:
    """From each command's help. Those of `build` and `check` that are settings are pinned as such."""
    settings = {f"--{key}" for key, _ in walk()}
    actions = [f"op {action}" for action in ("check", "generate", "debug")]
    for command in [*COMMANDS, *actions]:
        name, *action = command.split()
        with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
            COMMANDS[name]([*action, "--help"])
        yield f"command {command}"
        flags = set(re.findall(r"(?m)(?:^  |(?<=\S), )(--?[a-z][\w.-]*)", shown.getvalue())) - {
            "-h",
            "--help",
        }
        yield from (
            f"command {command} {flag}" for flag in flags - (settings if "--input" in flags else set())
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--allow-removal", action="store_true", help="For what no release has had.")
    allow_removal = parser.parse_args().allow_removal
    lines = interface()
    if gone := sorted(set(PIN.read_text(encoding="utf-8").splitlines()) - set(lines)):
        print("Removed or changed:", *gone, sep="\n  ")
        if not allow_removal:
            sys.exit(f"{PIN.name} is unchanged.")
    PIN.write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
