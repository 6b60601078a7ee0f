import json
import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from qforge.engine.fake_quant import Arithmetic

PLAIN = Arithmetic()
LAYOUTS = {
    "row-major": lambda x: x,
    "channels-last": lambda x: x.movedim(2, -1).contiguous().movedim(-1, 2),
    "sliced": lambda x: torch.cat([x, x], -1)[..., 1::2],
    "broadcast": lambda x: x[:1, :, :1].expand_as(x),
}


@pytest.fixture
def random(device):
    """More than two blocks of a kernel, and no whole number of them."""
    torch.manual_seed(0)
    return lambda layout: LAYOUTS[layout](torch.randn(3, 1, 7, 10, 11).to(device))


@pytest.fixture
def scalars(device):
    return lambda *numbers: [torch.tensor(float(number), device=device) for number in numbers]


@pytest.mark.parametrize("scale", [0.25, 0.3, 1e-3])
@pytest.mark.parametrize(("lowest", "highest"), [(-8, 7), (0, 65535), (-65535, 0)])
def test_codes_are_exact_at_and_beside_every_tie(fused, scalars, device, scale, lowest, highest):
    halves = torch.cat([torch.arange(-20, 20, 0.5) + end for end in (lowest, highest)]) * scale
    beside = [halves.nextafter(torch.tensor(towards)) for towards in (-torch.inf, torch.inf)]
    x = torch.cat([halves, *beside, torch.tensor([torch.inf, -torch.inf, torch.nan, 1e30])])
    grid = scalars(scale, lowest, highest)
    expected = PLAIN.quantize(x, *(bound.cpu() for bound in grid))
    assert_close(fused.quantize(x.to(device), *grid).cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("grad_layout", LAYOUTS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_kernel_matches_plain_torch(fused, random, scalars, layout, grad_layout):
    x, grad, grid = random(layout), random(grad_layout), scalars(0.11, -5, 10)
    y = fused.quantize(x, *grid)
    assert torch.equal(y, PLAIN.quantize(x, *grid))
    for learns in (False, True):
        both = (arithmetic.quantize_backward(grad, x, y, *grid, learns) for arithmetic in (fused, PLAIN))
        assert_close(*both, rtol=1e-4, atol=1e-3)
    soft = fused.soft_round(x)
    assert_close(soft, PLAIN.soft_round(x))
    for annealing in (scalars(20, 0), scalars(7.3, 0.5), scalars(1, 2)):
        both = (arithmetic.soft_round_backward(grad, soft, *annealing) for arithmetic in (fused, PLAIN))
        assert_close(*both, rtol=1e-4, atol=1e-5)


def test_a_dense_layout_is_kept(fused, random, scalars):
    x = random("channels-last")
    assert fused.quantize(x, *scalars(0.1, -8, 7))[:, 0].is_contiguous(memory_format=torch.channels_last)


_COMPILE = """
import json, triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from qforge.engine import fused_quant as kernels

def compiled(kernel, **constants):
    types = {name: "*fp32" for name in kernel.arg_names} | {"count": "i32"}
    source = ASTSource(kernel, types | dict.fromkeys(constants, "constexpr"), constants)
    code = triton.compile(source, GPUTarget("cuda", 90, 32)).asm
    assert code["cubin"] and kernel.params[-1].do_not_specialize
    return code["ptx"]

print(json.dumps([
    compiled(kernels._quantize),
    compiled(kernels._quantize_backward),
    compiled(kernels._quantize_backward, sums_ptr=None),
    compiled(kernels._soft_round),
    compiled(kernels._soft_round_backward),
]))
"""


def test_the_kernels_compile_for_an_h100_with_their_rounding_intact(tmp_path):
    """In a process of its own, as the interpreter patches Triton's language."""
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", _COMPILE], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    quantize, *others = json.loads(result.stdout)
    assert "div.rn.f32" in quantize
    assert "0f4B400000" in quantize and "0fCB400000" in quantize  # ±1.5·2²³ were not cancelled
    assert not any("atom." in ptx or ".f64" in ptx for ptx in (quantize, *others))
