"""Each `compiler.*` field, from the config to the files."""

import csv
import json
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from qforge.cli.inspect import inspect
from qforge.config.schema import (
    BuildConfig,
    CheckMode,
    CompilerConfig,
    DataType,
    Graph,
    InputProcessor,
    Layout,
    MatchMode,
    ModelType,
    Node,
    ScheduleStrategy,
    Shape,
)
from qforge.core import events
from qforge.core.errors import CheckFailed, UserError
from qforge.core.graph import move_to_cpu
from qforge.core.scheme import Scheme
from qforge.export.qdq import to_qdq
from qforge.lowering import lower
from qforge.lowering.compiler import check_compiler_settings, compile_model
from qforge.lowering.schedule import schedule
from qforge.pipeline.loading import at_shapes, load_input
from qforge.quant.equalize.regions import Region
from qforge.quant.equalize.rescaler import Rescaler
from qforge.runtime.bin_files import run_files
from qforge.runtime.executable import Variant
from qforge.runtime.instructions import Instruction, Memory
from qforge.runtime.session import InferenceSession
from qforge.runtime.simulator import run, run_with_processors
from qforge.targets.target import Target
from tests.lowering.plans import S8, plan_for, proto_of, sample_for
from tests.lowering.scheduling import npu

CONVS = """g (float[1,4,24,24] x) => (float[1,4,24,24] y) {
    a = Conv<pads=[1,1,1,1]>(x, u)  b = Conv<pads=[1,1,1,1]>(a, v)  s = Sigmoid(b)  y = Conv(s, w)
}"""
BAKED = "g (float[1,4,24,24] x) => (float[] y) { a = Conv(x, w)  y = Reshape(a, flat) }"
ANY_CHIP = Target(Scheme("any"))
ROOMY = npu(1 << 20)


class Build:
    def __init__(
        self, folder, text=CONVS, hardware=ROOMY, processor=None, weights=S8, equalize=None, **compiler
    ):
        folder.mkdir(exist_ok=True)
        proto = proto_of(text, u=(4, 4, 3, 3), v=(4, 4, 3, 3), w=(4, 4, 1, 1), r=(1, 4, 4), flat=[1, -1])
        onnx.save(proto, folder / "model.onnx")
        self.config = BuildConfig(input=str(folder / "model.onnx"), compiler=CompilerConfig(**compiler))
        self.config.input_processors = [processor] if processor else []
        self.config.onnx_opt.disable_transformation_check = True
        original = load_input(self.config, ANY_CHIP).model
        self.model = equalize(original) if equalize else original
        self.sample = sample_for(self.model)
        self.plan = plan_for(self.model, self.sample, weights=weights)
        with events.listening(heard := events.Recorder()):
            check_compiler_settings(self.config, original)
            reshaped = partial(at_shapes, self.config, ANY_CHIP, original, self.model, self.plan)
            compiled = compile_model(
                self.model, self.plan, reshaped, self.config, hardware, [self.sample], folder
            )
        self.heard, self.folder, self.path = heard, folder, folder / "compiled.qfx"
        self.program, self.metrics = compiled.program, compiled.metrics
        self.variants = compiled.executable.groups[0].variants
        self.schedule, self.figures = self.variants[0].schedule, compiled.metrics["program"]["variants"][0]

    def assert_runs_exactly(self, count=1):
        samples = [sample_for(self.model, seed) for seed in range(count)]
        (actual,) = InferenceSession(self.path).run(
            None, {"x": np.concatenate([each["x"] for each in samples])}
        )
        np.testing.assert_array_equal(
            actual, np.concatenate([run(self.program, each)["y"] for each in samples])
        )


@pytest.fixture
def build(tmp_path):
    folders = (tmp_path / str(number) for number in range(100))
    return lambda *arguments, **settings: Build(next(folders), *arguments, **settings)


def test_the_figures_describe_the_file(build):
    built = build()
    assert built.metrics["latency_ms"] == built.figures["latency_ms"] > 0
    assert built.metrics["program"]["file_bytes"] == built.path.stat().st_size
    assert built.figures["arena_bytes"] == 4 * 24 * 24 * 4  # the output takes the input's place
    assert built.heard.warnings == [] and not (built.folder / "compiler").exists()


