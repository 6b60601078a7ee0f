from qforge.targets.axera.chips import CHIPS
from scripts.axera_manual import PAGE, manual


def test_the_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == manual(), "run python scripts/axera_manual.py"


def test_the_lists_are_as_long_as_axeras():
    listed = {name: len(CHIPS[name].ops - {"FullyConnected"}) for name in ("AX650", "AX620E", "M57")}
    assert listed == {"AX650": 92, "AX620E": 74, "M57": 95}
