"""A private Hydra instance, separate from any that the caller runs, and its errors as `UserError`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import yaml
from hydra import initialize_config_dir, version
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf.errors import OmegaConfBaseException

from qforge.config.paths import CONF
from qforge.config.schema import BuildConfig
from qforge.config.tree import nearest_settings
from qforge.core.errors import UserError

_HYDRA_INTERNALS = re.compile(
    r"\n\s*(reference_type|object_type|Config search path|See https://hydra|To append to your).*", re.DOTALL
)
_EXTRAS = re.compile(r"Could not find 'hydra/(?:sweeper|launcher)/(optuna|ray|submitit)")


class _UsersGroups(SearchPathPlugin):
    folder: ClassVar[str | Path | None] = None

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if self.folder is not None:
            search_path.append("user", f"file://{Path(self.folder).resolve()}")


@contextmanager
def own_hydra(config_dir: str | Path | None) -> Iterator[Any]:
    """Hydra's state is global, and the caller may be a Hydra app itself, so we put it back afterwards."""
    if config_dir is not None and not Path(config_dir).is_dir():
        raise UserError(f"--config-dir: {config_dir} is not a folder.")
    store, current, shared = ConfigStore.instance(), HydraConfig.instance(), GlobalHydra.instance()
    Plugins.instance().register(_UsersGroups)
    before = store.repo, current.cfg, shared.hydra, version.getbase()
    store.repo = {key: node for key, node in store.repo.items() if key == "hydra" or key.startswith("_")}
    try:
        store.store("build_config", BuildConfig)
        shared.hydra, _UsersGroups.folder = None, config_dir
        initialize_config_dir(str(CONF), job_name="qforge", version_base="1.3")
        ours, shared.hydra, _UsersGroups.folder = shared.hydra, None, None
        yield ours
    finally:
        store.repo, current.cfg, shared.hydra, version.VersionBase.instance().version_base = before


@contextmanager
def as_user_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise UserError(in_plain_words(error)) from None
    except (UnicodeDecodeError, OSError) as error:  # nothing in here reads a file but Hydra's loader
        raise UserError(f"A Hydra config is not a UTF-8 YAML file of settings: {error}") from None
    except ValueError as error:
        if not str(error).startswith("Config group override"):  # Hydra raises a plain ValueError for this
            raise
        raise UserError("A group, such as model= or quant=, takes a name, not a number or null.") from None


def in_plain_words(error: Exception) -> str:
    parts = (_HYDRA_INTERNALS.sub("", str(part or "")).strip(" .\n") for part in (error, error.__cause__))
    message = ": ".join(filter(None, parts))
    if extra := _EXTRAS.search(message):
        return f"This needs Hydra's {extra[1].title()} plug-in: pip install 'qforge[{extra[1]}]'"
    message = re.sub(r"\n\s*full_key: *(\S*)", lambda key: key[1] and f" (at {key[1]})", message)
    unknown = re.search(r"Key '.*' not in .*\(at (\S+\.\S+)\)", message)
    return f"{message}.{nearest_settings(unknown[1]) if unknown else ''}"
