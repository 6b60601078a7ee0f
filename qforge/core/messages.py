"""The parts that many messages share."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from qforge.core.errors import UserError, did_you_mean

_MOST_NAMES_SHOWN = 5


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def abridged(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMES_SHOWN
    return ", ".join(names[:_MOST_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def require_known(name: str, known: Collection[str], lack: str) -> None:
    """`lack` is the message up to the name, as in "quant.state_pairs: the model has no input"."""
    if name not in known:
        raise UserError(f"{lack} {name!r}.{did_you_mean(name, known)}")


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Starts the message of a `UserError` with `culprit`."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{culprit}: {error}") from error


@contextmanager
def explaining_os_errors(failure: str) -> Iterator[None]:
    """For a file or folder of the user's choosing. `failure` says what cannot be done with it."""
    try:
        yield
    except OSError as error:
        raise UserError(f"{failure}: {error.strerror}.") from error
