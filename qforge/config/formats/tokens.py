"""The tokens of JSON and prototxt, whose stock parsers cannot tell us the line of a value."""

import re

from qforge.config.formats.document import Malformed

# \s covers the ideographic space U+3000, which published configs contain.
_GAP = re.compile(r"(?:[\s\ufeff]+|(?://|#)[^\n]*|/\*.*?\*/)*+", re.DOTALL)
_TOKEN = re.compile(r""""(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'|[\w.+-]+|.|\Z""")


class Tokens:
    def __init__(self, text: str) -> None:
        self._text = text
        self._end = 0
        self.next = ""
        """The token about to be taken; empty at the end of the text."""
        self.line = 1
        self.take()

    def take(self) -> str:
        taken = self.next
        gap = _GAP.match(self._text, self._end)
        token = gap and _TOKEN.match(self._text, gap.end())
        assert gap and token  # both match the empty text
        self.line += gap[0].count("\n")
        self.next, self._end = token[0], token.end()
        return taken

    def skip(self, *tokens: str) -> bool:
        """Takes the next token if it is one of these."""
        found = self.next in tokens
        if found:
            self.take()
        return found

    @property
    def at_string(self) -> bool:
        return len(self.next) > 1 and self.next[0] in "\"'"

    def unexpected(self, wanted: str) -> Malformed:
        found = {"": "the end of the file", '"': "a string that is never closed"}.get(self.next)
        return Malformed(self.line, f"expected {wanted}, found {found or repr(self.next[:40])}.")
