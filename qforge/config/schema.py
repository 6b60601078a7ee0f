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
from qforge.config.methods import MethodSettings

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
    disable_onnx_optimization: bool = setting(False, "Skip the optional graph rewrites.")
    enable_onnxsim: bool = setting(False, "Simplify the model with OnnxSlim first.")
    model_check: bool = setting(False, "Run ONNX's full checker on the model.")
    disable_transformation_check: bool = setting(
        False, "Skip comparing the rewritten graph with the original."
    )
    save_tensors_data: bool = setting(False, "Keep weights in a file beside the graph.")


@dataclass
class InputQuantConfig:
    tensor_name: str = setting(DEFAULT, "The model input; DEFAULT is each one without an entry of its own.")
    calibration_dataset: str = setting("", "A tar, tar.gz or zip archive of samples, or a folder.")
    calibration_format: DataFormat = setting(DataFormat.Image, "What one member of the dataset is.")
    calibration_size: int = setting(32, "The most samples to use; -1 for all.", minimum=-1)
    calibration_mean: list[float] = setting([], "Subtracted from each channel of an image (0..255 scale).")
    calibration_std: list[float] = setting([], "Divides each channel of an image, after the mean.")


@dataclass
class LayerConfig:
    layer_name: str = setting("", "Selects one layer by name.")
    layer_names: list[str] = setting([], "Selects layers by name.")
    op_type: str = setting("", "Selects every layer of one op type.")
    op_types: list[str] = setting([], "Selects every layer of these op types.")
    start_tensor_names: list[str] = setting(
        [], "Selects a subgraph from these tensors; DEFAULT is the inputs."
    )
    end_tensor_names: list[str] = setting([], "Where that subgraph ends; DEFAULT is the outputs.")
    data_type: DataType | None = setting(None, "Type of the layers' inputs.", choices=_ACTIVATION_TYPES)
    output_data_type: DataType | None = setting(
        None, "Type of the layers' outputs.", choices=_ACTIVATION_TYPES
    )
    weight_data_type: DataType | None = setting(None, "Type of the layers' weights.")


@dataclass
class QuantConfig(MethodSettings):
    input_configs: list[InputQuantConfig] = setting([], "Calibration data for each model input.")
    layer_configs: list[LayerConfig] = setting(
        [], "Types for chosen layers. Name beats op type beats subgraph."
    )
    calibration_method: str = setting("MinMax", "How activation ranges are chosen.")
    precision_analysis: bool = setting(False, "Write a table that compares each layer with the float model.")
    precision_analysis_method: PrecisionAnalysisMethod = setting(
        PrecisionAnalysisMethod.PerLayer, "Feed each layer float inputs, or let errors accumulate."
    )
    precision_analysis_mode: PrecisionAnalysisMode = setting(
        PrecisionAnalysisMode.Reference, "Analyse the fake-quantized model, or the integer program."
    )
    input_sample_dir: str = setting("", "A folder of `.bin` inputs for the precision analysis.")
    highest_mix_precision: bool = setting(False, "Give every layer the widest type that the target has.")
    conv_bias_data_type: DataType = setting(
        DataType.S32, "Type of convolution biases.", choices=("S32", "FP32")
    )
    ln_scale_data_type: DataType = setting(
        DataType.FP32, "Type of LayerNormalization's scale.", choices=("FP32", "S32", "U32")
    )
    refine_weight_threshold: float = setting(
        1e-6, "The least range that a channel of weights is given; -1 turns it off.", minimum=-1, maximum=1e-4
    )
    enable_smooth_quant: bool = setting(False, "Move activation outliers into the weights (SmoothQuant).")
    smooth_quant_threshold: float = setting(
        0.2, "The larger, the more layers are smoothed.", minimum=0, maximum=1
    )
    smooth_quant_strength: float = setting(
        0.6, "The share of an outlier that the weights take.", minimum=0, maximum=1
    )
    transformer_opt_level: int = setting(0, "How far transformer blocks are optimised.", minimum=0, maximum=2)
    check: int = setting(0, "1 checks the type of every quantized node.", minimum=0, maximum=1)
    disable_auto_refine_scale: bool = setting(False, "Do not adjust scales to make biases fit.")
    enable_easy_quant: bool = setting(
        False, "Search scales layer by layer for cosine similarity (EasyQuant)."
    )
    disable_quant_optimization: bool = setting(False, "Do not merge or drop ops while quantizing.")
    enable_brecq: bool = setting(False, "Learn the rounding block by block (BRECQ).")
    enable_lsq: bool = setting(False, "Learn the scales (LSQ).")
    enable_adaround: bool = setting(False, "Learn the rounding of the weights (AdaRound).")
    finetune_epochs: int = setting(500, "Optimiser steps per block.", minimum=0)
    finetune_block_size: int = setting(4, "The most layers in one block.", minimum=1)
    finetune_batch_size: int = setting(1, "Samples per optimiser step.", minimum=1)
    finetune_lr: float = setting(1e-3, "Learning rate.", minimum=0)
    device: str = setting("cpu", "Where to calibrate and learn: `cpu`, `cuda` or `cuda:N`.")
    state_pairs: dict[str, str] = setting(
        {}, "For a streaming model: each state output, and the input it feeds."
    )
    plugin_settings: dict[str, Any] = setting({}, "Free-form settings for plug-ins to read.")


