"""Reads and changes the constants on both sides of a region, then writes them into a new graph."""

import numpy as np
import onnx_ir as ir

from qforge.core.editing import is_read, new_constant
from qforge.core.graph import attribute, channel_axis, constant_of, has_weights, input_at, name_of, shape_of
from qforge.core.naming import all_values
from qforge.quant.equalize.regions import Region


class Rescaler:
    """Works on private copies: a constant that several nodes share is scaled for one of them only."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._changed: dict[tuple[ir.Node, int], np.ndarray] = {}
        self.changed_regions: set[object] = set()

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
            if self._has_bias(node):
                self.bias(node)[...] /= divisors
        for node in region.readers:
            view = self._by_channel(node, reads=True, to_write=True)
            view *= divisors.reshape(len(view), -1, 1, 1)

    def shift(self, region: Region, offsets: np.ndarray) -> None:
        """Makes each channel lower by its offset. The region must be one that `can_shift`."""
        self.changed_regions.add(region)
        for node in region.writers:
            self.bias(node)[...] -= offsets
        for node in region.readers:
            self.add_to_input(node, offsets)

    def mix(self, region: Region, basis: np.ndarray) -> None:
        """Multiplies the channels of a linear region's tensors by an invertible matrix."""
        self.changed_regions.add(region)
        inverse = np.linalg.inv(basis)
        for node in region.writers:
            self.mix_output(node, basis)
        for node in region.readers:
            self.mix_input(node, inverse)

    def mix_output(self, layer: ir.Node, matrix: np.ndarray) -> None:
        """Makes a dense layer write `matrix` times what it wrote."""
        [view] = self._by_channel(layer, reads=False, to_write=True)
        view[...] = np.tensordot(matrix, view, 1)
        if self._has_bias(layer):
            self.bias(layer)[...] = matrix @ self.bias(layer)

    def mix_input(self, layer: ir.Node, matrix: np.ndarray) -> None:
        """Makes a dense layer act as if its input were multiplied by `matrix` first."""
        [view] = self._by_channel(layer, reads=True, to_write=True)
        view[...] = np.tensordot(matrix.T, view, 1)

    def add_to_input(self, layer: ir.Node, offsets: np.ndarray) -> None:
        """Makes a layer without padding act as if `offsets` were added to its input first."""
        weights = self.reader_weights(layer)
        response = offsets.astype(weights.dtype).reshape(len(weights), 1, -1) @ weights.sum(3)
        self.bias(layer)[...] += response.ravel()

    def constant(self, node: ir.Node, index: int) -> np.ndarray:
        """The node's own copy of a constant input, to be changed in place."""
        return self._constant(node, index, to_write=True)

    def multiply(self, node: ir.Node, index: int, factors: np.ndarray) -> None:
        """Multiplies a constant input by an array, which may give it more elements."""
        self._changed[node, index] = self._constant(node, index, to_write=False) * factors.astype(np.float32)

    def bias(self, node: ir.Node) -> np.ndarray:
        """As `constant`, for the bias of a layer or LayerNormalization. One that has none gets zeros."""
        if not self._has_bias(node):
            axis = channel_axis(node) if has_weights(node) else -1
            self._changed[node, 2] = np.zeros(shape_of(node.outputs[0])[axis], np.float32)
        return self.constant(node, 2)

    def result(self) -> ir.Model:
        """A new model; the one given is left as it was."""
        model = self._model.clone()
        graph = model.graph
        nodes = {node.name: node for node in graph}
        taken = {value.name for value in all_values(model)}
        for (original, index), data in self._changed.items():
            node = nodes[original.name]
            node.resize_inputs(max(len(node.inputs), index + 1))
            old = node.inputs[index]
            node.replace_input_with(index, None)
            name = f"{node.name}/bias" if old is None else name_of(old)
            if old is not None and not is_read(old):
                del graph.initializers[name]
                taken.remove(name)
            while name in taken:
                name += "_equalized"
            taken.add(name)
            graph.register_initializer(new := new_constant(name, data))
            node.replace_input_with(index, new)
        return model

    def _has_bias(self, node: ir.Node) -> bool:
        return (node, 2) in self._changed or input_at(node, 2) is not None

    def _constant(self, node: ir.Node, index: int, to_write: bool) -> np.ndarray:
        data = self._changed.get((node, index), constant_of(input_at(node, index)))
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
