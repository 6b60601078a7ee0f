import onnx

from scripts.write_ops_page import LISTED_OPS, PAGE, engine_sources, render


def test_the_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == render(), "run: python scripts/write_ops_page.py"


def test_every_onnx_op_on_an_axera_list_gets_through_the_engine():
    listed = set(filter(onnx.defs.has, LISTED_OPS))
    assert len(listed) > 80 and not listed - engine_sources().keys()
