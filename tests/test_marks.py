import errno
import os

import pytest

from qforge.core.errors import UserError
from qforge.core.files import replacing
from qforge.core.marks import is_unmarked, mark, refuse_replacing, unmark


def unsupported(*arguments):
    raise OSError(errno.ENOTSUP, "Operation not supported")


@pytest.fixture(autouse=True, params=["this system", "macOS", "a file system without attributes"])
def system(request, monkeypatch):
    for name in ("getxattr", "setxattr", "removexattr"):
        if request.param == "macOS":
            monkeypatch.delattr(os, name, raising=False)
        elif request.param != "this system":
            monkeypatch.setattr(os, name, unsupported, raising=False)


@pytest.fixture
def result(tmp_path):
    with replacing(tmp_path / "y.bin") as partial:
        partial.write_bytes(b"ours")
        mark(partial)
    return tmp_path / "y.bin"


def test_a_file_of_the_users_is_refused(tmp_path):
    (tmp_path / "y.bin").write_bytes(b"mine")
    with pytest.raises(UserError, match="not marked"):
        refuse_replacing([tmp_path / "y.bin"])


def test_a_result_may_be_replaced_until_it_is_edited(result):
    refuse_replacing([result])
    assert list(result.parent.iterdir()) == [result]
    result.write_bytes(b"edited")
    with pytest.raises(UserError, match="has been changed"):
        refuse_replacing([result], unmarked_are_ours=True)


def test_a_mark_can_be_taken_off(result):
    assert not is_unmarked(result)
    unmark(result)
    assert is_unmarked(result)
