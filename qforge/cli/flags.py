"""Argument parsing, with a Pulsar2-style flag for each setting of the schema."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from qforge.config.tree import OPEN_NAMES, Setting, walk
from qforge.core.errors import UserError, did_you_mean

_METAVARS = {bool: "true|false", int: "N", float: "X", str: "TEXT"}


class Parser(argparse.ArgumentParser):
    """Fails with one line that names the nearest flag, where argparse would print all of its usage."""

    def __init__(self, prog: str, description: str, **options: Any) -> None:
        super().__init__(prog, description=description, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message.removesuffix('.')}. See `{self.prog} --help`.")

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        parsed, unknown = self.parse_known_intermixed_args(arguments)
        if unknown:
            hint = did_you_mean(unknown[0].partition("=")[0], self._option_string_actions)
            if not unknown[0].startswith("-") and "=" in unknown[0]:
                hint = " The key=value form takes no subcommand: `qforge config=FILE key=value`."
            raise UserError(f"Unknown argument {unknown[0]!r}.{hint} See `{self.prog} --help`.")
        return parsed


def described(setting: Setting, choices: Sequence[Any] = ()) -> str:
    about = setting.doc
    if choices := choices or setting.allowed:
        about += f" One of {', '.join(str(choice) for choice in choices if choice != '')}."
    return about if setting.default in (None, "", []) else f"{about} Default: {setting.default}."


def parse_setting_flags(
    command: str, description: str, arguments: Sequence[str]
) -> tuple[str | None, dict[str, Any]]:
    """The `--config` file, and the settings that were typed, as text under their dotted names."""
    parser = Parser(f"qforge {command}", description, usage="%(prog)s [--config FILE] [--SETTING VALUE ...]")
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="A Pulsar2 config (JSON, YAML, TOML or prototxt) or a gxnpuc one; - for standard input.",
    )
    parser.add_argument("-m", "--meminfo", action="store_true", help="Short for --gx.memory_info.")
    for key, setting in walk(into_lists=False):
        if setting.is_section or setting.kind in (dict, Any):
            continue
        choices = [*setting.allowed, *OPEN_NAMES.get(tuple(key.split(".")), ())]
        options: dict[str, Any] = {"metavar": "NAME" if choices else _METAVARS[setting.kind]}
        if setting.is_list:
            options["nargs"] = "*"
        elif setting.kind is bool:
            options |= {"nargs": "?", "const": True}
        parser.add_argument(
            f"--{key}",
            default=argparse.SUPPRESS,
            help=described(setting, choices).replace("%", "%%"),
            **options,
        )
    flags = vars(parser.parse(arguments))
    if flags.pop("meminfo"):
        flags["gx.memory_info"] = True
    return flags.pop("config"), flags
