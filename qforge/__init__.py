"""Post-training quantization and NPU compilation of ONNX models.

These names are the whole public interface. Each loads on first use, as torch takes seconds to import.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "load_config": "qforge.config",
    "build": "qforge.pipeline",
    "UserError": "qforge.errors",
    "CheckFailed": "qforge.errors",
    "InferenceSession": "qforge.runtime.session",
    "Observer": "qforge.quant.observers",
    "register_observer": "qforge.quant.observers",
    "LayerMethod": "qforge.quant.layerwise.method",
    "register_method": "qforge.quant.layerwise.method",
    "register_op": "qforge.engine.ops",
    "register_target": "qforge.targets",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'qforge' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
