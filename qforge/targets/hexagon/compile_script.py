"""Compiles the model in this folder for Qualcomm's Hexagon NPU, and writes model_ctx.onnx beside it.

    pip install onnx onnxruntime-qnn
    python compile.py

It needs no qforge. qforge runs it with a folder of samples, and finds the simulator's results there.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

MODEL_FILE, SETTINGS_FILE, BOARD_FILE = "model.qdq.onnx", "settings.json", "model_ctx.onnx"
TRACE_FILE = "qnn_op_trace.json"
_ERRORS_ONLY = 3


def open_session(model: Path, provider: dict[str, str], entries: dict[str, str]) -> Any:
    """On the NPU alone: a node that it cannot take is an error, and does not move to the CPU."""
    import onnxruntime_qnn as qnn

    if not any(device.ep_name == qnn.EP_NAME for device in onnxruntime.get_ep_devices()):
        onnxruntime.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == qnn.EP_NAME]
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ERRORS_ONLY
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for key, value in {**entries, "session.disable_cpu_ep_fallback": "1"}.items():
        options.add_session_config_entry(key, value)
    options.add_provider_for_devices(devices, {**provider, "backend_path": qnn.get_qnn_htp_path()})
    return onnxruntime.InferenceSession(model, options, enable_fallback=False)


def compile_for_npu(model: Path, provider: dict[str, str], work: Path) -> Path:
    """Leaves the compiler's account of each node in `work`, too."""
    tracing = {"enable_framework_op_trace": "1", "framework_op_trace_dir": str(work)}
    compiled = work / BOARD_FILE
    entries = {"ep.context_enable": "1", "ep.context_embed_mode": "1", "ep.context_file_path": str(compiled)}
    open_session(model, provider | tracing, entries)
    return compiled


def save_tensors(path: Path, tensors: dict[str, np.ndarray]) -> None:
    """A tensor's name may be anything, so the arrays are stored by position."""
    np.savez(path, np.array(list(tensors)), *tensors.values())


def load_tensors(path: Path) -> dict[str, np.ndarray]:
    with np.load(path) as stored:
        names, *arrays = stored.values()
    return dict(zip(names.tolist(), arrays, strict=True))


def simulate(compiled: Path, provider: dict[str, str], samples: list[Path]) -> None:
    """Runs the compiled file itself. Each sample's file is replaced by its results."""
    session = open_session(compiled, provider, {})
    # An FP16 model's inputs have become FP32.
    types = {each.name: np.float32 if each.type == "tensor(float)" else None for each in session.get_inputs()}
    outputs = [each.name for each in session.get_outputs()]
    for path in samples:
        sample = load_tensors(path)
        results = session.run(outputs, {name: np.asarray(sample[name], types[name]) for name in types})
        save_tensors(path, dict(zip(outputs, results, strict=True)))


def add_cpu_part(board: onnx.ModelProto, cpu_part: onnx.ModelProto, outputs: list[str]) -> None:
    """ONNX Runtime gives the NPU only the compiled node of such a file, and runs the others in float."""
    graph, tail = board.graph, cpu_part.graph
    known = {value.name for value in (*graph.input, *graph.output)}
    graph.input.extend(value for value in tail.input if value.name not in known)
    graph.node.extend(tail.node)
    graph.initializer.extend(tail.initializer)
    board.functions.extend(cpu_part.functions)
    ends = {value.name: value for value in (*graph.output, *tail.output)}
    graph.value_info.extend(value for value in graph.output if value.name not in outputs)
    del graph.output[:]
    graph.output.extend(ends[name] for name in outputs)
    versions = {entry.domain: entry.version for entry in (*board.opset_import, *cpu_part.opset_import)}
    del board.opset_import[:]
    board.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in versions.items())


def build(folder: Path, work: Path) -> None:
    settings = json.loads((folder / SETTINGS_FILE).read_text(encoding="utf-8"))
    compiled = compile_for_npu(folder / MODEL_FILE, settings["provider"], work)
    if samples := list(work.glob("*.npz")):
        simulate(compiled, settings["provider"], samples)
    if settings["cpu_part"]:
        board = onnx.load(compiled)
        add_cpu_part(board, onnx.load(folder / settings["cpu_part"]), settings["outputs"])
        onnx.save(board, compiled)
    shutil.move(compiled, folder / BOARD_FILE)


def refusals(work: Path) -> list[str]:
    """The compiler's reason for each node that it would not take. A Q or DQ only follows its op."""
    trace = (
        json.loads((work / TRACE_FILE).read_text(encoding="utf-8")) if (work / TRACE_FILE).exists() else {}
    )
    nodes = trace.get("unsupported_nodes", [])
    ops = [node for node in nodes if node["op_type"] not in ("QuantizeLinear", "DequantizeLinear")]
    return [f"The NPU cannot run {n['node_name']!r} ({n['op_type']}): {n['reason']}" for n in ops or nodes]


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(sys.argv[1] if len(sys.argv) > 1 else scratch)
        try:
            build(Path(__file__).resolve().parent, work)
        except Exception as error:  # ONNX Runtime's errors share no other base
            for reason in refusals(work) or [f"{type(error).__name__}: {error}"]:
                print("[ERROR]", *reason.split())
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
