"""Writes docs/reference/config.md from the schema. Run it after changing a setting."""

import json
from fnmatch import fnmatchcase
from typing import Any

from qforge.config.inert import INERT
from qforge.config.schema import BuildConfig
from qforge.config.tree import OPEN_NAMES, Setting, settings_of, to_data, walk
from scripts.pages import REFERENCE, table

PAGE = REFERENCE / "config.md"
HEADER = ("Setting", "Values", "Default", "Meaning")
Row = tuple[str, str, str, str]

INTRODUCTION = """\
# Settings

<!-- Written by scripts/write_config_docs.py from qforge/config/. Edit those, not this page. -->

This page lists every setting of a build, with its default before any preset is applied. Settings that Pulsar2
also has keep its names and defaults. You can give a setting as `quant.weight_bits=4`, as the flag
`--quant.weight_bits 4`, or as `{"quant": {"weight_bits": 4}}` in a [config file](cli.md#config-files).

A bold row starts a section. One that ends in `[]` is a list, which has no flags, and the rows under it are
the keys of each entry.
"""

GENERAL = "General"
# The page's tables after the general one, each with the top-level sections that it holds.
TABLES = {
    "calibration": ["calibration"],
    "eval": ["eval"],
    "quant": ["quant"],
    "Processors": ["input_processors", "output_processors", "const_processors", "*op_processors"],
    "compiler": ["compiler"],
    "Targets": ["ascend", "gx", "rockchip", "hexagon"],
}

CONSTANTS_INTRODUCTION = """\
## Algorithm constants

No build should need to change these. They are settings so that research on a method can sweep them.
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
    rows: dict[str, list[Row]] = {title: [] for title in (GENERAL, *TABLES)}
    rows[GENERAL] += [
        row(key, key, each) for key, each in settings_of(BuildConfig).items() if not each.is_section
    ]
    described: dict[Any, str] = {}
    for key, setting in walk():
        if setting.is_section:
            rows[table_of(key)] += section_rows(key, setting, described.setdefault(setting.kind, key))
    constants = [row(key, key, setting) for key, setting in walk() if is_constant(key)]
    tables = [f"## {title}\n\n{table(HEADER, each)}\n" for title, each in rows.items()]
    return "\n".join([INTRODUCTION, *tables, CONSTANTS_INTRODUCTION, table(HEADER, constants), ""])


def table_of(key: str) -> str:
    top = key.partition(".")[0]
    titles = (title for title, patterns in TABLES.items() if any(fnmatchcase(top, each) for each in patterns))
    return next(titles, GENERAL)


def section_rows(key: str, section: Setting, first_of_its_kind: str) -> list[Row]:
    name = f"**`{key}{'[]' if section.is_list else ''}`**"
    if first_of_its_kind != key:
        return [(name, "", "", f"{meaning(key, section)} It has the keys of `{first_of_its_kind}`.")]
    rows = [
        row(field if is_in_list(key) else f"{key}.{field}", f"{key}.{field}", each)
        for field, each in settings_of(section.kind).items()
        if not each.is_section and not is_constant(f"{key}.{field}")
    ]
    return [(name, "", "", meaning(key, section)), *rows] if rows else []


def is_in_list(key: str) -> bool:
    return any(each.is_list and f"{key}.".startswith(f"{name}.") for name, each in walk())


def is_constant(key: str) -> bool:
    return any(fnmatchcase(key, f"quant.{pattern}") for pattern in CONSTANTS)


def row(name: str, key: str, setting: Setting) -> Row:
    default = "unset" if setting.default is None else f"`{json.dumps(to_data(setting.default))}`"
    return f"`{name}`", values(key, setting), default, meaning(key, setting)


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
