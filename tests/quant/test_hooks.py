"""What a plug-in of each kind is promised, and what it is refused."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
import torch

import qforge
from qforge.core.errors import CheckFailed, UserError
from qforge.engine.network import Network
from qforge.pipeline.unused import warn_about_unused_settings
from qforge.quant.graph_pass import equalize
from qforge.quant.method import METHODS, check_methods, chosen_methods, learns
from tests.graphs import CPU, calibrated, contents, parse, quant_config, random_samples, sqnr_db
from tests.quant.models import assert_sound, residual

SAMPLES = random_samples(residual(), 16)
SHORT = {"weight_bits": 4, "init": "nearest", "finetune_epochs": 10, "finetune": {"holdout": 0.25}}


class Free(qforge.WeightRounding):
    @dataclass
    class Options:
        pull: float = qforge.setting(0.0, "Towards zero.", minimum=0)
        mode: str = qforge.setting("plain", "Unused.", choices=("plain", "fancy"))
        table: Path | None = None

    def start(self, steps):
        self.steps = steps
        return [steps]

    def rate(self):
        return 100

    def soft_steps(self, progress):
        return self.steps + (self.hard_steps() - self.steps).detach() * progress.done

    def hard_steps(self):
        return self.steps.round().clamp(self.layer.lowest, self.layer.highest)

    def penalty(self, progress):
        return self.options.pull * self.steps.square().sum()

    def curves(self, progress):
        return {"done": progress.done * self.layer.share}


@pytest.fixture
def register():
    """Registers a subclass of `base` with these members, as "Mine"."""
    yield lambda base, **members: qforge.register_method("Mine")(type("Mine", (base,), members))
    METHODS.pop("Mine", None)


def mine(samples=SAMPLES, **settings):
    return calibrated(residual(), samples, **{"extra_methods": ["Mine"], **SHORT, **settings})


def nearest():
    return contents(calibrated(residual(), SAMPLES, weight_bits=4))


def test_the_list_is_in_running_order_and_a_learned_plug_in_starts_from_the_solver(register):
    register(Free)
    settings = quant_config(enable_balancing=True, enable_rotation=True, extra_methods=["Mine"])
    assert [m.name for m in chosen_methods(settings)] == ["MinMax", "Rotation", "Balancing", "Solver", "Mine"]
    assert "Solver" not in [m.name for m in chosen_methods(replace(settings, init="nearest"))]
    assert learns(settings) and not learns(replace(settings, finetune_epochs=0))
    solved = calibrated(residual(), SAMPLES, enable_solver=True)
    unlearned = calibrated(residual(), SAMPLES, extra_methods=["Mine"], finetune_epochs=0)
    assert contents(unlearned) == contents(solved)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"pull": "hard"}, r"quant\.plugin_settings\.Mine\.pull: .*number"),
        ({"pull": -1}, r"Mine\.pull: .* 0"),
        ({"pul": 1}, r"Mine\.pul: there is no such setting\. Did you mean 'pull'"),
        ({"mode": "fancey"}, "Did you mean 'fancy'"),
        ({"table": "absent.txt"}, "there is no file absent.txt"),
        (3, "expected a group of settings"),
    ],
)
def test_wrong_options_are_refused_by_name(register, given, message):
    register(Free)
    with pytest.raises(UserError, match=message):
        check_methods(quant_config(extra_methods=["Mine"], plugin_settings={"Mine": given}))


def test_options_come_typed_from_the_command_line(register):
    typed = ["quant.plugin_settings.Mine.pull=2", "quant.plugin_settings.Mine.mode=Fancy"]
    options = register(Free)(qforge.load_config(typed).quant, None).options
    assert options == Free.Options(2.0, "fancy") and type(options.pull) is float


def test_a_class_of_no_kind_or_with_unusable_options_is_refused(register):
    for base in (object, qforge.Observer):
        with pytest.raises(UserError, match="Mine is not of a kind"):
            register(base)
    register(Free, Options=type("Options", (), {"rate": 1}))
    with pytest.raises(UserError, match="must be a dataclass"):
        check_methods(quant_config(extra_methods=["Mine"]))


@pytest.mark.parametrize(
    ("base", "typed", "message"),
    [
        (Free, "plugin_settings.Mine.pull=1", "plugin_settings.Mine (Mine is off)"),
        (Free, "extra_methods=[Mine] plugin_settings.pull=1", "plugin_settings.Mine.pull was meant"),
        (Free, "extra_methods=[Mine] plugin_settings.mine.pull=1", "plugin_settings.Mine was meant"),
        (Free, "extra_methods=[Mine] finetune.rounding_rate=1", "rounding_rate (without AdaRound"),
        (qforge.Loss, "extra_methods=[Mine]", "the loss Mine (no learned method is on)"),
        (Free, "extra_methods=[Mine] finetune_lr=1 solver.damping=1 plugin_settings.other=1", None),
    ],
)
def test_what_no_method_reads_draws_a_warning(register, heard, base, typed, message):
    register(base)
    warn_about_unused_settings(qforge.load_config([f"quant.{each}" for each in typed.split()]))
    assert [message in warning for warning in heard.warnings] == [True] * bool(message)


def test_a_rounding_gets_its_progress_its_curves_and_its_penalty(register, heard):
    register(Free)
    free = mine(finetune={"holdout": 0})
    assert heard.scalars["Mine/stem/done"] == pytest.approx(np.arange(10) / 10)
    assert len(heard.scalars["Mine/stem/reconstruction"]) == 10
    pulled = mine(finetune={"holdout": 0}, finetune_epochs=30, plugin_settings={"Mine": {"pull": 10}})
    assert np.abs(pulled.weights["stem"].codes).mean() < np.abs(free.weights["stem"].codes).mean() - 0.5


@pytest.mark.parametrize("factor", [0, torch.nan])
def test_a_rounding_that_does_harm_is_rolled_back(register, heard, factor):
    register(Free, hard_steps=lambda self: self.steps * factor)
    assert contents(mine()) == nearest()
    assert heard.notes[0].startswith("Mine stem: rolled back")


@pytest.mark.parametrize("slip", [lambda self: self.steps, lambda self: self.steps.round() + 256])
def test_steps_that_are_no_codes_are_refused(register, slip):
    register(Free, hard_steps=slip)
    with pytest.raises(ValueError, match="Mine stem: steps must be whole and within S4"):
        mine()


def test_the_size_of_a_loss_does_not_matter(register):
    register(qforge.Loss, compute=lambda self, *pair: 1024 * qforge.Loss.compute(self, *pair))
    ours, larger = (
        mine(extra_methods=extra, finetune={"holdout": 0}) for extra in (["BRECQ"], ["BRECQ", "Mine"])
    )
    for name, layer in ours.weights.items():
        np.testing.assert_array_equal(larger.weights[name].codes, layer.codes)
    assert contents(ours) != nearest()


def test_a_block_method_sees_only_the_training_samples(register):
    seen = []
    register(
        qforge.BlockMethod, fit=lambda _, block: seen.extend(t["y"] for _, t in block.outputs(block.draft()))
    )
    assert contents(mine()) == nearest()
    assert len(torch.cat(seen)) == 12


@pytest.mark.parametrize(
    ("group", "change", "message"),
    [
        ("x", {"scale": 0.5}, "'x' is not among"),
        ("r0", {"scale": 0.0}, "positive scale"),
        ("r0", {"zero_point": 300}, "U8"),
    ],
)
def test_a_block_method_may_not_spoil_a_grid(register, group, change, message):
    def fit(self, problem):
        plan = problem.draft()
        plan.groups[group] = replace(plan.groups[group], **change)
        return plan

    register(qforge.BlockMethod, fit=fit)
    with pytest.raises(ValueError, match=message):
        mine()


def test_a_block_methods_answer_is_put_where_the_hardware_holds_it(register):
    def fit(self, problem):
        plan = problem.draft()
        plan.groups["r0"] = replace(plan.groups["r0"], scale=0.01234)
        plan.weights["stem"] = replace(plan.weights["stem"], bias=np.full(6, 0.1))
        return plan

    register(qforge.BlockMethod, fit=fit)
    plan = mine(finetune={"holdout": 0})
    assert_sound(plan)
    assert plan.groups["r0"].scale == pytest.approx(0.01234)


@pytest.mark.parametrize("factor", [1, 2, np.nan])
def test_a_graph_pass_edits_a_copy_and_must_keep_the_outputs(register, factor):
    def rewrite(self, problem):
        model = problem.copy()
        weight = model.graph.initializers["w3"]
        weight.const_value = ir.tensor(weight.const_value.numpy() * np.float32(factor), name="w3")
        return model

    register(qforge.GraphPass, rewrite=rewrite)
    network, settings = Network(residual(), CPU), quant_config(extra_methods=["Mine"])
    if factor == 1:
        assert equalize(network, SAMPLES, settings).model is not residual()
    else:
        with pytest.raises(CheckFailed, match="Mine changed the float model's output 'y'"):
            equalize(network, SAMPLES, settings)


@pytest.mark.parametrize(("method", "layers"), [("Solver", 1), ("BRECQ", 1), ("QDrop", 2)])
@pytest.mark.parametrize("sentinel", [-1e4, -3.4e38, -np.inf])
def test_a_mask_that_saturates_misleads_no_method(method, layers, sentinel, heard):
    """The mask is the first layer's shortcut, and the masked logits end its block or lie within it."""
    model = parse(
        """g (float[1,8,8] x, float[1,8,8] mask) => (float[1,8,8] y) {
            h = MatMul(x, w)  logits = Add(h, mask)  p = Softmax(logits)  y = MatMul(p, v)
        }""",
        w=(8, 8), v=(8, 8),
    )  # fmt: skip
    samples = [
        s | {"mask": np.triu(np.full((1, 8, 8), sentinel, np.float32), 1)} for s in random_samples(model, 32)
    ]
    settings = {"weight_bits": 3, "init": "nearest", "finetune_block_size": layers, "finetune_epochs": 60}
    plain, fitted = (calibrated(model, samples, extra_methods=extra, **settings) for extra in ([], [method]))
    assert sqnr_db(model, fitted, samples) > sqnr_db(model, plain, samples)
    assert not [note for note in heard.notes if "diverged" in note]
