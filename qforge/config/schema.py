"""`BuildConfig`: every setting of a build. Pulsar2's fields keep their names and defaults."""

from dataclasses import dataclass
from typing import Any

from qforge.config.ascend import AscendConfig
from qforge.config.enums import (
    CheckMode,
    ColorSpace,
    CSCMode,
    DataFormat,
    DataType,
    HardwareType,
    Layout,
    MatchMode,
    ModelType,
    NPUMode,
    PrecisionAnalysisMethod,
    PrecisionAnalysisMode,
    QuantMethod,
    ScheduleStrategy,
)
from qforge.config.fields import setting
from qforge.config.gx import GxConfig
from qforge.config.hexagon import HexagonConfig
from qforge.config.methods import MethodSettings
from qforge.config.rockchip import RockchipConfig

__all__ = [
    "DEFAULT", "BuildConfig", "CSCMode", "CacheConfig", "CalibrationConfig", "CheckMode", "ColorSpace",
    "CompilerConfig", "ConstProcessor", "DataFormat", "DataType", "DebugConfig", "EvalConfig", "Graph",
    "HardwareType", "InputProcessor", "InputQuantConfig", "LayerConfig", "Layout", "MatchMode", "ModelConfig",
    "ModelType", "NPUMode", "Node", "OnnxOptimizeOption", "OpProcessor", "OutputProcessor",
    "PrecisionAnalysisMethod", "PrecisionAnalysisMode", "QuantConfig", "QuantMethod", "ScheduleStrategy",
    "Shape",
]  # fmt: skip

DEFAULT = "DEFAULT"
"""As a tensor name: every input or output that has no entry of its own."""

ACCURACIES = ("accuracy", "top1", "map", "map50", "metric", "agreement", "headroom_db", "sqnr_db", "cosine")
COSTS = ("latency_ms", "weight_bytes")
"""What a sweep may maximise, and what it may minimise beside that."""

_ACTIVATION_TYPES = ("U8", "S8", "U16", "S16", "FP32", "U4", "S4")
_TENSOR_FORMATS = ("AutoColorSpace", "BGR", "RGB", "GRAY", "RGBA")


@dataclass
class OnnxOptimizeOption:
    disable_onnx_optimization: bool = setting(
        False, "Skip the optional graph rewrites, such as fusing activations."
    )
    enable_onnxsim: bool = setting(
        False, "Simplify the model with OnnxSlim first, unless it has over 1 GiB of weights."
    )
    model_check: bool = setting(False, "Run ONNX's full checker on the input model.")
    disable_transformation_check: bool = setting(
        False, "Do not compare the rewritten graph's outputs with the original's."
    )
    save_tensors_data: bool = setting(
        False, "Keep the rewritten weights on disk, in `<work_dir>/frontend/tensors.data`."
    )


@dataclass
class InputQuantConfig:
    tensor_name: str = setting(
        DEFAULT, "The input that this entry is for. `DEFAULT` covers all that have no entry."
    )
    calibration_dataset: str = setting("", "The folder, archive or list that holds the samples.")
    calibration_format: DataFormat = setting(DataFormat.Image, "The kind of file that each sample is.")
    calibration_size: int = setting(32, "The most samples to use, or -1 for all.", minimum=-1)
    calibration_mean: list[float] = setting(
        [], "Subtracted from each channel of an image, whose pixels are 0 to 255."
    )
    calibration_std: list[float] = setting(
        [], "Divides each channel of an image, after the mean is subtracted."
    )


@dataclass
class LayerConfig:
    layer_name: str = setting("", "Selects one layer by name.")
    layer_names: list[str] = setting([], "Selects layers by name.")
    op_type: str = setting("", "Selects every layer of one op type.")
    op_types: list[str] = setting([], "Selects every layer of these op types.")
    start_tensor_names: list[str] = setting(
        [], "Selects the layers from these tensors on. `DEFAULT` means the model's inputs."
    )
    end_tensor_names: list[str] = setting(
        [], "Where that selection ends. `DEFAULT` means the model's outputs."
    )
    data_type: DataType | None = setting(
        None, "The type of the selected layers' inputs.", choices=_ACTIVATION_TYPES
    )
    output_data_type: DataType | None = setting(None, "The type of their outputs.", choices=_ACTIVATION_TYPES)
    weight_data_type: DataType | None = setting(None, "The type of their weights.")


