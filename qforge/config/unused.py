"""Settings that would do something in another build, but not in this one."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from operator import attrgetter

from qforge.config.schema import BuildConfig, ModelType, QuantConfig, QuantMethod
from qforge.config.tree import walk
from qforge.core import events

_OTHER_DEFAULTS = {"quant.finetune_batch_size": 4}  # Pulsar2's manual says 4, and its proto 1
_USED_BY_EVERY_BUILD = (
    *("quant.precision_analysis*", "quant.input_sample_dir", "quant.input_configs"),
    *("quant.device", "quant.state_pairs", "quant.plugin_settings"),
)
_FRONTEND = ("input_shapes", "output_names", "onnx_opt.*", "const_processors", "*op_processors")


def warn_about_unused_settings(config: BuildConfig, earlier: BuildConfig | None = None) -> None:
    """One warning for all. A value that `earlier`, the build being restarted, had too is in effect."""
    changed = [key for key in _changed_keys(config) if not earlier or _differs(key, config, earlier)]
    clauses = []
    for patterns, reason in _idle(config):
        if keys := [key for key in changed if _matches(key, patterns)]:
            clauses.append(f"{', '.join(keys)} ({reason})")
            changed = [key for key in changed if key not in keys]
    if clauses:
        events.warn(f"These settings have no effect: {'; '.join(clauses)}.")


def _idle(config: BuildConfig) -> Iterator[tuple[Sequence[str], str]]:
    yield ["eval.objectives"], "this is no sweep"
    if not config.quant.precision_analysis:
        yield ["quant.precision_analysis_*", "quant.input_sample_dir"], "quant.precision_analysis is off"
    if config.model_type == ModelType.ONNX:
        for used, patterns, reason in _methods(config.quant):
            if not used:
                yield [f"quant.{pattern}" for pattern in patterns.split()], reason
        return
    keys = (key for key, _ in walk(into_lists=False) if key.startswith("quant."))
    yield [key for key in keys if not _matches(key, _USED_BY_EVERY_BUILD)], "the model is quantized already"
    if config.model_type != ModelType.QuantONNX:
        yield _FRONTEND, "a saved build's graph is final"


def _methods(quant: QuantConfig) -> list[tuple[bool, str, str]]:
    """Whether anything reads each family of keys, and what to say if nothing does."""
    rounds = quant.enable_adaround or quant.enable_brecq or quant.enable_qdrop
    learns = rounds or quant.enable_lsq
    solves = quant.enable_solver or (learns and quant.init == "solve") or bool(quant.extra_methods)
    gathers = solves or quant.enable_easy_quant or quant.enable_bias_correction
    rescales = quant.enable_equalization or quant.enable_balancing or quant.enable_smooth_quant
    method = quant.calibration_method
    observes = f"calibration_method is {method}"

    def ranges_by(*methods: str) -> bool:
        return method in methods or method not in QuantMethod.__members__  # a plug-in may read any

    return [
        (learns, "finetune_* finetune.* init", "no learned method is on"),
        (quant.device != "cpu", "finetune.fast_path finetune.tf32", "quant.device is cpu"),
        (quant.init == "solve", "finetune.leaning", "quant.init is nearest"),
        (quant.enable_qdrop, "finetune.drop_probability", "QDrop is off"),
        (quant.enable_lsq, "finetune.weight_rate finetune.offset_rate", "LSQ is off"),
        (rounds, "finetune.rounding_rate finetune.beta_*", "no rounding is learned"),
        (
            rounds or quant.finetune.relative_regularization,
            "finetune.regularization* finetune.warmup",
            "LSQ has only the relative regulariser",
        ),
        (gathers or learns, "crops.*", "the solver and the learned methods are off"),
        (quant.crops.fill_to > 0, "crops.*", "quant.crops.fill_to is 0"),
        (gathers, "solver.*", "the solver is off"),
        (solves, "solver.*damping solver.*scale* solver.*search_* solver.descent_*", "the solver is off"),
        (solves, "solver.shrinkage solver.restore_gain", "the solver is off"),
        (quant.enable_smooth_quant, "smooth_quant_*", "SmoothQuant is off"),
        (quant.enable_easy_quant, "easy_quant.*", "EasyQuant is off"),
        (rescales, "equalization.*", "no equaliser is on"),
        (quant.enable_equalization, "equalization.sweeps", "cross-layer equalisation is off"),
        (quant.enable_balancing, "equalization.balance_strength", "channel balancing is off"),
        (ranges_by("Percentile"), "observer.percentile", observes),
        (ranges_by("MSE"), "observer.error_power", observes),
        (ranges_by("MSE", "KL"), "observer.candidates", observes),
        (ranges_by("Percentile", "MSE", "KL"), "observer.bins", observes),
        (quant.enable_auto, "auto.*", "quant=auto is off"),
    ]


def _changed_keys(config: BuildConfig) -> list[str]:
    """Pulsar2 files often spell out every default, so only another value shows an intent."""
    defaults = BuildConfig()
    return [
        key
        for key, setting in walk(into_lists=False)
        if (setting.is_list or not setting.is_section)
        and _differs(key, config, defaults)
        and (key, attrgetter(key)(config)) not in _OTHER_DEFAULTS.items()
    ]


def _differs(key: str, config: BuildConfig, other: BuildConfig) -> bool:
    return bool(attrgetter(key)(config) != attrgetter(key)(other))


def _matches(key: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)
