"""Config files in each format, overrides, flags and shape strings."""

import json
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import yaml

from qforge.config import load_config, validate
from qforge.config.inputs import parse_input_shapes
from qforge.config.loading import load_with_flags
from qforge.config.overrides import GROUPS
from qforge.config.schema import BuildConfig
from qforge.config.tree import Setting, settings_of, to_data, walk
from scripts.fuzz.mutations import as_bytes, change_bytes, change_data, change_text, odd_value
from scripts.fuzz.trial import Read, Subject

_SAMPLES = Path(__file__).parents[2] / "tests/config/samples"
_GXNPUC = {
    "CORENAME": "GRUS",
    "MODEL_FILE": "net.onnx",
    "INPUT_OPS": {"x": [1, 784], "h": [1, 8]},
    "OUTPUT_OPS": ["result"],
    "COMPRESS": True,
    "OUTPUT_FILE": "out/net.h",
    "FUSE_BN": True,
    "gx": {"time_limit": 5},
}
_KEYS = dict(walk())
_FLAGS = [key for key, setting in walk(into_lists=False) if not setting.is_section]
_TYPED_VALUES = ["1", "0.5", "true", "[1,2]", "[a,b]", "{a:1}", "[{tensor_name:x}]", "'a b'", "minmax", "U8"]


def _damaged_text(suffix: str, random: Random, folder: Path) -> Read:
    text = change_text((_SAMPLES / f"build.{suffix}").read_text(encoding="utf-8"), random)
    content = text.encode(random.choice(["utf-8"] * 8 + ["utf-16", "utf-32"]), "surrogatepass")
    return _reading(folder / f"build.{suffix}", _seldom_damaged(content, random))


def _odd_settings(random: Random, folder: Path) -> Read:
    """Well-formed, so that it reaches conversion and validation."""
    data = change_data(_some_settings(BuildConfig, random), random)
    suffix, dump = random.choice([("json", json.dumps), ("yaml", yaml.safe_dump)])
    return _reading(folder / f"build.{suffix}", dump(data).encode())


def _through_hydra(random: Random, folder: Path) -> Read:
    data = json.loads(json.dumps(yaml.safe_load((_SAMPLES / "build.yaml").read_bytes())))
    data["quant"]["input_configs"].pop()
    change_data(random.choice([data, data["op_processors"][0]["attrs"]]), random)
    (folder / "build.json").write_text(json.dumps(data))
    return partial(load_config, folder / "build.json")


def _gxnpuc(random: Random, folder: Path) -> Read:
    text = yaml.safe_dump(change_data(json.loads(json.dumps(_GXNPUC)), random))
    return _reading(folder / "config.yaml", as_bytes(random.choice([text, change_text(text, random)])))


def _overrides(random: Random, folder: Path) -> Read:
    key = random.choice(
        random.choice([list(_KEYS), list(_KEYS), [*GROUPS, "config", "quant.plugin_settings.a"]])
    )
    value = random.choice([random.choice(_TYPED_VALUES), str(odd_value(random))])
    if random.random() < 0.5:
        value = change_text(value, random)
    if random.random() < 0.2:
        key = change_text(key, random)
    return partial(load_config, overrides=[f"{random.choice(['', '', '', '+', '++', '~'])}{key}={value}"])


def _flags(random: Random, folder: Path) -> Read:
    flags = {key: str(odd_value(random)) for key in random.sample(_FLAGS, random.choice([1, 1, 2]))}
    return lambda: validate(load_with_flags(None, flags))


def _shapes(random: Random, folder: Path) -> Read:
    return partial(parse_input_shapes, change_text("in:0: 1 x 3 x 224 x 224; state:1×8,b:4", random))


def _some_settings(section: Any, random: Random, depth: int = 0) -> dict[str, Any]:
    def value(setting: Setting) -> Any:
        if setting.is_section:
            return _some_settings(setting.kind, random, depth + 1) if depth < 3 else {}
        usual = {int: 2, float: 0.5, str: "x", bool: True, dict: {"a": "b"}}
        return to_data(random.choice(setting.allowed or [usual.get(setting.kind, 1)]))

    settings = list(settings_of(section).items())
    chosen = random.sample(settings, min(3, len(settings)))
    return {name: [value(each)] if each.is_list else value(each) for name, each in chosen}


def _seldom_damaged(content: bytes, random: Random) -> bytes:
    return change_bytes(content, random) if random.random() < 0.1 else content


def _reading(path: Path, content: bytes) -> Read:
    path.write_bytes(content)
    return lambda: validate(load_with_flags(path, {}))


SUBJECTS: dict[str, Subject] = {
    **{suffix: partial(_damaged_text, suffix) for suffix in ("json", "yaml", "toml", "prototxt")},
    "settings": _odd_settings,
    "hydra": _through_hydra,
    "gxnpuc": _gxnpuc,
    "overrides": _overrides,
    "flags": _flags,
    "shapes": _shapes,
}