@dataclass
class QuantConfig(MethodSettings):
    input_configs: list[InputQuantConfig] = setting([], "Calibration data for each input separately.")
    layer_configs: list[LayerConfig] = setting([], "Types for the layers that you select.")
    calibration_method: str = setting("MinMax", "How each activation's range is chosen.")
    precision_analysis: bool = setting(False, "Write a table that compares each layer with the float model.")
    precision_analysis_method: PrecisionAnalysisMethod = setting(
        PrecisionAnalysisMethod.PerLayer, "Show each layer's own error, or the error accumulated so far."
    )
    precision_analysis_mode: PrecisionAnalysisMode = setting(
        PrecisionAnalysisMode.Reference, "Analyse the Q/DQ model, or the integer program."
    )
    input_sample_dir: str = setting("", "A folder with one sample for the precision analysis.")
    highest_mix_precision: bool = setting(
        False, "Give every activation the widest integer type that the target has."
    )
    conv_bias_data_type: DataType = setting(
        DataType.S32,
        "`S32` rounds a convolution's bias to input scale × weight scale.",
        choices=("S32", "FP32"),
    )
    ln_scale_data_type: DataType = setting(
        DataType.FP32, "The type of LayerNormalization's scale.", choices=("FP32", "S32", "U32")
    )
    refine_weight_threshold: float = setting(
        1e-6,
        "The least range for a channel of weights, so that a dead one has a scale. -1 turns it off.",
        minimum=-1,
        maximum=1e-4,
    )
    enable_smooth_quant: bool = setting(False, "Move activation outliers into the weights (SmoothQuant).")
    smooth_quant_threshold: float = setting(
        0.2,
        "The share of the eligible tensors that are smoothed, worst outliers first.",
        minimum=0,
        maximum=1,
    )
    smooth_quant_strength: float = setting(
        0.6, "The share of an outlier that SmoothQuant moves into the weights.", minimum=0, maximum=1
    )
    transformer_opt_level: int = setting(
        0,
        "1 widens the inputs of norms and Softmax. 2 adds attention and the sums before a norm.",
        minimum=0,
        maximum=2,
    )
    check: int = setting(
        0, "1 fails the build if a node did not get the type that was asked for.", minimum=0, maximum=1
    )
    disable_auto_refine_scale: bool = setting(
        False, "Keep a bias that overflows 32 bits in FP32, instead of raising the weight scale."
    )
    enable_easy_quant: bool = setting(
        False, "Search for the scales that give each layer the best cosine (EasyQuant)."
    )
    disable_quant_optimization: bool = setting(
        False, "Round between a layer and its Relu or Clip too, instead of fusing them."
    )
    enable_brecq: bool = setting(False, "Learn the weights' rounding a block at a time (BRECQ).")
    enable_lsq: bool = setting(False, "Learn the weights, scales and zero points (LSQ+).")
    enable_adaround: bool = setting(False, "Learn the weights' rounding a layer at a time (AdaRound).")
    finetune_epochs: int = setting(
        500, "The iterations for which a learned method trains each block.", minimum=0
    )
    finetune_block_size: int = setting(4, "The most layers with weights in one block.", minimum=1)
    finetune_batch_size: int = setting(1, "The samples in one iteration.", minimum=1)
    finetune_lr: float = setting(
        1e-3, "The base learning rate. Each `finetune.*_rate` is a multiple of it.", minimum=0
    )
    device: str = setting("cpu", "Where to calibrate and learn: `cpu`, `cuda` or `cuda:N`.")
    state_pairs: dict[str, str] = setting(
        {}, "For a streaming model: each state output, and the input that it feeds."
    )
    plugin_settings: dict[str, Any] = setting({}, "The options of your own methods.")


@dataclass
class Shape:
    shape: list[int] = setting([], "The dimensions, in the model's own layout.", minimum=1)


