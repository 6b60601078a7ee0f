"""What docs/reference/python.md promises. `python scripts/pin_interface.py` adds to the pin."""

import re
import subprocess
import sys
from pathlib import Path

import qforge
from scripts.pin_interface import PIN, interface

ROOT = Path(__file__).parents[2]
PINNED = set(PIN.read_text(encoding="utf-8").splitlines())


def test_nothing_is_lost_and_no_python_name_is_added_unawares():
    current = set(interface())
    assert PINNED - current == set()
    assert {line for line in current - PINNED if line.startswith("python")} == set()


def test_the_manual_lists_every_name():
    page = (ROOT / "docs/reference/python.md").read_text(encoding="utf-8")
    assert [name for name in qforge.__all__ if not re.search(rf"`{name}\b", page)] == []


def test_the_manual_and_the_examples_use_only_public_names():
    pages = [path.read_text(encoding="utf-8") for path in (ROOT / "README.md", *ROOT.glob("docs/**/*.md"))]
    sources = [code for page in pages for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL)]
    code = "\n".join(
        [*sources, *(path.read_text(encoding="utf-8") for path in ROOT.glob("examples/**/*.py"))]
    )
    code = code.replace("import qforge.runtime.session as", "")
    used = set(re.findall(r"\bqforge\.(\w+)", code))
    assert "register_observer" in used and used <= set(qforge.__all__)
    assert "from qforge" not in code


def test_importing_the_package_and_checking_an_operator_load_nothing_heavy(tmp_path):
    (tmp_path / "op.json").write_text('{"op": "A", "output_desc": [{"name": "y", "type": "fp16"}]}')
    script = (
        "import sys, qforge.cli; assert qforge.cli.main(['op', 'check', 'op.json']) == 0;"
        "assert not {'torch', 'onnx', 'onnx_ir', 'onnxruntime'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
