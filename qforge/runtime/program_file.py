"""The .qfx file: a signature, a format version, a SHA-256, then a safetensors archive.

The archive holds the arrays of `qforge.runtime.encoding`.
"""

import hashlib
import struct
import zlib
from pathlib import Path

import safetensors.numpy

from qforge.errors import UserError
from qforge.files import replacing
from qforge.runtime.encoding import decode, encode
from qforge.runtime.executable import Executable
from qforge.runtime.program import Program

FORMAT_VERSION = 1
SIGNATURE = b"\x89QFX\r\n\x1a\n"  # as in PNG, a transfer in text mode cannot leave this intact
_HEADER = struct.Struct("<8sQ32s")
_VENDOR_OP_TYPE = b"\x22\x08neu mode"  # as the op_type field of an ONNX node


def save_executable(executable: Executable, path: Path) -> None:
    archive = safetensors.numpy.save(encode(executable))
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(_HEADER.pack(SIGNATURE, FORMAT_VERSION, hashlib.sha256(archive).digest()))
        file.write(archive)


def load_program(source: Path | str | bytes) -> Program:
    """Just the integer graph, at the main shapes."""
    return load_executable(source).groups[0].program


def load_executable(source: Path | str | bytes) -> Executable:
    """Reads a file, or the bytes of one."""
    if isinstance(source, bytes):
        return _parse(source, "The model given as bytes")
    try:
        content = Path(source).read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read the model {source}: {error.strerror}.") from None
    return _parse(content, str(source))


def refuse_vendor_file(content: bytes, name: str) -> None:
    if _VENDOR_OP_TYPE in content:
        raise UserError(
            f"{name} was compiled by Pulsar2. Its instructions are private to the vendor, so it runs only "
            "on a board or in `pulsar2 run`. Use the compiled.qfx that `qforge build` writes."
        )


def _parse(content: bytes, name: str) -> Executable:
    if not content.startswith(SIGNATURE):
        refuse_vendor_file(content, name)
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
    try:
        return decode(safetensors.numpy.load(archive))
    except (
        safetensors.SafetensorError,
        zlib.error,
        LookupError,
        TypeError,
        ValueError,
        RecursionError,
    ) as error:
        raise UserError(f"{name} is not a valid program ({type(error).__name__}: {error}).") from None
