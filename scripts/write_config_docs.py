"""Writes docs/reference/config.md from the schema. Run it after changing a setting."""

import json
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from qforge.config.inert import INERT
from qforge.config.schema import BuildConfig
from qforge.config.tree import OPEN_NAMES, Setting, settings_of, to_data, walk

PAGE = Path(__file__).parents[1] / "docs/reference/config.md"

INTRODUCTION = """\
# Settings

<!-- Written by scripts/write_config_docs.py from qforge/config/. Edit those, not this page. -->

Every setting of a build. Pulsar2's keep their names and defaults. The defaults here are those before any
`quant=` preset. One setting can be given in three ways, which [cli.md](cli.md) describes:

| Where | Example |
|---|---|
| A Hydra override | `qforge quant.calibration_method=MSE` |
| A flag | `qforge build --quant.calibration_method MSE` |
| A config file | `{"quant": {"calibration_method": "MSE"}}` |

A heading that ends in `[]` describes one entry of a list. Lists of entries have no flags.
"""

CONSTANTS_INTRODUCTION = """\
## Algorithm constants

No build should need these. They are keys so that research on a method can sweep them.
"""

# Under `quant`. What a user has a reason to set is listed with its section.
CONSTANTS = (
    *("observer.candidates", "observer.bins", "observer.softmax_depth", "equalization.sweeps"),
    *("crops.smallest", "crops.largest", "auto.probes", "auto.tries", "auto.margin", "auto.slack_db"),
    *("solver.*_per_input", "solver.shrinkage", "solver.*scale*", "solver.search_inputs", "solver.quick_*"),
    *("solver.error_power", "solver.descent_sweeps", "solver.pooled_weight", "solver.correct_shortcut"),
    *("easy_quant.*", "finetune.*_rate", "finetune.regularization_growth", "finetune.relative_*"),
    *("finetune.leaning", "finetune.warmup", "finetune.beta_*", "finetune.scarcity_*", "finetune.pooled_*"),
)

TYPE_NAMES = {
    bool: "true or false",
    int: "integer",
    float: "number",
    str: "text",
    dict: "mapping",
    Any: "anything",
}


def render() -> str:
    parts = [INTRODUCTION, "## Top level\n", table("", settings_of(BuildConfig))]
    described: dict[Any, str] = {}
    for key, setting in walk():
        if not setting.is_section:
            continue
        parts += [f"## {key}{'[]' if setting.is_list else ''}\n", f"{meaning(key, setting)}\n"]
        first = described.setdefault(setting.kind, key)
        usual = {
            name: each for name, each in settings_of(setting.kind).items() if not is_constant(f"{key}.{name}")
        }
        if first != key:
            parts.append(f"It has the settings of `{first}`.\n")
        elif usual:
            parts.append(table(f"{key}.", usual))
        if len(usual) < len(settings_of(setting.kind)):
            parts.append(
                f"{'The rest' if usual else 'They'} are [algorithm constants](#algorithm-constants).\n"
            )
    constants = {key: setting for key, setting in walk() if is_constant(key)}
    return "\n".join([*parts, CONSTANTS_INTRODUCTION, table("", constants)])


def is_constant(key: str) -> bool:
    return any(fnmatchcase(key, f"quant.{pattern}") for pattern in CONSTANTS)


def table(prefix: str, settings: dict[str, Setting]) -> str:
    rows = ["| Setting | Values | Default | Meaning |", "|---|---|---|---|"]
    for name, setting in settings.items():
        if not setting.is_section:
            default = "unset" if setting.default is None else f"`{json.dumps(to_data(setting.default))}`"
            cells = (f"`{name}`", values(prefix + name, setting), default, meaning(prefix + name, setting))
            rows.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(rows) + "\n"


def values(key: str, setting: Setting) -> str:
    choices = [*setting.allowed, *OPEN_NAMES.get(tuple(key.split(".")), ())]
    text = ", ".join(f"`{choice}`" for choice in choices if choice != "") or TYPE_NAMES[setting.kind]
    if setting.minimum is not None:
        text += f" from {setting.minimum}"
    if setting.maximum is not None:
        text += f" to {setting.maximum}"
    return f"list of {text}" if setting.is_list else text


def meaning(key: str, setting: Setting) -> str:
    return f"{setting.doc} **No effect here:** {INERT[key]}." if key in INERT else setting.doc


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