# Scheduling


@pytest.mark.parametrize("mode", ["enable_tile_mode", "enable_slice_mode"])
def test_fusing_keeps_tensors_out_of_ddr(build, mode):
    text = CONVS.replace("24,24", "200,12")
    plain, fused = build(text, npu(18_000)), build(text, npu(18_000), **{mode: True})
    assert plain.schedule.homes["b"].memory == Memory.ARENA and "b" not in fused.schedule.homes
    assert fused.figures["ddr_traffic_bytes"] < plain.figures["ddr_traffic_bytes"]
    assert fused.metrics["latency_ms"] < plain.metrics["latency_ms"]
    fused.assert_runs_exactly()


@pytest.mark.parametrize(
    ("pattern", "fused"),
    [
        (Graph([Node(["Conv"]), Node(["Sigmoid", "Tanh"]), Node(["Conv"])]), {"b", "s"}),
        (Graph([Node(["Conv"], inputs=["p"]), Node(["Sigmoid"], outputs=["p"])]), {"s"}),
        (Graph([Node(["Conv"], properties={"pads": [1, 1, 1, 1]}), Node()]), {"a"}),
        (Graph([Node(outputs=["b"]), Node(inputs=["b"])], match_mode=MatchMode.Tensor), {"b"}),
    ],
)
def test_group_patterns_fuse_what_they_match(build, pattern, fused):
    built = build(compiler_group_patterns=[pattern])
    assert {"a", "b", "s"} - built.schedule.homes.keys() == fused
    built.assert_runs_exactly()


def test_slices_are_whole_rows_and_tiles_need_not_be(build):
    def cut_axes(strategy):
        pattern = Graph([Node(["Conv"]), Node(["Conv"])], strategy)
        built = build(CONVS.replace("24,24", "8,48"), npu(12_000), compiler_group_patterns=[pattern])
        position = built.program.producers["b"]
        origins = [each.origin for each in built.schedule.work if each.op == position and each.origin]
        return set(np.flatnonzero(np.any(origins, axis=0)))

    assert cut_axes(ScheduleStrategy.Slice) == {2} != cut_axes(ScheduleStrategy.Tile)


def test_ddr_bw_limit_slows_the_transfers(build):
    limited = build(ddr_bw_limit=0.001)
    assert (
        limited.metrics["latency_ms"]
        >= limited.figures["ddr_traffic_bytes"] / 1e3
        > build().metrics["latency_ms"]
    )


def test_compression_shrinks_the_traffic_and_the_file(build):
    plain, packed = build(), build(enable_data_soft_compression=True)
    assert packed.figures["ddr_traffic_bytes"] < plain.figures["ddr_traffic_bytes"]
    assert packed.path.stat().st_size < plain.path.stat().st_size
    packed.assert_runs_exactly()


def test_a_sub_config_cuts_the_model_and_inherits(build):
    part = CompilerConfig(start_tensor_names=["a"], end_tensor_names=["s"], ddr_bw_limit=0.002)
    built = build(sub_configs=[part, CompilerConfig(start_tensor_names=["s"])], ddr_bw_limit=0.004)
    assert [built.schedule.homes[name].memory for name in "abs"] == [Memory.ARENA, Memory.CHIP, Memory.ARENA]
    limits = {
        built.program.ops[each.op].node: each.bandwidth_limit
        for each in built.schedule.work
        if each.ddr_bytes
    }
    assert [limits[node] for node in ("Conv_0", "Conv_1", "Sigmoid_2", "Conv_3")] == [4e6, 2e6, 2e6, 4e6]
    built.assert_runs_exactly()


# Batches and shapes


def test_static_batches_share_weights_and_split_a_request_greedily(build, monkeypatch):
    built = build(static_batch_sizes=[4, 1, 2], check=2)
    session = InferenceSession(built.path)
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [4, 4, 24, 24]
    assert built.path.read_bytes().count(built.plan.weights["Conv_0"].codes.tobytes()) == 1
    batches, original = [], Variant.run
    monkeypatch.setattr(
        Variant, "run", lambda self, feeds: batches.append(self.batch) or original(self, feeds)
    )
    built.assert_runs_exactly(count=11)
    assert batches == [4, 4, 2, 1]


