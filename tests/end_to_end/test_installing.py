"""An installed copy runs the main job far from the checkout. Dependencies come from this environment."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.end_to_end.project import FEW_STEPS

CHECKOUT = Path(__file__).parents[2]


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def as_wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)  # by way of the source archive
    [wheel] = source.glob("dist/*.whl")
    return wheel


def as_repository(source):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "--message", "Everything"]):
        run("git", *identity, *arguments, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("packaged", [as_wheel, as_repository])
def test_an_installed_copy_runs_the_demo(packaged, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("qforge", "conf"):
        shutil.copytree(CHECKOUT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", ".gitignore", "README.md"):
        shutil.copy(CHECKOUT / name, source)
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--no-cache-dir"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, packaged(source))
    shutil.rmtree(source)

    job = [
        "quant=adaround",
        "target=ax650",
        FEW_STEPS,
        "calibration.size=16",
        "eval.size=50",
        "output_dir=out",
    ]
    run(sys.executable, site / "bin/qforge", *job, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    model = json.loads((tmp_path / "out/build_context.json").read_bytes())["config"]["input"]
    assert Path(model).is_relative_to(site)
    assert json.loads((tmp_path / "out/metrics.json").read_bytes())["top1"] > 90