@dataclass
class InputProcessor:
    tensor_name: str = setting(
        DEFAULT, "The input that this entry is for. `DEFAULT` covers all that have no entry."
    )
    tensor_format: ColorSpace = setting(
        ColorSpace.AutoColorSpace, "The channel order that the model expects.", choices=_TENSOR_FORMATS
    )
    tensor_layout: Layout | None = setting(
        None, "The layout that the model expects. If unset, its shape decides."
    )
    src_format: ColorSpace = setting(ColorSpace.AutoColorSpace, "The colour format fed at run time.")
    src_layout: Layout | None = setting(None, "The layout fed at run time. YUV is always NHWC.")
    src_dtype: DataType | None = setting(
        None,
        "The type fed at run time. If unset, the model's own, or U8 for YUV and RAW.",
        choices=("U8", "S8", "U16", "S16", "U32", "S32", "FP16", "FP32"),
    )
    src_extra_shapes: list[Shape] = setting([], "More input shapes to compile.")
    csc_mode: CSCMode = setting(CSCMode.NoCSC, "How YUV becomes RGB or BGR.")
    csc_mat: list[float] = setting(
        [], "For `csc_mode: Matrix`: the Y, U and V factors and a bias for each of 3 channels."
    )
    scale: float = setting(
        0.0, "The scale of an integer input, applied before mean and std. 0 means none.", minimum=0
    )
    zeropoint: int = setting(0, "The zero point of an integer input that has a `scale`.")
    mean: list[float] = setting([], "Subtracted from each channel at run time. If empty, `calibration_mean`.")
    std: list[float] = setting([], "Divides each channel at run time. If empty, `calibration_std`.")
    padding: list[int] = setting(
        [], "How many elements to add at the start and at the end of each axis.", minimum=0
    )
    padding_mode: str = setting("constant", "How padding is filled.", choices=("constant",))
    padding_constant_value: int = setting(0, "The value that fills the padding.")
    slicing: list[int] = setting(
        [], "How many elements to drop at the start and at the end of each axis.", minimum=0
    )


@dataclass
class OutputProcessor:
    tensor_name: str = setting(
        DEFAULT, "The output that this entry is for. `DEFAULT` covers all that have no entry."
    )
    tensor_layout: Layout | None = setting(None, "The layout that the model produces.")
    dst_perm: list[int] = setting([], "Reorders the output's axes, as `numpy.transpose` does.", minimum=0)
    output_dtype: DataType | None = setting(
        None,
        "`FP32` returns real values and `U8` codes. If unset, the model's own type.",
        choices=("FP32", "U8"),
    )


@dataclass
class ConstProcessor:
    name: str = setting("", "The constant to replace.")
    data: list[float] = setting([], "Its new values, flattened.")
    data_path: str = setting(
        "", "A `.npy`, `.txt` or raw `.bin` file of its new values, used instead of `data`."
    )


@dataclass
class OpProcessor:
    op_name: str = setting("", "The node to patch.")
    attrs: dict[str, Any] = setting({}, "Its new attributes.")


@dataclass
class Node:
    types: list[str] = setting([], "The op types that match this node.")
    inputs: list[str] = setting([], "Labels for the node's inputs, which say what feeds it.")
    outputs: list[str] = setting([], "Labels for the node's outputs.")
    properties: dict[str, Any] = setting({}, "Attributes that the node must have.")


@dataclass
class Graph:
    nodes: list[Node] = setting([], "The nodes of the pattern.")
    type: ScheduleStrategy = setting(ScheduleStrategy.Tile, "How a match is cut to fit the on-chip memory.")
    match_mode: MatchMode = setting(MatchMode.Op, "With `Tensor`, the labels are the names of real tensors.")


