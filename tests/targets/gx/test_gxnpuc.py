"""Whole builds, compiled by NationalChip's own gxnpuc."""

import re
from dataclasses import replace

import numpy as np
import pytest

from qforge.config import BuildConfig
from qforge.config.gx import GxConfig
from qforge.targets import select_target
from qforge.targets.target import Handoff
from tests.graphs import calibrated, random_samples
from tests.targets.gx.models import EVERY_CORE, FLOAT_CORES, every_rewrite, spotter


def compiled(gxnpuc, folder, model, core, state_pairs=(), **settings):
    config = BuildConfig(target_hardware=core, gx=GxConfig(compiler=str(gxnpuc), **settings))
    config.quant.state_pairs = dict(state_pairs)
    target = select_target(config)
    model = target.adapt(model)
    samples = random_samples(model, 2)
    plan = calibrated(model, samples, target.scheme, state_pairs=dict(state_pairs))
    if grid := plan.tensor_grid("mel"):  # one that gxnpuc would not choose by itself
        plan.groups[plan.tensors["mel"]] = replace(grid, scale=grid.scale * 4)
    target.write_handoff(Handoff(config, model, plan, model, samples), folder)
    return plan, (folder / "gx" / "model.h").read_text()


@pytest.mark.parametrize("core", FLOAT_CORES)
def test_every_rewrite_compiles(gxnpuc, tmp_path, core):
    _, header = compiled(gxnpuc, tmp_path, every_rewrite(core), core)
    assert int(re.search(r"total_size = (\d+)", header)[1]) > 0


@pytest.mark.parametrize("core", EVERY_CORE)
def test_a_keyword_spotter_compiles(gxnpuc, tmp_path, core, heard):
    pairs = {"next_state": "state"}
    plan, header = compiled(
        gxnpuc, tmp_path, spotter(), core, pairs, model_info="wake word", memory_info=True
    )
    assert "npu_data_t mel[1][12][8];" in header
    assert 'model_info = "wake word' in header
    assert any("ins_size" in note for note in heard.notes)
    if core == "APUS":
        assert f"#define MEL_Q {-np.log2(plan.tensor_grid('mel').scale):.0f}\n" in header
        assert len({*re.findall(r"#define (?:NEXT_)?STATE_Q (\d+)", header)}) == 1
