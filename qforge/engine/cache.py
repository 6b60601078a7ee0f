"""One tensor's value for every sample: on the device while it fits, then in host memory, then on disk."""

import math
import shutil
import tempfile
import weakref
from pathlib import Path

import torch
from torch import Tensor

from qforge.core import events
from qforge.core.errors import UserError
from qforge.engine.compiled import passes

Rows = slice | Tensor
"""Which samples: a range, or their numbers."""

_CPU = torch.device("cpu")
_DEVICE_SHARE = 0.6  # of a GPU's free memory; the rest is for the solver and the gradients


class Storage:
    """Hands out caches within the budgets, and takes their room back when they are dropped."""

    def __init__(self, device: torch.device, host_bytes: int, spill_folder: Path) -> None:
        self.device = device
        self._spill_folder = spill_folder
        self._room = {_CPU: host_bytes}
        if device.type == "cuda":
            torch.cuda.empty_cache()  # otherwise the memory that calibration freed would count as taken
            self._room = {device: int(torch.cuda.mem_get_info(device)[0] * _DEVICE_SHARE), _CPU: host_bytes}
        self._caches: weakref.WeakSet[Cache] = weakref.WeakSet()

    def new_cache(self, samples: int, like: Tensor, encoding: "Encoding | None" = None) -> "Cache":
        """Room for `samples` rows like those of the batch `like`, as codes if an encoding is given."""
        cache = Cache(self, samples, like, encoding)
        self._caches.add(cache)
        return cache

    def leave_device(self) -> bool:
        """Moves every cache off the GPU, for good. False if there was nothing to gain."""
        if self.device == _CPU or self._room[self.device] < 0:
            return False
        events.note("Out of device memory: cached activations move to the host.")
        self._room[self.device] = -(1 << 62)
        for cache in list(self._caches):
            cache.relocate()
        torch.cuda.empty_cache()
        return True

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> "Tensor | _DiskRows":
        size = math.prod(shape) * dtype.itemsize
        for place, room in self._room.items():
            if size <= room:
                try:
                    rows = torch.empty(shape, dtype=dtype, device=place)
                except torch.OutOfMemoryError:
                    continue
                self._room[place] -= size
                weakref.finalize(rows, self._release, place, size)
                return rows
        self._spill_folder.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(self._spill_folder).free
        if size > free:
            raise UserError(
                f"{self._spill_folder} has {free / 1e9:.1f} GB free, and cached activations need"
                f" {size / 1e9:.1f} GB. Set work_dir to a larger disk, raise quant.memory_budget_gb,"
                " or use fewer calibration samples."
            )
        return _DiskRows(shape, dtype, self._spill_folder)

    def _release(self, place: torch.device, size: int) -> None:
        self._room[place] += size


class Encoding:
    """Stores values that lie on a grid as their codes: exact, in a quarter or half of the memory."""

    def __init__(self, scale: float, lowest_code: int, bits: int) -> None:
        self.dtype = torch.int8 if bits <= 8 else torch.int16
        self._scale = scale
        self._offset = lowest_code - torch.iinfo(self.dtype).min

    def encode(self, values: Tensor) -> Tensor:
        if passes.suits(values):
            return passes.mapped(passes.encoding, values, self.dtype, self._scale, self._offset)
        return (values / self._scale).round_().sub_(self._offset).to(self.dtype)

    def decode(self, codes: Tensor) -> Tensor:
        if passes.suits(codes, self.dtype):
            return passes.mapped(passes.decoding, codes, torch.float32, self._scale, self._offset)
        return codes.add(float(self._offset)).mul_(self._scale)


class Cache:
    def __init__(self, storage: Storage, samples: int, like: Tensor, encoding: Encoding | None) -> None:
        self._storage = storage
        self._encoding = encoding
        # Rows keep the batch's memory order, so that channels-last tensors are never transposed.
        self._order = [0, *sorted(range(1, like.ndim), key=like.stride, reverse=True)]
        self._shape = (samples, *like.permute(self._order).shape[1:])
        self._dtype = encoding.dtype if encoding else like.dtype
        self._rows = storage.allocate(self._shape, self._dtype)

    def __setitem__(self, rows: slice, values: Tensor) -> None:
        stored = self._encoding.encode(values) if self._encoding else values
        self._rows[rows] = stored.permute(self._order)

    def __getitem__(self, rows: Rows) -> Tensor:
        if isinstance(rows, Tensor):
            rows = rows.to(self._rows.device)
        stored = self._rows[rows].to(self._storage.device).movedim(list(range(len(self._order))), self._order)
        return self._encoding.decode(stored) if self._encoding else stored

    def relocate(self) -> None:
        if self._rows.device != _CPU:
            old, self._rows = self._rows, self._storage.allocate(self._shape, self._dtype)
            for row in range(self._shape[0]):
                self._rows[row : row + 1] = old[row : row + 1]


class _DiskRows:
    """Rows in a temporary file. It is read, not mapped, as mapped pages count as the process's memory."""

    device = _CPU

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, folder: Path) -> None:
        self._shape = shape
        self._dtype = dtype
        self._folder = folder
        self._row_bytes = math.prod(shape[1:]) * dtype.itemsize
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 - lives as long as this object
        weakref.finalize(self, self._file.close)

    def __setitem__(self, rows: slice, values: Tensor) -> None:
        self._file.seek(rows.start * self._row_bytes)
        try:
            self._file.write(values.cpu().contiguous().numpy().data)
            self._file.flush()
        except OSError as error:
            raise UserError(
                f"Cannot write cached activations to {self._folder}: {error.strerror}."
                " Set work_dir to a larger disk, or raise quant.memory_budget_gb."
            ) from error

    def __getitem__(self, rows: Rows) -> Tensor:
        numbers = rows.tolist() if isinstance(rows, Tensor) else range(*rows.indices(self._shape[0]))
        values = torch.empty((len(numbers), *self._shape[1:]), dtype=self._dtype)
        for row, number in zip(values.view(len(numbers), -1).numpy(), numbers, strict=True):
            self._file.seek(number * self._row_bytes)
            self._file.readinto(row.data)
        return values
