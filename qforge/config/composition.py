"""Composing a `BuildConfig` with Hydra: defaults, then a config file, then groups, then typed values.

We drive Hydra's loader ourselves, since `@hydra.main` prints its own errors, exits with its own
status and makes folders before the config has been checked.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from os.path import expanduser
from pathlib import Path
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from qforge.config.config_file import ConfigFile, read_config_file
from qforge.config.conversion import not_one_of
from qforge.config.hydra_state import as_user_errors, in_plain_words, own_hydra
from qforge.config.methods import with_default_method
from qforge.config.overrides import GROUPS, as_typed, for_hydra, key_of, quoted
from qforge.config.paths import CONF
from qforge.config.schema import ACCURACIES, COSTS, BuildConfig
from qforge.config.validation import finish
from qforge.core import events
from qforge.core.errors import UserError


class ConfigFiles(dict[str, ConfigFile]):
    """The files given with `config=`, by their names in Hydra's group `file`. Trials get a copy."""

    def finish(self, composed: DictConfig, **forced: str) -> BuildConfig:
        """The checked config of the build that Hydra has composed last."""
        settings = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
        with as_user_errors():
            data: Any = OmegaConf.to_container(
                settings, resolve=True, throw_on_missing=True, enum_to_str=True
            )
        hydra = HydraConfig.get()
        typed = set(map(key_of, hydra.overrides.task))
        model = data.get("model", {})
        # `input=FILE` overrides a model chosen by name, unless the user typed both.
        displaces = "input" in typed or model.get("source") == "demo"
        if data.get("input") and displaces and not typed & {"model", "model.source"}:
            model["source"] = ""
        elif model.get("name") and model.get("source") == "demo":
            raise UserError("model.name needs model=timm or model=torchvision.")
        if hydra.mode == RunMode.RUN and "eval.objectives" not in typed:
            data["eval"]["objectives"] = []  # one trial is being rebuilt alone, from its sweep's config
        return finish(data | forced, self.get(hydra.runtime.choices.get("file", "")))

    def typed_overrides(self) -> list[str]:
        """The overrides of the build that Hydra composed last, as a person would type them."""
        return [
            f"config={self[override.removeprefix('file=')].path}"
            if override.startswith("file=")
            else as_typed(override)
            for override in HydraConfig.get().overrides.task
        ]


