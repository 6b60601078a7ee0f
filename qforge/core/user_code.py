"""Importing the Python modules that settings name, such as a plug-in or a metric."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

from qforge.core.errors import UserError, described


def import_users_module(setting: str, name: str) -> ModuleType:
    """Finds it among the installed packages, or else in the working directory."""
    if (here := str(Path.cwd())) not in sys.path:  # as `python -m` does, and a console script does not
        sys.path.append(here)
    try:
        return importlib.import_module(name)
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{setting}: importing {name!r} raised {described(error)}") from error