def test_a_request_smaller_than_every_batch_is_padded(build):
    build(static_batch_sizes=[2]).assert_runs_exactly(count=3)


def test_qforge_run_takes_the_largest_batch_through_the_processors(build, tmp_path):
    processor = InputProcessor(
        src_layout=Layout.NHWC, tensor_layout=Layout.NCHW, src_dtype=DataType.U8, std=[99.0]
    )
    built = build(processor=processor, static_batch_sizes=[1, 3])
    run_files(model=built.path, output_dir=tmp_path / "out", random_input=True)
    images = np.fromfile(tmp_path / "out/inputs/x.bin", np.uint8).reshape(3, 1, 24, 24, 4)
    expected = b"".join(run_with_processors(built.program, {"x": image})["y"].tobytes() for image in images)
    assert (tmp_path / "out/y.bin").read_bytes() == expected


def test_dynamic_batches_double_until_the_limit_or_until_they_are_slower(build):
    assert [each.batch for each in build(max_dynamic_batch_size=6).variants] == [1, 2, 4]
    spilling = build(hardware=npu(20_000), max_dynamic_batch_size=64)
    assert spilling.variants[-1].batch < 8 and "slower for each sample" in spilling.heard.notes[0]
    spilling.assert_runs_exactly(count=9)


def test_disable_ir_fix_leaves_a_baked_batch_size_to_fail(build):
    build(BAKED, static_batch_sizes=[2]).assert_runs_exactly(count=2)
    build(CONVS, static_batch_sizes=[2], disable_ir_fix=True).assert_runs_exactly(count=2)
    with pytest.raises(UserError, match=r"disable_ir_fix.*batch 2.*'y' goes from \[1, 2304\] to \[1, 4608\]"):
        build(BAKED, static_batch_sizes=[2], disable_ir_fix=True)


def rescaled(model):
    first, second, *_ = model.graph
    rescaler = Rescaler(model)
    rescaler.divide(Region(4, writers=[first], readers=[second]), np.array([1, 2, 4, 8]))
    return rescaler.result()


@pytest.mark.parametrize("weights", [S8, None], ids=["integer weights", "equalised float weights"])
def test_extra_shapes_share_the_plan_and_the_weights(build, tmp_path, weights):
    processor = InputProcessor(src_extra_shapes=[Shape([1, 4, 12, 10]), Shape([2, 4, 30, 30])])
    built = build(processor=processor, weights=weights, equalize=rescaled, check=2)
    session = InferenceSession(built.path)
    assert [session.get_outputs(group)[0].shape for group in (1, 2)] == [[1, 4, 12, 10], [2, 4, 30, 30]]
    largest = max(built.program.constants.values(), key=lambda data: data.size * (data.ndim == 4))
    assert built.path.read_bytes().count(largest.tobytes()) == 1

    corner = built.sample["x"][:, :, :12, :10].copy()
    (small,) = session.run(None, {"x": corner}, shape_group=1)
    np.testing.assert_array_equal(small[..., :10, :8], run(built.program, built.sample)["y"][..., :10, :8])
    corner.tofile(tmp_path / "x.bin")
    run_files(model=built.path, input_dir=tmp_path, output_dir=tmp_path / "out", group_index=1)
    assert (tmp_path / "out/y.bin").read_bytes() == small.tobytes()
    with pytest.raises(UserError, match=r"--group_index 3.*\[0, 1, 2\]"):
        run_files(model=built.path, input_dir=tmp_path, output_dir=tmp_path / "out", group_index=3)


def test_an_extra_shape_with_another_graph_is_refused(build):
    text = "g (float[2,1,4] x) => (float[] y) { y = RNN<hidden_size=4>(x, r, r) }"
    with pytest.raises(
        UserError, match=r"src_extra_shapes \{'x': \[3, 1, 4\]\}: the optimized graph differs"
    ):
        build(text, processor=InputProcessor(src_extra_shapes=[Shape([3, 1, 4])]))