class Composer:
    def __init__(
        self,
        hydra: Any,
        arguments: Sequence[str],
        file: str | Path | None,
        config_dir: str | Path | None,
        multirun: bool,
    ) -> None:
        self._hydra, self._config_dir = hydra, config_dir
        self._loader: ConfigLoader = hydra.config_loader
        self.files = ConfigFiles()
        names_a_sweep = any(key_of(argument) == "sweep" for argument in arguments)
        self._multirun = (
            multirun
            or "hydra.mode=MULTIRUN" in arguments
            or (names_a_sweep and "hydra.mode=RUN" not in arguments)
        )
        groups = [*GROUPS, *(group for group in self._loader.list_groups("") if group != "hydra")]
        typed = [] if file is None else [f"config={quoted(str(file))}"]
        typed += [for_hydra(argument, sweeping=self._multirun, groups=groups) for argument in arguments]
        self._overrides = [self._with_options_ready(override) for override in typed]
        self._primary = "from_file" if self.files else "config"
        self._master = self._loader.load_configuration(
            self._primary, self._overrides, RunMode.MULTIRUN if self._multirun else RunMode.RUN
        )

    @property
    def is_sweep(self) -> bool:
        """Whether `-m` was given, or an experiment asks for it."""
        return self._multirun or self._master.hydra.mode == RunMode.MULTIRUN

    def single_run(self) -> BuildConfig:
        if self.is_sweep:
            raise UserError("These settings describe a sweep, not one build.")
        for override in self._overrides:
            if re.match(r"hydra[./](?!searchpath|mode)", override):
                events.warn(f"{override} has no effect without -m. One build writes to output_dir.")
        return self.common_config()

    @property
    def hydra(self) -> DictConfig:
        return self._master.hydra

    @property
    def device(self) -> str:
        return self._master.quant.device

    def was_typed(self, key: str) -> bool:
        return key in map(key_of, self._overrides)

    def varied_keys(self) -> set[str]:
        """The keys that a sweep sets for each trial, so that `common_config` lacks their values."""
        typed = OverridesParser.create(self._loader).parse_overrides(self._overrides)
        swept = {override.key_or_group for override in typed if override.is_sweep_override()}
        return swept | {key for key in map(key_of, self._space()) if not self.was_typed(key)}

    def common_config(self) -> BuildConfig:
        """What a sweep's trials share."""
        HydraConfig.instance().set_config(self._master)
        return self.files.finish(self._master)

    def objectives(self) -> list[str]:
        if "eval.objectives" in self.varied_keys():
            raise UserError(
                "eval.objectives is one list for a whole sweep. Write it as [accuracy,latency_ms]."
            )
        names = list(self._master.eval.objectives) or ["accuracy"]
        for name in names:
            if name not in (*ACCURACIES, *COSTS):
                raise UserError(f"eval.objectives: {not_one_of(name, [*ACCURACIES, *COSTS])}")
        if names[0] not in ACCURACIES or names[1:] not in ([], *([cost] for cost in COSTS)):
            raise UserError(
                f"eval.objectives takes a kind of accuracy, and then {' or '.join(COSTS)} or nothing."
            )
        return names

    def sweep_folder(self) -> Path:
        varied = self.varied_keys()
        if "output_dir" in varied:
            raise UserError(
                "output_dir is one folder for a whole sweep. hydra.sweep.subdir names the trials'."
            )
        named = {file.settings.get("output_dir") for file in self.files.values()}
        typed = self.was_typed("output_dir") or self.was_typed("hydra.sweep.dir")
        shared = named.pop() if "file" in varied and len(named) == 1 and not typed else None
        return Path(expanduser(shared or self.hydra.sweep.dir))  # noqa: PTH111 (pathlib's can raise)

    def arguments_for_one_build(self) -> list[str]:
        """The arguments to add to a trial's overrides in order to build it alone."""
        arguments = [] if self._config_dir is None else ["--config-dir", str(self._config_dir)]
        overlaid = any(self.hydra.runtime.choices.get(group) for group in ("sweep", "experiment"))
        return [*arguments, "hydra.mode=RUN"] if overlaid else arguments

    def sweep(self, task: Callable[[DictConfig], object], folder: Path, overrides: Sequence[str]) -> None:
        """Runs `task` for each trial, through Hydra's sweeper and launcher."""
        for override in self._space():
            self._with_options_ready(override)
        # Hydra composes again for each trial, which could give another time or seed in the folder's name.
        overrides = [*overrides, f"hydra.sweep.dir={quoted(_escaped(str(folder.absolute())))}"]
        try:
            self._hydra.multirun(
                self._primary, task, [*self._overrides, *overrides], with_log_configuration=False
            )
        except (HydraException, OmegaConfBaseException) as error:
            raise UserError(in_plain_words(error)) from None
        except ConnectionError:
            raise  # this comes from the launcher, not from the folder
        except OSError as error:
            raise UserError(f"Cannot write the sweep's folder {error.filename}: {error.strerror}.") from None

    def _space(self) -> list[str]:
        return [f"{key}={values}" for key, values in (self.hydra.sweeper.get("params") or {}).items()]

    def _with_options_ready(self, override: str) -> str:
        """Registers the config files and timm models that `override` names as options of a Hydra group."""
        key, _, text = override.partition("=")
        if key not in ("config", *GROUPS) or text.startswith("{") or text == "null":
            return override
        (parsed,) = OverridesParser.create(self._loader).parse_overrides([override])
        if parsed.is_sweep_override():
            values = [str(getattr(value, "text", value)) for value in parsed.sweep_iterator()]
        else:
            values = [str(parsed.value())]
        if key == "config":
            return f"file={','.join(map(self._offer_file, values))}"
        options = self._loader.get_group_options(key, ObjectType.CONFIG)
        for value in values:
            option = f"{key}/{value}.yaml"
            if (
                self._config_dir
                and value in options
                and all(Path(d, option).is_file() for d in (CONF, self._config_dir))
            ):
                events.warn(f"{Path(self._config_dir, option)} is hidden by our own {option}. Rename it.")
            group, _, name = f"{key}/{value}".removesuffix(".yaml").rpartition("/")
            if name in self._loader.get_group_options(group, ObjectType.CONFIG):
                continue
            if key != "model":
                raise UserError(f"{key}: {not_one_of(value, options)}")
            _offer_timm_model(value)
        return override

    def _offer_file(self, path: str) -> str:
        if not path:
            raise UserError("config= needs the path of a file.")
        name = f"file{len(self.files)}"
        self.files[name] = read_config_file(Path(path).expanduser())
        ConfigStore.instance().store(
            name, _escaped(with_default_method(self.files[name].settings)), "file", package="_global_"
        )
        return name


@contextmanager
def composing(
    arguments: Sequence[str],
    *,
    file: str | Path | None = None,
    config_dir: str | Path | None = None,
    multirun: bool = False,
) -> Iterator[Composer]:
    with own_hydra(config_dir) as hydra, as_user_errors():
        yield Composer(hydra, arguments, file, config_dir, multirun)


def _offer_timm_model(name: str) -> None:
    if not name or name.lower().endswith(".onnx"):
        raise UserError(f"model= takes a model's name. For a file, write input={name or 'FILE'}.")
    group, _, option = f"model/{name}".rpartition("/")
    node = {"input": "", "model": {"source": "timm", "name": name}}
    ConfigStore.instance().store(option, node, group, package="_global_")


def _escaped(value: Any) -> Any:
    """Text in a Pulsar2 file is plain text: `${oc.env:SECRET}` must not be looked up."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return re.sub(r"(\\*+)\$\{", r"\1\1\\${", value) if isinstance(value, str) and "${" in value else value
