"""Everything is read back by TensorBoard's own code, which also checks the records' checksums."""

import json
from contextlib import closing

import pytest
import yaml
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams.hparams_plugin import HParamsPlugin
from tensorboard.util.tensor_util import make_ndarray
from werkzeug.test import Client

from qforge.quant.plan_file import load_plan
from qforge.report.tensorboard import TensorBoardSink
from tests.analysis.builds import small_cnn


def runs_in(folder):
    return EventMultiplexer().AddRunsFromDirectory(str(folder)).Reload()


def points(folder, tag):
    runs = runs_in(folder)
    return {point.step: make_ndarray(point.tensor_proto) for point in runs.Tensors(min(runs.Runs()), tag)}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    project = small_cnn(tmp_path_factory.mktemp("sweep"))
    return {bits: project.build(f"sweep/{bits}", quant__weight_bits=bits) for bits in (4, 8)}


def test_a_point_is_readable_before_the_sink_closes(tmp_path):
    with closing(TensorBoardSink(tmp_path)) as sink:
        sink.scalar("卷积/loss", 0.25, 3)
        assert points(tmp_path, "卷积/loss") == {3: 0.25}


def test_no_folder_appears_without_a_point(tmp_path):
    TensorBoardSink(tmp_path / "curves").close()
    assert not list(tmp_path.iterdir())


def test_builds_in_one_second_have_a_run_each(tmp_path):
    for value in range(3):
        with closing(TensorBoardSink(tmp_path)) as sink:
            sink.scalar("loss", value, 0)
    assert len(runs_in(tmp_path).Runs()) == 3


def test_text_is_not_read_as_markdown(tmp_path):
    with closing(TensorBoardSink(tmp_path)) as sink:
        sink.text("note", "![a](b) *c*\n\n```\n<img src=d>")
    shown = markdown_to_safe_html(points(tmp_path, "note")[0].item())
    assert shown == "<pre><code>![a](b) *c*\n\n```\n&lt;img src=d&gt;\n</code></pre>"


def test_histograms_end_at_the_chosen_ranges(sweep):
    folder = sweep[4].output_dir
    grid = load_plan(folder / "quant/plan.safetensors").tensor_grid("r1")
    exact, rounded = points(folder, "activations/r1").values()
    assert (rounded[0, 0], rounded[-1, 1]) == pytest.approx((0, 255 * grid.scale))
    assert exact[:, 2].sum() == rounded[:, 2].sum() == 4 * 8 * 8 * 8
    codes = points(folder, "weights/first")[1]
    assert (codes[-1, 1], codes[:, 2].sum()) == (7, 8 * 3 * 3 * 3)


def test_the_errors_by_layer_and_the_config_are_there(sweep):
    folder, metrics = sweep[4].output_dir, sweep[4].metrics
    accumulated, own = (points(folder, f"error/{kind}_sqnr_db") for kind in ("accumulated", "own"))
    assert accumulated[3] == pytest.approx(metrics["layers"]["third"]["sqnr_db"])
    assert own[2] > accumulated[2] + 10  # the Tanh has no 4-bit weights
    assert yaml.safe_load(points(folder, "config")[0].item())["quant"]["weight_bits"] == 4
    assert "│ 3    │ third " in points(folder, "layers")[0].item().decode()


def test_hparams_has_a_row_for_each_trial_and_leads_with_what_differs(sweep):
    folder = str(sweep[4].output_dir.parent)
    context = TBContext(logdir=folder, data_provider=MultiplexerDataProvider(runs_in(folder), folder))
    routes = HParamsPlugin(context).get_plugin_apps()

    def ask(route, **request):
        return Client(routes[route]).post(data=json.dumps(request)).json

    experiment = ask("/experiment")
    assert [each["name"] for each in experiment["hparamInfos"] if each["differs"]] == ["quant.weight_bits"]
    assert experiment["hparamInfos"][0]["differs"]
    columns = [each["name"]["tag"] for each in experiment["metricInfos"]]
    assert columns == ["agreement", "latency_ms", "sqnr_db", "weight_bytes"]
    rows = ask("/session_groups", sliceSize=9, allowedStatuses=["STATUS_UNKNOWN"])["sessionGroups"]
    assert {row["hparams"]["quant.weight_bits"]: row["metricValues"][2]["value"] for row in rows} == {
        bits: pytest.approx(build.metrics["outputs"]["y"]["sqnr_db"]) for bits, build in sweep.items()
    }
