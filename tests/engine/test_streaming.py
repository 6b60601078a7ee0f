from itertools import chain

from qforge.core.plan import Grid, IntType, QuantPlan
from qforge.engine.network import Network
from qforge.engine.streaming import WithState, roll
from qforge.quant.fake_quantized import FakeQuantized
from tests.graphs import CPU, parse
from tests.quant.models import feeds

PAIRS = {"total": "so_far"}


class Sequences(list):
    def __init__(self, *sequences):
        self._sequences = [feeds([[value] for value in sequence]) for sequence in sequences]
        super().__init__(chain(*self._sequences))

    def sequences(self):
        return self._sequences


def summing():
    text = "g (float[1,1] x, float[1,1] so_far) => (float[1,1] total) { total = Add(x, so_far) }"
    return Network(parse(text), CPU)


def test_each_step_gets_the_float_state_and_each_sequence_starts_from_zero():
    samples = WithState(summing(), Sequences([1, 2, 3], [10, 20]), PAIRS)
    assert len(samples) == 5
    for _ in range(2):
        seen = [(sample["x"].item(), sample["so_far"].item()) for sample in samples]
        assert seen == [(1, 0), (2, 1), (3, 3), (10, 0), (20, 10)]


def test_a_quantized_model_is_fed_its_own_state():
    network = summing()
    whole_numbers = QuantPlan({"state": Grid(IntType(8, signed=False))}, {"total": "state"})
    steps = roll(network, Sequences([0.75] * 4), PAIRS, FakeQuantized(network, whole_numbers))
    assert [outputs["total"].item() for _, outputs in steps] == [1, 2, 3, 4]
