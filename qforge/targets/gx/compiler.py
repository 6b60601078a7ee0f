"""Finding gxnpuc."""

from qforge.config.gx import GxConfig
from qforge.core.files import cache_folder
from qforge.targets.vendor_tool import VendorTool, find_program

CONFIG_FILE = "config.yaml"


def find_compiler(settings: GxConfig) -> VendorTool | None:
    """Always its script. The package's module entry would ask an outside server for updates."""
    installed = cache_folder() / "gx-toolchain/bin/gxnpuc"  # by `make gx-toolchain`
    script = find_program("gx.compiler", settings.compiler, "gxnpuc", installed)
    return VendorTool("gxnpuc", script, settings.time_limit, "gx") if script else None
