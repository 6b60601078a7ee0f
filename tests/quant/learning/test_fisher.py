import numpy as np
import pytest

from qforge.engine.network import Network
from qforge.quant.learning.fisher import channel_importance
from qforge.quant.probing import Probe
from tests.graphs import CPU, parse, quant_config, random_samples


@pytest.mark.parametrize(
    ("op", "shape", "weight", "expected_shape"),
    [("Conv", "1,3,50", (3, 3, 1), (1, 1, 3, 1)), ("MatMul", "1,50,3", (3, 3), (1, 1, 1, 3))],
)
def test_a_channel_matters_as_the_square_of_the_weights_that_read_it(op, shape, weight, expected_shape):
    model = parse(
        f"g (float[{shape}] x) => (float[{shape}] y) {{ h = {op}(x, w)  y = {op}(h, v) }}",
        w=weight,
        v=np.diag([0.0, 1, 2]).reshape(weight),
    )
    probe = Probe(Network(model, CPU), random_samples(model, 64), quant_config())
    importance = channel_importance(probe, ["h"])["h"]
    assert importance.shape == expected_shape
    assert (importance / importance.mean()).flatten().tolist() == pytest.approx([0, 0.6, 2.4], rel=0.1)
