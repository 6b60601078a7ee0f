"""The NumpyObject format, a pickled dict of arrays, read without running anything that it names.

Not even NumPy's constructors are called, since they can be made to treat bytes as pointers.
The pickle only fills in the inert stand-ins below, and the arrays are built from those.
"""

import pickle
from collections import OrderedDict
from typing import IO, Any

import numpy as np

from qforge.errors import UserError


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code  # the byte order


class _Array:
    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.shape, self.dtype, self.fortran_order, self.content = state[-4:]

    def build(self) -> np.ndarray:
        dtype = np.dtype(self.dtype.code)
        if dtype.kind not in "biuf":
            raise ValueError(f"an array holds {dtype}")
        return np.frombuffer(self.content, dtype).reshape(
            self.shape, order="F" if self.fortran_order else "C"
        )


class _Scalar(_Array):
    def __init__(self, dtype: _Dtype, content: bytes) -> None:
        self.__setstate__(((), dtype, False, content))


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        match module.split(".")[0], name:
            case "numpy", "_reconstruct" | "ndarray":
                return _Array
            case "numpy", "scalar":
                return _Scalar
            case "numpy", "dtype":
                return _Dtype
            case "collections", "OrderedDict":
                return OrderedDict
        raise ValueError(f"it refers to {module}.{name}, which is never loaded")


def read_array_dict(file: IO[bytes]) -> dict[str, np.ndarray]:
    """Reads what `np.save(path, {name: array})` writes after the header."""
    try:
        match _Unpickler(file).load():
            case _Array(content=[dict() as entries]):
                return {str(name): _build(name, value) for name, value in entries.items()}
        raise ValueError("it holds another kind of object")
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(f"it is not a pickled dict of arrays: {error}.") from error


def _build(name: object, value: object) -> np.ndarray:
    if isinstance(value, _Array):
        return value.build()
    if isinstance(value, int | float) and np.asarray(value).dtype.kind != "O":
        return np.asarray(value)
    raise ValueError(f"{name!r} is a {type(value).__name__}")
