"""The GraphDef, run by TensorFlow 1.15, against the ONNX model run by ONNX Runtime."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from qforge.config import BuildConfig
from qforge.core.graph import npu_nodes
from qforge.targets import select_target
from qforge.targets.gx.lowering import freeze
from tests.graphs import random_samples, run_onnx_runtime
from tests.targets.gx.models import CASES, EVERY_CORE, model_of, spotter

RUNS = [(name, core) for name, (*_, cores) in CASES.items() for core in cores]
RUNS += [(name, core) for name in ("spotter", "divide_first") for core in EVERY_CORE]


def original(name):
    return spotter() if name == "spotter" else model_of("squeeze_excite" if name == "divide_first" else name)


@pytest.fixture(scope="module")
def evaluated(gxnpuc, tmp_path_factory):
    """All graphs go through one process, as TensorFlow takes seconds to start."""
    folder, outputs = tmp_path_factory.mktemp("tensorflow"), {}
    for name, core in RUNS:
        config = BuildConfig(target_hardware=core)
        config.quant.state_pairs = {"next_state": "state"} if name == "spotter" else {}
        target = select_target(config)
        model = target.adapt(original(name))
        frozen = freeze(
            model.graph, target.core, None, {}, npu_nodes(model.graph) if name == "divide_first" else ()
        )
        assert not frozen.failures, (name, core)
        (sample,), path = random_samples(model, 1), folder / f"{name}-{core}.pb"
        path.write_bytes(frozen.proto.SerializeToString())
        feed = {held.tensor.name: sample[key].transpose(held.order) for key, held in frozen.inputs.items()}
        np.savez(path.with_suffix(".in.npz"), **feed)
        path.with_suffix(".json").write_text(
            json.dumps([held.tensor.name for held in frozen.outputs.values()])
        )
        outputs[name, core] = path, sample, frozen.outputs
    script = Path(__file__).with_name("run_in_tensorflow.py")
    subprocess.run([gxnpuc.resolve().with_name("python"), "-I", script, folder], check=True, timeout=600)
    return outputs


def test_every_graph_computes_what_its_model_does(evaluated):
    wrong = {}
    for (name, core), (path, sample, outputs) in evaluated.items():
        if path.with_suffix(".error").exists():
            wrong[name, core] = path.with_suffix(".error").read_text()[:300]
            continue
        exact, found = (
            run_onnx_runtime(original(name), [sample], list(outputs)),
            np.load(path.with_suffix(".out.npz")),
        )
        for key, held in outputs.items():
            expected, result = exact[key][0].transpose(held.order), found[held.tensor.name]
            if result.shape != expected.shape or not np.allclose(result, expected, rtol=1e-4, atol=1e-5):
                wrong[name, core] = f"{key} differs"
    assert wrong == {}