@dataclass
class CompilerConfig:
    static_batch_sizes: list[int] = setting([], "The batch sizes to compile, each at most 1024.", minimum=1)
    max_dynamic_batch_size: int = setting(
        0, "Compile batches of 1, 2, 4 and so on up to this. 0 turns it off.", minimum=0
    )
    ddr_bw_limit: float = setting(0.0, "The DDR bandwidth to plan for, in GB/s. 0 means no limit.", minimum=0)
    disable_ir_fix: bool = setting(
        False, "Do not repair a Reshape that has batch 1 built in when compiling batches."
    )
    check: int = setting(
        0,
        "Check the scheduled program's results: 1 within a tolerance, 2 exactly, 3 by cosine.",
        minimum=0,
        maximum=3,
    )
    npu_perf: bool = setting(False, "Write a trace and a profile of the NPU's estimated work.")
    check_mode: CheckMode = setting(CheckMode.CheckOutput, "Check the outputs only, or every layer.")
    check_rtol: float = setting(1e-5, "The relative tolerance of check 1.", minimum=0)
    check_atol: float = setting(0.0, "The absolute tolerance of check 1.", minimum=0)
    check_cosine_simularity: float = setting(
        0.999, "The lowest cosine that passes check 3.", minimum=-1, maximum=1
    )
    check_tensor_black_list: list[str] = setting(
        [], "The check skips tensors whose whole name matches one of these regular expressions."
    )
    input_sample_dir: str = setting(
        "", "A folder with one sample for the check. If empty, calibration samples are used."
    )
    enable_slice_mode: bool = setting(
        False, "Fuse layers where that looks faster, cutting only the batch and the rows."
    )
    enable_tile_mode: bool = setting(False, "Fuse layers where that looks faster, cutting any axis.")
    enable_data_soft_compression: bool = setting(
        False, "Compress the constants, and count their smaller size as DDR traffic."
    )
    compiler_group_patterns: list[Graph] = setting([], "Patterns of ops that are always fused.")
    sub_configs: list["CompilerConfig"] = setting([], "Compiler settings for one part of the model.")
    start_tensor_names: list[str] = setting([], "Where the part starts.")
    end_tensor_names: list[str] = setting([], "Where the part ends.")
    emit_c: bool | None = setting(
        None, "Also write the program as C source. If unset, only the generic target does."
    )


@dataclass
class DebugConfig:
    dump_frontend_graph: bool = setting(
        False, "Write `frontend/optimized_quant.onnx`, with each node's grids in its metadata."
    )


@dataclass
class ModelConfig:
    source: str = setting(
        "", "Where to get a model when `input` is empty.", choices=("", "demo", "timm", "torchvision")
    )
    name: str = setting("", "The model's name in timm or torchvision.")
    pretrained: bool = setting(True, "Download trained weights. If false, the weights are random.")


@dataclass
class CalibrationConfig:
    dataset: str | None = setting(None, "The folder, archive or list of samples to calibrate on.")
    size: int | None = setting(None, "The most samples to use, or -1 for all. If unset, 32.", minimum=-1)
    mean: list[float] | None = setting(
        None, "Subtracted from each channel of an image, whose pixels are 0 to 255."
    )
    std: list[float] | None = setting(None, "Divides each channel of an image, after the mean is subtracted.")
    format: DataFormat | None = setting(
        None, "The kind of file that each sample is. If unset, the dataset decides."
    )
    color: ColorSpace | None = setting(
        None, "The channel order that the model expects.", choices=_TENSOR_FORMATS
    )
    fit: str | None = setting(
        None,
        "How an image is brought to the input's size. If unset, by the model's metadata or `stretch`.",
        choices=("stretch", "center_crop", "letterbox"),
    )
    crop_ratio: float = setting(
        0.875, "The share of the shorter side that `center_crop` keeps.", minimum=0.01, maximum=1
    )
    resize: str = setting(
        "pillow",
        "Whose bilinear filter resizes images. OpenCV's does not antialias.",
        choices=("pillow", "opencv"),
    )
    check_scale: bool = setting(
        True, "Refuse data whose values are far larger or smaller than the first layer expects."
    )
    spread: bool = setting(
        True, "Take samples from all over a dataset. If false, take the first ones by name."
    )
    shuffle: bool = setting(False, "Let `seed` choose the calibration samples.")


