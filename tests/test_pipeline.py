import re
import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from qforge.config.loading import load_config
from qforge.config.paths import CONF
from qforge.core.errors import CheckFailed, UserError
from qforge.engine import cache
from qforge.pipeline import stages
from qforge.pipeline.unused import warn_about_unused_settings
from qforge.quant.plan_file import load_plan, save_plan
from tests.analysis.builds import normal, project, small_cnn, sqnr, strict_json, table_rows, weights
from tests.export.models import as_written

BALANCED = {"quant__enable_balancing": True, "quant__enable_solver": True}


@pytest.fixture
def cnn(tmp_path):
    return small_cnn(tmp_path)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Its first layer keeps float weights, so that a restart needs the equalised graph itself."""
    made = small_cnn(tmp_path_factory.mktemp("built"), outlier=8)
    made.build(**BALANCED, quant__layer_configs=[{"layer_name": "first", "weight_data_type": "FP32"}])
    return made


def test_metrics_are_those_of_the_exported_model(built):
    held_out = (built.run(path)["y"][3::4] for path in (None, built.folder / "out/quant/model.qdq.onnx"))
    measured = sqnr(*held_out)
    reported = strict_json(built.folder / "out/metrics.json")["outputs"]["y"]["sqnr_db"]
    assert reported == pytest.approx(measured, abs=0.2) and measured > 25


@pytest.mark.parametrize("file", ["frontend/optimized.onnx", "axera/model.float.onnx"])
def test_float_graphs_compute_what_the_users_model_does(built, file):
    np.testing.assert_allclose(built.run(built.folder / "out" / file)["y"], built.run()["y"], atol=1e-5)


@pytest.mark.parametrize(
    ("model_type", "part"),
    [
        ("QuantAxModel", ""),
        ("QuantAxModel", "quant/model.qdq.onnx"),
        ("OptimizedQuantAxModel", "quant/plan.safetensors"),
    ],
)
def test_a_restart_gives_the_same_program(built, tmp_path, model_type, part):
    built.build(tmp_path, input=built.folder / "out" / part, model_type=model_type, calibration__dataset=None)
    for file in ("compiled.qfx", "quant/model.qdq.onnx"):
        assert (tmp_path / file).read_bytes() == (built.folder / "out" / file).read_bytes()


def test_a_restart_in_place_warns_only_of_what_changed(built, tmp_path, heard):
    folder = shutil.copytree(built.folder / "out", tmp_path / "out")
    settings = {"quant__weight_bits": 4, "calibration__std": [2.0], **BALANCED}
    result = built.build(folder, input=folder, model_type="QuantAxModel", **settings)
    assert (
        "These settings have no effect: quant.weight_bits (the model is quantized already)." in heard.warnings
    )
    assert any("other preprocessing" in warning for warning in heard.warnings)
    assert result.metrics["outputs"] == strict_json(built.folder / "out/metrics.json")["outputs"]


def test_what_cannot_be_restarted_is_refused(built, tmp_path):
    for name in ("quant_axmodel.onnx", "lone.onnx"):
        shutil.copy(built.folder / "out/quant/model.qdq.onnx", tmp_path / name)
    mixed = shutil.copytree(built.folder / "out", tmp_path / "mixed")
    plan = load_plan(mixed / "quant/plan.safetensors")
    plan.weights["second"] = plan.weights["third"]
    save_plan(plan, mixed / "quant/plan.safetensors")
    (mixed / "build_context.json").unlink()
    for name, reason in [
        ("quant_axmodel.onnx", "format is private"),
        ("lone.onnx", "use QuantONNX"),
        ("absent", "does not exist"),
        ("mixed", "different builds"),
    ]:
        with pytest.raises(UserError, match=reason):
            built.build(tmp_path / "out", input=tmp_path / name, model_type="QuantAxModel")


def test_types_that_the_new_target_lacks_are_refused(cnn):
    cnn.build(target_hardware="GENERIC", quant__weight_bits=5)
    with pytest.raises(UserError, match="S5 weights at 'first', but AX650"):
        cnn.build("again", input=cnn.folder / "out", model_type="QuantAxModel")


def test_a_qdq_model_is_compiled_with_its_scales_and_no_data(cnn, heard):
    source = cnn.build().output_dir / "quant/model.qdq.onnx"
    settings = {"calibration__dataset": "s3://bucket/data.tar", "quant__enable_adaround": True}
    result = cnn.build("imported", input=source, model_type="QuantONNX", **settings)
    expected = cnn.run(source)["y"]
    for file in ("quant/model.qdq.onnx", "axera/model.qdq.onnx"):
        np.testing.assert_array_equal(cnn.run(result.output_dir / file)["y"], expected)
    assert sqnr(expected, cnn.run(result.output_dir / "compiled.qfx")["y"] + 1e-9) > 45
    assert result.metrics["outputs"] == {}
    assert any("quant.enable_adaround (the model is quantized already)" in w for w in heard.warnings)
    assert cnn.build("scored", input=source, model_type="QuantONNX").metrics["outputs"]["y"]["sqnr_db"] > 25


def test_onnx_runtimes_qdq_model_is_compiled_with_its_scales(cnn):
    from onnxruntime.quantization import quantize_static

    feeds, source = iter(cnn.samples), cnn.folder / "theirs.onnx"
    quantize_static(cnn.model, source, SimpleNamespace(get_next=lambda: next(feeds, None)), per_channel=True)
    folder, expected = cnn.build(input=source, model_type="QuantONNX").output_dir, cnn.run(source)["y"]
    for file in ("quant/model.qdq.onnx", "compiled.qfx"):
        assert np.mean(cnn.run(folder / file)["y"] == expected) > 0.99


@pytest.mark.parametrize("listed", [True, False])
def test_a_build_never_replaces_its_own_input(cnn, listed):
    source = cnn.build().output_dir / "quant/model.qdq.onnx"
    before = source.read_bytes()
    if not listed:
        (cnn.folder / "out/build_context.json").unlink()
    with pytest.raises(UserError, match="would also replace it" if listed else "no part of a qforge build"):
        cnn.build(input=source, model_type="QuantONNX")
    assert source.read_bytes() == before


def test_a_model_beside_the_outputs_is_kept(cnn):
    before = cnn.model.read_bytes()
    for _ in range(2):
        cnn.build(".")
    assert cnn.model.read_bytes() == before


def test_output_name_and_the_dumped_graph(cnn):
    folder = cnn.build(output_name="net.v2.axmodel", debug__dump_frontend_graph=True).output_dir
    assert [path.name for path in folder.glob("*.qfx")] == ["net.v2.qfx"]
    assert strict_json(folder / "axera/pulsar2.json")["output_name"] == "net.v2.axmodel"
    first = onnx.load(folder / "frontend/optimized_quant.onnx").graph.node[0]
    assert {entry.key: entry.value for entry in first.metadata_props}["qforge.weights"] == "S8"
    assert not (cnn.build().output_dir / "frontend/optimized_quant.onnx").exists()


def test_emit_c_writes_the_c_folder(cnn):
    assert (cnn.build(compiler__emit_c=True).output_dir / "c/main.c").is_file()
    assert not (cnn.build().output_dir / "c").exists()


def test_caches_spill_into_work_dir(cnn, monkeypatch):
    folders, on_disk = set(), cache._DiskRows
    monkeypatch.setattr(cache, "_DiskRows", lambda *spec: folders.add(spec[-1]) or on_disk(*spec))
    cnn.build(work_dir=cnn.folder / "work", quant__enable_solver=True, quant__memory_budget_gb=0)
    assert folders == {cnn.folder / "work"} and not list((cnn.folder / "work").iterdir())
    with pytest.raises(UserError, match="work_dir: cannot write"):
        cnn.build(work_dir=cnn.model / "work")


def test_check_reads_no_data_and_writes_nothing(cnn, heard):
    shutil.rmtree(cnn.folder / "data")
    stages.check(cnn.config(onnx_opt__save_tensors_data=True))
    assert list(cnn.folder.iterdir()) == [cnn.model] and "can be built for AX650" in heard.notes[-1]


def test_auto_writes_layer_configs_that_give_the_same_program(tmp_path):
    cnn = small_cnn(tmp_path, outlier=300)
    result = cnn.build(quant__enable_auto=True, quant__check=1)
    entries = strict_json(result.output_dir / "quant/layer_configs.json")["layer_configs"]
    again = cnn.build("again", quant__layer_configs=entries).output_dir
    assert entries and result.metrics["auto"]
    assert (again / "compiled.qfx").read_bytes() == (result.output_dir / "compiled.qfx").read_bytes()


def test_an_override_is_never_ignored_silently(cnn, heard):
    """A type that the op lacks, a misspelt name, and a node that was fused away."""
    lacking = [{"op_type": "Tanh", "data_type": "FP32"}]
    folder = cnn.build(quant__layer_configs=lacking).output_dir
    assert any("has no FP32 input for Tanh" in warning for warning in heard.warnings)
    assert table_rows(folder / "quant/debug/node_types.txt")["squash"]["Inputs"] == "U16"
    with pytest.raises(CheckFailed, match=r"'squash' \(Tanh\): the input 'c2' is U16, not FP32"):
        cnn.build(quant__layer_configs=lacking, quant__check=1)
    with pytest.raises(UserError, match=r"layer_configs\[0\].*Did you mean 'second'"):
        cnn.build(quant__layer_configs=[{"layer_name": "secnd", "data_type": "U16"}])

    model = as_written(
        "g (float[1,4] x) => (float[1,4] y) { [product] p = MatMul(x, w)  [shift] y = Add(p, b) }",
        w=(4, 4),
        b=(4,),
    )
    fused = project(cnn.folder / "fused", model, normal(x=(1, 4)))
    folder = fused.build(
        quant__layer_configs=[{"layer_name": "shift", "data_type": "U16"}], quant__check=1
    ).output_dir
    [row] = table_rows(folder / "quant/debug/node_types.txt").values()
    assert row["Inputs"] == "U16" and "shift" in row["Operator"] + row["Made from"]


def test_quant_check_sees_a_type_that_a_neighbour_overruled(tmp_path):
    model = as_written(
        "g (float[1,2,4,4] x) => (float[1,2,3,3] y) { c = Conv(x, w) "
        "[pool] p = MaxPool <kernel_shape = [2, 2]> (c)  [last] y = Conv(p, w) }",
        w=weights(2, 2, 1, 1),
    )
    made = project(tmp_path, model, normal(x=(1, 2, 4, 4)))
    wide = {"layer_name": "last", "data_type": "U16"}
    stages.check(made.config(quant__check=1, quant__layer_configs=[wide]))
    with pytest.raises(CheckFailed, match=r"'pool' \(MaxPool\): the input 'c' is U16, not U8"):
        stages.check(
            made.config(
                quant__check=1, quant__layer_configs=[wide, {"op_type": "MaxPool", "data_type": "U8"}]
            )
        )
    with pytest.raises(CheckFailed, match="the weight is S8, not S16"):
        stages.check(made.config(quant__check=1, quant__layer_configs=[wide | {"weight_data_type": "S16"}]))


def test_settings_of_idle_methods_draw_one_warning(cnn, heard):
    settings = {
        "quant__finetune_epochs": 50,
        "quant__solver__damping": 0.1,
        "quant__smooth_quant_strength": 0.5,
        "quant__observer__percentile": 99.0,
    }
    stages.check(cnn.config(**settings))
    [warning] = heard.warnings
    assert sorted(re.findall(r"quant\.[\w.]+", warning)) == sorted(key.replace("__", ".") for key in settings)
    switches = {"quant__enable_lsq": True, "quant__enable_smooth_quant": True}
    stages.check(cnn.config(**settings, **switches, quant__calibration_method="Percentile"))
    stages.check(cnn.config(quant__finetune_epochs=500, quant__finetune_batch_size=4))
    assert heard.warnings == [warning]


def test_no_preset_sets_what_it_does_not_use(heard):
    for preset in (CONF / "quant").glob("*.yaml"):
        warn_about_unused_settings(load_config([f"quant={preset.stem}"]))
    assert not heard.warnings
