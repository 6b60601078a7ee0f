"""The command line: Hydra's `key=value` form, and Pulsar2-style subcommands."""

import sys
from collections.abc import Sequence

from qforge.cli.terminal import INTERRUPTED, exit_status


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    try:
        return exit_status(lambda: _dispatch(list(sys.argv[1:] if arguments is None else arguments)))
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return INTERRUPTED


def _dispatch(arguments: list[str]) -> int | None:
    # Imported here so that Ctrl-C is already handled while they load.
    from qforge.cli import hydra_entry
    from qforge.cli.commands import COMMANDS

    if arguments and arguments[0] in COMMANDS:
        return COMMANDS[arguments[0]](arguments[1:])
    return hydra_entry.run(arguments)
