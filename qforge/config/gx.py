"""The settings of NationalChip's cores. Most are gxnpuc's own keys, in lower case."""

from dataclasses import dataclass

from qforge.config.fields import setting

GX_CORES = ("GRUS", "LEO", "LEO_MPE", "APUS")


@dataclass
class GxConfig:
    compiler: str = setting(
        "auto",
        "The path of gxnpuc. `auto` looks for it, and `none` only writes its inputs. No config file may set"
        " it.",
    )
    time_limit: float = setting(600.0, "The seconds that one run of gxnpuc may take.", minimum=0.01)
    memory_info: bool = setting(False, "Print gxnpuc's table of memory by op.")
    output_file: str = setting("", "The name of gxnpuc's output in `gx/`; `model.h` or `model.npu` if empty.")
    output_type: str = setting("c_code", "A C header or, on LEO, a binary file.", choices=("c_code", "raw"))
    model_info: str = setting("", "Text to embed in the output.")
    npu_unit: str = setting("NPU32", "Which of LEO's two NPUs to use.", choices=("NPU32", "NPU64"))
    compress: bool = setting(True, "Store dense layers' weights in 8 bits (`compress_quant_bits` on LEO).")
    conv2d_compress: bool = setting(True, "GRUS: store convolutions' weights in 8 bits.")
    compress_quant_bits: int = setting(8, "LEO: the bits of a compressed weight.", minimum=4, maximum=8)
    compress_type: str = setting(
        "LINEAR",
        "LEO: how weights are compressed. qforge models only `LINEAR`.",
        choices=("LINEAR", "GAUSSIAN"),
    )
    fp16_out_ops: list[str] = setting([], "GRUS: the outputs to write in FP16, not FP32.")
    space_optimization: int = setting(0, "LEO: 1 trades speed for memory.", minimum=0, maximum=1)
    mean_shrink_ops: list[str] = setting(
        [], "Means that divide before they add, besides those that calibration shows to need it."
    )
