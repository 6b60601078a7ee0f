"""The .qfx file: a signature, a format version, a SHA-256, then a safetensors archive.

The archive holds the arrays of `qforge.runtime.encoding`.
"""

import hashlib
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import safetensors.numpy

from qforge.core.errors import CheckFailed, UserError
from qforge.core.files import replacing
from qforge.core.messages import explaining_os_errors
from qforge.runtime.decoding import decode
from qforge.runtime.encoding import encode
from qforge.runtime.executable import Executable

FORMAT_VERSION = 1
SIGNATURE = b"\x89QFX\r\n\x1a\n"  # as in PNG, a transfer in text mode cannot leave this intact
_HEADER = struct.Struct("<8sQ32s")
_VENDOR_OP_TYPE = b"\x22\x08neu mode"  # as the op_type field of an ONNX node
_UNNAMED = "The model given as bytes"
_INVALID = (
    *(safetensors.SafetensorError, zlib.error, CheckFailed),
    *(LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError),
)


def save_executable(executable: Executable, path: Path) -> None:
    archive = safetensors.numpy.save(encode(executable))
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(_HEADER.pack(SIGNATURE, FORMAT_VERSION, hashlib.sha256(archive).digest()))
        file.write(archive)


def load_executable(source: Path | str | bytes) -> Executable:
    """Reads a file, or the bytes of one."""
    if isinstance(source, bytes):
        return _parse(source, _UNNAMED)
    with explaining_os_errors(f"Cannot read the model {source}"):
        content = Path(source).read_bytes()
    return _parse(content, str(source))


@contextmanager
def blaming_file(source: Path | str | bytes) -> Iterator[None]:
    """Blames the file for errors on loading or running it, as a checksum does not prove it valid."""
    try:
        yield
    except _INVALID as error:
        name = _UNNAMED if isinstance(source, bytes) else source
        raise UserError(f"{name} is not a valid program ({type(error).__name__}: {error}).") from error


def _refuse_vendor_file(content: bytes, name: str) -> None:
    if _VENDOR_OP_TYPE in content:
        raise UserError(
            f"{name} was compiled by Pulsar2. Its instructions are private to the vendor, so it runs only "
            "on a board or in `pulsar2 run`. Use the compiled.qfx that `qforge build` writes."
        )


def _parse(content: bytes, name: str) -> Executable:
    if not content.startswith(SIGNATURE):
        _refuse_vendor_file(content, name)
        raise UserError(f"{name} is not a qforge program. Use the compiled.qfx that `qforge build` writes.")
    if len(content) < _HEADER.size:
        raise UserError(f"{name} is damaged: it ends inside its header. Copy or build it again.")
    _, version, checksum = _HEADER.unpack_from(content)
    if version != FORMAT_VERSION:
        advice = "Upgrade qforge" if version > FORMAT_VERSION else "Build it again"
        raise UserError(f"{name} is in format {version}, and this qforge reads {FORMAT_VERSION}. {advice}.")
    archive = content[_HEADER.size :]
    if hashlib.sha256(archive).digest() != checksum:
        raise UserError(f"{name} is damaged: its checksum does not match. Copy or build it again.")
    with blaming_file(name):
        return decode(safetensors.numpy.load(archive))
