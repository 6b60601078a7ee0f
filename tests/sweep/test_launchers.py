"""Each launcher for real, on this machine."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from qforge.config.composition import composing
from qforge.sweep.launchers import launching
from tests.sweep.stand_in import KILLED, MEETS_ANOTHER, command, read

# Python runs this in each process of a launcher. It stops a call for another host before it is made.
SITE = """
import os, sys

def only_loopback(event, arguments):
    if event in ("socket.connect", "socket.bind", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    asks_for_a_free_port = event == "socket.bind" and arguments[1][1] == 0
    if host not in ("127.0.0.1", "::1", "localhost", None) and not asks_for_a_free_port:
        with open(os.environ["STRAYS"], "a") as log:
            print(event, host, file=log)
        raise OSError(f"{host} is not this machine")

sys.addaudithook(only_loopback)

if "PRETEND_GPUS" in os.environ:
    sys.modules["torch"] = torch = type(sys)("torch")
    torch.cuda = type("cuda", (), {"device_count": lambda: int(os.environ["PRETEND_GPUS"])})
"""


@pytest.fixture
def launch(tmp_path):
    """Runs a sweep, and checks that it called no other host and left nothing outside its folder."""
    (tmp_path / "sitecustomize.py").write_text(SITE)
    (tmp_path / "home").mkdir()

    def run(*arguments, setup="pass", **variables):
        with tempfile.TemporaryDirectory(dir="/tmp") as temp:  # short enough for Ray's sockets
            environment = {
                name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "RAY_"))
            }
            environment |= {
                "HOME": str(tmp_path / "home"),
                "TMPDIR": temp,
                "STRAYS": str(tmp_path / "strays"),
            }
            environment["PYTHONPATH"] += f"{os.pathsep}{tmp_path}"
            line = command("output_dir=out", *arguments, setup=setup)
            done = subprocess.run(
                line, env=environment | variables, capture_output=True, text=True, timeout=300
            )
            assert not (tmp_path / "strays").exists(), (tmp_path / "strays").read_text()
            left = [*Path().iterdir(), *Path(temp).iterdir(), *(tmp_path / "home").iterdir()]
            assert left == [Path("out")], done.stderr
        return done

    return run


@pytest.mark.parametrize(
    "launcher",
    [
        "hydra/launcher=joblib hydra.launcher.n_jobs=2",
        "hydra/launcher=submitit_local hydra.sweeper.max_batch_size=2",
    ],
)
def test_parallel_trials_share_out_the_cores_and_gpus(launch, launcher):
    done = launch(
        *launcher.split(),
        *(f"seed={MEETS_ANOTHER}", "quant.weight_bits=4,8", "quant.device=cuda"),
        setup="import qforge.sweep.resources as r; r.count_cores = lambda: 6",
        CUDA_VISIBLE_DEVICES="3,7",
        PRETEND_GPUS="2",
    )
    assert done.returncode == 0, done.stderr
    shares = {(seen["OMP_NUM_THREADS"], seen["CUDA_VISIBLE_DEVICES"]) for seen in read("seen")}
    assert shares == {("3", "3"), ("3", "7")}
    assert Path("out/1/console.log").read_text() == "Building with 8 bits.\n"
    assert "Trial 1, in out/1: top1 58" in done.stdout


def test_a_search_on_a_private_ray_instance_survives_a_killed_trial(launch):
    done = launch(
        *("hydra/launcher=ray", "+hydra.launcher.ray.init.num_cpus=1"),
        *("hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "eval.search_share=0.5", f"seed=0,{KILLED}"),
        RAY_raylet_start_wait_time_s="200",  # for a busy machine
    )
    assert sorted(trial["status"] for trial in read("trial")) == [0, 1], done.stderr
    assert "top1 86 on the search split" in done.stdout
    assert [seen["OMP_NUM_THREADS"] for seen in read("seen")] == ["1", "1"]
    assert all("--node_ip_address=127.0.0.1" in seen["raylet"] for seen in read("seen"))


@pytest.mark.parametrize(
    ("arguments", "overrides"),
    [
        ("hydra/launcher=submitit_slurm", ["hydra.launcher.gpus_per_node=1"]),
        ("hydra/launcher=submitit_slurm hydra.launcher.gpus_per_task=1", []),
        (
            "hydra/launcher=ray hydra.launcher.ray.init.address=auto",
            ["++hydra.launcher.ray.remote.num_gpus=1"],
        ),
    ],
)
def test_a_scheduler_is_asked_for_one_gpu(arguments, overrides):
    """Only the request is made up here: no cluster is contacted."""
    with composing(arguments.split(), multirun=True) as composer:
        with launching(composer.hydra, "cuda", None) as launch:
            assert (launch.overrides, launch.share.hands_out_gpus) == (overrides, False)
        with launching(composer.hydra, "cpu", None) as launch:
            assert launch.overrides == []
