"""Unique, repeatable names for nodes and tensors."""

from collections import Counter
from collections.abc import Iterable, Iterator

import onnx_ir as ir


class Namespace:
    def __init__(self, items: Iterable[ir.Node | ir.Value]) -> None:
        self._taken = {item.name for item in items}
        self._last_suffix: Counter[str] = Counter()

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._last_suffix[stem] += 1
            name = f"{stem}_{self._last_suffix[stem]}"
        self._taken.add(name)
        return name


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """The main graph's nodes, then those of the subgraphs."""
    for graph in model.graphs():
        yield from graph


def all_values(model: ir.Model) -> Iterator[ir.Value]:
    """Each tensor once: the main graph's, then those of the subgraphs."""
    for graph in model.graphs():
        yield from dict.fromkeys([*graph.inputs, *graph.initializers.values()])
        for node in graph:
            yield from node.outputs


def make_names_unique(model: ir.Model) -> None:
    """Names what has no name. Of several with one name, the first keeps it."""
    nodes = list(all_nodes(model))
    _rename_repeats({node: f"{node.op_type}_{index}" for index, node in enumerate(nodes)})
    _rename_repeats({value: f"{(value.producer() or value).name}_output" for value in all_values(model)})


def _rename_repeats(default_names: dict[ir.Node, str] | dict[ir.Value, str]) -> None:
    names = Namespace(default_names)
    seen = set()
    for item, default in default_names.items():
        if not item.name or item.name in seen:
            item.name = names.fresh(item.name or default)
        seen.add(item.name)
