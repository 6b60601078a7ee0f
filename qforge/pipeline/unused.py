"""Settings that would do something in another build, but not in this one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from operator import attrgetter

from qforge.config.schema import BuildConfig, ModelType, QuantConfig
from qforge.config.tree import settings_of, walk
from qforge.core import events
from qforge.quant.learning.loss import Loss
from qforge.quant.method import METHODS, OBSERVERS, Method, chosen_methods, learns

_OTHER_DEFAULTS = {
    "quant.finetune_batch_size": 4,  # Pulsar2's manual says 4, and its proto 1
    "quant.calibration_method": "Fisher",
    **{f"quant.enable_{method}": True for method in ("solver", "rotation", "splitting", "balancing")},
}
_USED_BY_EVERY_BUILD = (
    *("quant.precision_analysis*", "quant.input_sample_dir", "quant.input_configs"),
    *("quant.device", "quant.state_pairs", "quant.plugin_settings"),
)
_OF_THE_PROGRAM = ("compiler.*", "npu_mode", "output_name")
_FRONTEND = ("input_shapes", "output_names", "onnx_opt.*", "const_processors", "*op_processors")


def warn_about_unused_settings(
    config: BuildConfig, earlier: BuildConfig | None = None, *, has_program: bool = True
) -> None:
    """Gives one warning for all of them. A restart does not warn of values that `earlier` had too."""
    changed = [key for key in _changed_keys(config) if not earlier or _differs(key, config, earlier)]
    clauses = list(_idle_plugins(config.quant))
    of_program = [] if has_program else [(_OF_THE_PROGRAM, "this target has no .qfx program")]
    for patterns, reason in (*of_program, *_idle(config)):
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
        by_reason: dict[str, list[str]] = defaultdict(list)
        for patterns, reason in _idle_under_quant(config.quant):
            by_reason[reason] += [f"quant.{pattern}" for pattern in patterns.split()]
        yield from ((patterns, reason) for reason, patterns in by_reason.items())
        return
    keys = (key for key, _ in walk(into_lists=False) if key.startswith("quant."))
    yield [key for key in keys if not _matches(key, _USED_BY_EVERY_BUILD)], "the model is quantized already"
    if config.model_type != ModelType.QuantONNX:
        yield _FRONTEND, "a saved build's graph is final"


def _idle_under_quant(quant: QuantConfig) -> Iterator[tuple[str, str]]:
    """Patterns of the keys that nothing reads, each with the reason."""
    chosen, known = chosen_methods(quant), [*OBSERVERS.values(), *METHODS.values()]
    for key in (key.removeprefix("quant.") for key, _ in walk(into_lists=False) if key.startswith("quant.")):
        readers = [method.name for method in known if _reads(method, key)]
        if readers and not any(_reads(method, key) for method in chosen):
            yield key, f"without {' or '.join(readers)}"
    if quant.device == "cpu":
        yield "finetune.fast_path finetune.tf32", "quant.device is cpu"
    if quant.init != "solve":
        yield "finetune.leaning", "quant.init is nearest"
    if not quant.finetune.relative_regularization and not any(_reads(m, "finetune.beta_end") for m in chosen):
        yield "finetune.regularization* finetune.warmup", "LSQ has only the relative regulariser"
    if not quant.crops.fill_to:
        yield "crops.*", "quant.crops.fill_to is 0"
    if not quant.enable_auto:
        yield "auto.sqnr_db auto.cosine auto.metric auto.max_* auto.default_*", "quant=auto is off"
    if not (quant.enable_auto or quant.protect):
        yield "auto.probes auto.tries auto.slack_db auto.margin", "quant=auto and quant.protect are off"


def _reads(method: type[Method], key: str) -> bool:
    return any(_matches(key, vars(base).get("reads", "").split()) for base in method.__mro__)


def _idle_plugins(quant: QuantConfig) -> Iterator[str]:
    chosen = chosen_methods(quant)
    losses = [method.name for method in chosen_methods(quant, Loss)]
    if losses and not learns(quant):
        yield f"the loss {losses[-1]} (no learned method is on)"
    yield from (f"the loss {name} (only the last one is used)" for name in losses[:-1])
    # Other entries are free-form, and anything may read them.
    typed = {method.name: method for method in (*OBSERVERS.values(), *METHODS.values()) if method.Options}
    homes = {key: f"{name}.{key}" for name in typed for key in settings_of(typed[name].Options)}
    for key in quant.plugin_settings:
        if key in typed and typed[key] not in chosen:
            yield f"quant.plugin_settings.{key} ({key} is off)"
        elif key not in typed and (
            meant := [homes[key]] if key in homes else get_close_matches(key, typed, 1)
        ):
            yield f"quant.plugin_settings.{key} (perhaps quant.plugin_settings.{meant[0]} was meant)"


def _changed_keys(config: BuildConfig) -> list[str]:
    """The keys that the user seems to have set: not at our default, `quant=solve`'s or Pulsar2's."""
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
