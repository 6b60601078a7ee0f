"""The frontend's passes, in order."""

import onnx_ir as ir

from qforge import reuse
from qforge.core import events
from qforge.core.editing import remove_dead_code
from qforge.core.errors import UserError
from qforge.core.fused_ops import define_fused_ops
from qforge.core.inference import forget_shapes
from qforge.core.memory import refuse_oversized
from qforge.core.rewriting import apply_rules
from qforge.frontend import verification
from qforge.frontend.attention import limit_mask_sentinel
from qforge.frontend.host_tail import split_off_host_tail
from qforge.frontend.interface import cut_at, fix_input_shapes, prepare_cut
from qforge.frontend.loading import load_tensors
from qforge.frontend.masked_rows import remove_idle_guard, replace_nan_guard
from qforge.frontend.precision import compute_in_fp32
from qforge.frontend.processors import patch_nodes, replace_constants
from qforge.frontend.rules import CANONICAL_FORM, OPTIMIZATIONS, constants
from qforge.frontend.rules.older_opsets import upgrade_opset
from qforge.frontend.settings import ModelSettings
from qforge.frontend.storage import (
    LARGEST_SINGLE_FILE,
    move_weights_to_disk,
    pack_model,
    unpack_model,
    weight_bytes,
)
from qforge.frontend.structure import flatten

_LARGEST_FOR_ONNXSLIM = 2**30  # it works on several serialised copies


def canonicalize(
    model: ir.Model, settings: ModelSettings | None = None, *, quantized: bool = False
) -> ir.Model:
    """A new model in canonical form, which may share weights with the one given. Q/DQ needs `quantized`."""
    settings = settings or ModelSettings()
    original = as_configured(model, settings)
    if not quantized:
        verification.refuse_quantized_nodes(original.graph)
    if settings.onnx_opt.save_tensors_data or weight_bytes(original) > LARGEST_SINGLE_FILE:
        return _canonical(original, settings)  # its weights stay on disk
    # The seed only draws the input of a check.
    inputs = [
        "frontend",
        pack_model(original),
        settings.onnx_opt,
        settings.output_names,
        settings.quant_op_processors,
    ]
    # A new graph is packed and unpacked too, so that it is identical to one from the cache.
    model = unpack_model(reuse.cache().remember(inputs, lambda: pack_model(_canonical(original, settings))))
    load_tensors(model)
    return model


def _canonical(original: ir.Model, settings: ModelSettings) -> ir.Model:
    options = settings.onnx_opt
    model = _slimmed(original) if options.enable_onnxsim else flatten(original)
    rewrite(model, optimize=not options.disable_onnx_optimization)
    if settings.output_names:
        cut_at(model.graph, settings.output_names)
    refuse_oversized(value for node in model.graph for value in node.outputs)
    if not options.disable_transformation_check:
        verification.check_same_function(original, model, settings.seed)

    # These change what the model computes, so they come after the check.
    apply_rules(model, [replace_nan_guard, *constants.RULES, remove_idle_guard])
    apply_rules(model, [limit_mask_sentinel])
    if settings.quant_op_processors:
        patch_nodes(model, settings.quant_op_processors, "quant_op_processors")
        forget_shapes(model.graph)
        apply_rules(model, CANONICAL_FORM)

    split_off_host_tail(model.graph)
    verification.refuse_non_finite_weights(model.graph)
    define_fused_ops(model)
    if options.save_tensors_data:
        move_weights_to_disk(model, settings.work_dir / "frontend" / "tensors.data")
    return model


def rewrite(model: ir.Model, *, optimize: bool = True) -> None:
    """Applies the rules, in place, to a flat model with static inputs. None changes what it computes."""
    upgrade_opset(model)
    compute_in_fp32(model)
    forget_shapes(model.graph)
    apply_rules(model, CANONICAL_FORM)
    for rules in OPTIMIZATIONS if optimize else ():
        apply_rules(model, rules)
    define_fused_ops(model)


def as_configured(model: ir.Model, settings: ModelSettings) -> ir.Model:
    """The user's own graph, with the shapes, patches and outputs that the settings ask for."""
    if settings.onnx_opt.model_check:
        verification.check_against_onnx_specification(model)
    model = flatten(model)
    graph = model.graph
    replace_constants(graph, settings.const_processors)
    fix_input_shapes(graph, settings.input_shapes)
    refuse_oversized(graph.inputs)
    patch_nodes(model, settings.op_processors, "op_processors")
    if settings.output_names:
        prepare_cut(graph, settings.output_names)
    remove_dead_code(graph)
    return model


def _slimmed(model: ir.Model) -> ir.Model:
    if weight_bytes(model) > _LARGEST_FOR_ONNXSLIM:
        events.warn("onnx_opt.enable_onnxsim is skipped, since the model has over 1 GiB of weights.")
        return flatten(model)
    import onnxslim  # slow to import, and seldom wanted

    try:
        proto = onnxslim.slim(ir.serde.serialize_model(model))
    except Exception as error:  # it passes on whatever its own dependencies raise
        raise UserError(
            f"onnx_opt.enable_onnxsim: onnxslim failed on this model ({error}). Turn it off."
        ) from error
    return flatten(ir.serde.deserialize_model(proto))
