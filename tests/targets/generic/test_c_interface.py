"""What a user of the generated folder meets: main.c, the header, and other compilers."""

import re
import subprocess

import numpy as np
import pytest

from qforge.config.schema import BuildConfig, CompilerConfig
from qforge.core.errors import UserError
from qforge.core.graph import move_to_cpu
from qforge.core.plan import QuantPlan
from qforge.frontend.reference import ReferenceSession
from qforge.lowering import lower
from qforge.runtime.bin_files import run_files
from qforge.runtime.simulator import run
from qforge.targets.generic.c import write_c, write_c_if_asked
from qforge.targets.generic.c.syntax import identifiers, symbol_prefix
from tests.lowering.plans import model_of, plan_for, sample_for
from tests.runtime.built import build_in
from tests.targets.generic.compiled import (
    STRICT,
    compile_c,
    executable_for,
    execute,
    files_in,
    one_op,
    write_inputs,
)

AWKWARD = '*/ #error /* "%s" \\ ??/\n模型 {{ 1 }}\\'
CHAIN = """g (float[1,8,16,16] x) => (float[] y) {
    a = Conv<pads=[1,1,1,1]>(x, w)  b = Conv<pads=[1,1,1,1]>(a, w)  c = Conv<pads=[1,1,1,1]>(b, w)
    d = Conv<pads=[1,1,1,1]>(c, w)  y = Conv<pads=[1,1,1,1]>(d, w)
}"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build_in(tmp_path_factory.mktemp("built"))


@pytest.fixture(scope="module")
def executable(built):
    return executable_for(built.program, built.program_path.parent, ["-O2"])


@pytest.fixture
def inputs(built, tmp_path):
    return write_inputs(sample_for(built.model, 1), tmp_path / "in")


def test_names_as_paths_give_the_files_of_qforge_run(built, executable, inputs, tmp_path):
    run_files(model=built.program_path, input_dir=inputs, output_dir=tmp_path / "expected")
    assert execute(executable, inputs, tmp_path / "new/folder").returncode == 0
    assert set(files_in(tmp_path / "expected")) == {"out_0.bin", "out_0_2.bin"}
    assert files_in(tmp_path / "new/folder") == files_in(tmp_path / "expected")


@pytest.mark.parametrize(
    ("content", "message"), [(None, b"No such file"), (bytes(11), b"12 bytes"), (bytes(13), b"12 bytes")]
)
def test_a_bad_input_file_is_named_and_nothing_is_written(executable, inputs, tmp_path, content, message):
    (inputs / "gain.bin").unlink()
    if content:
        (inputs / "gain.bin").write_bytes(content)
    done = execute(executable, inputs, tmp_path / "out")
    assert (done.returncode, b"gain.bin" in done.stderr, message in done.stderr) == (2, True, True)
    assert not (tmp_path / "out").exists()


def test_bad_arguments_are_refused(executable, inputs):
    assert b"Usage" in execute(executable, inputs).stderr
    assert execute(executable, inputs, inputs / "gain.bin").returncode == 2


def test_an_output_never_overwrites_an_input(tmp_path):
    model = model_of('g (float[2] "a.b") => (float[] a_b) { a_b = Neg("a.b") }')
    inputs = write_inputs(sample_for(model), tmp_path / "in")
    before = files_in(inputs)
    done = execute(executable_for(lower(model, QuantPlan()), tmp_path), inputs, f"{inputs}/../in")
    assert (done.returncode, files_in(inputs)) == (2, before)


def test_any_name_stays_text_and_a_bad_index_names_its_node(tmp_path):
    names = [AWKWARD, "int", "a-b", "a_b", "0", "n" * 5000]
    declared = ", ".join(f"float[] y{number}" for number in range(len(names)))
    copies = " ".join(f"y{number} = Neg(y0)" for number in range(1, len(names)))
    model = model_of(f"g (int64[2] i) => ({declared}) {{ y0 = Gather(table, i) {copies} }}", table=(3,))
    for node, name in zip(model.graph, names, strict=True):
        node.name = node.outputs[0].name = name
    program = lower(model, QuantPlan())
    executable = executable_for(program, tmp_path, name=AWKWARD, model_info=AWKWARD)

    feed = {"i": np.array([2, -3])}
    assert execute(executable, write_inputs(feed, tmp_path / "in"), tmp_path / "out").returncode == 0
    assert sorted(files_in(tmp_path / "out").values()) == sorted(map(bytes, run(program, feed).values()))

    done = execute(executable, write_inputs({"i": np.array([0, 3])}, tmp_path / "in"), tmp_path / "failed")
    assert (done.returncode, AWKWARD in done.stderr.decode()) == (2, True)
    assert not (tmp_path / "failed").exists()


def test_identifiers_and_prefixes():
    assert list(identifiers(["a-b", "a_b", "a.b", "0"], "in_").values()) == [
        "in_a_b",
        "in_a_b_",
        "in_a_b_2",
        "in_0",
    ]
    assert [symbol_prefix(name) for name in ("kws-v1.2", "3d", "main", "模型")] == [
        "kws_v1_2",
        "model_3d",
        "model_main",
        "model",
    ]


def test_two_models_link_together_without_a_heap(built, tmp_path):
    model, long_info = model_of(CHAIN, w=(8, 8, 3, 3)), AWKWARD * 200
    program = lower(model, plan_for(model, sample_for(model)))
    write_c(program, tmp_path, "first", long_info)
    write_c(built.program, tmp_path, "second", AWKWARD)
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "first.h"
        #include "second.h"
        static struct first_in_out a;
        static struct second_in_out b;
        int main(void) {
            a.input.in_x[0][7][15][15] = 1;
            if (first_run(&a.input, &a.output) || second_run(&b.input, &b.output)) return 1;
            printf("%s|%s|%zu|%zu|%zu|%a", first_model_info, second_model_info, first_arena_size,
                   first_weight_size, first_total_size, a.output.out_y[0][1][15][14]);
            return 0;
        }""")
    executable = compile_c(tmp_path.glob("*.c"), tmp_path / "both")
    first_info, second_info, *sizes, value = execute(executable).stdout.decode().split("|")
    assert (first_info, second_info) == (long_info, AWKWARD)

    x = np.zeros((1, 8, 16, 16), np.float32)
    x[0, 7, 15, 15] = 1
    assert float.fromhex(value) == run(program, {"x": x})["y"][0, 1, 15, 14]
    arena, weights, total = map(int, sizes)
    assert total == arena + weights + 2 * x.nbytes
    assert weights < 2 * 8 * 8 * 9  # the five layers share theirs
    assert arena < 6 * x.size + 6000  # one layer's tensors and panel, however many layers there are
    assert not re.search(rb"alloc|free", subprocess.check_output(["nm", "-u", executable]))


