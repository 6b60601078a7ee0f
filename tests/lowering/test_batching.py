import numpy as np
import pytest

from qforge.lowering.batching import batched
from qforge.runtime.simulator import run, stored_inputs
from tests.lowering.plans import model_of, sample_for
from tests.lowering.scheduling import assert_exact, lowered, npu
from tests.lowering.test_agreement import LAYERS, OTHERS

MODELS = LAYERS | OTHERS
MODELS["scalars_and_constants"] = lambda: model_of(
    "g (float s, int64[2] i) => (float[] y, float[] z) {"
    "g = Gather<axis=1>(c, i)  y = Add(g, s)  z = Identity(c) }",
    c=(2, 3),
)


@pytest.mark.parametrize("name", MODELS)
def test_each_sample_of_a_batch_gets_its_own_result(name):
    model = MODELS[name]()
    program, _ = lowered(model)
    samples = [sample_for(model, seed) for seed in range(3)]
    feeds = {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}
    wide = batched(program, 3)
    singly = [run(program, sample) for sample in samples]
    np.testing.assert_equal(
        run(wide, feeds), {name: np.stack([each[name] for each in singly]) for name in singly[0]}
    )
    assert_exact(wide, stored_inputs(wide, feeds), npu(400_000, cores=2))
