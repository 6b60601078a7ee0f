"""Each kind of value that uniform 8-bit types ruin, through a whole build and against ONNX Runtime."""

import numpy as np
import pytest

from qforge.quant.plan_file import load_plan
from tests.analysis.builds import normal, project, small_cnn, sqnr, weights
from tests.export.models import as_written

TARGETS = pytest.mark.parametrize("target", ["AX650", "GENERIC"])
FILES = ("quant/model.qdq.onnx", "compiled.qfx")
LOWEST = float(np.finfo(np.float32).min)


def results(made, **settings):
    """The float model's outputs, those of both files, and the metrics."""
    build = made.build(compiler__emit_c=False, **settings)
    return made.run(), [made.run(build.output_dir / file) for file in FILES], build.metrics


def reasons(metrics):
    return {change["reason"]: change["form"] for change in metrics["protection"].get("changes", ())}


def joined(folder):
    model = as_written(
        """g (float[1,3,8,8] x) => (float[1,64,6] y) {
            [regress] b = Conv(x, w1)  unit = Sigmoid(b)  boxes = Mul(unit, size)
            c = Conv(x, w2)  scores = Sigmoid(c)  [join] both = Concat <axis = 1> (boxes, scores)
            flat = Reshape(both, shape)  y = Transpose <perm = [0, 2, 1]> (flat)
        }""",
        w1=weights(4, 3, 1, 1, gain=2), w2=weights(2, 3, 1, 1), size=640.0, shape=[1, 6, 64],
    )  # fmt: skip
    return project(folder, model, normal(16, x=(1, 3, 8, 8)))


@pytest.mark.parametrize(
    ("settings", "form"),
    [
        ({}, "the CPU"),
        ({"target_hardware": "GENERIC"}, "float"),
        ({"compiler__static_batch_sizes": [2]}, "float"),
        ({"quant__layer_configs": [{"layer_name": "join", "data_type": "FP32"}]}, "float"),
    ],
)
def test_scores_never_share_a_grid_with_boxes(tmp_path, settings, form):
    made = joined(tmp_path)
    build = made.build(compiler__emit_c=False, **settings)
    found, exact = made.run(build.output_dir / FILES[0])["y"], made.run()["y"]
    assert np.abs(found - exact)[..., 4:].mean() < 0.005 and np.abs(found - exact)[..., :4].mean() < 3
    assert build.metrics["verdict"] == "good" and form in {
        c["form"] for c in build.metrics["protection"]["changes"]
    }


def test_without_protection_types_are_uniform(tmp_path, capsys):
    made = joined(tmp_path)
    build = made.build(quant__protect=False)
    plan = load_plan(build.output_dir / "quant/plan.safetensors")
    assert {str(grid.dtype) for grid in plan.groups.values()} == {"U8"} and build.metrics["protection"] == {}
    assert not made.run(build.output_dir / "compiled.qfx")["y"][..., 4:].any()
    assert build.metrics["outputs"]["y"]["sqnr_db"] > 35 and build.metrics["verdict"] == "broken"

    protected = made.build("protected").metrics
    assert protected["protection"]["unprotected_latency_ms"] == pytest.approx(build.metrics["latency_ms"])
    assert "the CPU for the decoding" in capsys.readouterr().out


@pytest.mark.parametrize(
    "settings",
    [
        {"quant__activation_bits": 4},
        {
            "quant__layer_configs": [
                {"start_tensor_names": ["DEFAULT"], "end_tensor_names": ["DEFAULT"], "data_type": "U8"}
            ]
        },
    ],
)
def test_a_width_that_the_user_set_is_never_changed(tmp_path, settings):
    build = joined(tmp_path).build(**settings)
    plan = load_plan(build.output_dir / "quant/plan.safetensors")
    assert {grid.dtype.bits for grid in plan.groups.values()} == {settings.get("quant__activation_bits", 8)}
    assert "y" in plan.tensors and build.metrics["verdict"] == "broken"


def test_a_plain_network_stays_at_eight_bits(tmp_path):
    metrics = small_cnn(tmp_path).build().metrics
    assert (metrics["protection"], metrics["wide_macs"], metrics["verdict"]) == ({}, 0, "good")