@dataclass
class Shape:
    shape: list[int] = setting([], "The dimensions, in the original model's layout.", minimum=1)


@dataclass
class InputProcessor:
    tensor_name: str = setting(DEFAULT, "The model input; DEFAULT is each one without an entry of its own.")
    tensor_format: ColorSpace = setting(
        ColorSpace.AutoColorSpace, "The channel order that the model expects.", choices=_TENSOR_FORMATS
    )
    tensor_layout: Layout | None = setting(None, "The layout that the model expects; NCHW if unset.")
    src_format: ColorSpace = setting(ColorSpace.AutoColorSpace, "The colour format fed at run time.")
    src_layout: Layout | None = setting(None, "The layout fed at run time. YUV is always NHWC.")
    src_dtype: DataType | None = setting(
        None,
        "The type fed at run time; the model's own if unset.",
        choices=("U8", "S8", "U16", "S16", "U32", "S32", "FP16", "FP32"),
    )
    src_extra_shapes: list[Shape] = setting([], "More shapes to compile; the nth of each input form group n.")
    csc_mode: CSCMode = setting(CSCMode.NoCSC, "How YUV becomes RGB or BGR.")
    csc_mat: list[float] = setting(
        [], "For `csc_mode: Matrix`: a row of Y, U, V and bias for each of 3 channels."
    )
    scale: float = setting(
        0.0, "Step of an integer input, applied before mean and std; 0 for none.", minimum=0
    )
    zeropoint: int = setting(0, "The integer input that stands for zero, when `scale` is set.")
    mean: list[float] = setting([], "Subtracted per channel at run time; `calibration_mean` if empty.")
    std: list[float] = setting([], "Divides per channel at run time; `calibration_std` if empty.")
    padding: list[int] = setting([], "Elements to add: a (begin, end) pair for each axis.", minimum=0)
    padding_mode: str = setting("constant", "How padding is filled.", choices=("constant",))
    padding_constant_value: int = setting(0, "The value that fills the padding.")
    slicing: list[int] = setting([], "Elements to drop: a (begin, end) pair for each axis.", minimum=0)


@dataclass
class OutputProcessor:
    tensor_name: str = setting(DEFAULT, "The model output; DEFAULT is each one without an entry of its own.")
    tensor_layout: Layout | None = setting(None, "The layout that the model produces.")
    dst_perm: list[int] = setting([], "Reorders the output's axes.", minimum=0)
    output_dtype: DataType | None = setting(
        None, "The type returned at run time; FP32 if unset.", choices=("FP32", "U8")
    )


@dataclass
class ConstProcessor:
    name: str = setting("", "The constant to replace.")
    data: list[float] = setting([], "Its new values, flattened.")
    data_path: str = setting("", "A `.bin`, `.npy` or `.txt` file of its new values; beats `data`.")


@dataclass
class OpProcessor:
    op_name: str = setting("", "The node to patch.")
    attrs: dict[str, Any] = setting({}, "Its new attributes.")


