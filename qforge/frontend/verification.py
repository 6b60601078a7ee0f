"""Checks of the user's model, and that our rewrites of it compute the same."""

import numpy as np
import onnx
import onnx_ir as ir

from qforge.core import events
from qforge.core.errors import CheckFailed, UserError
from qforge.core.graph import DQ, SENTINEL, Q, Sample, attribute, constant_of, input_specs, name_of
from qforge.core.inference import is_known, schema_of, subgraphs_of, values_read
from qforge.core.memory import in_pieces
from qforge.core.naming import all_values
from qforge.core.op_traits import DISCONTINUOUS, NORMS, PRODUCTS, RANDOM
from qforge.core.operands import is_any_float
from qforge.core.origins import describe, original_names
from qforge.frontend.interface import tensors_by_name
from qforge.frontend.reference import RUNTIME_ERRORS, ReferenceSession
from qforge.frontend.storage import split_off_weights

_TOLERANCES = {ir.DataType.FLOAT16: 5e-2, ir.DataType.BFLOAT16: 2e-1}  # the original rounds; we do not
_FP32_TOLERANCE = 2e-3
_NOISE_FLOOR = 1e-5


def check_against_onnx_specification(model: ir.Model) -> None:
    try:
        onnx.checker.check_model(split_off_weights(model)[0], full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise UserError(f"onnx_opt.model_check: the model is not valid ONNX: {str(error).strip()}") from error


def refuse_quantized_nodes(graph: ir.Graph) -> None:
    for node in graph.all_nodes():
        if node.op_type in (Q, DQ):
            raise UserError(
                f"The model is already quantized: it has the node {describe(node)}. "
                "Set model_type to QuantONNX to keep its scales, or give the float model."
            )


def refuse_non_finite_weights(graph: ir.Graph) -> None:
    for value in graph.initializers.values():
        data = constant_of(value)
        if data is None or data.dtype.kind != "f" or data.size == 0:
            continue
        extremes = np.array([data.min(), data.max()])
        if np.isfinite(extremes).all():
            continue
        fault = "NaN" if np.isnan(extremes).any() else "infinity"
        for node in value.consumers():  # a mask or an invalid anchor may be infinite, but no weight
            if node.graph is graph and (fault == "NaN" or node.op_type in PRODUCTS | NORMS):
                layers = " + ".join(map(repr, original_names(node)))
                raise UserError(f"The constant {value.name!r} of node {layers} holds {fault}.")


def check_same_function(original: ir.Model, rewritten: ir.Model, seed: int) -> None:
    """Runs both on one random input, and raises `CheckFailed` if the results differ."""
    in_original = tensors_by_name(original.graph)
    tensors = [name for name in _comparable_tensors(rewritten.graph) if name in in_original]
    if not tensors or not all(_can_run(node) for node in rewritten.graph):
        return
    if misread := next(filter(_is_dilated_same_pool, original.graph), None):
        events.note(f"Skipped the transformation check, as ONNX Runtime pads {describe(misread)} wrongly.")
        return
    sample = _random_sample(rewritten, seed)
    try:
        expected = ReferenceSession(original, tensors).run(sample)
    except RUNTIME_ERRORS as error:
        events.note(f"Skipped the transformation check, as ONNX Runtime cannot run the original: {error}")
        return
    advice = "Please report it; onnx_opt.disable_onnx_optimization may avoid the fault."
    try:
        actual = ReferenceSession(rewritten, tensors).run(sample)
    except RUNTIME_ERRORS as error:
        raise CheckFailed(f"ONNX Runtime cannot run the optimised graph: {error}. {advice}") from error
    types = {value.dtype for value in all_values(original)}
    tolerance = max([_FP32_TOLERANCE, *(limit for dtype, limit in _TOLERANCES.items() if dtype in types)])
    for name in tensors:
        if (error_size := _relative_error(expected[name], actual[name])) > tolerance:
            raise CheckFailed(f"Optimising the graph changed {name!r} by {error_size:.2%}. {advice}")


def _can_run(node: ir.Node) -> bool:
    return is_known(node) and (node.domain != "" or schema_of(node.op_type) is not None)


def _is_dilated_same_pool(node: ir.Node) -> bool:
    """The standard pads for the dilated kernel, as we do; ONNX Runtime, for the plain one."""
    is_dilated = node.op_type.endswith("Pool") and max(attribute(node, "dilations", [1])) > 1
    return is_dilated and attribute(node, "auto_pad", "").startswith("SAME")


def _comparable_tensors(graph: ir.Graph) -> list[str]:
    """The outputs, but where a near tie could change one, the last tensors before that choice."""
    unstable: set[ir.Node] = set()
    ends = list(graph.outputs)
    for node in graph:
        read = values_read(node)
        decides = node.op_type in DISCONTINUOUS or (
            node.op_type == "Cast" and not is_any_float(node.outputs[0])
        )
        if (
            (decides and any(is_any_float(value) and value.producer() for value in read))
            or node.op_type in RANDOM
            or subgraphs_of(node)
            or any(value.producer() in unstable for value in read)
        ):
            unstable.add(node)
            ends += read
    return [name_of(v) for v in dict.fromkeys(ends) if v.producer() and v.producer() not in unstable]


def _random_sample(model: ir.Model, seed: int) -> Sample:
    """Integers are all 1, which is valid as an index, a length, a divisor and a mask."""
    random = np.random.default_rng(seed)
    return {
        spec.name: np.asarray(
            np.ones(spec.shape) if spec.dtype.kind in "iub" else random.standard_normal(spec.shape),
            spec.dtype,
        )
        for spec in input_specs(model)
    }


def _relative_error(expected: np.ndarray, actual: np.ndarray) -> float:
    if expected.shape != actual.shape:
        return np.inf
    difference = largest = 0.0
    for pieces in in_pieces(expected, actual):
        with np.errstate(invalid="ignore"):
            theirs, ours = (piece.astype(np.float64) for piece in pieces)
        unmasked = np.abs(theirs) < SENTINEL  # one runtime's -inf is another's lowest float
        theirs, ours = theirs[unmasked], ours[unmasked]
        if not np.isfinite(ours).all():
            return np.inf
        difference = max(difference, np.abs(theirs - ours).max(initial=0))
        largest = max(largest, np.abs(theirs).max(initial=0))
    return 0.0 if difference <= _NOISE_FLOOR else difference / max(largest, _NOISE_FLOOR)