@TARGETS
@pytest.mark.parametrize("rounding", ["Floor", "Ceil", "Round"])
def test_whole_numbers_stay_whole(tmp_path, target, rounding):
    model = as_written(
        f"""g (float[1,64] x, float[1,4] other) => (int32[1,64] y, float[1,4] z) {{
            whole = {rounding}(x)  next = Add(whole, one)  y = Cast <to = 6> (next)  z = MatMul(other, w)
        }}""",
        one=1.0, w=(4, 4),
    )  # fmt: skip
    samples = [sample | {"x": 90 * sample["x"]} for sample in normal(16, x=(1, 64), other=(1, 4))]
    exact, found, _ = results(project(tmp_path, model, samples), target_hardware=target)
    assert all(np.mean(each["y"] == exact["y"]) > 0.97 for each in found)


@TARGETS
def test_an_index_computed_in_float_is_exact_beyond_sixteen_bits(tmp_path, target):
    model = as_written(
        """g (int32[1,32] row, int32[1,32] column, float[1,4] other) => (int32[1,32] y, float[1,4] z) {
            r = Cast <to = 1> (row)  c = Cast <to = 1> (column)  start = Mul(r, width)  place = Add(start, c)
            y = Cast <to = 6> (place)  z = MatMul(other, w)
        }""",
        width=640.0, w=(4, 4),
    )  # fmt: skip
    draws = np.random.default_rng(0).integers(640, size=(16, 2, 1, 32), dtype=np.int32)
    samples = [s | {"row": r, "column": c} for s, (r, c) in zip(normal(16, other=(1, 4)), draws, strict=True)]
    exact, found, _ = results(project(tmp_path, model, samples), target_hardware=target)
    assert all(np.array_equal(each["y"], exact["y"]) for each in found)


MASKINGS = {
    "added": "masked = Add(logits, mask)",
    "chosen": "masked = Where(hidden, sentinel, logits)",
    "added early": "early = Add(logits, mask)  masked = Add(early, bias)",
    "as in JAX": """early = Add(logits, mask)  most = ReduceMax(early, last)  safe = Max(most, infinity)
        masked = Sub(early, safe)""",
}


@pytest.mark.parametrize("sentinel", [LOWEST, -np.inf, -1e4])
@pytest.mark.parametrize(
    ("masking", "fed"), [*((name, False) for name in MASKINGS), ("added", True), ("added early", True)]
)
def test_a_mask_leaves_the_logits_their_grid(tmp_path, masking, fed, sentinel):
    hidden = np.triu(np.ones((8, 8), bool), 1)
    mask = np.where(hidden, sentinel, 0).astype(np.float32)
    model = as_written(
        f"""g (float[1,8,4] q, float[1,4,8] k{", float[8,8] mask" * fed}) => (float[1,8,8] y) {{
            logits = MatMul(q, k)  {MASKINGS[masking]}  y = Softmax(masked)
        }}""",
        hidden=hidden, sentinel=sentinel, bias=(8, 8), last=[-1], infinity=-np.inf,
        **({} if fed else {"mask": mask}),
    )  # fmt: skip
    samples = [sample | ({"mask": mask} if fed else {}) for sample in normal(16, q=(1, 8, 4), k=(1, 4, 8))]
    exact, found, _ = results(project(tmp_path, model, samples))
    assert all(not each["y"][:, hidden].any() and sqnr(exact["y"], each["y"]) > 25 for each in found)


@TARGETS
@pytest.mark.parametrize("sentinel", [np.inf, -LOWEST])
@pytest.mark.parametrize(
    "method", [{"quant__enable_solver": True}, {"quant__enable_brecq": True, "quant__finetune_epochs": 5}]
)
def test_infinite_anchors_build_and_saturate(tmp_path, target, sentinel, method):
    anchors = np.where(np.arange(16) < 3, sentinel, np.linspace(-2, 2, 16))
    model = as_written(
        """g (float[1,4,16] x) => (float[1,4,4] y) {
            shift = MatMul(x, w)  bent = Tanh(shift)  places = Add(bent, anchors)  boxes = Sigmoid(places)
            y = MatMul(boxes, v)
        }""",
        w=weights(16, 16), v=weights(4, 16).T, anchors=anchors,
    )  # fmt: skip
    made = project(tmp_path, model, normal(32, x=(1, 4, 16)))
    exact, found, metrics = results(made, target_hardware=target, **method)
    assert all(sqnr(exact["y"], each["y"]) > 30 for each in found) and metrics["layers"]
    assert (tmp_path / "out/report.html").is_file()


