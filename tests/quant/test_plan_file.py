import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from qforge.core.errors import UserError
from qforge.core.plan import QuantPlan
from qforge.quant.plan_file import FORMAT_VERSION, load_plan, save_plan
from tests.graphs import calibrated, contents, layer_config, random_samples
from tests.quant.models import every_layer


@pytest.fixture
def saved(tmp_path):
    save_plan(calibrated(every_layer(), random_samples(every_layer(), 2)), tmp_path / "plan.safetensors")
    return tmp_path / "plan.safetensors"


def rewrite_header(path, change):
    with safe_open(path, "np") as file:
        [(key, text)] = file.metadata().items()
    arrays = {name: array.copy() for name, array in load_file(path).items()}
    header = json.loads(text) | change
    del header["sha256"]  # as release 0.1.0 wrote it
    save_file(arrays, path, {key: json.dumps(header)})


@pytest.mark.parametrize(
    "settings",
    [
        {"enable_solver": True, "weight_bits": 3},
        {"weight_bits": 16, "symmetric_weights": False, "per_channel": False, "conv_bias_data_type": "FP32"},
        {"layer_configs": [layer_config(layer_name="depthwise", data_type="S16", weight_data_type="FP32")]},
    ],
)
def test_a_plan_comes_back_bit_for_bit(settings, tmp_path):
    plan = calibrated(every_layer(), random_samples(every_layer(), 2), **settings)
    plan.weights["/模型/a:0"] = plan.weights["linear"]
    save_plan(plan, tmp_path / "plan")
    assert contents(load_plan(tmp_path / "plan")) == contents(plan)
    assert [path.name for path in tmp_path.iterdir()] == ["plan"]


def test_an_empty_plan_comes_back(tmp_path):
    save_plan(QuantPlan(), tmp_path / "plan")
    assert load_plan(tmp_path / "plan") == QuantPlan()


def test_a_truncated_file_is_refused(saved):
    whole = saved.read_bytes()
    for length in (0, 7, 8, 100, len(whole) // 2, len(whole) - 1):
        saved.write_bytes(whole[:length])
        with pytest.raises(UserError, match=r"plan\.safetensors is not a whole qforge plan"):
            load_plan(saved)


def test_other_files_are_refused(tmp_path):
    save_file({"weight": np.zeros(2)}, tmp_path / "checkpoint")
    for path in (tmp_path / "checkpoint", tmp_path / "missing", tmp_path):
        with pytest.raises(UserError, match=path.name):
            load_plan(path)


@pytest.mark.parametrize(
    "damage",
    [
        {"format_version": "one"},
        {"groups": []},
        {"groups": {}},
        {"edges": [["linear", 0]]},
        {"weights": {"absent": {"dtype": {"bits": 8, "signed": True}, "axis": 0, "integer_bias": True}}},
    ],
    ids=["version", "not_a_mapping", "dangling_groups", "short_edge", "missing_arrays"],
)
def test_a_damaged_header_is_refused(saved, damage):
    rewrite_header(saved, damage)
    with pytest.raises(UserError, match="not a whole qforge plan"):
        load_plan(saved)


def test_a_newer_format_is_refused_with_both_versions(saved):
    rewrite_header(saved, {"format_version": FORMAT_VERSION + 1, "groups": None})
    with pytest.raises(UserError, match=f"format {FORMAT_VERSION + 1}.*up to {FORMAT_VERSION}"):
        load_plan(saved)


def test_a_plan_without_a_checksum_opens(saved):
    expected = contents(load_plan(saved))
    rewrite_header(saved, {})
    assert contents(load_plan(saved)) == expected


def test_no_changed_bit_gives_another_plan(saved):
    whole, expected, refused = saved.read_bytes(), contents(load_plan(saved)), 0
    for at in np.random.default_rng(0).integers(len(whole), size=150):
        saved.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        try:
            assert contents(load_plan(saved)) == expected
        except UserError:
            refused += 1
    assert refused > 140
