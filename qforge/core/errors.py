"""The failures that are not our bugs. Each maps to one exit status."""

import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

# Torch and ONNX Runtime mostly raise a plain RuntimeError for these.
_NO_GPU_MEMORY = re.compile("CUDA out of memory|CUDA error: out of memory|CU[A-Z]+_STATUS_ALLOC_FAILED")
_NO_HOST_MEMORY = re.compile("(can't|Cannot|Failed to) allocate memory|bad_alloc")


class UserError(Exception):
    """The user's input is at fault (exit 2). The message names the file, field or node."""


class CheckFailed(Exception):
    """A check of our own result did not hold (exit 3)."""


@contextmanager
def explaining_lack_of_memory() -> Iterator[None]:
    """Running out of memory is no bug of ours, whichever library notices it."""
    try:
        yield
    except (UserError, CheckFailed):
        raise
    except Exception as error:
        if _NO_GPU_MEMORY.search(str(error)):
            raise UserError(
                "The GPU ran out of memory. Free it of other programs, use smaller input_shapes, "
                "or set quant.device=cpu."
            ) from error
        if isinstance(error, MemoryError) or _NO_HOST_MEMORY.search(str(error)):
            raise UserError(
                "This machine ran out of memory. Use smaller input_shapes or fewer samples, "
                "or lower quant.memory_budget_gb."
            ) from error
        raise


def described(error: Exception) -> str:
    """What the user's own code raised, and where."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    where = "" if place.filename.startswith("<") else f" ({place.filename}, line {place.lineno})"
    return f"{type(error).__name__}: {error}{where}."


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, with the nearest valid names; empty if none is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = get_close_matches(name.lower(), by_lower_case, n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(repr(by_lower_case[n]) for n in nearest)}?" if nearest else ""


def is_near_miss(name: str, known: Iterable[str]) -> bool:
    """Whether `name` is a typo of a known name: misspelt, cut short, or with more letters at its end."""
    name, names = name.lower(), [candidate.lower() for candidate in known]
    return bool(get_close_matches(name, names, cutoff=0.8 if len(name) > 5 else 0.65)) or any(
        (len(name) > 3 and other.startswith(name))
        or (name.startswith(other) and name[len(other) :].isalpha())
        for other in names
    )
