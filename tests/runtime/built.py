"""One small model in the three forms that can be run."""

from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from qforge.export.qdq import to_qdq
from qforge.lowering import lower
from qforge.lowering.qdq import for_nominal_npu
from qforge.runtime.program import Program
from qforge.runtime.program_file import save_executable
from tests.lowering.plans import model_of, plan_for, sample_for

TEXT = """g (float[1,2,6,6] "in/image:0", float[1,3,1,1] gain) => (float[] "out.0", float[] "out_0") {
    "/a/b:0" = Conv("in/image:0", w)
    "a.b" = Sigmoid("/a/b:0")
    a_b = Mul("a.b", gain)
    "../0" = Tanh(a_b)
    "out.0" = GlobalAveragePool("../0")
    out_0 = Neg("../0")
}"""


@dataclass(frozen=True)
class Built:
    float_path: Path
    qdq_path: Path
    program_path: Path
    model: ir.Model
    program: Program


def build_in(folder):
    model = model_of(TEXT, w=(3, 2, 3, 3))
    plan = plan_for(model, sample_for(model))
    built = Built(
        folder / "float.onnx", folder / "qdq.onnx", folder / "compiled.qfx", model, lower(model, plan)
    )
    ir.save(model, built.float_path)
    ir.save(to_qdq(model, plan), built.qdq_path)
    save_executable(for_nominal_npu(built.program), built.program_path)
    return built
