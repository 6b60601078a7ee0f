"""A trial's share of the machine: some threads, and a GPU of its own."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from urllib.parse import quote

import joblib
from filelock import FileLock, Timeout
from hydra.core.utils import env_override

from qforge.core import events
from qforge.core.files import cache_folder

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Share:
    threads: int | None = None
    """None leaves the choice to torch."""
    hands_out_gpus: bool = False
    """False under Ray and Slurm, which assign GPUs themselves."""
    visible_gpus: str | None = None
    """The user's CUDA_VISIBLE_DEVICES, kept here since Submitit overwrites it for each trial."""

    @contextmanager
    def environment(self, device: str) -> Iterator[dict[str, str]]:
        """The variables for a trial on `device`. It has its GPU to itself inside the `with`."""
        variables = dict.fromkeys(_THREAD_LIMITS, str(self.threads)) if self.threads else {}
        with ExitStack() as stack:
            if self.hands_out_gpus and device != "cpu" and (gpus := self._gpus()):
                own = stack.enter_context(_free_gpu(gpus)) if device == "cuda" else ",".join(gpus)
                variables[VISIBLE_GPUS] = own
            yield variables

    def _gpus(self) -> list[str]:
        if self.visible_gpus is None:
            os.environ.pop(VISIBLE_GPUS, None)
            return [str(index) for index in range(count_gpus())]
        with env_override({VISIBLE_GPUS: self.visible_gpus}):
            # CUDA stops reading the list at the first entry that is no GPU.
            return [name.strip() for name in self.visible_gpus.split(",")][: count_gpus()]


def share_among(workers: int) -> Share:
    """The share for that many parallel trials. Torch is very slow with more threads than cores."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    threads = int(asked) if asked.isdecimal() else max(1, count_cores() // workers) if workers > 1 else None
    return Share(threads, hands_out_gpus=True, visible_gpus=os.environ.get(VISIBLE_GPUS))


def count_cores() -> int:
    """The physical cores, within this process's affinity and its container's quota."""
    return joblib.cpu_count(only_physical_cores=True)


def count_gpus() -> int:
    import torch

    return torch.cuda.device_count()  # asks NVML, and so takes no memory on any GPU


@contextmanager
def _free_gpu(gpus: list[str]) -> Iterator[str]:
    """The system drops a file lock when its process dies, so a killed sweep holds no GPU."""
    folder = cache_folder() / "gpus"
    folder.mkdir(parents=True, exist_ok=True)
    host = socket.gethostname()  # a cluster's machines may share the cache
    locks = {gpu: FileLock(folder / quote(f"{host}-{gpu}.lock", safe=""), timeout=0) for gpu in gpus}
    if (gpu := _acquire_one(locks)) is None:
        events.note("Waiting for a free GPU.")
    while gpu is None:
        time.sleep(_POLL_SECONDS)
        gpu = _acquire_one(locks)
    try:
        yield gpu
    finally:
        locks[gpu].release()


def _acquire_one(locks: dict[str, FileLock]) -> str | None:
    for gpu, lock in locks.items():
        try:
            lock.acquire()
        except Timeout:
            continue
        return gpu
    return None
