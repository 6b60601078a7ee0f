"""Text and file names as other systems save them."""

import codecs
import unicodedata

CODE_PAGE = "gb18030"  # of Chinese Windows


def decode(data: bytes) -> str:
    """UTF-8, UTF-16 with its mark, or else `CODE_PAGE`."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode(CODE_PAGE, errors="replace")


def member_name(path: str) -> str:
    """One spelling for a path, whichever system wrote it."""
    parts = unicodedata.normalize("NFC", path).replace("\\", "/").split("/")
    return "/".join(part for part in parts if part not in ("", "."))
