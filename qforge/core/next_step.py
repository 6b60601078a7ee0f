"""What a user does after a build, as the stage that wrote the files tells it."""

from typing import NamedTuple


class NextStep(NamedTuple):
    text: str
    command: str = ""
    """For a shell that is in the output folder."""
