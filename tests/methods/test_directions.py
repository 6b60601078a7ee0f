"""Each setting that matters moves the result the way that its description says."""

from functools import cache

import numpy as np
import pytest

from tests.graphs import calibrated, random_samples, sqnr_db
from tests.quant.models import residual

W3 = {"weight_bits": 3}
SOLVE = W3 | {"enable_solver": True}
LEARN = W3 | {"init": "nearest", "finetune_epochs": 40, "finetune_batch_size": 8, "finetune.holdout": 0}
BRECQ, LSQ = LEARN | {"enable_brecq": True}, LEARN | {"enable_lsq": True}
# With one rate alone above zero, no other parameter can make up for it.
STILL = {
    f"finetune.{name}_rate": 0 for name in ("rounding", "weight", "weight_scale", "bias", "step", "offset")
}

# The other settings, a value, a better one, and the least gain in dB.
BETTER = {
    "weight_bits": ({"activation_bits": 16}, 4, 6, 8),
    "activation_bits": ({"weight_bits": 16}, 4, 6, 8),
    "end_layer_bits": (W3, 0, 8, 1),
    "per_channel": (W3, False, True, 1),
    "symmetric_weights": (W3, True, False, 1),
    "symmetric_activations": ({"activation_bits": 4}, True, False, 1),
    "init": (BRECQ, "nearest", "solve", 0.5),
    "finetune_epochs": (BRECQ, 2, 40, 1),
    "finetune_lr": (BRECQ, 1e-5, 1e-3, 1),
    "finetune_batch_size": (BRECQ, 1, 8, 0.2),
    "finetune.rounding_rate": (BRECQ | STILL, 0, 600, 1),
    "finetune.weight_rate": (LSQ | STILL, 0, 50, 1),
    "finetune.weight_scale_rate": (LSQ | STILL, 0, 3, 0.2),
    "finetune.bias_rate": (LSQ | STILL, 0, 5, 0.2),
    "finetune.step_rate": (BRECQ | STILL | {"weight_bits": 8, "activation_bits": 4}, 0, 20, 0.2),
    "solver.damping": (SOLVE, 100, 0.01, 1),
    "solver.columns": (SOLVE | {"solver.min_columns_per_input": 1}, 10, 20000, 0.5),
    "solver.max_inputs": (SOLVE, 3, 8192, 0.2),
    "solver.scale_candidates": (SOLVE, 1, 24, 0.5),
    "solver.descent_sweeps": (SOLVE, 0, 3, 0.1),
    "solver.quick_bits": (SOLVE | {"solver.quick_search_inputs": 0}, 3, 8, 0.5),
    "easy_quant.smallest_scale": (W3 | {"enable_easy_quant": True, "weight_bits": 2}, 1, 0.5, 0.5),
}


@cache
def samples():
    return random_samples(residual(), 80)


def planned(flat):
    settings = {}
    for key, value in flat.items():
        section, _, name = key.rpartition(".")
        (settings.setdefault(section, {}) if section else settings)[name] = value
    return calibrated(residual(), samples()[:48], **settings)


@pytest.mark.parametrize("key", BETTER)
def test_the_better_value_gives_less_error_on_new_samples(key):
    settings, worse, better, gain = BETTER[key]
    low, high = (sqnr_db(residual(), planned(settings | {key: v}), samples()[48:]) for v in (worse, better))
    assert high > low + gain


def test_a_stronger_regulariser_leaves_fewer_roundings_undecided(heard):
    left = []
    for strength in (0, 1.5, 15):
        planned(BRECQ | {"finetune.regularization": strength})
        left.append(heard.scalars["BRECQ/stem/undecided"][-1])
    assert left[0] > left[1] > left[2]


def test_the_regulariser_waits_for_the_warm_up(heard):
    planned(BRECQ | {"finetune.warmup": 0.5})
    assert [value > 0 for value in heard.scalars["BRECQ/stem/regularizer"]] == [False] * 10 + [True] * 10


def test_scarcity_slowdown_keeps_more_codes_where_they_were():
    start = planned(W3).weights["first"].codes
    quick, slow = (
        planned(BRECQ | {"finetune.scarcity_slowdown": v}).weights["first"].codes for v in (0, 1e4)
    )
    assert np.mean(slow != start) < np.mean(quick != start) / 2


@pytest.mark.parametrize(("size", "blocks"), [(1, ["stem", "first", "second", "head"]), (4, ["stem"])])
def test_the_block_size_bounds_the_layers_that_learn_together(size, blocks, heard):
    planned(BRECQ | {"finetune_epochs": 1, "finetune_block_size": size})
    assert [note.split()[1].rstrip(":") for note in heard.notes[:-1]] == blocks


def test_a_higher_error_power_clips_less():
    settings = {"calibration_method": "MSE", "activation_bits": 4}
    scales = [planned(settings | {"observer.error_power": p}).tensor_grid("r0").scale for p in (1, 2, 6)]
    assert scales[0] < scales[1] < scales[2]