def test_an_imported_model_takes_extra_shapes(build, tmp_path):
    built = build()
    ir.save(to_qdq(built.model, built.plan), tmp_path / "qdq.onnx")
    config = replace(built.config, input=str(tmp_path / "qdq.onnx"), model_type=ModelType.QuantONNX)
    small = lower(*at_shapes(config, ANY_CHIP, None, None, None, {"x": (1, 4, 12, 10)}))
    corner = run(small, {"x": built.sample["x"][:, :, :12, :10]})["y"]
    np.testing.assert_array_equal(corner[..., :10, :8], run(built.program, built.sample)["y"][..., :10, :8])


def test_what_cannot_be_compiled_again_is_refused_early(build):
    built = build()
    saved = replace(built.config, model_type=ModelType.QuantAxModel)
    saved.input_processors = [InputProcessor(src_extra_shapes=[Shape([1, 4, 8, 8])])]
    with pytest.raises(UserError, match="src_extra_shapes needs the ONNX model"):
        check_compiler_settings(saved, built.model)
    move_to_cpu(built.model.graph, [built.model.graph[-1]])
    with pytest.raises(UserError, match="a part on the CPU cannot be batched"):
        check_compiler_settings(BuildConfig(compiler=CompilerConfig(static_batch_sizes=[2])), built.model)


# The check


@pytest.fixture
def faulty(build, monkeypatch):
    """Builds with a scheduler that lets the tensor 'b' rise no higher than 0."""

    def wrong_schedule(program, *arguments):
        right = schedule(program, *arguments)
        position, ceiling = program.producers["b"], {"high": program.tensors["b"].zero_point}
        instructions = [
            each._replace(attributes=each.attributes | ceiling)
            if isinstance(each, Instruction) and (each.kind, each.op) == ("requantize", position)
            else each
            for each in right.instructions
        ]
        return replace(right, instructions=instructions)

    monkeypatch.setattr("qforge.lowering.compiler.schedule", wrong_schedule)
    return build


@pytest.mark.parametrize("level", [1, 2, 3])
def test_check_names_the_tensor_and_writes_no_program(faulty, tmp_path, level):
    with pytest.raises(CheckFailed, match=f"check={level}.*'y'"):
        faulty(check=level, check_atol=0.2, check_cosine_simularity=0.99999)
    assert not list(tmp_path.glob("*/*.qfx"))
    assert faulty(check=0).path.exists()


def test_check_passes_a_right_program_layer_by_layer(build):
    built = build(hardware=npu(20_000), check=2, check_mode=CheckMode.CheckPerLayer)
    assert built.heard.notes == ["The instructions agree with the integer graph on 5 tensors."]


def test_check_per_layer_names_the_first_tensor_outside_the_black_list(faulty):
    per_layer = {"check": 2, "check_mode": CheckMode.CheckPerLayer}
    with pytest.raises(CheckFailed, match="on 'b'"):
        faulty(**per_layer)
    with pytest.raises(CheckFailed, match="on 's'"):
        faulty(**per_layer, check_tensor_black_list=["[ab]"])
    assert "2 tensors" in faulty(**per_layer, check_tensor_black_list=["b", "s|y"]).heard.notes[0]


@pytest.mark.parametrize(
    "lenient",
    [
        {"check": 1, "check_atol": 100},
        {"check": 1, "check_rtol": 1e9, "check_atol": 0.2},
        {"check": 3, "check_cosine_simularity": -1},
    ],
    ids=["check_atol", "check_rtol", "check_cosine_simularity"],
)
def test_tolerances_let_a_difference_pass(faulty, lenient):
    assert "agree" in faulty(**lenient).heard.notes[0]


def test_a_sub_config_has_its_own_check(faulty):
    with pytest.raises(CheckFailed, match="on 's'"):
        faulty(sub_configs=[CompilerConfig(end_tensor_names=["s"], check=2)])


def test_input_sample_dir_gives_the_checks_input(faulty, tmp_path):
    (tmp_path / "in").mkdir()
    with pytest.raises(UserError, match=r"input_sample_dir.*in"):
        faulty(check=2, input_sample_dir=str(tmp_path / "in"))
    np.zeros((1, 4, 24, 24), np.float32).tofile(tmp_path / "in/x.bin")  # 'b' is then at its zero point
    assert "agree" in faulty(check=2, input_sample_dir=str(tmp_path / "in")).heard.notes[0]


