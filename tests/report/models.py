"""Builds and records for the pages' tests."""

import json

from qforge.config.schema import BuildConfig
from qforge.config.tree import to_data
from tests.analysis.builds import normal, project, weights
from tests.export.models import as_written

HOSTILE = '"></title></svg></td><img src=x onerror="document.title=1"><script>alert(1)</script>{{ 7*7 }}&amp;'


def residual_network(folder, blocks):
    """Four nodes a block, and narrow."""
    block = """a{0} = Conv <pads = [1, 1, 1, 1]> (t{0}, u{0})  r{0} = Relu(a{0})
        b{0} = Conv(r{0}, v{0})  t{1} = Add(t{0}, b{0})"""
    body = "\n".join(block.format(n, n + 1) for n in range(blocks))
    constants = {f"u{n}": weights(8, 8, 3, 3, seed=n) for n in range(blocks)}
    constants |= {f"v{n}": weights(8, 8, 1, 1, seed=n + blocks, gain=0.3) for n in range(blocks)}
    model = as_written(f"g (float[1,8,8,8] t0) => (float[1,8,8,8] t{blocks}) {{ {body} }}", **constants)
    return project(folder, model, normal(t0=(1, 8, 8, 8)))


def recorded(folder, overrides=None, *, seed=0, sqnr_db=30.0, latency_ms=1.0, model="a", **quant):
    """The JSON files of a finished build; with `overrides`, of a sweep's trial."""
    config = to_data(BuildConfig(seed=seed, output_dir=str(folder)))
    config["quant"] |= quant
    context = {
        "config": config,
        "versions": {"qforge": "0.1.0"},
        "input_hashes": {"model.onnx": f"sha256:{model}"},
        "seconds": {"quantize": 1.5, "export": 0.5},
    }
    metrics = {
        "outputs": {"y": {"sqnr_db": sqnr_db, "cosine": 0.99}, "z": {"sqnr_db": 99.0, "cosine": 1.0}},
        "sizes": {"weight_bytes": 1000},
        "latency_ms": latency_ms,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "build_context.json").write_text(json.dumps(context, indent=2))
    (folder / "metrics.json").write_text(json.dumps(metrics, indent=2))
    if overrides is not None:
        swept(folder, overrides)
    return folder


def swept(folder, overrides, status=0, error=None):
    folder.mkdir(parents=True, exist_ok=True)
    record = {"number": 0, "overrides": overrides, "status": status, "error": error}
    (folder / "trial.json").write_text(json.dumps(record))
