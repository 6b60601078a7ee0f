"""Each compiled CPU kernel against plain torch."""

import math
import random as chance

import pytest
import torch
from torch.testing import assert_close

from qforge.engine import products
from qforge.engine.cache import Encoding
from qforge.engine.compiled import depthwise, passes, winograd
from qforge.engine.fake_quant import Arithmetic, round_to_grid
from qforge.methods import triangular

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
    assert_close(passes.silu(x), expected, rtol=5e-7, atol=1e-30, equal_nan=True)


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
    assert_same_with_gradients(
        winograd.convolve, lambda *given: torch.conv2d(*given, padding=1), x, weight, torch.randn(outputs)
    )


def assert_same_with_gradients(ours, plain, *operands):
    grad = torch.randn(plain(*operands).shape)

    def results(function, dtype):
        leaves = [each.detach().to(dtype).requires_grad_() for each in operands]
        y = function(*leaves)
        return y, *torch.autograd.grad(y, leaves, grad.to(dtype))

    for found, exact in zip(results(ours, torch.float32), results(plain, torch.float64), strict=True):
        assert found.shape == exact.shape
        assert (found - exact).norm() < 3e-6 * exact.norm()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_silus_gradient(layout):
    assert_same_with_gradients(passes.silu, torch.nn.functional.silu, random(layout))


@pytest.mark.parametrize("seed", range(8))
def test_a_depthwise_convolutions_gradients_for_any_window(seed):
    draw = chance.Random(seed).randint
    channels, taps = draw(20, 40), (draw(1, 7), draw(1, 5))
    window = [(draw(low, high), draw(low, high)) for low, high in ((1, 3), (0, 4), (1, 2))]
    assert_same_with_gradients(
        lambda *given: depthwise.convolve(*given, *window),
        lambda *given: torch.conv2d(*given, *window, channels),
        torch.randn(3, draw(17, 23), draw(17, 23), channels).movedim(-1, 1),
        torch.randn(channels, 1, *taps),
        torch.randn(channels),
    )


@pytest.fixture
def onednn(monkeypatch):
    """Whatever processor the tests run on."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(products, "prefers_onednn", lambda: True)


@pytest.mark.parametrize("problems", [1, 2])
def test_products_of_matrices_that_lie_in_any_way(onednn, problems):
    def lying(rows, columns):
        yield torch.randn(problems, rows, columns)
        yield torch.randn(problems, columns, rows).mT
        yield torch.randn(problems, rows, columns + 3)[..., 3:]
        yield torch.randn(problems, columns, 2 * rows).mT[:, ::2]
        yield torch.randn(1, 1, columns).expand(problems, rows, -1)

    for a in lying(131, 200):
        for b in lying(200, 170):
            exact = (a.double() @ b.double()).float()
            assert_close(products.multiply(a[0], b[0]), exact[0], rtol=0, atol=2e-4)
            assert_close(products.add_product(torch.ones_like(exact), a, b), exact + 1, rtol=0, atol=2e-4)


@pytest.mark.parametrize("has_bias", [False, True])
def test_linear_layers_and_their_gradients(onednn, has_bias):
    x, weight, bias = torch.randn(3, 50, 31, 33), torch.randn(40, 50, 1, 1), [torch.randn(40)] * has_bias
    assert_same_with_gradients(products.pointwise, torch.conv2d, x, weight, *bias)
    assert_same_with_gradients(products.linear, torch.nn.functional.linear, x, torch.randn(40, 33), *bias)


def test_the_banded_factor_and_its_systems_are_lapacks(onednn):
    patches, sides = torch.randn(2, 800, 1000), torch.randn(2, 800, 150)
    hessian = patches @ patches.mT / 1000 + torch.eye(800)
    factor, failed = triangular.factorize(hessian)
    assert not failed.any()
    assert_close(factor, torch.linalg.cholesky(hessian))
    solved = triangular.solve(factor.mT, triangular.solve(factor, sides, upper=False), upper=True)
    assert_close(hessian @ solved, sides, rtol=0, atol=1e-4)
    hessian[1, 700, 700] = -1
    assert triangular.factorize(hessian)[1].tolist() == [False, True]
