"""Each compiled CPU kernel against plain torch."""

import math

import pytest
import torch
from torch.testing import assert_close

from qforge.engine.cache import Encoding
from qforge.engine.compiled import passes, winograd
from qforge.engine.fake_quant import Arithmetic, round_to_grid

LAYOUTS = {
    "row-major": lambda x: x,
    "channels-last": lambda x: x.movedim(2, -1).contiguous().movedim(-1, 2),
    "sliced": lambda x: torch.cat([x, x], -1)[..., 1::2],
    "broadcast": lambda x: x[:1, :, :1].expand_as(x),
}
SPECIAL = torch.tensor([math.inf, -math.inf, math.nan, 1e30, -1e30, 0.0])


@pytest.fixture(autouse=True, params=[1, 3], ids=["1 thread", "3 threads"])
def threads(request):
    before = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def both(monkeypatch):
    """Calls a function with the kernels, then without."""

    def call(function, *arguments):
        assert passes.suits(arguments[0], arguments[0].dtype)
        compiled = function(*arguments)
        with monkeypatch.context() as patch:
            patch.setattr(passes, "suits", lambda *_: False)
            return compiled, function(*arguments)

    return call


def random(layout="row-major"):
    """More than two parts, and no whole number of them."""
    return LAYOUTS[layout](torch.randn(3, 1, 7, 41, 43))


@pytest.mark.parametrize("scale", [0.25, 0.3, 1e-3])
@pytest.mark.parametrize(("lowest", "bits"), [(-3, 4), (-128, 8), (0, 16), (-65535, 16)])
def test_codes_are_exact_at_and_beside_every_tie(both, scale, lowest, bits):
    highest = lowest + 2**bits - 1
    halves = torch.cat([torch.arange(-2000, 2000, 0.5) + end for end in (lowest, highest)]) * scale
    x = torch.cat([halves, *(halves.nextafter(towards) for towards in SPECIAL[:2]), SPECIAL])
    rounded, expected = both(round_to_grid, x, scale, lowest, highest)
    assert_close(rounded, expected, rtol=0, atol=0, equal_nan=True)
    encoding, on_grid = Encoding(scale, lowest, bits), expected[: -len(SPECIAL)]
    codes, expected = both(encoding.encode, on_grid)
    assert torch.equal(codes, expected)
    assert all(torch.equal(values, on_grid) for values in both(encoding.decode, codes))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_learned_quantizers_match_in_any_layout(both, layout):
    arithmetic, x, grad = Arithmetic(), random(layout), random("channels-last")
    grid = torch.tensor([0.11, -5, 10])
    y, expected = both(arithmetic.quantize, x, *grid)
    assert torch.equal(y, expected)
    for learns in (False, True):
        assert_close(*both(arithmetic.quantize_backward, grad, x, y, *grid, learns), rtol=1e-4, atol=1e-2)
    soft, expected = both(arithmetic.soft_round, x * 30 if layout == "sliced" else x)
    assert_close(soft, expected)
    for annealing in torch.tensor([(20, 0), (7.3, 0.5), (1, 2)]):
        assert_close(*both(arithmetic.soft_round_backward, grad, soft, *annealing), rtol=1e-4, atol=1e-5)


def test_silu_is_within_a_few_ulps():
    x = torch.cat([torch.linspace(-100, 100, 50001), SPECIAL])
    expected = torch.nn.functional.silu(x.double()).float()
    assert_close(passes.mapped(passes.silu, x, x.dtype), expected, rtol=5e-7, atol=1e-30, equal_nan=True)


@pytest.mark.parametrize("count", [1, 1024, 3 * 1024, 50001])
def test_the_histogram_counts_every_value_once(count):
    values = torch.randn(count).clamp(-3.9, 3.9) * (torch.rand(count) < 0.5)
    expected = torch.bincount((values * 64).floor().long() + 256, minlength=512)
    assert torch.equal(passes.histogram(values, 64.0, 256), expected)


@pytest.mark.parametrize(
    ("images", "inputs", "outputs", "height", "width"),
    [(1, 32, 32, 16, 16), (5, 48, 32, 7, 6), (3, 32, 80, 29, 33), (4, 96, 48, 7, 7), (2, 20, 32, 12, 12)],
)
def test_winograds_convolution_and_its_gradients_are_the_direct_ones(images, inputs, outputs, height, width):
    x, weight = torch.randn(images, inputs, height, width), torch.randn(outputs, inputs, 3, 3)
    operands, grad = (x, weight, torch.randn(outputs)), torch.randn(images, outputs, height, width)

    def results(convolve, dtype):
        leaves = [each.to(dtype, copy=True).requires_grad_() for each in operands]
        y = convolve(*leaves)
        return y, *torch.autograd.grad(y, leaves, grad.to(dtype))

    exact = results(lambda *given: torch.conv2d(*given, padding=1), torch.float64)
    for ours, theirs in zip(results(winograd.convolve, torch.float32), exact, strict=True):
        assert (ours - theirs).norm() < 3e-6 * theirs.norm()
