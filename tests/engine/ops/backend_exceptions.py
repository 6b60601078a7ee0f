"""The ONNX backend cases that the engine does not pass: a pattern of case names, and the reason."""

_SMALL_TYPES = "BFLOAT16|FLOAT8|FLOAT4|INT4|INT2"

EXCEPTIONS = {
    r".*_(uint64|ui64_.*)": "UINT64 is refused: torch has no arithmetic on it, and it does not fit INT64",
    rf"test_cast(like)?_.*({_SMALL_TYPES}).*|.*bfloat16.*": "NumPy has no such type to feed or return",
    r"test_equal_string.*|test_identity_(sequence|opt)": "strings, sequences and optionals are refused",
    r"test_batchnorm_.*_training_mode|test_training_dropout(_default)?(_mask)?": "training is refused",
    r"test_maxpool_with_argmax_.*": "MaxPool's Indices output is refused",
    r"test_scatter(_elements|nd)_mean.*": "reduction=mean, which is newer than opset 21, is refused",
    r"test_mod_float.*_fmod_0.*": "Mod of floats with fmod=0, which is newer than opset 21, is refused",
    r"test_log1p_near_negative_one_float64": "FP64 models are computed in FP32, where the input rounds to -1",
    r"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "the case counts cells beyond the padding; ONNX's other ceil_mode cases and ONNX Runtime do not"
    ),
}
