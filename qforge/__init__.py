"""Post-training quantization and NPU compilation of ONNX models.

These names are the whole public interface; see docs/python.md. Each loads on first use, as torch takes
seconds to import.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "load_config": "config",
    "build": "pipeline.stages",
    "InferenceSession": "runtime.session",
    "UserError": "core.errors",
    "CheckFailed": "core.errors",
    "register_observer": "quant.observers",
    "Observer": "quant.observers",
    "register_method": "quant.layerwise.method",
    "LayerMethod": "quant.layerwise.method",
    "register_op": "engine.ops",
    "register_target": "targets",
    "Target": "targets.target",
    "Scheme": "core.scheme",
    "Limit": "targets.limits",
    "Hardware": "lowering.hardware",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'qforge' has no attribute {name!r}")
    return getattr(import_module(f"qforge.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
