"""A build that takes no time. Its seed says how it ends, and its figures follow from its bit width."""

import json
import os
import signal
import sys
import time
from pathlib import Path

from qforge.core.errors import CheckFailed, UserError
from qforge.core.files import replacing

REFUSED, KILLED, BUGGY, ENDLESS, MEETS_ANOTHER, BROKEN, MISMATCH = range(101, 108)


def build(config):
    folder, bits = Path(config.output_dir), config.quant.weight_bits
    seen = {"pid": os.getpid()} | {
        name: os.environ.get(name) for name in ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")
    }
    if raylet := os.environ.get("RAY_RAYLET_PID"):
        seen["raylet"] = Path(f"/proc/{raylet}/cmdline").read_text()
    (folder / "seen.json").write_text(json.dumps(seen))
    print(f"Building with {bits} bits.")
    if config.seed == REFUSED:
        raise UserError("No good.")
    if config.seed == MISMATCH:
        raise CheckFailed("The program differs.")
    if config.seed == KILLED:
        os.kill(os.getpid(), signal.SIGKILL)
    if config.seed == BUGGY:
        raise KeyError("oops")
    if config.seed == ENDLESS:
        try:
            print("Waiting.", flush=True)
            time.sleep(600)
        finally:
            time.sleep(0.2)  # a second SIGINT would arrive here
            (folder / "cleaned").touch()
    if config.seed == MEETS_ANOTHER:
        wait_until(lambda: len(list(folder.parent.glob("*/seen.json"))) > 1)
    # The two splits disagree: 4 bits win the search, and the reported figure just grows.
    metrics = {"top1": 50.0 + bits, "latency_ms": bits / 10, "sizes": {"weight_bytes": 1000 * bits}}
    if config.eval.search_share:
        metrics["search"] = {"top1": 90.0 - abs(bits - 4)}
    (folder / "metrics.json").write_text(json.dumps(metrics))
    with replacing(folder / "build_context.json") as context:
        context.write_text("{}")
    if config.seed == BROKEN:
        raise CheckFailed("The verdict is broken.")


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def read(name, folder="out"):
    """That file of each trial, in order."""
    paths = sorted(Path(folder).glob(f"*/{name}.json"), key=lambda path: int(path.parent.name))
    return [json.loads(path.read_text()) for path in paths]


def command(*arguments, setup="pass"):
    """`qforge -m` with this build, for a process of its own."""
    code = f"import sys, qforge.cli.sweep as s, {__name__} as t; s.start_build = t.build; {setup}"
    return [sys.executable, "-c", f"{code}; sys.exit(sys.modules['qforge.cli'].main())", "-m", *arguments]
