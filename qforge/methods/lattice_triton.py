"""`lattice.round_in_torch` as one Triton kernel. A program keeps a few vectors' whole panel in registers."""

import triton
import triton.language as tl

from qforge.methods.lattice import PANEL, Panel

_ROWS, _VECTORS = tl.constexpr(PANEL), tl.constexpr(8)
_NO_FRACTION = tl.constexpr(1.5 * 2**23)  # FP32 holds only integers here: adding it rounds, ties to even
_SIZES = ["width", "vectors", "problem_stride", "coupling_stride", "row_stride", "column_stride"]

# Triton reads annotations as argument types, so the kernel has none.
# mypy: allow-untyped-defs


@triton.jit(do_not_specialize=_SIZES)
def _round_panel(
    pull_ptr, coupling_ptr, target_ptr, error_ptr, steps_ptr, lowest_ptr, highest_ptr,
    width, vectors, problem_stride, coupling_stride, row_stride, column_stride,
):  # fmt: skip
    blocks = (vectors + _VECTORS - 1) // _VECTORS
    problem = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * _VECTORS + tl.arange(0, _VECTORS)[None, :]
    rows = tl.arange(0, _ROWS)[:, None]
    exists = columns < vectors
    valid, at = (rows < width) & exists, problem * problem_stride + rows * vectors + columns
    coupling_ptr += problem * coupling_stride
    pull_at = (problem * width + rows) * vectors + columns
    pull = tl.load(pull_ptr + pull_at, valid, 0.0)
    target, error = tl.load(target_ptr + at, valid, 0.0), tl.load(error_ptr + at, valid, 0.0)
    lowest = tl.load(lowest_ptr + problem * vectors + columns, exists, 0.0)
    highest = tl.load(highest_ptr + problem * vectors + columns, exists, 0.0)
    diagonal = tl.load(coupling_ptr + rows * (row_stride + column_stride), rows < width, 1.0)
    steps = target
    j = width - 1
    while j >= 0:
        # Every row is rounded, as registers cannot be indexed. A row's pull is final once its turn has come.
        best = target - error + tl.div_rn(pull, diagonal)
        steps = tl.minimum(tl.maximum(best, lowest), highest) + _NO_FRACTION - _NO_FRACTION
        moved = tl.sum(tl.where(rows == j, target - steps - error, 0.0), 0)[None, :]
        pull += tl.load(coupling_ptr + rows * row_stride + j * column_stride, rows < j, 0.0) * moved
        j -= 1
    tl.store(pull_ptr + pull_at, pull + diagonal * (target - steps - error), valid)
    tl.store(steps_ptr + at, steps, valid)
    tl.store(error_ptr + at, target - steps, valid)


def round_in_triton(panel: Panel) -> None:
    """`target`, `error` and `steps` must be rows of dense tensors of one shape, and the others dense."""
    problems, width, vectors = panel.pull.shape
    programs = problems * triton.cdiv(vectors, _VECTORS.value)
    _round_panel[(programs,)](*panel, width, vectors, panel.target.stride(0), *panel.coupling.stride())
