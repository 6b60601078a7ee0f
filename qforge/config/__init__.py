"""The settings of a build: their schema, the files and overrides that they come from, their validation."""

from qforge.config.loading import load_config
from qforge.config.schema import BuildConfig
from qforge.config.validation import validate

__all__ = ["BuildConfig", "load_config", "validate"]
