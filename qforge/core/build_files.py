"""The names, inside an output folder, that more than one stage needs."""

CONTEXT_FILE = "build_context.json"
FLOAT_FILE = "frontend/optimized.onnx"
DUMP_FILE = "frontend/optimized_quant.onnx"
QDQ_FILE = "quant/model.qdq.onnx"
CHECKPOINT_FOLDER = ".checkpoint"
PUBLISHING_FOLDER = ".publishing"
"""The staging folder's name from the moment that its build has succeeded until all of it has moved."""
