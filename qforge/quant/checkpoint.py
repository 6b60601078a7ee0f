"""What each block changed in a plan, kept so that an interrupted build need not fit it again."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from qforge import reuse
from qforge.core.plan import QuantPlan
from qforge.reuse.store import overhearing

_ARRAYS = ("codes", "scale", "zero_point", "bias")


class Checkpoint:
    """Its key is a hash of the starting plan and of the fit's other inputs, so it can never be stale."""

    def __init__(self, plan: QuantPlan, *inputs: object) -> None:
        self._plan = plan
        self._store = reuse.checkpoints()
        self._name = self._store.key(plan, inputs)
        self._saved: list[reuse.Entry] = []
        while entry := self._store.load(self._key(len(self._saved))):
            self._saved.append(entry)
        self.finished = len(self._saved)
        """How many blocks, from the first, can be restored."""

    def restore(self, block: int) -> None:
        plan, entry = self._plan, self._saved[block]
        for name, (scale, zero_point) in entry.data["groups"].items():
            plan.groups[name] = replace(plan.groups[name], scale=scale, zero_point=zero_point)
        for name, integer_bias in entry.data["layers"].items():
            arrays: dict[str, Any] = {part: entry.arrays[f"{name}/{part}"] for part in _ARRAYS}
            plan.weights[name] = replace(plan.weights[name], integer_bias=integer_bias, **arrays)
        entry.repeat_messages()

    @contextmanager
    def recording(self, block: int) -> Iterator[None]:
        plan = self._plan
        groups_before, layers_before = dict(plan.groups), dict(plan.weights)
        with overhearing() as messages:
            yield
        groups = {name: grid for name, grid in plan.groups.items() if grid is not groups_before[name]}
        layers = {name: layer for name, layer in plan.weights.items() if layer is not layers_before[name]}
        data = {
            "groups": {name: (grid.scale, grid.zero_point) for name, grid in groups.items()},
            "layers": {name: layer.integer_bias for name, layer in layers.items()},
        }
        arrays = {f"{name}/{part}": getattr(layers[name], part) for name in layers for part in _ARRAYS}
        self._store.save(self._key(block), reuse.Entry(data, arrays, messages))

    def _key(self, block: int) -> str:
        return self._store.key(self._name, block)
