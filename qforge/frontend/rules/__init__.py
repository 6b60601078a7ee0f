"""The rewrite rules, by sweep. Within a sweep, a node is offered to the rules in this order.

To add a rule, write a function that looks at one node and returns its replacement or None, and list it here.
Names, shapes, dead nodes and the record of original nodes are taken care of.

    @rule("Sub")
    def subtract_negation(node: ir.Node, edit: Editor) -> Replacement:
        negation = made_only_for_reader(node.inputs[1], "Neg")
        return edit.op("Add", node.inputs[0], negation.inputs[0]) if negation else None
"""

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
