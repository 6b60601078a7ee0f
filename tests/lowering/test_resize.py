import numpy as np
import pytest

from qforge.core.plan import QuantPlan
from qforge.frontend.reference import ReferenceSession
from qforge.lowering import lower
from qforge.runtime.simulator import run
from tests.lowering.plans import model_of, sample_for

COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
MODES = ['mode="linear"', 'mode="cubic"', *(f'nearest_mode="{rounding}"' for rounding in ROUNDINGS)]


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize("mode", MODES)
def test_every_mode_equals_onnx_runtime(mode, coordinates):
    sizes = [(26, 64, 4, 10), (5, 1, 1, 3), *np.random.default_rng(0).integers(2, 30, (6, 4)).tolist()]
    for height, new_height, width, new_width in sizes:
        op = f'Resize<{mode}, coordinate_transformation_mode="{coordinates}">(x, , , sizes)'
        text = f"g (float[1,2,{height},{width}] x) => (float[] y) {{ y = {op} }}"
        model = model_of(text, sizes=[1, 2, new_height, new_width])
        sample = sample_for(model)
        expected = ReferenceSession(model).run(sample)["y"]
        np.testing.assert_allclose(run(lower(model, QuantPlan()), sample)["y"], expected, atol=2e-5)
