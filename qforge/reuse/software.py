"""Hashes the code that a cached result came from: ours, our libraries' and the user's."""

import importlib.metadata
import platform
import sys
import sysconfig
import uuid
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path

from qforge.reuse.fingerprint import fingerprint

_LIBRARIES = ("numpy", "onnx", "onnx-ir", "onnx2torch", "onnxruntime", "onnxslim", "pillow", "torch")
_VERSIONED = ("qforge", "torch", "onnx2torch", "functools", "builtins")
_OURS = Path(__file__).parents[1]


def software(plugins: Iterable[str]) -> str:
    """Covers each plug-in's whole package, and every loaded module that is not an installed one."""
    return fingerprint(_installation(), [_package(name) for name in plugins], _contents(_loose_modules()))


def code_of(functions: Sequence[Callable[..., object]]) -> list[object]:
    """Identifies classes or functions, which may be a plug-in's, by their names and their packages."""
    named = [getattr(function, "__qualname__", type(function).__qualname__) for function in functions]
    modules = {getattr(function, "__module__", None) or "builtins" for function in functions}
    return [named, *map(_package, sorted(modules))]


@cache
def _installation() -> str:
    """Hashes our source files, since a checkout changes without a new version number."""
    versions = [_version(library) for library in _LIBRARIES]
    return fingerprint(sys.version, platform.machine(), versions, _contents(_OURS.rglob("*.py")))


def _version(library: str) -> str:
    try:
        return importlib.metadata.version(library)
    # It may be installed under another name, as onnxruntime-gpu is.
    except importlib.metadata.PackageNotFoundError:
        return getattr(sys.modules.get(library), "__version__", "")


def _package(module_name: str) -> list[str]:
    top = module_name.partition(".")[0]
    if top in _VERSIONED:
        return []
    file = getattr(sys.modules.get(top), "__file__", None)
    if file and Path(file).name == "__init__.py":
        return _contents(Path(file).parent.rglob("*.py"))
    file = getattr(sys.modules.get(module_name), "__file__", None)
    if file and Path(file).is_file():
        return _contents([Path(file)])
    return [uuid.uuid4().hex]  # code typed into a notebook has no file to hash, so never reuse its results


def _loose_modules() -> Iterable[Path]:
    installed = (str(_OURS), *(sysconfig.get_path(name) for name in ("stdlib", "scripts")))
    for module in list(sys.modules.values()):
        # Some modules invent any attribute that is asked for.
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and not file.startswith(installed) and "-packages" not in file:
            yield Path(file)


def _contents(files: Iterable[Path]) -> list[str]:
    digests = []
    for file in sorted(set(files)):
        try:
            digests.append(fingerprint(file.read_bytes()))
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            continue
        except OSError:  # it may have changed, so never reuse its results
            digests.append(uuid.uuid4().hex)
    return digests
