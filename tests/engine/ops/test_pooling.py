import numpy as np
import pytest

from qforge.frontend import canonicalize
from tests.engine.ops.running import apply, check_node, normal, one_node, run


def random_windows(seed):
    rng = np.random.default_rng(seed)
    rank = 1 + seed % 3
    kernel = rng.integers(1, 4, rank)
    begins = rng.integers(0, kernel)
    return normal(2, 2, *rng.integers(5, 8, rank)), {
        "kernel_shape": kernel.tolist(),
        "strides": rng.integers(1, 4, rank).tolist(),
        "dilations": rng.integers(1, 3, rank).tolist() if rng.random() < 0.3 else [1] * rank,
        "pads": [*begins.tolist(), *(begins if rng.random() < 0.5 else rng.integers(0, kernel)).tolist()],
        "ceil_mode": int(rng.integers(2)),
    }


def pool_by_definition(x, reduce, kernel_shape, strides, dilations, pads, ceil_mode):
    """`reduce` gets a window's data cells, [N, C, cells], and its cell count with the padding."""
    windows_by_axis = []
    for axis, size in enumerate(x.shape[2:]):
        begin, end, stride = pads[axis], pads[axis + len(strides)], strides[axis]
        cells, windows = np.arange(kernel_shape[axis]) * dilations[axis] - begin, []
        while cells[-1] < size + end + ceil_mode * (stride - 1) and cells[0] < size:
            windows.append((cells[(cells >= 0) & (cells < size)], (cells < size + end).sum()))
            cells = cells + stride
        windows_by_axis.append(windows)

    y = np.empty((*x.shape[:2], *map(len, windows_by_axis)), np.float32)
    for position in np.ndindex(y.shape[2:]):
        cells, counts = zip(*(windows_by_axis[axis][i] for axis, i in enumerate(position)), strict=True)
        y[..., *position] = reduce(x[..., *np.ix_(*cells)].reshape(*x.shape[:2], -1), np.prod(counts))
    return y


@pytest.mark.parametrize("seed", range(45))
def test_pools_match_their_definition(seed):
    x, windows = random_windows(seed)
    for op_type, attributes, reduce in [
        ("MaxPool", {}, lambda cells, _: cells.max(-1)),
        ("AveragePool", {"count_include_pad": 0}, lambda cells, _: cells.mean(-1)),
        ("AveragePool", {"count_include_pad": 1}, lambda cells, count: cells.sum(-1) / count),
        ("LpPool", {"p": 2}, lambda cells, _: np.linalg.norm(cells, axis=-1)),
    ]:
        expected = pool_by_definition(x, reduce, **windows)
        check_node(op_type, x, expected=expected, **windows, **attributes)


@pytest.mark.parametrize("padding", [{"pads": [0, 0, 1, 1]}, {"auto_pad": "SAME_UPPER"}])
@pytest.mark.parametrize(("count_include_pad", "divisors"), [(0, [[9, 6], [6, 4]]), (1, 9)])
def test_average_pool_with_uneven_pads_has_the_right_border_divisors(padding, count_include_pad, divisors):
    x = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
    model = one_node(
        "AveragePool", x, kernel_shape=[3, 3], strides=[2, 2], count_include_pad=count_include_pad, **padding
    )
    (y,) = run(canonicalize(model), {"x": x})
    np.testing.assert_allclose(y[0, 0], np.divide([[45, 39], [66, 50]], divisors), rtol=1e-6)


@pytest.mark.parametrize("pads", [[1, 1, 1, 1], [1, 1, 1, 0]], ids=["torch's padding", "our own"])
def test_ceil_mode_does_not_count_cells_beyond_the_padding(pads):
    x = np.ones((1, 1, 8, 8), np.float32)
    y = apply(
        "AveragePool", x, kernel_shape=[3, 3], strides=[2, 2], pads=pads, ceil_mode=1, count_include_pad=1
    )
    # The last window holds one cell of data, one of padding and one that ceil_mode added.
    down = [2 / 3, 1, 1, 1, 1 / 2]
    across = down if pads[3] else down[:4]
    np.testing.assert_allclose(y[0, 0], np.outer(down, across), rtol=1e-6)


def test_max_pool_never_picks_its_padding():
    x = np.int8([[[-100, -128, -90]]])
    assert apply("MaxPool", x, kernel_shape=[2], pads=[0, 1]).tolist() == [[[-100, -90, -90]]]
