"""The command lines and the files that outside scripts rely on."""

import hashlib
import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

import qforge as package
from qforge.config.paths import CONF
from qforge.frontend.reference import ReferenceSession
from qforge.quant.plan_file import load_plan
from tests.end_to_end.project import FEW_STEPS, TINY, classifier, contents, write_samples

PULSAR2_FILE = {
    "input": "model.onnx",
    "output_dir": "from_file",
    "output_name": "net.axmodel",
    "target_hardware": "AX650",
    "quant": {
        "calibration_method": "Percentile",
        "input_configs": [
            {"tensor_name": "image", "calibration_dataset": "samples", "calibration_format": "Numpy"}
        ],
    },
}


def read(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def presets(group):
    return sorted(path.stem for path in (CONF / group).glob("*.yaml"))


@pytest.fixture
def pulsar2_file(qforge):
    Path("config.json").write_text(json.dumps(PULSAR2_FILE))


def test_the_demo_keeps_its_accuracy_and_says_where_its_files_are(qforge):
    shown = qforge("quant=adaround", "target=ax650", FEW_STEPS, "eval.size=200").out
    [folder] = Path("outputs").iterdir()
    metrics = read(folder / "metrics.json")
    assert metrics["float_top1"] > 96
    assert metrics["top1"] >= metrics["float_top1"] - 1
    assert f"float {metrics['float_top1']:.1f}%, quantized {metrics['top1']:.1f}%" in shown
    assert re.search(r"AdaRound .*(kept|rolled back), [+-]\d", (folder / "details.log").read_text())
    assert "held-out samples.\n" not in shown
    assert str(folder) in shown


def test_a_build_writes_the_promised_files_and_nothing_elsewhere(qforge):
    qforge(*TINY, "output_dir=out", "seed=7")
    assert {path.name for path in Path().iterdir()} == {"model.onnx", "samples", "out"}
    context = read("out/build_context.json")
    assert {*context["files"], "build_context.json"} == set(contents("out"))
    assert context["seed"] == context["config"]["seed"] == 7
    assert {"qforge", "torch", "onnx"} <= set(context["versions"])
    assert {"frontend", "quantize"} <= set(context["seconds"])
    digest = hashlib.sha256(Path("model.onnx").read_bytes()).hexdigest()
    assert context["input_hashes"]["model.onnx"] == f"sha256:{digest}"

    assert set(load_plan(Path("out/quant/plan.safetensors")).weights) == {"stem", "branch", "head"}
    assert {"stem", "branch"} <= {node.name for node in onnx.load("out/frontend/optimized.onnx").graph.node}
    qdq = onnx.load("out/quant/model.qdq.onnx")
    onnx.checker.check_model(qdq, full_check=True)
    for ours, theirs in zip(
        (*qdq.graph.input, *qdq.graph.output),
        (*classifier().graph.input, *classifier().graph.output),
        strict=True,
    ):
        assert (ours.name, ours.type) == (theirs.name, theirs.type)
    hand_off = read("out/axera/pulsar2.json")
    assert hand_off["model_type"] == "QuantONNX"
    assert (Path("out/axera") / hand_off["input"]).is_file()
    assert Path("out/compiled.qfx").is_file()


def test_the_reported_sqnr_is_what_onnx_runtime_measures(qforge):
    qforge(*TINY, "output_dir=out", "quant=solve", "quant.weight_bits=4", "eval.dataset=samples")
    samples = [{"image": np.load(f"samples/{number}.npy")} for number in range(3, 16, 4)]  # held out
    exact, quantized = (
        np.array([session.run(sample)["scores"] for sample in samples]).ravel()
        for session in map(ReferenceSession, (Path("model.onnx"), Path("out/quant/model.qdq.onnx")))
    )
    norm = np.linalg.norm
    reported = read("out/metrics.json")["outputs"]["scores"]
    assert reported["sqnr_db"] == pytest.approx(20 * np.log10(norm(exact) / norm(quantized - exact)), abs=0.3)
    assert reported["cosine"] == pytest.approx(exact @ quantized / norm(exact) / norm(quantized), abs=1e-4)


def test_the_compiled_program_matches_onnx_runtime_on_the_qdq_model(qforge):
    qforge(*TINY, "output_dir=out")
    image = np.load("samples/3.npy")
    Path("in").mkdir()
    image.tofile("in/image.bin")
    qforge("run", "--model", "out/compiled.qfx", "--input_dir", "in", "--output_dir", "results")
    expected = ReferenceSession(Path("out/quant/model.qdq.onnx")).run({"image": image})["scores"]
    step = load_plan(Path("out/quant/plan.safetensors")).tensor_grid("scores").scale
    actual = np.fromfile("results/scores.bin", np.float32)
    np.testing.assert_allclose(actual, expected.ravel(), atol=1.01 * step)
    [from_python] = package.InferenceSession("out/compiled.qfx").run(None, {"image": image})
    np.testing.assert_array_equal(from_python.ravel(), actual)


@pytest.mark.parametrize("preset", presets("quant"))
def test_every_method_builds(qforge, preset):
    steps = [FEW_STEPS] * ("finetune_epochs" in (CONF / f"quant/{preset}.yaml").read_text())
    qforge(*TINY, f"quant={preset}", *steps, "output_dir=out")
    assert read("out/metrics.json")["outputs"]["scores"]["sqnr_db"] > 20


@pytest.mark.parametrize("target", presets("target"))
def test_every_target_builds(qforge, target):
    qforge(*TINY, f"target={target}", "output_dir=out")
    assert read("out/metrics.json")["outputs"]["scores"]["sqnr_db"] > 30
    assert Path("out/axera").is_dir() == (target in ("ax650", "ax620e", "ax630c", "m76h", "m57"))


def test_a_sweep_gives_each_trial_a_folder(qforge):
    qforge("-m", *TINY, FEW_STEPS, "quant=minmax,adaround", "quant.weight_bits=4,8", "hydra.sweep.dir=D")
    assert {path.name for path in Path().iterdir()} == {"model.onnx", "samples", "D"}
    sqnr = {}
    for number in range(4):
        settings = read(f"D/{number}/build_context.json")["config"]["quant"]
        trial = settings["enable_adaround"], settings["weight_bits"]
        sqnr[trial] = read(f"D/{number}/metrics.json")["outputs"]["scores"]["sqnr_db"]
    assert sqnr[False, 4] < min(sqnr[True, 4], sqnr[False, 8], sqnr[True, 8])


def test_a_config_file_beats_the_defaults(qforge, pulsar2_file):
    qforge("config=config.json")
    assert read("from_file/build_context.json")["config"]["quant"]["calibration_method"] == "Percentile"
    assert Path("from_file/net.qfx").is_file()


def test_the_command_line_beats_a_config_file(qforge, pulsar2_file):
    qforge("config=config.json", "quant=brecq", "target=ax620e", "output_dir=D", FEW_STEPS)
    config = read("D/build_context.json")["config"]
    assert (config["target_hardware"], config["quant"]["calibration_method"]) == ("AX620E", "Fisher")
    assert config["quant"]["enable_brecq"]
    assert not Path("from_file").exists()


def test_flags_keys_and_python_build_the_same_model(qforge, pulsar2_file):
    qforge("build", "--config", "config.json", "--output_dir", "flags", "--quant.calibration_method", "KL")
    keys = ["quant.calibration_method=KL"]
    qforge("config=config.json", "output_dir=keys", *keys)
    package.build(package.load_config("config.json", ["output_dir=python", *keys]))
    assert len({contents(folder)["quant/model.qdq.onnx"] for folder in ("flags", "keys", "python")}) == 1
    assert read("flags/build_context.json")["config"]["quant"]["calibration_method"] == "KL"


def test_check_writes_nothing(qforge, pulsar2_file):
    before = set(Path().rglob("*"))
    assert "valid" in qforge("check", "--config", "config.json").out
    qforge("check", "--config", "config.json", "--input", "model.onnx")
    assert set(Path().rglob("*")) == before


def test_tensorboard_gets_a_curve_for_each_block_and_the_error_of_each_layer(qforge):
    unjudged = "quant.finetune.holdout=0"  # so that no block stops halfway
    qforge(*TINY, "quant=adaround", FEW_STEPS, unjudged, "output_dir=out")
    runs = EventMultiplexer().AddRunsFromDirectory("out/tensorboard").Reload()
    run, _result = sorted(runs.Runs())
    assert [point.step for point in runs.Tensors(run, "AdaRound/stem/reconstruction")] == [1, 2, 3, 4]
    assert len(runs.Tensors(run, "layers/sqnr_db")) == 3


def test_the_seed_decides_every_byte(qforge):
    def built(folder, seed):
        qforge(*TINY, "quant=qdrop", FEW_STEPS, "quant.finetune.holdout=0", f"output_dir={folder}", seed)
        files = contents(folder)
        return {
            name: data for name, data in files.items() if name not in ("build_context.json", "report.html")
        }

    first = built("a", "seed=1")
    assert built("b", "seed=1") == first
    assert built("c", "seed=2")["quant/model.qdq.onnx"] != first["quant/model.qdq.onnx"]


def test_names_stay_text(qforge):
    model, layer, output = classifier(), "[/bold]卷积:smile:", "[red]分数/../${x}"
    model.graph.node[0].name = layer
    model.graph.node[-1].output[0] = model.graph.output[0].name = output
    onnx.save(model, "模型 [v2].onnx")
    write_samples("校准 数据")
    paths = ["input=模型 [v2].onnx", "calibration.dataset=校准 数据", "output_dir=[bold]输出"]
    shown = qforge(*paths, "calibration.format=Numpy", "quant=adaround", FEW_STEPS).out
    assert output in shown and "[bold]输出" in shown
    assert layer in Path("[bold]输出/details.log").read_text(encoding="utf-8")
    assert list(read("[bold]输出/metrics.json")["outputs"]) == [output]
    qforge("run", "--model", "[bold]输出/compiled.qfx", "--random_input", "--output_dir", "结果")
    assert Path("结果", re.sub(r"[^A-Za-z0-9_-]", "_", output) + ".bin").stat().st_size == 5 * 4
