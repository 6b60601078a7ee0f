import pytest
import torch

from tests.analysis.builds import small_cnn


@pytest.fixture
def cnn(tmp_path):
    return small_cnn(tmp_path)


@pytest.fixture(autouse=True)
def one_thread():
    """OpenMP's threads do not survive a fork."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
