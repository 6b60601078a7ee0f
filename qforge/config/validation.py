"""The checks that need no model and no other file: the rules that relate one setting to another."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

from qforge.config.config_file import ConfigFile, value_at
from qforge.config.conversion import Problem, not_one_of, raise_problems, settings_from
from qforge.config.fields import changed_fields
from qforge.config.inert import warn_about_inert_settings
from qforge.config.inputs import parse_input_shapes
from qforge.config.paths import resolve_paths
from qforge.config.schema import BuildConfig, CSCMode, InputProcessor
from qforge.config.tree import OPEN_NAMES, Place, spell, to_data
from qforge.core import events
from qforge.core.errors import UserError

NPU_MODES = {
    **dict.fromkeys(("AX650", "M76H"), ("NPU1", "NPU2", "NPU3")),
    **dict.fromkeys(("AX620E", "AX615", "AX620L"), ("NPU1", "NPU2")),
    **dict.fromkeys(("M57", "AX637"), ("NPU1",)),
    "AX8860": ("NPU1", "NPU2", "NPU4"),
}
_TARGET_SECTIONS = {
    "ascend": ("ASCEND",),
    "gx": ("GRUS", "LEO", "APUS"),
    "rockchip": ("RK", "RV"),
    "hexagon": ("HEXAGON",),
}


def validate(config: BuildConfig) -> BuildConfig:
    """Returns a copy with every value in its proper type and spelling, or raises `UserError`.

    Also warns about settings that will have no effect.
    """
    config = checked(to_data(config))
    warn_about_inert_settings(config)
    _warn_about_repeated_entries(config)
    _warn_about_other_targets(config)
    return config


def finish(data: dict[str, Any], file: ConfigFile | None, *, find_files: bool = True) -> BuildConfig:
    """The checked config, with its paths resolved."""
    config = checked(data, file)
    if file and config.model.source == "demo":
        raise UserError(f"The demo model has its own settings and cannot be combined with {file.path}.")
    if config.input and config.model.source:
        raise UserError(
            f"Both input ({config.input}) and a {config.model.source} model are given. Choose one."
        )
    if find_files:
        resolve_paths(config, file.path if file else None)
    return config


def checked(data: dict[str, Any], file: ConfigFile | None = None) -> BuildConfig:
    """The config that `data` describes. Errors in values that came from `file` give their line."""
    config = settings_from(BuildConfig, data)

    def where(place: Place) -> str:
        if file is None or (written := value_at(file.settings, place)) is None:
            return ""
        return file.where(place) if isinstance(written, dict) or written == value_at(data, place) else ""

    rules = (_open_names, _npu_mode, _texts, _calibration, _layer_configs, _processors, _compiler)
    raise_problems((problem for rule in rules for problem in rule(config)), where)
    return config


def _open_names(config: BuildConfig) -> Iterator[Problem]:
    """Corrects the case of built-in names, which the later rules rely on."""
    for place, built_in in OPEN_NAMES.items():
        *sections, name = map(str, place)
        owner = reduce(getattr, sections, config)
        spellings = {member.value.lower(): member.value for member in built_in}
        value = getattr(owner, name).strip()
        if value.lower() in spellings:
            setattr(owner, name, spellings[value.lower()])
        elif not config.plugins:
            yield place, not_one_of(value, list(spellings.values()))


def _npu_mode(config: BuildConfig) -> Iterator[Problem]:
    modes = NPU_MODES.get(config.target_hardware)
    if modes and config.npu_mode not in modes:
        yield (
            ("npu_mode",),
            f"{config.target_hardware} has no {config.npu_mode}. Set it to {' or '.join(modes)}.",
        )


def _texts(config: BuildConfig) -> Iterator[Problem]:
    if config.model.source in ("timm", "torchvision") and not config.model.name:
        yield ("model", "name"), f"say which {config.model.source} model, as in model.name=resnet18."
    if not config.output_dir:
        yield ("output_dir",), "is empty."
    if not config.output_name.strip(". ") or re.search(r"[/\\]", config.output_name):
        yield ("output_name",), f"{config.output_name!r} must be a file name, without a folder."
    if not re.fullmatch("cpu|cuda(:[0-9]{1,3})?", config.quant.device):
        yield ("quant", "device"), f"{config.quant.device!r} is not cpu, cuda or cuda:N."
    try:
        parse_input_shapes(config.input_shapes)
    except UserError as error:
        yield ("input_shapes",), str(error).removeprefix("input_shapes: ")


def _calibration(config: BuildConfig) -> Iterator[Problem]:
    sizes: dict[Place, int | None] = {
        ("calibration", "size"): config.calibration.size,
        ("eval", "size"): config.eval.size,
    }
    yield from _normalization(
        ("calibration", "std"), config.calibration.mean or [], config.calibration.std or []
    )
    for index, entry in enumerate(config.quant.input_configs):
        place = ("quant", "input_configs", index)
        sizes[*place, "calibration_size"] = entry.calibration_size
        yield from _normalization((*place, "calibration_std"), entry.calibration_mean, entry.calibration_std)
    yield from ((at, "must be at least 1, or -1 for all samples.") for at, size in sizes.items() if size == 0)


def _normalization(place: Place, mean: Sequence[float], std: Sequence[float]) -> Iterator[Problem]:
    if 0 in std:
        yield place, "holds a 0, and the input is divided by it."
    if len(mean) > 1 and len(std) > 1 and len(mean) != len(std):
        yield place, f"has {len(std)} values, but the mean has {len(mean)}."


def _layer_configs(config: BuildConfig) -> Iterator[Problem]:
    for index, entry in enumerate(config.quant.layer_configs):
        place = ("quant", "layer_configs", index)
        by_name, by_type = entry.layer_name or entry.layer_names, entry.op_type or entry.op_types
        if by_name and by_type:
            yield place, "selects both by name and by op type. Make that two entries."
        if not (by_name or by_type or entry.start_tensor_names or entry.end_tensor_names):
            yield place, "selects nothing. Set layer_name(s), op_type(s), or start_ and end_tensor_names."


def _processors(config: BuildConfig) -> Iterator[Problem]:
    for place, entries in _per_tensor_lists(config).items():
        for index, entry in enumerate(entries):
            if not entry.tensor_name:
                yield (*place, index, "tensor_name"), "is empty. Name a tensor, or write DEFAULT for all."
    for index, processor in enumerate(config.input_processors):
        yield from _input_processor(("input_processors", index), processor)
    for index, output in enumerate(config.output_processors):
        if sorted(output.dst_perm) != list(range(len(output.dst_perm))):
            yield ("output_processors", index, "dst_perm"), f"{output.dst_perm} must name each axis once."
    for index, constant in enumerate(config.const_processors):
        if not constant.name or not (constant.data or constant.data_path):
            yield ("const_processors", index), "needs a name, and data or data_path."
    for key in ("op_processors", "quant_op_processors"):
        for index, patch in enumerate(getattr(config, key)):
            if not patch.op_name:
                yield (key, index), "needs an op_name."


def _input_processor(place: Place, processor: InputProcessor) -> Iterator[Problem]:
    yield from _normalization((*place, "std"), processor.mean, processor.std)
    for key in ("padding", "slicing"):
        if len(getattr(processor, key)) % 2:
            yield (*place, key), "needs two values, begin and end, for each axis."
    if processor.src_format.is_yuv and processor.csc_mode == CSCMode.NoCSC:
        yield (
            (*place, "src_format"),
            f"{processor.src_format} needs a csc_mode: LimitedRange, FullRange or Matrix.",
        )
    if processor.csc_mode == CSCMode.Matrix and len(processor.csc_mat) != 12:
        yield (*place, "csc_mode"), f"Matrix needs 12 values in csc_mat, not {len(processor.csc_mat)}."


def _compiler(config: BuildConfig) -> Iterator[Problem]:
    if config.compiler.static_batch_sizes and config.compiler.max_dynamic_batch_size:
        yield ("compiler", "max_dynamic_batch_size"), "cannot be combined with static_batch_sizes."
    for index, pattern in enumerate(config.compiler.check_tensor_black_list):
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            yield ("compiler", "check_tensor_black_list", index), f"is not a regular expression: {error}."


def _per_tensor_lists(config: BuildConfig) -> dict[Place, Sequence[Any]]:
    return {
        ("quant", "input_configs"): config.quant.input_configs,
        ("input_processors",): config.input_processors,
        ("output_processors",): config.output_processors,
    }


def _warn_about_repeated_entries(config: BuildConfig) -> None:
    for place, entries in _per_tensor_lists(config).items():
        for name, count in Counter(entry.tensor_name for entry in entries).items():
            if count > 1:
                events.warn(f"{spell(place)} has {count} entries for {name!r}; only the last is used.")


def _warn_about_other_targets(config: BuildConfig) -> None:
    for section, families in _TARGET_SECTIONS.items():
        if changed_fields(getattr(config, section)) and not config.target_hardware.startswith(families):
            events.warn(f"{section}.* has no effect, as the target is {config.target_hardware}.")
