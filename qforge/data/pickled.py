"""The NumpyObject format, a pickled dict of arrays, read without Python's unpickler.

The unpickler calls whatever a file names. Even with no name allowed, a few bytes can make it allocate
gigabytes or hash a tuple for years, and NumPy's constructors can be made to treat bytes as pointers. So the
opcodes that `np.save` writes are followed here, into the inert stand-ins below, and the arrays are built from
those.
"""

import pickletools
from typing import IO, Any

import numpy as np

from qforge.core.errors import UserError

MAX_OPCODES = 200_000

_LITERALS = (
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"),
    *("SHORT_BINUNICODE", "BINUNICODE", "SHORT_BINBYTES", "BINBYTES"),
)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        self.code, self.byte_order = code, ""

    def set_state(self, state: tuple[Any, ...]) -> None:
        self.byte_order = state[1]


class _Array:
    def __init__(self, *_: object) -> None: ...

    def set_state(self, state: tuple[Any, ...]) -> None:
        self.shape, self.dtype, self.fortran_order, self.content = state[-4:]

    def build(self) -> np.ndarray:
        dtype = np.dtype("".join([self.dtype.byte_order, self.dtype.code]))
        if dtype.kind not in "biuf":
            raise ValueError(f"an array holds {dtype}")
        flat = np.frombuffer(self.content, dtype)
        return flat.reshape(self.shape, order="F" if self.fortran_order else "C")


class _Scalar(_Array):
    def __init__(self, dtype: _Dtype, content: bytes) -> None:
        self.set_state(((), dtype, False, content))


def read_array_dict(file: IO[bytes]) -> dict[str, np.ndarray]:
    """Reads what `np.save(path, {name: array})` writes after the header."""
    try:
        match _Machine().run(file):
            case _Array(content=[dict() as entries]):
                return {name: _build(name, value) for name, value in entries.items()}
        raise ValueError("it holds another kind of object")
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, SyntaxError) as error:
        raise UserError(f"it is not a pickled dict of arrays: {error}.") from error


def _build(name: str, value: object) -> np.ndarray:
    if isinstance(value, _Array):
        return value.build()
    if isinstance(value, int | float) and np.asarray(value).dtype.kind != "O":
        return np.asarray(value)
    raise ValueError(f"{name!r} is a {type(value).__name__}")


class _Machine:
    """Pickle's stack machine, as `pickletools` documents it."""

    def __init__(self) -> None:
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def run(self, file: IO[bytes]) -> Any:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(file)):
            if count == MAX_OPCODES:
                raise ValueError(f"it has more than {MAX_OPCODES:,} opcodes")
            self._step(opcode.name, argument)
        return self._stack.pop()

    def _step(self, opcode: str, argument: Any) -> None:
        stack = self._stack
        match opcode:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self._marks.append(len(stack))
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "EMPTY_LIST" | "EMPTY_DICT":
                stack.append([] if opcode == "EMPTY_LIST" else {})
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._take(None if opcode == "TUPLE" else int(opcode[-1]))))
            case "APPEND" | "APPENDS":
                items = self._take(1 if opcode == "APPEND" else None)
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._take(2 if opcode == "SETITEM" else None)
                stack[-1].update(zip(map(_key, items[::2]), items[1::2], strict=True))
            case "GLOBAL" | "STACK_GLOBAL":
                stack.append(_stand_in(*(self._take(2) if argument is None else argument.split(" ", 1))))
            case "REDUCE":
                stand_in, arguments = self._take(2)
                stack.append({} if stand_in is dict else stand_in(*arguments[:3]))
            case "BUILD":
                state = stack.pop()
                stack[-1].set_state(state)
            case _ if opcode in _LITERALS or opcode in _CONSTANTS:
                stack.append(_CONSTANTS.get(opcode, argument))
            case _:
                raise ValueError(f"it has the opcode {opcode}, which no array needs")

    def _take(self, count: int | None) -> list[Any]:
        """The top `count` items; for None, all since the last mark."""
        start = self._marks.pop() if count is None else -count
        items, self._stack[start:] = self._stack[start:], []
        return items


def _key(key: object) -> str:
    if not isinstance(key, str | int):
        raise ValueError(f"a key is a {type(key).__name__}")
    return str(key)


def _stand_in(module: str, name: str) -> type:
    if not isinstance(name, str):
        raise ValueError("a name is not text")
    match module.split(".")[0], name:
        case "numpy", "_reconstruct" | "ndarray":
            return _Array
        case "numpy", "scalar":
            return _Scalar
        case "numpy", "dtype":
            return _Dtype
        case "collections", "OrderedDict":
            return dict
    raise ValueError(f"it refers to {module}.{name}, which is never loaded")
