"""`qforge key=value ...`: one build, or a sweep of them."""

import argparse
import textwrap
from contextlib import ExitStack

import yaml

from qforge.cli.commands import COMMANDS, start_build
from qforge.cli.flags import Parser, described
from qforge.cli.terminal import DONE, Terminal
from qforge.config.paths import CONF
from qforge.config.tree import to_data, walk
from qforge.core import events
from qforge.core.errors import UserError, did_you_mean

_USAGE = """\
qforge [-m] [GROUP=NAME ...] [KEY=VALUE ...]
       qforge build|check|compare|run|inspect|init|copy-demo|install-rknn|op|version ..."""

_EVERYDAY_KEYS = (
    *("input", "input_shapes"),
    *(f"calibration.{key}" for key in ("dataset", "size", "mean", "std", "color", "fit")),
)

_EPILOG = """\
examples:
  qforge quant=adaround target=ax650                      the bundled demo
  qforge model=resnet18 calibration.dataset=images/       any timm model, by name
  qforge input=model.onnx calibration.dataset=images/     your own model
  qforge config=pulsar2.json quant=brecq                  a Pulsar2 config with a better method
  qforge -m quant=minmax,adaround quant.weight_bits=4,8   a sweep
  qforge -m sweep=latency                                 a search for accuracy against latency

groups:
{groups}

keys for your own model (`qforge build --help` lists them all):
{keys}
  The model gets (pixel - mean) / std, with pixels in 0..255: calibration.mean=[123.7,116.3,103.5]

commands (each has its own --help):
  build         build from a Pulsar2 or gxnpuc config and flags; its help lists the keys
  check         validate a config, and a model against the target
  compare       a table and a plot of several builds, or of a sweep
  run           run a model on .bin files
  inspect       print what a compiled model holds
  init          write a starter config for a model
  copy-demo     copy the demo's model and data, to practise on
  op            check, generate or debug an Ascend operator
  install-rknn  install the compiler for Rockchip's chips
  version       print the version"""


def run(arguments: list[str]) -> int:
    if arguments and "=" not in arguments[0] and not arguments[0].startswith(("-", "~")):
        word = arguments[0]
        hint = f" Write input={word}." if word.endswith(".onnx") else did_you_mean(word, COMMANDS)
        raise UserError(f"{word!r} is neither a command nor key=value.{hint} See `qforge --help`.")
    if "--config" in arguments:
        raise UserError("Write `qforge build --config FILE`, or `qforge config=FILE`.")
    options = _parser().parse(arguments)
    from qforge.config.composition import composing

    with ExitStack() as stack:
        with events.listening(terminal := Terminal()):
            composer = stack.enter_context(
                composing(options.overrides, config_dir=options.config_dir, multirun=options.multirun)
            )
            config = None if composer.is_sweep and not options.cfg else composer.single_run()
        if config is None:  # outside `listening`, since each build has its own console
            from qforge.cli.sweep import sweep

            return sweep(composer)
    if options.cfg:
        print(yaml.safe_dump(to_data(config), sort_keys=False, allow_unicode=True), end="")
    else:
        start_build(config, terminal.warnings)
    return DONE


def _parser() -> Parser:
    groups = "\n".join(
        f"  {folder.name + '=':<13}{' '.join(sorted(path.stem for path in folder.glob('*.yaml')))}"
        for folder in sorted(CONF.glob("*/"))
    )
    keys = "\n".join(
        textwrap.fill(
            described(setting), 110, initial_indent=f"  {key + '=':<24}", subsequent_indent=" " * 26
        )
        for key, setting in walk(into_lists=False)
        if key in _EVERYDAY_KEYS or key.startswith("eval.")
    )
    parser = Parser(
        "qforge",
        "Quantize an ONNX model and compile it for an NPU.",
        usage=_USAGE,
        epilog=_EPILOG.format(groups=groups, keys=keys),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("overrides", nargs="*", help=argparse.SUPPRESS)
    add("-m", "--multirun", action="store_true", help="Build every combination of comma-separated values.")
    add("-cd", "--config-dir", metavar="DIR", help="Also look here for groups, such as quant/mine.yaml.")
    add("-c", "--cfg", choices=["job"], help="Print the resolved config and stop.")
    # Accepted because Hydra's users type it. We always resolve.
    add("--resolve", action="store_true", help=argparse.SUPPRESS)
    return parser