@dataclass
class Node:
    types: list[str] = setting([], "Op types that match.")
    inputs: list[str] = setting([], "The node's inputs in the pattern.")
    outputs: list[str] = setting([], "The node's outputs in the pattern.")
    properties: dict[str, Any] = setting({}, "Properties that must match.")


@dataclass
class Graph:
    nodes: list[Node] = setting([], "The nodes of the pattern.")
    type: ScheduleStrategy = setting(ScheduleStrategy.Tile, "How a match is scheduled.")
    match_mode: MatchMode = setting(MatchMode.Op, "Whether ops or tensors are matched.")


@dataclass
class CompilerConfig:
    static_batch_sizes: list[int] = setting([], "Batch sizes to compile.", minimum=1)
    max_dynamic_batch_size: int = setting(
        0, "The largest batch of a dynamic-batch model; 0 for none.", minimum=0
    )
    ddr_bw_limit: float = setting(0.0, "DDR bandwidth to plan for, in GB/s; 0 for no limit.", minimum=0)
    disable_ir_fix: bool = setting(False, "Leave Reshape's first dimension alone when batching.")
    check: int = setting(
        0,
        "Compare the program with the quantized model: 1 close, 2 equal, 3 by cosine.",
        minimum=0,
        maximum=3,
    )
    npu_perf: bool = setting(False, "Write a profile of the NPU's work.")
    check_mode: CheckMode = setting(CheckMode.CheckOutput, "Compare the outputs only, or every layer.")
    check_rtol: float = setting(1e-5, "Relative tolerance of check 1.", minimum=0)
    check_atol: float = setting(0.0, "Absolute tolerance of check 1.", minimum=0)
    check_cosine_simularity: float = setting(
        0.999, "The lowest cosine that passes check 3.", minimum=-1, maximum=1
    )
    check_tensor_black_list: list[str] = setting([], "Regular expressions of tensors that the check skips.")
    input_sample_dir: str = setting("", "A folder of `.bin` inputs for the check.")
    enable_slice_mode: bool = setting(False, "Schedule by slices.")
    enable_tile_mode: bool = setting(False, "Schedule by tiles.")
    enable_data_soft_compression: bool = setting(False, "Compress data on its way to and from DDR.")
    compiler_group_patterns: list[Graph] = setting([], "Patterns of ops to schedule together.")
    sub_configs: list["CompilerConfig"] = setting(
        [], "Compiler settings for subgraphs, with these same fields."
    )
    start_tensor_names: list[str] = setting([], "In `sub_configs`: where the subgraph starts.")
    end_tensor_names: list[str] = setting([], "In `sub_configs`: where the subgraph ends.")
    emit_c: bool | None = setting(
        None, "Also write the program as C source. If unset, only the generic target does."
    )


@dataclass
class DebugConfig:
    dump_frontend_graph: bool = setting(False, "Also save the quantized graph as the compiler receives it.")


@dataclass
class ModelConfig:
    source: str = setting(
        "", "Where to get a model when `input` is empty.", choices=("", "demo", "timm", "torchvision")
    )
    name: str = setting("", "The model's name in timm or torchvision.")
    pretrained: bool = setting(True, "Download trained weights; otherwise they are random.")


