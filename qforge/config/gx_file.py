"""Reading a config written for gxnpuc, NationalChip's compiler, as our own settings."""

from pathlib import PureWindowsPath
from typing import Any

from qforge.config.formats.document import Document, Malformed
from qforge.config.gx import GX_CORES, GxConfig
from qforge.config.tree import Place, settings_of
from qforge.core.errors import did_you_mean, is_near_miss

_OURS_ALONE = ("compiler", "time_limit", "memory_info")
_PLACES: dict[str, tuple[str, ...]] = {
    "CORENAME": ("target_hardware",),
    "PB_FILE": ("input",),
    "MODEL_FILE": ("input",),
    "INPUT_OPS": ("input_shapes",),
    "OUTPUT_OPS": ("output_names",),
    **{name.upper(): ("gx", name) for name in settings_of(GxConfig) if name not in _OURS_ALONE},
}
_FOLDING = {
    "FUSE_BN": "BatchNormalization is folded into the layer before it whenever that is exact",
    "FUSE_BIASADD": "a bias is always written as part of its layer",
}
_REPLACED = {
    "FRAMEWORK": "the model is ONNX, and gxnpuc is always given a TensorFlow graph",
    "WEIGHT_MIN_MAX": "qforge chooses the ranges",
    "QUANT_FILE": "qforge writes it, as gx/quant.yaml",
    "IN_FEATS_FILE": "samples come from calibration.dataset",
    **dict.fromkeys(
        ("EXCLUDE_COMPRESS_OPS", "EXCLUDE_CONV2D_COMPRESS_OPS"),
        "set weight_data_type FP32 for those layers in quant.layer_configs",
    ),
    **dict.fromkeys(
        (
            "WEIGHT_CACHE_SIZE",
            "MAX_CACHE_SIZE",
            "USE_DATA_CACHE",
            "SPLIT_CMD",
            "INPUT_DATA",
            "INPUT_NCX_TO_NXC",
        ),
        "add it to gx/config.yaml and run gxnpuc on that",
    ),
}


def is_gxnpuc_config(document: Document) -> bool:
    return any(key in document.data for key in ("CORENAME", "PB_FILE", "MODEL_FILE", "INPUT_OPS"))


def as_our_settings(theirs: Document) -> Document:
    """Translates gxnpuc's keys, keeping their line numbers. Our own lower-case keys may be mixed in."""
    ours = Document({}, dict(theirs.lines), list(theirs.warnings))
    own = {key: value for key, value in theirs.data.items() if not key.isupper()}
    if not isinstance(own.get("gx", {}), dict):
        raise Malformed(theirs.line_of(("gx",)), "gx: expected a group of settings.")
    ours.data = {"target_hardware": "LEO", **own, "gx": dict(own.get("gx", {}))}
    for key, value in theirs.data.items():
        line = theirs.line_of((key,))
        if key in own or (key in _FOLDING and str(value).lower() == "true"):
            continue
        if key not in _PLACES:
            known = [*_PLACES, *_FOLDING, *_REPLACED]
            if key not in known and is_near_miss(key, known):
                raise Malformed(line, f"{key}: gxnpuc has no such key.{did_you_mean(key, known)}")
            reason = (_FOLDING | _REPLACED).get(key, "gxnpuc has no such key")
            ours.warnings.append((line, f"{key} has no effect: {reason}."))
            continue
        place: Place = _PLACES[key]
        section = ours.data["gx"] if len(place) > 1 else ours.data
        section[place[-1]], ours.lines[place] = _translated(key, value, line, ours), line
    # Unlike us, gxnpuc compresses only when it is told to.
    ours.data["gx"].setdefault("compress", False)
    if ours.data["target_hardware"] == "GRUS":
        ours.data["gx"].setdefault("conv2d_compress", False)
    return ours


def _translated(key: str, value: Any, line: int, ours: Document) -> Any:
    if key == "CORENAME":
        core = {"V100": "LEO", "V120": "APUS", "V150": "GRUS"}.get(str(value).upper(), str(value).upper())
        if core not in GX_CORES:
            raise Malformed(line, f"CORENAME: {str(value)!r} is not one of {', '.join(GX_CORES)}.")
        return core
    if key == "INPUT_OPS":
        if not isinstance(value, dict) or not all(isinstance(shape, list) for shape in value.values()):
            raise Malformed(line, "INPUT_OPS: expected a shape for each input, as in `input_x: [1, 784]`.")
        return ";".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in value.items())
    if _PLACES[key] == ("input",) and str(value).lower().endswith((".pb", ".pt", ".pth")):
        ours.warnings.append((line, f"{key} is not an ONNX file. Give the model as ONNX, with --input."))
        return ""
    if key == "OUTPUT_FILE" and isinstance(value, str) and (name := PureWindowsPath(value).name) != value:
        ours.warnings.append((line, f"OUTPUT_FILE: {name} is written to gx/ in the output folder."))
        return name
    return value
