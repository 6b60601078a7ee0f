"""The rewrite rules, by sweep. Within a sweep, a node is offered to the rules in this order."""

from qforge.frontend.rules import (
    activations,
    affine,
    constants,
    control_flow,
    einsum,
    linear,
    newer_opsets,
    no_ops,
    normalization,
    operands,
    padding,
    recurrent,
)

CANONICAL_FORM = [
    *newer_opsets.RULES,
    *constants.RULES,
    *control_flow.RULES,
    *operands.RULES,
    padding.make_padding_explicit,
    padding.drop_window_outside_input,
    *linear.RULES,
    affine.expand_batch_normalization,
    einsum.expand_einsum,
    recurrent.unroll_recurrent,
]

# Patterns are recognised before scales and shifts are folded, which would take them apart.
OPTIMIZATIONS = [
    [*no_ops.RULES, activations.fuse_activation, normalization.fuse_normalization],
    [*no_ops.RULES, padding.fold_pad_into_conv, *affine.FOLDING_RULES],
]
