"""How much of twelve cold builds a twelve-trial calibration sweep takes, and that both give the same bytes.

    python experiments/sweep_speed.py resnet18.onnx imagenet-calib.tar

Each cold build is a process of its own with an empty cache. The sweep is one command, with one trial at a
time, and its cache starts empty too. Run it on an idle machine.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

GRID = {"quant": ["minmax", "percentile", "mse", "kl"], "quant.activation_bits": ["4", "6", "8"]}
FIXED = [
    "target=generic",
    "compiler.emit_c=false",
    "calibration.size=128",
    "calibration.mean=[123.675,116.28,103.53]",
    "calibration.std=[58.395,57.12,57.375]",
    "calibration.fit=center_crop",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("overrides", nargs="*", help="KEY=VALUE, for every build")
    options = parser.parse_args()
    words = [f"input={options.model}", f"calibration.dataset={options.images}", *FIXED, *options.overrides]
    common = list({word.partition("=")[0]: word for word in words}.values())

    with tempfile.TemporaryDirectory() as name:
        sweep_folder = Path(name, "sweep")
        sweep = timed(["-m", *common, *(f"{key}={','.join(GRID[key])}" for key in GRID)], sweep_folder)
        print(f"sweep: {sweep:.1f} s", flush=True)
        cold = 0.0
        for number, values in enumerate(product(*GRID.values())):
            trial = [f"{key}={value}" for key, value in zip(GRID, values, strict=True)]
            folder = Path(name, f"cold{number}")
            cold += (seconds := timed([*common, *trial], folder))
            print(f"{' '.join(trial)}: {seconds:.1f} s", flush=True)
            if different := differences(folder, folder_of(trial, sweep_folder)):
                sys.exit(f"The sweep's trial differs in {', '.join(different)}.")
    print(
        f"All files are identical. The sweep took {sweep:.1f} s, {sweep / cold:.3f} of the cold {cold:.1f} s."
    )


def timed(arguments: list[str], folder: Path) -> float:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "qforge", *arguments, f"output_dir={folder}"]
        started = time.perf_counter()
        done = subprocess.run(
            command, env=os.environ | {"QFORGE_CACHE": cache}, capture_output=True, text=True
        )
        seconds = time.perf_counter() - started
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return seconds


def folder_of(trial: list[str], sweep_folder: Path) -> Path:
    records = sweep_folder.glob("*/trial.json")
    [record] = (path for path in records if set(trial) <= set(json.loads(path.read_bytes())["overrides"]))
    return record.parent


def differences(cold: Path, trial: Path) -> list[str]:
    """Among all that the builds list, which leaves out their timings and curves."""
    ours, theirs = (json.loads((each / "build_context.json").read_bytes())["files"] for each in (cold, trial))
    unpaired = sorted(set(ours) ^ set(theirs))
    return unpaired or [name for name in ours if (cold / name).read_bytes() != (trial / name).read_bytes()]


if __name__ == "__main__":
    main()
