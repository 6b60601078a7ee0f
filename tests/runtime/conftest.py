import pytest

from tests.runtime.built import build_in


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    return build_in(tmp_path_factory.mktemp("built"))
