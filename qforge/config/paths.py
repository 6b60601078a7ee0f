"""Finding our Hydra configs, and the files that a config names."""

# ruff: noqa: PTH110, PTH111
from os.path import exists, expanduser  # unlike pathlib's, these never raise, however odd the text
from pathlib import Path
from typing import Any

from qforge.config.schema import BuildConfig

_PACKAGE = Path(__file__).parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
"""Our Hydra configs: inside the package when installed from a wheel, beside it in a checkout."""


def resolve_paths(config: BuildConfig, config_file: Path | None) -> None:
    """Looks in the working directory, then beside the config file, and rewrites `config` in place.

    A path that is in neither stays as written, so that the error message can show it.
    """
    config.output_dir, config.work_dir = expanduser(config.output_dir), expanduser(config.work_dir)
    to_read: list[tuple[Any, str]] = [
        (config, "input"),
        (config.calibration, "dataset"),
        (config.eval, "dataset"),
        (config.quant, "input_sample_dir"),
        (config.compiler, "input_sample_dir"),
        *((entry, "calibration_dataset") for entry in config.quant.input_configs),
        *((entry, "data_path") for entry in config.const_processors),
    ]
    for owner, name in to_read:
        if written := getattr(owner, name):
            setattr(owner, name, _found(written, config_file))
    config.ascend.operators = [_found(written, config_file) for written in config.ascend.operators]


def _found(written: str, config_file: Path | None) -> str:
    path = expanduser(written)
    beside = config_file and not exists(path) and exists(config_file.parent / path)
    return str(config_file.parent / path) if config_file and beside else path
