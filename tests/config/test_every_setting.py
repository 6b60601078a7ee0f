"""No setting is accepted and ignored: each has a test of its effect, or warns that it has none."""

import re
from pathlib import Path

import yaml

from qforge.config.inert import INERT
from qforge.config.tree import walk

TESTS = Path(__file__).parents[1]
EFFECTS = yaml.safe_load((TESTS / "config" / "effects.yaml").read_text(encoding="utf-8"))
SETTINGS = [key for key, setting in walk() if not setting.is_section]


def is_inert(key):
    return any(key == listed or key.startswith(f"{listed}.") for listed in INERT)


def exists(test):
    file, _, name = test.partition("::")
    source = (TESTS / file).read_text(encoding="utf-8") if (TESTS / file).is_file() else ""
    return name.startswith("test_") and re.search(rf"^ *def {re.escape(name)}\(", source, re.MULTILINE)


def test_every_setting_is_tested_or_listed_with_a_reason():
    assert [key for key in SETTINGS if not EFFECTS.get(key) and not is_inert(key)] == []


def test_the_named_tests_exist():
    assert {key: test for key, test in EFFECTS.items() if test and not exists(test)} == {}


def test_the_lists_hold_nothing_stale():
    assert [key for key in EFFECTS if key not in SETTINGS or is_inert(key)] == []
    assert INERT.keys() <= dict(walk()).keys()
    assert all(INERT.values())