@TARGETS
def test_a_residual_stream_with_an_outlier_keeps_its_other_channels(tmp_path, target):
    model = as_written(
        """g (float[1,8,16] x) => (float[1,8,16] y) {
            first = MatMul(x, u)  bent = Tanh(first)  branch = MatMul(bent, v)  stream = Add(branch, x)
             normed = LayerNormalization(stream, gain)  y = MatMul(normed, w)
        }""",
        u=weights(16, 16) * (np.arange(16) > 0)[:, None], v=weights(16, 16, seed=1),
        w=np.r_[np.zeros((1, 16)), np.diff(weights(14, 16), axis=0, prepend=0, append=0)],
        gain=np.r_[0.0, np.full(15, 75.0)],
    )  # fmt: skip
    outlier = np.float32(300) * (np.arange(16) == 0)
    made = project(tmp_path, model, [{"x": sample["x"] + outlier} for sample in normal(16, x=(1, 8, 16))])
    uniform = made.build("uniform", target_hardware=target, quant__protect=False, compiler__emit_c=False)
    _, _, metrics = results(made, target_hardware=target)
    assert reasons(metrics)["residual streams"] == "16 bits"
    assert uniform.metrics["verdict"] != "good" == metrics["verdict"]


def test_the_input_of_a_logarithm_keeps_its_small_values(tmp_path):
    model = as_written(
        """g (float[1,32] x) => (float[1,8] y) {
            power = Mul(x, x)  bands = MatMul(power, bank)  floored = Add(bands, epsilon)
            level = Log(floored)  y = MatMul(level, w)
        }""",
        epsilon=1e-6, bank=np.repeat(np.eye(16), 2, 0), w=weights(8, 16).T,
    )  # fmt: skip
    loudness = np.float32(10) ** np.repeat(np.linspace(-2, 0, 16, dtype=np.float32), 2)  # 40 dB, by band
    made = project(tmp_path, model, [{"x": (3 + each["x"] / 2) * loudness} for each in normal(32, x=(1, 32))])
    exact, found, metrics = results(made, target_hardware="GENERIC")
    assert reasons(metrics)["divisors and logarithms"] == "float"
    uniform = made.build("uniform", target_hardware="GENERIC", quant__protect=False, compiler__emit_c=False)
    before = sqnr(exact["y"], made.run(uniform.output_dir / FILES[0])["y"])
    assert all(sqnr(exact["y"], each["y"]) > 30 > 15 > before for each in found)


def test_the_magnitude_of_a_spectrum_keeps_its_quiet_bins(tmp_path):
    model = as_written(
        """g (float[1,64] re, float[1,64] im) => (float[1,8] y) {
            a = Pow(re, two)  b = Mul(im, im)  power = Add(a, b)  size = Sqrt(power)  y = MatMul(size, w)
        }""",
        two=2.0, w=weights(8, 64).T * (np.arange(64) > 0)[:, None],
    )  # fmt: skip
    loud = np.where(np.arange(64) == 0, 500, 1).astype(np.float32)
    samples = [{name: x * loud for name, x in each.items()} for each in normal(32, re=(1, 64), im=(1, 64))]
    exact, found, _ = results(project(tmp_path, model, samples))
    assert all(sqnr(exact["y"], each["y"]) > 30 for each in found)


@TARGETS
def test_the_constant_that_keeps_a_divisor_from_zero_is_not_rounded_away(tmp_path, target):
    model = as_written(
        """g (float[16,4] x) => (float[16,4] y) {
            r = Relu(x)  above = MatMul(r, w)  total = MatMul(r, ones)  safe = Add(total, epsilon)
            mean = Div(above, safe)  y = MatMul(mean, w)
        }""",
        w=(4, 4), ones=np.ones((4, 1)), epsilon=1e-15,
    )  # fmt: skip
    samples = [{"x": np.rint(sample["x"] * 3)} for sample in normal(16, x=(16, 4))]
    exact, found, _ = results(project(tmp_path, model, samples), target_hardware=target)
    assert all(sqnr(exact["y"], each["y"]) > 25 for each in found)


def test_pixels_that_are_cast_from_bytes_stay_at_eight_bits_and_exact(tmp_path):
    model = as_written(
        "g (uint8[1,3,8,8] x) => (float[1,4,8,8] y) { real = Cast <to = 1> (x)  y = Conv(real, w) }",
        w=weights(4, 3, 1, 1) / 70,
    )
    pixels = np.random.default_rng(0).integers(5, 250, (8, 1, 3, 8, 8), np.uint8)
    build = project(tmp_path, model, [{"x": x} for x in pixels]).build()
    grid = load_plan(build.output_dir / "quant/plan.safetensors").tensor_grid("real")
    assert (str(grid.dtype), grid.scale, grid.zero_point) == ("U8", 1, 0)