def test_a_cpu_tail_goes_beside_the_source(tmp_path):
    model = model_of("g (float[5] x) => (float[] y, float[] z) { p = Relu(x)  y = Neg(p)  z = Abs(x) }")
    move_to_cpu(model.graph, [model.graph[1]])
    feed = sample_for(model)
    executable = executable_for(lower(model, QuantPlan()), tmp_path)
    execute(executable, write_inputs(feed, tmp_path / "in"), tmp_path / "out")

    assert files_in(tmp_path / "out") == {
        "p.bin": bytes(np.maximum(feed["x"], 0)),
        "z.bin": bytes(abs(feed["x"])),
    }
    *_, step = write_c_if_asked(
        lower(model, QuantPlan()), BuildConfig(target_hardware="generic"), tmp_path / "c"
    )
    assert re.search(r"c/cpu_part.onnx.*'p'.*'y'", step.text)
    found = ReferenceSession(tmp_path / "c/cpu_part.onnx").run(
        {"p": np.fromfile(tmp_path / "out/p.bin", "f4")}
    )
    np.testing.assert_array_equal(found["y"], -np.maximum(feed["x"], 0))


def test_any_byte_but_zero_is_true(tmp_path):
    program, _ = one_op("map", [np.zeros(3, bool)], (3,), "int8", function="copy")
    inputs = write_inputs({"x0": np.uint8([0, 1, 200])}, tmp_path / "in")
    execute(executable_for(program, tmp_path), inputs, tmp_path / "out")
    assert files_in(tmp_path / "out") == {"y.bin": b"\0\1\1"}


def test_a_type_that_c_lacks_is_refused(tmp_path):
    program, _ = one_op("view", [np.zeros(2, np.complex64)], (2,), np.complex64)
    with pytest.raises(UserError, match=r"compiler\.emit_c.*complex64"):
        write_c(program, tmp_path)


def test_fast_math_is_refused(built, tmp_path):
    with pytest.raises(AssertionError, match="change the model's results"):
        executable_for(built.program, tmp_path, ["-ffast-math"])


@pytest.mark.parametrize(
    ("target", "emit_c", "written"),
    [("GENERIC", None, True), ("GENERIC", False, False), ("AX650", None, False), ("AX650", True, True)],
)
def test_emit_c_is_the_default_on_the_generic_target_only(built, tmp_path, target, emit_c, written):
    config = BuildConfig(
        target_hardware=target, output_name="kws.axmodel", compiler=CompilerConfig(emit_c=emit_c)
    )
    write_c_if_asked(built.program, config, tmp_path)
    assert (tmp_path / "kws.h").exists() == written


def test_other_batch_sizes_draw_a_warning(built, heard, tmp_path):
    compiler = CompilerConfig(emit_c=True, static_batch_sizes=[1, 4])
    write_c_if_asked(built.program, BuildConfig(compiler=compiler), tmp_path)
    assert "only the shapes {'in/image:0': [1, 2, 6, 6]" in heard.warnings[0]


def test_the_demo_matches_qforge_run_and_cross_compiles(tmp_path):
    from qforge import build, load_config

    out = tmp_path / "out"
    build(load_config(overrides=["target=generic", "calibration.size=4", "eval.size=4", f"output_dir={out}"]))
    run_files(model=out / "compiled.qfx", random_input=True, output_dir=tmp_path / "expected")
    sources = list((out / "c").glob("*.c"))
    execute(
        compile_c(sources, tmp_path / "model", ["-O2"]), tmp_path / "expected/inputs", tmp_path / "actual"
    )
    assert files_in(tmp_path / "actual") == {p.name: p.read_bytes() for p in tmp_path.glob("expected/*.bin")}

    cortex_m = ["-Os", "-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "--specs=rdimon.specs"]
    firmware = compile_c(sources, tmp_path / "model.elf", [*STRICT, *cortex_m], "arm-none-eabi-gcc")
    assert firmware.read_bytes()[18] == 40  # ELF's number for ARM
