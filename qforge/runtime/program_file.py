"""The .qfx file: a signature, a format version, a SHA-256, then a safetensors archive.

The archive holds the constants and, as two more arrays of bytes, the graph in JSON and the host part.
"""

import hashlib
import json
import struct
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from qforge.errors import UserError
from qforge.files import replacing
from qforge.graph import TensorSpec
from qforge.runtime.kernels import KERNELS
from qforge.runtime.processors import Chain
from qforge.runtime.program import HostPart, Op, Port, Program, Tensor

FORMAT_VERSION = 1
SIGNATURE = b"\x89QFX\r\n\x1a\n"  # as in PNG, a transfer in text mode cannot leave this intact
_HEADER = struct.Struct("<8sQ32s")
_VENDOR_OP_TYPE = b"\x22\x08neu mode"  # as the op_type field of an ONNX node


def save_program(program: Program, path: Path) -> None:
    arrays = {f"constant/{name}": np.asarray(data, order="C") for name, data in program.constants.items()}
    arrays["graph"] = np.frombuffer(json.dumps(_describe(program), allow_nan=False).encode(), np.uint8)
    if program.host:
        arrays["host"] = np.frombuffer(program.host.model, np.uint8)
    archive = safetensors.numpy.save(arrays)
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(_HEADER.pack(SIGNATURE, FORMAT_VERSION, hashlib.sha256(archive).digest()))
        file.write(archive)


def load_program(source: Path | str | bytes) -> Program:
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


def _parse(content: bytes, name: str) -> Program:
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
        program = _assemble(safetensors.numpy.load(archive))
        _check_references(program)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise UserError(f"{name} is not a valid program ({type(error).__name__}: {error}).") from None
    return program


def _describe(program: Program) -> dict[str, Any]:
    def typed(item: Tensor | TensorSpec) -> dict[str, Any]:
        return asdict(item) | {"dtype": item.dtype.name}

    def port(port: Port) -> dict[str, Any]:
        return {"spec": typed(port.spec), "tensor": port.tensor, "chain": port.chain and port.chain.to_json()}

    return {
        "inputs": [port(each) for each in program.inputs],
        "outputs": [port(each) for each in program.outputs],
        "tensors": {name: typed(tensor) for name, tensor in program.tensors.items()},
        "ops": [asdict(op) for op in program.ops],
        "layer_outputs": program.layer_outputs,
        "host_inputs": program.host and program.host.inputs,
    }


def _assemble(arrays: dict[str, np.ndarray]) -> Program:
    def typed(fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {"shape": tuple(fields["shape"]), "dtype": np.dtype(fields["dtype"])}

    def port(fields: dict[str, Any]) -> Port:
        chain = None if fields["chain"] is None else Chain.from_json(fields["chain"])
        return Port(TensorSpec(**typed(fields["spec"])), fields["tensor"], chain)

    graph = json.loads(arrays.pop("graph").tobytes())
    host = HostPart(arrays.pop("host").tobytes(), graph["host_inputs"]) if "host" in arrays else None
    return Program(
        inputs=[port(fields) for fields in graph["inputs"]],
        outputs=[port(fields) for fields in graph["outputs"]],
        tensors={name: Tensor(**typed(fields)) for name, fields in graph["tensors"].items()},
        constants={name.removeprefix("constant/"): data for name, data in arrays.items()},
        ops=[Op(**fields | {"inputs": tuple(fields["inputs"])}) for fields in graph["ops"]],
        layer_outputs=graph["layer_outputs"],
        host=host,
    )


def _check_references(program: Program) -> None:
    written = {*program.constants, *(port.tensor for port in program.inputs)}
    for op in program.ops:
        if op.kind not in KERNELS:
            raise ValueError(f"no op is called {op.kind!r}")
        if op.output not in program.tensors or not written.issuperset(op.inputs):
            raise ValueError(f"the op that writes {op.output!r} uses a tensor that does not exist")
        written.add(op.output)