# Bad and idle settings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"compiler_group_patterns": [Graph([Node(["Cnov"])])]}, r"patterns\[0\] matches nothing.*'Conv'"),
        ({"compiler_group_patterns": [Graph()]}, "needs 1 to 64 nodes"),
        (
            {"compiler_group_patterns": [Graph([Node(outputs=["p"]), Node(inputs=["q"])])]},
            r"nodes\[1\] shares no",
        ),
        ({"sub_configs": [CompilerConfig(start_tensor_names=["aa"])]}, r"sub_configs\[0\].*'aa'.*'a'"),
        ({"sub_configs": [CompilerConfig(start_tensor_names=["s"], end_tensor_names=["a"])]}, "no node lies"),
        ({"sub_configs": [CompilerConfig(), CompilerConfig(start_tensor_names=["s"])]}, "both hold.*Conv_3"),
        ({"check": 2, "check_tensor_black_list": ["nothing.*"]}, "matches no tensor"),
        ({"static_batch_sizes": [5000]}, "over the limit, 1024"),
        ({"processor": InputProcessor(src_extra_shapes=[Shape([4, 8])])}, r"\[4, 8\] is no shape for 'x'"),
        ({"processor": InputProcessor(src_extra_shapes=[Shape([1, 5, 8, 8])])}, r"src_extra_shapes.*1, 5, 8"),
    ],
)
def test_bad_settings_are_named(build, settings, message):
    with pytest.raises(UserError, match=message):
        build(**settings)


def test_idle_settings_warn(build):
    warnings = build(
        check=2, check_atol=1, disable_ir_fix=True, sub_configs=[CompilerConfig(npu_perf=True)]
    ).heard.warnings
    assert [each.split()[0] for each in warnings] == [
        "compiler.disable_ir_fix",
        "compiler.check_atol",
        "compiler.sub_configs[0].npu_perf",
    ]


# Profile and listing


def test_npu_perf_writes_a_trace_and_a_table_in_which_names_stay_text(build, tmp_path):
    built, name = build(npu_perf=True), '=1+1,"x"\n<b>'
    built.model.graph[3].name = name
    compiled = compile_model(
        built.model, plan_for(built.model, built.sample), None, built.config, ROOMY, [], tmp_path
    )
    folder = tmp_path / "compiler/debug/subgraph_npu_0/b1"
    spans = [
        each for each in json.loads((folder / "trace.json").read_text())["traceEvents"] if each["ph"] == "X"
    ]
    assert max(each["ts"] + each["dur"] for each in spans) / 1e3 == pytest.approx(
        compiled.metrics["latency_ms"]
    )
    assert name in {each["name"] for each in spans}
    with (folder / "op_profile.csv").open(newline="") as file:
        macs = {row["node"]: int(row["macs"]) for row in csv.DictReader(file)}
    assert (macs["Conv_0"], macs["Sigmoid_2"], macs[f"'{name}"]) == (4 * 4 * 9 * 24 * 24, 0, 4 * 4 * 24 * 24)


def test_inspect_prints_ports_sizes_nodes_and_instructions(build, capsys):
    built = build(static_batch_sizes=[1, 2])
    inspect([str(built.path)])
    short = capsys.readouterr().out
    assert "input  'x' float32 [2, 4, 24, 24]" in short and "batch 2: an estimated" in short
    assert f"{built.figures['arena_bytes']:,} bytes of DDR arena" in short
    assert next(line for line in short.splitlines() if "'Conv_1'" in line).split()[-3:] == [
        "2,304",
        "chip",
        "'Conv_1'",
    ]
    inspect([str(built.path), "--disassemble"])
    lines = capsys.readouterr().out.splitlines()
    assert sum(" <- " in line or " sync " in line for line in lines) == sum(
        len(v.schedule.instructions) for v in built.variants
    )
    with pytest.raises(UserError, match="not a qforge program"):
        inspect([built.config.input])
