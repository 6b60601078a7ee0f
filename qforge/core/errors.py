"""The failures that are not our bugs. Each maps to one exit status."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """The user's input is at fault (exit 2). The message names the file, field or node."""


class CheckFailed(Exception):
    """A check of our own result did not hold (exit 3)."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, with the nearest valid names; empty if none is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = get_close_matches(name.lower(), by_lower_case, n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(repr(by_lower_case[n]) for n in nearest)}?" if nearest else ""
