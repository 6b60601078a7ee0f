import html
import itertools
import re
import subprocess

import numpy as np
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from qforge.analysis.diagnoses.diagnosis import LAYER_CONFIGS, Diagnosis, as_data
from qforge.lowering.hardware import NOMINAL
from qforge.pipeline import stages
from qforge.report.charts import Axis
from qforge.report.schedule_view import ScheduleView
from qforge.runtime.instructions import Memory
from qforge.runtime.program_file import load_executable
from tests.analysis.builds import normal, project, small_cnn, table_rows
from tests.export.models import as_written
from tests.report.models import residual_network


def section(build, name):
    """Its text, without the markup."""
    page = (build.output_dir / "report.html").read_text(encoding="utf-8")
    [inside] = re.findall(rf'<section id="{name}".*?</section>', page, re.DOTALL)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", inside)).split())


def test_the_same_build_gives_the_same_page_and_it_states_the_metrics(tmp_path):
    cnn = small_cnn(tmp_path)
    build, again = cnn.build("a"), cnn.build("b")
    assert (build.output_dir / "report.html").read_bytes() == (again.output_dir / "report.html").read_bytes()
    verdict = section(build, "verdict")
    assert f"{build.metrics['outputs']['y']['sqnr_db']:.1f} dB" in verdict
    assert f"{build.metrics['latency_ms']:.3g} ms" in verdict and "On 2 held-out samples" in verdict
    assert verdict.startswith("Good:")
    assert re.findall(r"\((\d) samples?\)", section(build, "errors")) == ["4", "1"]


def test_the_precision_analysis_is_used_and_its_remedy_shown(tmp_path):
    build = small_cnn(tmp_path, outlier=300).build(quant__precision_analysis=True, quant__protect=False)
    assert "(4 samples, from the precision analysis)" in section(build, "errors")
    analysed = table_rows(build.output_dir / "quant/debug/precision_analysis_table.txt")
    assert min(analysed, key=lambda name: analysed[name]["Cosin"]) == "second"
    assert re.findall(r"(\S+) \S+ · layer", section(build, "worst"))[0] == "second"
    assert build.metrics["diagnoses"]
    for diagnosis in build.metrics["diagnoses"]:
        assert all(
            line in section(build, "warnings") for line in diagnosis["overrides"] + diagnosis["config"]
        )


def test_the_page_names_no_folder_and_keeps_the_warnings_of_reading_the_config(tmp_path):
    config = small_cnn(tmp_path / "secret").config(work_dir=tmp_path / "secret/work")
    build = stages.build(config, [f"{tmp_path}/secret/data has an odd file."])
    assert "…/data has an odd file" in section(build, "warnings") and "…/model.onnx" in section(
        build, "settings"
    )
    assert "secret" not in (build.output_dir / "report.html").read_text(encoding="utf-8")


def test_each_layer_shows_the_types_that_it_got_and_warnings_are_kept(tmp_path):
    entries = [{"layer_name": "second", "data_type": "U16"}, {"op_type": "Tanh", "weight_data_type": "S8"}]
    build = small_cnn(tmp_path).build(quant__layer_configs=entries)
    assert "first Conv+Relu U8 S8" in section(build, "layers")
    assert "second Conv U16 S8" in section(build, "layers")
    assert "weight_data_type has no effect" in section(build, "warnings")


def test_a_build_without_data_says_so_and_draws_no_errors(tmp_path):
    cnn = small_cnn(tmp_path)
    given = cnn.build("first").output_dir / "quant/model.qdq.onnx"
    build = cnn.build(input=given, model_type="QuantONNX", calibration__dataset=None)
    assert "No verdict: there was no data" in section(build, "verdict")
    assert "U8 × S8 3 layers" in section(build, "layers")
    assert 'id="errors"' not in (build.output_dir / "report.html").read_text(encoding="utf-8")


def test_a_model_without_weights_and_with_a_cpu_tail_has_a_page(tmp_path):
    model = as_written("g (float[1,8] x) => (int64[2,N] y) { r = Relu(x)  [find] y = NonZero(r) }")
    build = project(tmp_path, model, normal(x=(1, 8))).build(target_hardware="generic")
    assert re.search(r"find NonZero .* CPU", section(build, "layers"))
    assert "y has the float model's shape on" in section(build, "verdict")


@pytest.mark.parametrize(
    ("target", "tool", "argument"),
    [
        ("AX650", "pulsar2", "pulsar2.json"),
        ("ASCEND310B", "atc", "--model=model.deploy.onnx"),
        ("GRUS", "gxnpuc", "config.yaml"),
        ("APUS", "gxnpuc", "config.yaml"),
        ("generic", "cc", "c/main.c"),
    ],
)
def test_the_next_command_hands_its_tool_a_file_that_is_there(tmp_path, target, tool, argument):
    model = as_written("g (float[1,1,8] x) => (float[1,1,4] y) { y = MatMul(x, w) }", w=(8, 4))
    settings = {"gx__compiler": "none"} if tool == "gxnpuc" else {}
    build = project(tmp_path, model, normal(x=(1, 1, 8))).build(target_hardware=target, **settings)
    page = (build.output_dir / "report.html").read_text(encoding="utf-8").partition('<section id="next"')[2]
    vendor, ours = map(html.unescape, re.findall("<pre>(.*?)</pre>", page.partition("</section>")[0])[:2])
    assert "compiled.qfx" in ours
    stand_in = f'{tool}() {{ test -f {argument.rpartition("=")[2]} && echo "$@"; exit; }}; '
    done = subprocess.run(["sh", "-c", stand_in + vendor], cwd=build.output_dir, capture_output=True)
    assert argument in done.stdout.decode().split()


def test_no_two_tensors_of_the_memory_map_share_a_byte_at_one_time(tmp_path):
    build = residual_network(tmp_path, 4).build(target_hardware="generic", compiler__emit_c=False)
    variant = load_executable(build.output_dir / "compiled.qfx").groups[0].variants[0]
    view = ScheduleView(variant, NOMINAL)
    assert view.duration == pytest.approx(build.metrics["latency_ms"])
    stays = [*view.stays(Memory.CHIP), *view.stays(Memory.ARENA)]
    assert {"t0", "r0", "t1", "t4"} <= {stay.tensor for stay in stays}
    reused = [
        (a, b)
        for a, b in itertools.combinations(stays, 2)
        if a.home.memory is b.home.memory and a.home.address < b.top and b.home.address < a.top
    ]
    assert reused and all(a.end <= b.start or b.end <= a.start for a, b in reused)


def test_ticks_are_few_distinct_and_where_their_labels_say():
    rng = np.random.default_rng(0)
    for _ in range(200):
        axis = Axis.around(rng.normal(size=rng.integers(1, 4)) * 10.0 ** rng.integers(-5, 10))
        assert 2 <= len({label for _, label in axis.ticks}) == len(axis.ticks) <= 7
        for at, label in axis.ticks:
            value = float(label.replace("k", "e3").replace("M", "e6").replace("G", "e9"))
            assert 100 * (value - axis.low) / (axis.high - axis.low) == pytest.approx(at, abs=0.01)


@pytest.mark.parametrize(
    "name", ["conv_1.0", "/a/B", "e5", "inf.x", "True", "null", "NaN", "12", "a:0", "a b"]
)
def test_hydra_reads_a_remedys_layer_name_back_as_text(name):
    [remedy] = as_data([Diagnosis("", "", {LAYER_CONFIGS: [{"layer_name": name}]})], ())
    [override] = OverridesParser.create().parse_overrides(remedy["overrides"])
    assert override.value() == [{"layer_name": name}]
