"""The settings that the frontend reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from qforge.config.inputs import parse_input_shapes
from qforge.config.schema import BuildConfig, ConstProcessor, OnnxOptimizeOption, OpProcessor


@dataclass(frozen=True)
class ModelSettings:
    input_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    output_names: Sequence[str] = ()
    onnx_opt: OnnxOptimizeOption = field(default_factory=OnnxOptimizeOption)
    const_processors: Sequence[ConstProcessor] = ()
    op_processors: Sequence[OpProcessor] = ()
    quant_op_processors: Sequence[OpProcessor] = ()
    seed: int = 0
    work_dir: Path = Path()

    @classmethod
    def of(cls, config: BuildConfig) -> "ModelSettings":
        own = {name: getattr(config, name) for name in cls.__dataclass_fields__}
        own["input_shapes"] = parse_input_shapes(config.input_shapes)
        own["work_dir"] = Path(config.work_dir or config.output_dir)
        return cls(**own)
