"""Post-training quantization and NPU compilation of ONNX models.

These names are the whole public interface (docs/reference/python.md). Each loads on first use, as torch takes
seconds to import.
"""

import os
import sys
from importlib import import_module
from typing import Any

# ONNX Runtime reports on models to its maker unless this is set before it is imported. Every way into
# qforge passes here first, and child processes inherit the variable.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if "onnxruntime" in sys.modules:
    sys.modules["onnxruntime"].disable_telemetry_events()

_HOMES = {
    "load_config": "config",
    "build": "pipeline.stages",
    "InferenceSession": "runtime.session",
    "UserError": "core.errors",
    "CheckFailed": "core.errors",
    "register_observer": "quant.observers",
    "Observer": "quant.observers",
    "register_method": "quant.method",
    "GraphPass": "quant.graph_pass",
    "LayerMethod": "quant.layerwise.method",
    "BlockMethod": "quant.block_method",
    "WeightRounding": "quant.learning.rounding",
    "Loss": "quant.learning.loss",
    "setting": "config.fields",
    "register_decoder": "tasks",
    "register_task": "tasks",
    "Task": "tasks.task",
    "Tally": "tasks.task",
    "Limits": "tasks.task",
    "register_op": "engine.ops",
    "register_target": "targets",
    "Target": "targets.target",
    "Scheme": "core.scheme",
    "ToolRun": "targets.target",
    "CompiledLayer": "targets.target",
    "NextStep": "core.next_step",
    "Limit": "core.limits",
    "Hardware": "lowering.hardware",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'qforge' has no attribute {name!r}")
    return getattr(import_module(f"qforge.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
