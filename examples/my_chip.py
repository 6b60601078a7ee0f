"""A target of one's own. Use it with `plugins=[my_chip] target_hardware=MyChip`."""

import qforge


def is_short(node):
    return all(size <= 4096 for size in node.outputs[0].shape)


SCHEME = qforge.Scheme("MyChip", weight_bits=(8,), activation_bits=(8,), narrow_weights=True)
LIMITS = [qforge.Limit("axis-length", "no axis may be longer than 4096", is_short)]
qforge.register_target("MyChip", lambda config: qforge.Target(SCHEME, LIMITS))
