"""The float and the quantized model's tensors at one cut of the graph, for every sample.

Moving the cut forward a block at a time means that no part of the network is run from the input
twice, so cost is linear in depth.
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

Stream = dict[str, Cache]


@dataclass(frozen=True)
class Cut:
    float: Stream
    quantized: Stream


def load(stream: Stream, names: list[str], rows: Rows) -> Tensors:
    return {name: stream[name][rows] for name in names}


def is_signal(exact: Tensor, grid: Grid | None) -> Tensor:
    """False where a float tensor holds a sentinel: an infinity, or a mask that its grid lets saturate."""
    floor = (
        min(-MASK_MAGNITUDE / 2, 2 * grid.scale * (grid.dtype.qmin - grid.zero_point)) if grid else -SENTINEL
    )
    return (exact > floor) & (exact < SENTINEL)


class Streams:
    """Moves streams past blocks. A stream is never changed: its caches go when nobody holds it."""

    def __init__(self, network: Network, plan: QuantPlan, storage: Storage, samples: int) -> None:
        self.network = network
        self.plan = plan
        self.storage = storage
        self.samples = samples
        self.fake_quantized = FakeQuantized(network, plan)

    def batches(self, block: Block | None = None, start: int = 0, stop: int | None = None) -> Iterator[slice]:
        """For `block`, or for the whole network."""
        network, stop = self.network, stop or self.samples
        size = network.batch_size_for([*block.inputs, *block.written]) if block else network.batch_size
        return (slice(first, min(first + size, stop)) for first in range(start, stop, size))

    def retrying(self, work: Callable[[], Result]) -> Result:
        """When the device is full the caches leave it first, as a smaller batch does not help the solver."""
        return self.network.retrying(work, self.storage.leave_device)

    def start(self, samples: Samples) -> Cut:
        cut = Cut({}, {})
        for rows, batch in zip(self.batches(), self.network.batches(samples), strict=True):
            self._store(cut.float, rows, batch, as_codes=False)
            rounded = {name: self.fake_quantized.write(name, tensor) for name, tensor in batch.items()}
            self._store(cut.quantized, rows, rounded, as_codes=True)
        return cut

    def holds_sentinels(self, block: Block, stream: Stream, name: str) -> bool:
        grid = self.plan.tensor_grid(name)
        return not all(is_signal(stream[name][rows], grid).all() for rows in self.batches(block))

    def run_float(self, block: Block, stream: Stream, rows: slice, also: tuple[str, ...] = ()) -> Tensors:
        return self.network.run(block.nodes, load(stream, block.inputs, rows), [*block.outputs, *also], FLOAT)

    def advance_float(
        self, block: Block, stream: Stream, run: Callable[[slice], Tensors] | None = None
    ) -> Stream:
        """`run` may stand in for `run_float`, to look at each batch on the way."""
        return self._advance(block, stream, run or (lambda rows: self.run_float(block, stream, rows)), False)

    def advance_quantized(self, block: Block, stream: Stream) -> Stream:
        def run(rows: slice) -> Tensors:
            return self.network.run(
                block.nodes, load(stream, block.inputs, rows), block.outputs, self.fake_quantized
            )

        return self._advance(block, stream, run, as_codes=True)

    @torch.no_grad()
    def _advance(
        self, block: Block, stream: Stream, run: Callable[[slice], Tensors], as_codes: bool
    ) -> Stream:
        after = {name: cache for name, cache in stream.items() if name in block.needed_later}
        outputs = block.outputs
        for rows in self.batches(block):
            results = run(rows)
            size = rows.stop - rows.start  # a block that reads only constants gives a single row
            self._store(
                after, rows, {n: results[n].expand(size, *results[n].shape[1:]) for n in outputs}, as_codes
            )
        return after

    def _store(self, stream: Stream, rows: slice, batch: Tensors, as_codes: bool) -> None:
        for name, tensor in batch.items():
            if name not in stream:
                grid = self.plan.tensor_grid(name) if as_codes else None
                encoding = None
                if grid:
                    encoding = Encoding(grid.scale, grid.dtype.qmin - grid.zero_point, grid.dtype.bits)
                stream[name] = self.storage.new_cache(self.samples, tensor, encoding)
            stream[name][rows] = tensor
