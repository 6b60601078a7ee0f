"""From any ONNX file to the canonical graph that `qforge.core.graph` describes."""

from qforge.core.origins import original_names, original_op_types
from qforge.frontend.passes import canonicalize, load_model
from qforge.frontend.storage import save_model

__all__ = ["canonicalize", "load_model", "original_names", "original_op_types", "save_model"]