@dataclass
class EvalConfig:
    dataset: str = setting("", "The samples to score the result on. Labels add top-1 or mAP.")
    size: int = setting(-1, "The most samples to score, or -1 for all.", minimum=-1)
    class_names: list[str] = setting(
        [], "The model's classes in order, for labels that are names. If empty, those in its metadata."
    )
    anchors: list[float] = setting(
        [],
        "A cut YOLOv5's anchor widths and heights in pixels. If empty, those that `output_names` cuts off.",
    )
    task: str = setting("auto", "What the outputs mean, which decides how they are compared.")
    metric: str = setting("", "Your own scoring function, as `module:function`. No config file may set it.")
    search_share: float = setting(
        0.0,
        "The share of the samples that a search steers by. The reported figures use the rest.",
        minimum=0,
        maximum=0.9,
    )
    objectives: list[str] = setting(
        [],
        "What a sweep ranks by: an accuracy, then perhaps a cost. If empty, `accuracy`.",
        choices=(*ACCURACIES, *COSTS),
    )


@dataclass
class CacheConfig:
    enabled: bool = setting(True, "Reuse the work of earlier builds where it would give the same result.")
    size_gb: float = setting(
        10.0, "Above this size, the entries that have been unused for longest are dropped.", minimum=0
    )


@dataclass
class BuildConfig:
    input: str = setting("", "The ONNX model to quantize.")
    output_dir: str = setting("outputs/build", "The folder for the results.")
    output_name: str = setting(
        "compiled.axmodel", "The name of Pulsar2's output. The `.qfx` and C files take its stem."
    )
    work_dir: str = setting("", "The folder for temporary data. If empty, `output_dir`.")
    model_type: ModelType = setting(
        ModelType.ONNX, "What `input` is: a float model, an earlier build or a Q/DQ model."
    )
    target_hardware: str = setting("AX650", "The chip to build for.")
    npu_mode: NPUMode = setting(NPUMode.NPU1, "How much of an Axera NPU the model uses.")
    input_shapes: str = setting("", "Fixes the inputs' shapes, as in `a:1x3x224x224;b:1x8`.")
    output_names: list[str] = setting([], "Cuts the model at these tensors, which become its outputs.")
    seed: int = setting(0, "The seed of everything random.", minimum=0, maximum=2**32 - 1)
    resume: bool = setting(True, "Continue an interrupted build from its checkpoint.")
    plugins: list[str] = setting([], "Python modules to import before the build. No config file may set it.")
    model: ModelConfig = setting(ModelConfig(), "A model by name, in place of `input`.")
    calibration: CalibrationConfig = setting(
        CalibrationConfig(),
        "Calibration data for all inputs. These keys replace their counterparts in `quant.input_configs`.",
    )
    eval: EvalConfig = setting(EvalConfig(), "How the quantized model is scored.")
    cache: CacheConfig = setting(CacheConfig(), "The cache that builds share.")
    onnx_opt: OnnxOptimizeOption = setting(OnnxOptimizeOption(), "Loading and rewriting the float graph.")
    quant: QuantConfig = setting(QuantConfig(), "Bit widths and methods.")
    input_processors: list[InputProcessor] = setting([], "Preprocessing compiled into the program.")
    output_processors: list[OutputProcessor] = setting([], "Postprocessing compiled into the program.")
    const_processors: list[ConstProcessor] = setting([], "Constants to replace in the model.")
    op_processors: list[OpProcessor] = setting([], "Nodes to patch in the original model.")
    quant_op_processors: list[OpProcessor] = setting([], "Nodes to patch in the rewritten model.")
    compiler: CompilerConfig = setting(CompilerConfig(), "How the program is scheduled and checked.")
    ascend: AscendConfig = setting(AscendConfig(), "For Huawei's Ascend chips.")
    gx: GxConfig = setting(GxConfig(), "For NationalChip's GX cores.")
    rockchip: RockchipConfig = setting(RockchipConfig(), "For Rockchip's chips.")
    hexagon: HexagonConfig = setting(HexagonConfig(), "For Qualcomm's Hexagon NPUs.")
    debug: DebugConfig = setting(DebugConfig(), "Extra files for debugging.")
    custom_ops: list[Any] = setting([], "Pulsar2's custom operators.")
