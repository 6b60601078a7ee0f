from qforge.config.tree import walk
from scripts.write_config_docs import PAGE, render


def test_the_manual_is_current():
    assert PAGE.read_text(encoding="utf-8") == render(), "run: python scripts/write_config_docs.py"


def test_every_setting_is_described():
    assert [key for key, setting in walk() if not setting.doc] == []
