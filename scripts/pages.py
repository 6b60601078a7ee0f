"""The pieces of Markdown that the generated reference pages share."""

import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

REFERENCE = Path(__file__).parents[1] / "docs/reference"
_WIDTH = 124


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |" for cells in lines)


def named_lists(lists: Iterable[tuple[str, Iterable[str]]]) -> str:
    """A bullet for each list, since long ones are hard to read in a table's cell."""
    bullets = (f"- **{name}:** {', '.join(sorted(items, key=str.lower))}." for name, items in lists)
    return "\n".join(textwrap.fill(bullet, _WIDTH, subsequent_indent="  ") for bullet in bullets)
