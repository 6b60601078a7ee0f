import numpy as np
import pytest
import torch
from torch.nn.functional import unfold

from qforge.core.graph import constant_of, shape_of
from qforge.quant.layerwise.matrix import LayerMatrix, draw_positions
from tests.graphs import parse, random_samples, run_onnx_runtime


def one_layer(op, x, w, attributes=""):
    unknown = ",".join("?" * len(x))
    return parse(
        f"g (float{list(x)} x) => (float[{unknown}] y) {{ y = {op} {attributes} (x, w) }}", w=tuple(w)
    )


def random_layer(op, rank, rng):
    def pick(low, high, count=rank):
        return rng.integers(low, high + 1, count).tolist()

    batch, groups, inputs, outputs = pick(1, 3, 4)
    if op == "MatMul":
        return one_layer(op, [*pick(1, 3, rank - 1), inputs + 3], [inputs + 3, outputs])
    strides = pick(1, 3)
    attributes = (
        f"group = {groups}, strides = {strides}, dilations = {pick(1, 2)}, pads = {pick(0, 2, 2 * rank)}"
    )
    channels = [groups * outputs, inputs]
    if op == "ConvTranspose":
        attributes += f", output_padding = {[int(rng.integers(stride)) for stride in strides]}"
        channels = [groups * inputs, outputs]
    return one_layer(op, [batch, groups * inputs, *pick(5, 6)], channels + pick(1, 3), f"<{attributes}>")


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose", "MatMul"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_weights_times_patches_give_onnx_runtimes_outputs(op, rank):
    rng = np.random.default_rng(rank)
    for _ in range(5):
        model = random_layer(op, rank, rng)
        [node], samples = model.graph, random_samples(model, 2)
        x = torch.tensor(np.stack([sample["x"] for sample in samples]))
        y, weight = (
            torch.tensor(run_onnx_runtime(model, samples)["y"]),
            torch.tensor(constant_of(node.inputs[1])),
        )
        for max_inputs in (None, 2, 5):
            matrix = LayerMatrix(node, max_inputs)
            rows, everywhere = matrix.from_weight(weight), torch.arange(2 * matrix.positions)
            patches, outputs = matrix.patches_at(x, everywhere), matrix.outputs_at(y, everywhere)
            assert matrix.width <= (max_inputs or matrix.inputs)
            assert outputs.numel() == y.numel()
            assert torch.equal(matrix.to_weight(rows), weight)
            torch.testing.assert_close(matrix.by_group(patches @ rows.mT), outputs)
            torch.testing.assert_close(matrix.mean_patches(x), patches.unflatten(1, (2, -1)).mean(2))
            torch.testing.assert_close(matrix.mean_outputs(y), outputs.unflatten(1, (2, -1)).mean(2))


def test_patches_are_torchs_unfolded_columns_with_channels_last():
    attributes = "<strides = [2, 1], dilations = [1, 2], pads = [1, 2, 1, 2]>"
    [node] = one_layer("Conv", [1, 3, 6, 5], [4, 3, 3, 2], attributes).graph
    x = torch.arange(2 * 90.0).view(2, *shape_of(node.inputs[0])) + 1
    columns = unfold(x[:, 0], (3, 2), dilation=(1, 2), padding=(1, 2), stride=(2, 1))
    expected = columns.unflatten(1, (3, 6)).permute(0, 3, 2, 1).flatten(0, 1).flatten(1)
    some = torch.tensor([0, 6, 20, 21, 41])
    assert torch.equal(LayerMatrix(node).patches_at(x, some)[0], expected[some])


def test_positions_are_drawn_evenly_or_all_taken():
    assert (draw_positions(1000, 50) // 20).tolist() == list(range(50))
    assert draw_positions(7, 50).tolist() == list(range(7))