@dataclass
class CalibrationConfig:
    dataset: str | None = setting(None, "Replaces every input's `calibration_dataset`.")
    size: int | None = setting(None, "Replaces every input's `calibration_size`.", minimum=-1)
    mean: list[float] | None = setting(None, "Replaces every input's `calibration_mean`.")
    std: list[float] | None = setting(None, "Replaces every input's `calibration_std`.")
    format: DataFormat | None = setting(None, "Replaces every input's `calibration_format`.")
    color: ColorSpace | None = setting(
        None, "Replaces every input's `tensor_format`.", choices=_TENSOR_FORMATS
    )
    fit: str | None = setting(
        None,
        "How an image is brought to the input's size. If unset, as the model's metadata says, or `stretch`.",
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
    check_scale: bool = setting(True, "Refuse images on another scale than the first layer was trained for.")
    spread: bool = setting(
        True, "Take samples from all over a dataset; off, they are the first ones by name."
    )
    shuffle: bool = setting(False, "Let `seed` choose the calibration samples.")


@dataclass
class EvalConfig:
    dataset: str = setting(
        "", "Held-out samples: an archive, a folder or a `data.yaml`. Labels add top-1 or mAP."
    )
    size: int = setting(-1, "The most samples to evaluate; -1 for all.", minimum=-1)
    class_names: list[str] = setting(
        [], "The model's classes in order, for labels that are names. If empty, those in its metadata."
    )
    task: str = setting("auto", "What the outputs mean, and so how they are judged. Plug-ins may add names.")
    metric: str = setting(
        "", "Your own score, as `module:function`. It runs code, so no config file may set it."
    )
    search_share: float = setting(
        0.0,
        "Share of the samples scored apart, for a search to steer by. The other figures use the rest.",
        minimum=0,
        maximum=0.9,
    )
    objectives: list[str] = setting(
        [],
        "What a sweep ranks its trials by: a kind of accuracy, then perhaps a cost. If empty, `accuracy`.",
        choices=(*ACCURACIES, *COSTS),
    )


@dataclass
class CacheConfig:
    enabled: bool = setting(True, "Reuse the work of earlier builds where it would give the same result.")
    size_gb: float = setting(
        10.0, "Beyond this size, what has been unused for longest is dropped.", minimum=0
    )


@dataclass
class BuildConfig:
    input: str = setting("", "The model file.")
    output_dir: str = setting("outputs/build", "Where the results go.")
    output_name: str = setting("compiled.axmodel", "The name of Pulsar2's output; our `.qfx` takes its stem.")
    work_dir: str = setting("", "Where temporary data goes; `output_dir` if empty.")
    model_type: ModelType = setting(
        ModelType.ONNX, "A float model, a Q/DQ model, or our saved quantized model."
    )
    target_hardware: str = setting("AX650", "The chip to build for.")
    npu_mode: NPUMode = setting(NPUMode.NPU1, "How much of the NPU the model uses.")
    input_shapes: str = setting("", "Fixes input shapes, as in `a:1x3x224x224;b:1x8`.")
    output_names: list[str] = setting([], "Cuts the model at these tensors, which become its outputs.")
    seed: int = setting(0, "Seeds everything random.", minimum=0, maximum=2**32 - 1)
    resume: bool = setting(True, "Go on from an interrupted build's checkpoint; off, it is replaced.")
    plugins: list[str] = setting(
        [], "Python modules to import first. They run code, so no config file may set this."
    )
    model: ModelConfig = setting(ModelConfig(), "A model by name, in place of `input`.")
    calibration: CalibrationConfig = setting(
        CalibrationConfig(), "Calibration settings for all inputs at once."
    )
    eval: EvalConfig = setting(EvalConfig(), "Comparing the float and quantized models on held-out data.")
    cache: CacheConfig = setting(CacheConfig(), "The cache that builds share.")
    onnx_opt: OnnxOptimizeOption = setting(OnnxOptimizeOption(), "Loading and rewriting the float graph.")
    quant: QuantConfig = setting(QuantConfig(), "Quantization.")
    input_processors: list[InputProcessor] = setting([], "Preprocessing compiled into the program.")
    output_processors: list[OutputProcessor] = setting([], "Postprocessing compiled into the program.")
    const_processors: list[ConstProcessor] = setting([], "Constants to replace in the model.")
    op_processors: list[OpProcessor] = setting([], "Attributes to patch before quantization.")
    quant_op_processors: list[OpProcessor] = setting([], "Attributes to patch after quantization.")
    compiler: CompilerConfig = setting(CompilerConfig(), "Compiling and checking the program.")
    ascend: AscendConfig = setting(AscendConfig(), "For Huawei's Ascend chips.")
    gx: GxConfig = setting(GxConfig(), "For NationalChip's GX cores.")
    debug: DebugConfig = setting(DebugConfig(), "Extra files for debugging.")
    custom_ops: list[Any] = setting([], "Pulsar2's custom operators, whose form is unpublished.")
