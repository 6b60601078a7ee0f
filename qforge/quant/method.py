"""What methods of every kind share: a name, options, and a place in the build's one list of methods."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any, ClassVar, TypeVar

from qforge.config.methods import SWITCHES
from qforge.config.plugin_options import files_in, options_from
from qforge.config.schema import QuantConfig
from qforge.core.errors import UserError, did_you_mean
from qforge.reuse.software import code_of


class Method:
    """The base class of the six kinds of method. Subclass one of those, not this."""

    name = ""
    """As registered."""
    Options: ClassVar[type | None] = None
    """A dataclass of its own settings, which are given under `quant.plugin_settings.<name>`."""
    reads: ClassVar[str] = ""
    """The `quant` keys that it reads, besides its bases' keys, as space-separated glob patterns."""
    fits_blocks: ClassVar[bool] = False
    chosen_by: ClassVar[str] = "quant.extra_methods"

    def __init__(self, settings: QuantConfig) -> None:
        self.settings = settings

    @cached_property
    def options(self) -> Any:
        return options_of(type(self), self.settings)


_Kind = TypeVar("_Kind", bound=Method)


class Registry(dict[str, type[Any]]):
    """The classes that one setting can name. A later class replaces an earlier one of the same name."""

    def __init__(self, key: str) -> None:
        self._key = key

    def adding(self, name: str) -> Callable[[type[_Kind]], type[_Kind]]:
        _load_built_in()

        def add(method: type[_Kind]) -> type[_Kind]:
            if getattr(method, "chosen_by", None) != self._key:
                raise UserError(
                    f"{name} is not of a kind that {self._key} takes; see docs/reference/extending.md."
                )
            self[name] = method
            method.name = vars(method).get("name") or name
            return method

        return add

    def find(self, name: str) -> type[Any]:
        _load_built_in()
        if name not in self:
            raise UserError(
                f"{self._key}: there is no {name!r}; is its module in `plugins`?{did_you_mean(name, self)}"
            )
        return self[name]


def _load_built_in() -> None:
    """The built-in methods register themselves on import, exactly as a plug-in's do."""
    import_module("qforge.methods")


OBSERVERS = Registry("quant.calibration_method")
METHODS = Registry("quant.extra_methods")


def register_method(name: str) -> Callable[[type[_Kind]], type[_Kind]]:
    """Class decorator for any kind but an observer: makes `quant.extra_methods=[name]` use it."""
    return METHODS.adding(name)


def chosen_methods(settings: QuantConfig, kind: type[Any] = Method) -> list[type[Any]]:
    """The build's methods of that kind, in order: the observer, those switched on, then the extra ones."""
    names = {name for switch, name in SWITCHES.items() if getattr(settings, switch)}
    if settings.init == "solve" and any(
        METHODS.find(name).fits_blocks for name in (*names, *settings.extra_methods)
    ):
        names.add("Solver")
    ordered = [*(name for name in SWITCHES.values() if name in names), *settings.extra_methods]
    methods = [OBSERVERS.find(settings.calibration_method), *map(METHODS.find, ordered)]
    return [method for method in methods if issubclass(method, kind)]


def learns(settings: QuantConfig) -> bool:
    """Whether any block method or weight rounding runs."""
    return settings.finetune_epochs > 0 and any(method.fits_blocks for method in chosen_methods(settings))


def check_methods(settings: QuantConfig) -> None:
    """Raises `UserError` for a method that is not registered, or whose options are wrong."""
    for method in chosen_methods(settings):
        options_of(method, settings)


def options_of(method: type[Method], settings: QuantConfig) -> Any:
    return method.Options and options_from(settings.plugin_settings, method.name, method.Options)


@dataclass(frozen=True)
class MethodsIdentity:
    """Part of a checkpoint's key: the methods' code, and the files that their options name."""

    settings: QuantConfig

    @property
    def identity(self) -> object:
        methods = chosen_methods(self.settings)
        files = [file for method in methods for _, file in files_in(options_of(method, self.settings))]
        return code_of(methods), [file.read_bytes() for file in files]
