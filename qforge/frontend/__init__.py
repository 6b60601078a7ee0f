"""From any ONNX file to the canonical graph that `qforge.core.graph` describes."""

from qforge.core.origins import original_names, original_op_types
from qforge.frontend.loading import read_model
from qforge.frontend.passes import canonicalize
from qforge.frontend.settings import ModelSettings
from qforge.frontend.storage import save_model

__all__ = ["ModelSettings", "canonicalize", "original_names", "original_op_types", "read_model", "save_model"]
