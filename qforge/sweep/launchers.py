"""Sets up Hydra's launchers so that parallel trials share the cores and GPUs instead of each taking all."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import joblib
from hydra.core.utils import env_override
from omegaconf import DictConfig

from qforge.config.overrides import quoted
from qforge.core.errors import UserError
from qforge.sweep.resources import Share, count_cores, share_among


@dataclass(frozen=True)
class Launch:
    share: Share = field(default_factory=Share)
    workers: int | None = None
    """How many trials run at once, if this machine decides that."""
    overrides: list[str] = field(default_factory=list)


@contextmanager
def launching(hydra: DictConfig, device: str, batch: int | None) -> Iterator[Launch]:
    """`batch` is the most trials that the user lets the sweeper start at once."""
    launcher, needs_gpu = hydra.launcher, device == "cuda"
    with ExitStack() as stack:
        match launcher_name(hydra):
            case "BasicLauncher":
                yield _here(1)
            case "JoblibLauncher":
                if not launcher.n_jobs:
                    raise UserError("hydra.launcher.n_jobs must not be 0.")
                workers = launcher.n_jobs if launcher.n_jobs > 0 else joblib.cpu_count() + 1 + launcher.n_jobs
                yield _here(max(1, min(workers, batch or workers)))
            case "LocalLauncher":  # Submitit's local launcher starts a whole batch at once
                workers = batch or count_cores()
                grid = "max_batch_size" in hydra.sweeper
                yield _here(workers, [f"hydra.sweeper.max_batch_size={workers}"] if grid else [])
            case "SlurmLauncher":
                asks = any(launcher.get(key) for key in ("gpus_per_node", "gpus_per_task", "gres"))
                overrides = ["hydra.launcher.gpus_per_node=1"] if needs_gpu and not asks else []
                yield Launch(Share(launcher.cpus_per_task), overrides=overrides)
            case "RayLauncher":  # Ray sets the threads from `num_cpus`
                ray = launcher.ray
                overrides = _additions("remote", ray.remote, {"num_gpus": 1}) if needs_gpu else []
                if (ray.init.get("address") or os.environ.get("RAY_ADDRESS") or "local") == "local":
                    overrides += stack.enter_context(_private_ray(ray.init))
                yield Launch(overrides=overrides)
            case _:
                yield Launch()


def launcher_name(hydra: DictConfig) -> str:
    return hydra.launcher._target_.rpartition(".")[2]


def _here(workers: int, overrides: list[str] | None = None) -> Launch:
    return Launch(share_among(workers), workers, overrides or [])


def _additions(section: str, given: DictConfig, ours: dict[str, Any]) -> list[str]:
    return [
        f"++hydra.launcher.ray.{section}.{key}={value}"
        for key, value in ours.items()
        if given.get(key) is None
    ]


@contextmanager
def _private_ray(init: DictConfig) -> Iterator[list[str]]:
    """Overrides for a Ray instance that listens on loopback, contacts nobody and leaves nothing behind."""
    environment = {
        # Despite its name, this works on Linux. Otherwise Ray finds its address by a route to a public DNS
        # server, and listens there. It is read on import.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),  # otherwise Ray stores one in the home folder
        "RAY_DEDUP_LOGS": "0",  # trials' lines differ only in numbers, which Ray takes for repeats
    }
    # Not in the sweep's folder, because the path of a socket may have only about 100 bytes.
    with (
        env_override(environment),
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as temp,
    ):
        import ray
        from ray._private.node import Node

        ours = {"address": "local", "include_dashboard": "false", "_temp_dir": quoted(temp)}
        with ExitStack() as stack:
            stack.callback(ray.shutdown)
            if not init.get("include_dashboard"):
                # With the dashboard off, this server only gathers usage statistics. Even with those off, it
                # asks the clouds' metadata addresses where it runs, and no setting stops it.
                stack.enter_context(patch.object(Node, "start_api_server"))
            yield _additions("init", init, ours)
