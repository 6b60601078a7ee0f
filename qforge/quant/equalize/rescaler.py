"""Reads and changes the constants on both sides of a region, then writes them into a new graph."""

import numpy as np
import onnx_ir as ir

from qforge.core.graph import attribute, constant_of, input_at, name_of
from qforge.core.naming import all_values
from qforge.quant.equalize.regions import Region


class Rescaler:
    """Works on private copies: a constant that several nodes share is scaled for one of them only."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._changed: dict[tuple[ir.Node, int], np.ndarray] = {}
        self.changed_regions: set[Region] = set()

    def writer_ranges(self, region: Region) -> np.ndarray:
        """The largest weight magnitude that makes each channel."""
        return np.max([_largest(self._by_channel(node, reads=False)) for node in region.writers], 0)

    def reader_ranges(self, region: Region) -> np.ndarray:
        """The largest weight magnitude that reads each channel."""
        return np.max([_largest(self._by_channel(node, reads=True)) for node in region.readers], 0)

    def writer_weights(self, node: ir.Node) -> np.ndarray:
        """[groups, output channels, input channels, taps]"""
        return self._by_channel(node, reads=False)

    def reader_weights(self, node: ir.Node) -> np.ndarray:
        """[groups, input channels, output channels, taps]"""
        return self._by_channel(node, reads=True)

    def divide(self, region: Region, divisors: np.ndarray) -> None:
        """Makes each channel of the region's tensors smaller by its divisor."""
        self.changed_regions.add(region)
        divisors = divisors.astype(np.float32)
        for node in region.writers:
            view = self._by_channel(node, reads=False, to_write=True)
            view /= divisors.reshape(len(view), -1, 1, 1)
            if input_at(node, 2) is not None:
                self._constant(node, 2, to_write=True)[...] /= divisors
        for node in region.readers:
            view = self._by_channel(node, reads=True, to_write=True)
            view *= divisors.reshape(len(view), -1, 1, 1)

    def mix(self, region: Region, basis: np.ndarray) -> None:
        """Multiplies the channels of a linear region's tensors by an invertible matrix."""
        self.changed_regions.add(region)
        for node in region.writers:
            [view] = self._by_channel(node, reads=False, to_write=True)
            view[...] = np.tensordot(basis, view, 1)
            if input_at(node, 2) is not None:
                bias = self._constant(node, 2, to_write=True)
                bias[...] = basis @ bias
        inverse = np.linalg.inv(basis)
        for node in region.readers:
            [view] = self._by_channel(node, reads=True, to_write=True)
            view[...] = np.tensordot(inverse.T, view, 1)

    def result(self) -> ir.Model:
        """A new model; the one given is left as it was."""
        model = self._model.clone()
        graph = model.graph
        nodes = {node.name: node for node in graph}
        taken = {value.name for value in all_values(model)}
        for (original, index), data in self._changed.items():
            node = nodes[original.name]
            old = node.inputs[index]
            assert old is not None
            node.replace_input_with(index, None)
            name = name_of(old)
            if not old.uses() and not old.is_graph_output():
                del graph.initializers[name]
                taken.remove(name)
            while name in taken:
                name += "_equalized"
            taken.add(name)
            new = ir.Value(name=name, type=old.type, shape=old.shape, const_value=ir.tensor(data, name=name))
            graph.register_initializer(new)
            node.replace_input_with(index, new)
        return model

    def _constant(self, node: ir.Node, index: int, to_write: bool) -> np.ndarray:
        data = self._changed.get((node, index), constant_of(node.inputs[index]))
        assert data is not None
        if to_write and (node, index) not in self._changed:
            data = self._changed[node, index] = data.copy()
        return data

    def _by_channel(self, node: ir.Node, *, reads: bool, to_write: bool = False) -> np.ndarray:
        """A view as [groups, the channels that it reads or writes, those of its other side, taps]."""
        weight, groups = self._constant(node, 1, to_write), attribute(node, "group", 1)
        view = weight.reshape(groups, len(weight) // groups, *(weight.shape[1:2] or (1,)), -1)
        return view if reads == (node.op_type == "ConvTranspose") else view.swapaxes(1, 2)


def _largest(view: np.ndarray) -> np.ndarray:
    return np.abs(view).max((2, 3)).reshape(-1)
