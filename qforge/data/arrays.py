"""Arrays from .npy, .npz and .bin files. Sizes are checked before anything is allocated."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qforge.core.errors import UserError, did_you_mean
from qforge.core.files import file_stems
from qforge.core.graph import Sample, TensorSpec
from qforge.data.archive import DAMAGED, MAX_MEMBER_BYTES, open_zip
from qforge.data.pickled import read_array_dict

NUMPY_SUFFIXES = (".npy", ".npz")
RAW_SUFFIXES = (".bin", ".raw")

Shape = tuple[int, ...]


@dataclass(frozen=True)
class ArrayDecoder:
    """Gives each of `inputs` its array, in the input's type and the file's shape."""

    inputs: Sequence[TensorSpec]
    one_for_all: bool = False
    """Whether a lone array may feed several inputs, as under Pulsar2's DEFAULT."""

    def decode(self, name: str, data: bytes) -> Sample:
        ending = name.lower()
        if ending.endswith(RAW_SUFFIXES):
            return {spec.name: as_input_type(_read_raw(data, spec), spec) for spec in self.inputs}
        content = _read_npz(data) if ending.endswith(".npz") else _read_npy(data)
        return {spec.name: as_input_type(self._pick(content, spec), spec) for spec in self.inputs}

    def check(self, name: str, data: bytes) -> dict[str, Shape]:
        return {tensor: array.shape for tensor, array in self.decode(name, data).items()}

    def _pick(self, arrays: np.ndarray | dict[str, np.ndarray], spec: TensorSpec) -> np.ndarray:
        if isinstance(arrays, np.ndarray):
            if len(self.inputs) > 1 and not self.one_for_all:
                raise UserError(f"it is one array, for {len(self.inputs)} inputs. Save them as an .npz file.")
            return arrays
        for key in (spec.name, file_stems([spec.name])[spec.name]):
            if key in arrays:
                return arrays[key]
        if len(arrays) == len(self.inputs) == 1:
            return next(iter(arrays.values()))
        hint = did_you_mean(spec.name, arrays)
        raise UserError(f"it has no array for the input {spec.name!r}, only {sorted(arrays)}.{hint}")


def holds_one_array(name: str, data: bytes) -> bool:
    """Whether the file holds one array, not one for each input. Its decoder reports any damage."""
    if not name.lower().endswith(".npy"):
        return not name.lower().endswith(".npz")
    try:
        return isinstance(_read_npy(data), np.ndarray)
    except UserError:
        return False


def read_array(data: bytes, where: str) -> np.ndarray:
    try:
        array = _read_npy(data)
        if not isinstance(array, np.ndarray) or not np.isfinite(array).all():
            raise UserError("it is not an array of finite numbers.")
    except UserError as error:
        raise UserError(f"Cannot use {where}: {error}") from error
    return array


def as_input_type(array: np.ndarray, spec: TensorSpec) -> np.ndarray:
    """A copy in the input's type. Floats may lose precision; nothing else may change.

    An infinity stays, as additive attention masks hold them.
    """
    if array.dtype.kind == "f" and np.isnan(array).any():
        raise UserError(f"it holds NaN at {np.argwhere(np.isnan(array))[0].tolist()}.")
    with np.errstate(over="ignore", invalid="ignore"):
        converted = array.astype(spec.dtype, order="C")
    intact = converted == array if spec.dtype.kind in "biu" else np.isinf(converted) == np.isinf(array)
    if not intact.all():
        raise UserError(
            f"the input {spec.name!r} is {spec.dtype}, which cannot hold its {array.dtype} value "
            f"{array[~intact].flat[0]}."
        )
    return converted


def _read_raw(data: bytes, spec: TensorSpec) -> np.ndarray:
    size = math.prod(spec.shape) * spec.dtype.itemsize
    if len(data) != size:
        raise UserError(
            f"it has {len(data):,} bytes, but the input {spec.name!r} "
            f"({spec.dtype}, shape {list(spec.shape)}) takes {size:,}."
        )
    return np.frombuffer(data, spec.dtype).reshape(spec.shape)


def _read_npy(data: bytes) -> np.ndarray | dict[str, np.ndarray]:
    file = io.BytesIO(data)
    try:
        old = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, fortran_order, dtype = read_header(file)
    except Exception as error:  # the header is a Python literal, whose parser can raise anything
        raise UserError(f"it is not a .npy file ({error}).") from error
    if dtype.kind == "O":
        return read_array_dict(file)
    if dtype.kind not in "biuf":
        raise UserError(f"it holds {dtype}, not real numbers.")
    if any(not 0 <= size < 2**63 for size in shape):
        raise UserError("no array can have its shape.")
    if math.prod(shape) * dtype.itemsize > len(data) - file.tell():
        raise UserError(f"it is cut short: its header promises {dtype} of shape {list(shape)}.")
    try:
        return np.ndarray(shape, dtype, data, file.tell(), order="F" if fortran_order else "C")
    except (ValueError, TypeError, OverflowError) as error:
        raise UserError(f"no array can have its shape ({error}).") from error


def _read_npz(data: bytes) -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {}
    try:
        with open_zip(io.BytesIO(data)) as file:
            if sum(entry.file_size for entry in file.infolist()) > MAX_MEMBER_BYTES:
                raise UserError(f"it unpacks to more than the limit of {MAX_MEMBER_BYTES >> 20} MiB.")
            for entry in file.infolist():
                with file.open(entry) as member:
                    content = _read_npy(member.read(entry.file_size + 1))
                key = entry.filename.removesuffix(".npy")
                arrays |= {key: content} if isinstance(content, np.ndarray) else content
    except DAMAGED as error:
        raise UserError(f"it is not a whole .npz file ({error}).") from error
    return arrays
