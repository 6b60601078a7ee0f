import pytest

from qforge import targets
from qforge.config.schema import BuildConfig, HardwareType
from qforge.core.errors import UserError
from qforge.core.graph import npu_outputs, on_cpu
from qforge.core.scheme import Scheme
from qforge.targets import register_target, select_target, target_names
from qforge.targets.limits import longest_axis
from qforge.targets.target import Target
from tests.export.models import as_written


def target_for(name, **settings):
    return select_target(BuildConfig(target_hardware=name, **settings))


def test_every_built_in_name_has_a_target():
    assert set(HardwareType) <= set(target_names())
    assert target_for("generic").scheme == Scheme("generic")
    assert target_for("AX620E").scheme.weight_bits == (4, 8)


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(UserError, match=r"target_hardware: 'AX65'.*Did you mean 'AX650'"):
        target_for("AX65")


def test_a_borrowed_description_says_so(heard):
    target_for("AX650")
    assert not heard.notes
    target_for("AX620L")
    assert "those of AX615" in heard.notes[0]


def test_generic_has_no_limits_and_writes_nothing(tmp_path):
    model, target = (
        as_written("g (float[1,2,3,3] x) => (y) { y = LRN <size = 3> (x) }"),
        target_for("GENERIC"),
    )
    assert target.adapt(model) is model and target.unsupported(model) == {}
    target.write_handoff(None, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_long_axis_is_refused_by_node_and_limit(monkeypatch):
    monkeypatch.setattr(targets, "_factories", dict(targets._factories))
    register_target("tiny", lambda config: Target(Scheme("tiny"), [longest_axis(8192)]))
    with pytest.raises(ValueError, match="already"):
        register_target("TINY", lambda config: None)

    text = "g (float[2,{}] x) => (y) {{ a = Abs(x) y = Concat <axis = 1> (a, a) }}"
    assert target_for("Tiny").unsupported(as_written(text.format(4096))) == {}
    assert target_for("Tiny").unsupported(as_written(text.format(8400))) == dict.fromkeys(
        ["n_a", "n_y"], "on tiny, no axis may be longer than 8192 [axis-length]"
    )
    assert "[axis-length]" in target_for("AX650").unsupported(as_written(text.format(2**30)))["n_y"]


def test_all_unsupported_nodes_come_at_once_and_none_that_feeds_a_layer_goes_to_the_cpu():
    model = as_written(
        """g (float[1,2,4,4] x) => (y) {
            a = Conv(x, w)  b = LRN <size = 3> (a)
            c = Resize <mode = "cubic"> (b, "", scales)  y = Conv(c, w)
        }""",
        w=(2, 2, 1, 1),
        scales=[1.0, 1, 2, 2],
    )
    target = target_for("AX650")
    assert target.unsupported(target.adapt(model)) == {
        "n_b": "on AX650, the op must be on one of Axera's operator lists [known-op]",
        "n_c": "on AX650, the mode must be nearest or linear [resize-mode]",
    }


def test_a_weightless_tail_goes_to_the_cpu_with_a_note(heard):
    model = as_written(
        "g (float[1,2,4] x) => (y) { a = Conv(x, w) b = Relu(a) c = Log(b) y = Abs(c) }", w=(2, 2, 1)
    )
    target = target_for("AX650")
    adapted = target.adapt(model)
    assert [on_cpu(node) for node in adapted.graph] == [False, False, True, True]
    assert not any(map(on_cpu, model.graph)) and target.unsupported(adapted) == {}
    assert [value.name for value in npu_outputs(adapted.graph)] == ["b"]
    assert not heard.warnings and "'n_c' (Log)" in heard.notes[0]


@pytest.mark.parametrize(
    ("chip", "body", "constants", "limit"),
    [
        ("AX620E", "y = Round(x)", {}, "listed-op"),
        ("AX620E", "y = Sin(x)", {}, "sine"),
        ("AX650", "y = Cast <to = 7> (x)", {}, "cast-type"),
        ("AX650", "y = LpNormalization(x)", {}, "failed-alone"),
    ],
)
def test_a_doubtful_node_warns_and_is_built(heard, chip, body, constants, limit):
    target = target_for(chip)
    adapted = target.adapt(as_written(f"g (float[1,2,4,4] x) => (y) {{ {body} }}", **constants))
    assert target.unsupported(adapted) == {}
    (warning,) = heard.warnings
    assert "'n_y'" in warning and f"[{limit}]" in warning


@pytest.mark.parametrize(
    ("body", "constants", "limit"),
    [
        ("y = CumSum <reverse = 1> (x, axis)", {"axis": 1}, "plain-sum"),
        ("y = RoiAlign(x, boxes, batch)", {"boxes": (1, 4), "batch": [0]}, "fixed-sampling"),
        ("y = ConvTranspose <output_shape = [4, 4]> (x, w)", {"w": (2, 2, 1, 1)}, "no-output-shape"),
        ("y, u, v = BatchNormalization <training_mode = 1> (x, c, c, c, c)", {"c": (2,)}, "inference-form"),
    ],
)
def test_an_attribute_that_axera_rules_out_is_named(body, constants, limit):
    target = target_for("M57")
    adapted = target.adapt(as_written(f"g (float[1,2,4,4] x) => (y) {{ {body} }}", **constants))
    assert f"[{limit}]" in target.unsupported(adapted)["n_y"]


def test_pytorchs_upsampling_is_left_as_it_is_without_a_word(heard):
    resize = 'Resize <nearest_mode = "floor", coordinate_transformation_mode = "asymmetric"> (x, "", s)'
    model = as_written(f"g (float[1,2,4,4] x) => (y) {{ y = {resize} }}", s=[1.0, 1, 2, 3])
    assert target_for("AX650").adapt(model) is model and not heard.warnings
