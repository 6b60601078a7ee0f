"""Tunes the process for builds. Only the command line does so, as a library must not change its host."""

import ctypes
import gc
import importlib
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@cache
def prepare_process() -> None:
    # Importing torch makes countless objects that live to the end. Searching them for garbage, again
    # and again and once more at exit, would take seconds.
    gc.disable()
    try:
        importlib.import_module("qforge.pipeline.stages")
    finally:
        gc.freeze()
        gc.enable()
    if platform.libc_ver()[0] == "glibc":
        # By default glibc returns each batch's tensors to the kernel, and then faults the next batch's in
        # page by page.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
