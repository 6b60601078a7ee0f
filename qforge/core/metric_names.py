"""Whether more or less of the user's metric is better. The verdict, searches and sweeps all ask here."""

import re

_ERROR_WORD = re.compile(
    r"err|errors?|loss(es)?|perplexity|ppl|dist(ances?|ortion)?|[wcde]er|r?mse|mae|fid|epe"
)
_NEGATED = re.compile(r"(neg|negated|negative|inverse|(one |1 )?minus|1) ")


def is_error(name: str) -> bool:
    """True of `word_error_rate` and `topError`, but not of `terrain_iou` or `neg_loss`."""
    words = _words(name)
    return any(map(_ERROR_WORD.fullmatch, words)) and not _NEGATED.match(" ".join(words))


def merit(name: str, value: float) -> float:
    """The value with a sign that makes higher better.

    Only a loss can really be below zero. Any other error that is has been negated by the user already.
    """
    if not is_error(name):
        return value
    return -value if "loss" in _words(name) else -abs(value)


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+", name)]
