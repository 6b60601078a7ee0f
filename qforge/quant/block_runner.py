"""Runs the float and the quantized model one block at a time, over all the samples.

Both models' activations are cached at the boundary between two blocks, and the next block starts from them.
So no layer is run again for the sake of a later one, and the cost is linear in the model's depth.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from qforge.core.graph import SENTINEL, Samples
from qforge.core.plan import Grid, QuantPlan
from qforge.engine.cache import Cache, Encoding, Rows, Storage
from qforge.engine.network import FLOAT, Network, Result, Tensors
from qforge.frontend.attention import MASK_MAGNITUDE
from qforge.quant.blocks import Block
from qforge.quant.fake_quantized import FakeQuantized

Caches = dict[str, Cache]
"""One model's activations for every sample, by tensor name."""


@dataclass(frozen=True)
class Boundary:
    """The activations that pass from one block to the later ones, in both models."""

    float: Caches
    quantized: Caches


def load(caches: Caches, names: list[str], rows: Rows) -> Tensors:
    return {name: caches[name][rows] for name in names}


def is_signal(exact: Tensor, grid: Grid | None) -> Tensor:
    """False where a float tensor holds a sentinel: an infinity, or a mask value far below its grid."""
    floor = (
        min(-MASK_MAGNITUDE / 2, 2 * grid.scale * (grid.dtype.qmin - grid.zero_point)) if grid else -SENTINEL
    )
    return (exact > floor) & (exact < SENTINEL)


class BlockRunner:
    """Each `advance_*` returns new caches and leaves the old ones, which are freed once nobody holds them."""

    def __init__(self, network: Network, plan: QuantPlan, storage: Storage, samples: int) -> None:
        self.network = network
        self.plan = plan
        self.storage = storage
        self.samples = samples
        self.fake_quantized = FakeQuantized(network, plan)

    def batches(self, block: Block | None = None, start: int = 0, stop: int | None = None) -> Iterator[slice]:
        """The samples of each batch. Batches are sized for `block`, or else for the whole network."""
        network, stop = self.network, stop or self.samples
        size = network.batch_size_for([*block.inputs, *block.written]) if block else network.batch_size
        return (slice(first, min(first + size, stop)) for first in range(start, stop, size))

    def retrying(self, work: Callable[[], Result]) -> Result:
        """If memory runs out, the caches leave the device first: smaller batches do not help the solver."""
        return self.network.retrying(work, self.storage.leave_device)

    def start(self, samples: Samples) -> Boundary:
        inputs = Boundary({}, {})
        for rows, batch in zip(self.batches(), self.network.batches(samples), strict=True):
            self._store(inputs.float, rows, batch, as_codes=False)
            rounded = {name: self.fake_quantized.write(name, tensor) for name, tensor in batch.items()}
            self._store(inputs.quantized, rows, rounded, as_codes=True)
        return inputs

    def holds_sentinels(self, block: Block, caches: Caches, name: str) -> bool:
        grid = self.plan.tensor_grid(name)
        return not all(is_signal(caches[name][rows], grid).all() for rows in self.batches(block))

    def run_float(self, block: Block, caches: Caches, rows: slice, also: tuple[str, ...] = ()) -> Tensors:
        return self.network.run(block.nodes, load(caches, block.inputs, rows), [*block.outputs, *also], FLOAT)

    def advance_float(
        self, block: Block, caches: Caches, run: Callable[[slice], Tensors] | None = None
    ) -> Caches:
        """A caller that needs to see each batch can pass its own `run` in place of `run_float`."""
        return self._advance(block, caches, run or (lambda rows: self.run_float(block, caches, rows)), False)

    def advance_quantized(self, block: Block, caches: Caches) -> Caches:
        def run(rows: slice) -> Tensors:
            return self.network.run(
                block.nodes, load(caches, block.inputs, rows), block.outputs, self.fake_quantized
            )

        return self._advance(block, caches, run, as_codes=True)

    @torch.no_grad()
    def _advance(
        self, block: Block, caches: Caches, run: Callable[[slice], Tensors], as_codes: bool
    ) -> Caches:
        after = {name: cache for name, cache in caches.items() if name in block.needed_later}
        outputs = block.outputs
        for rows in self.batches(block):
            results = run(rows)
            size = rows.stop - rows.start  # a block that reads only constants gives a single row
            self._store(
                after, rows, {n: results[n].expand(size, *results[n].shape[1:]) for n in outputs}, as_codes
            )
        return after

    def _store(self, caches: Caches, rows: slice, batch: Tensors, as_codes: bool) -> None:
        for name, tensor in batch.items():
            if name not in caches:
                grid = self.plan.tensor_grid(name) if as_codes else None
                encoding = None
                if grid:
                    encoding = Encoding(grid.scale, grid.dtype.qmin - grid.zero_point, grid.dtype.bits)
                caches[name] = self.storage.new_cache(self.samples, tensor, encoding)
            caches[name][rows] = tensor
