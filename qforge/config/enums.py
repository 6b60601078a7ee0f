"""Pulsar2's enumerations under the names of its proto. Each value equals its name.

The proto's `DefaultDataType` and `DefaultLayout` mean "not set", which we hold as None.
"""

from enum import StrEnum


class ColorSpace(StrEnum):
    AutoColorSpace = "AutoColorSpace"
    GRAY = "GRAY"
    BGR = "BGR"
    RGB = "RGB"
    RGBA = "RGBA"
    YUV420SP = "YUV420SP"  # NV12
    YVU420SP = "YVU420SP"  # NV21
    YUYV422 = "YUYV422"
    UYVY422 = "UYVY422"
    RAW = "RAW"  # Bayer BGGR

    @property
    def is_yuv(self) -> bool:
        return self in ("YUV420SP", "YVU420SP", "YUYV422", "UYVY422")


class Layout(StrEnum):
    NHWC = "NHWC"
    NCHW = "NCHW"


class DataType(StrEnum):
    U8 = "U8"
    S8 = "S8"
    U16 = "U16"
    S16 = "S16"
    U32 = "U32"
    S32 = "S32"
    U64 = "U64"
    S64 = "S64"
    FP16 = "FP16"
    FP32 = "FP32"
    BF16 = "BF16"
    U4 = "U4"
    S4 = "S4"
    NVFP4 = "NVFP4"


class NPUMode(StrEnum):
    NPU1 = "NPU1"
    NPU2 = "NPU2"
    NPU3 = "NPU3"
    NPU4 = "NPU4"


class HardwareType(StrEnum):
    """The built-in values of `target_hardware`, to which plug-ins may add."""

    AX650 = "AX650"
    AX620E = "AX620E"
    M76H = "M76H"
    M57 = "M57"
    AX615 = "AX615"
    AX620L = "AX620L"
    AX637 = "AX637"
    AX8860 = "AX8860"
    ASCEND310B = "ASCEND310B"
    ASCEND310P = "ASCEND310P"
    ASCEND910B = "ASCEND910B"
    GRUS = "GRUS"
    LEO = "LEO"
    LEO_MPE = "LEO_MPE"
    APUS = "APUS"
    RK3588 = "RK3588"
    RK3576 = "RK3576"
    RK3566 = "RK3566"
    RV1106 = "RV1106"
    HEXAGON = "HEXAGON"
    GENERIC = "GENERIC"


class ModelType(StrEnum):
    ONNX = "ONNX"
    QuantAxModel = "QuantAxModel"
    QuantONNX = "QuantONNX"
    OptimizedQuantAxModel = "OptimizedQuantAxModel"


class TaskName(StrEnum):
    """The built-in values of `eval.task`, to which plug-ins may add."""

    auto = "auto"
    classification = "classification"
    detection = "detection"
    embedding = "embedding"
    dense = "dense"
    sequence = "sequence"
    tensors = "tensors"


class QuantMethod(StrEnum):
    """The built-in values of `quant.calibration_method`, to which plug-ins may add."""

    MinMax = "MinMax"
    Percentile = "Percentile"
    MSE = "MSE"
    KL = "KL"
    Fisher = "Fisher"


class PrecisionAnalysisMethod(StrEnum):
    PerLayer = "PerLayer"
    EndToEnd = "EndToEnd"


class PrecisionAnalysisMode(StrEnum):
    Reference = "Reference"
    NPUBackend = "NPUBackend"


class CheckMode(StrEnum):
    CheckOutput = "CheckOutput"
    CheckPerLayer = "CheckPerLayer"


class DataFormat(StrEnum):
    Image = "Image"
    Numpy = "Numpy"
    Binary = "Binary"
    NumpyObject = "NumpyObject"


class CSCMode(StrEnum):
    NoCSC = "NoCSC"
    Matrix = "Matrix"
    FullRange = "FullRange"
    LimitedRange = "LimitedRange"


class ScheduleStrategy(StrEnum):
    Tile = "Tile"
    Slice = "Slice"


class MatchMode(StrEnum):
    Op = "Op"
    Tensor = "Tensor"
