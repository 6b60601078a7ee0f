from contextlib import closing

from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer
from tensorboard.util.tensor_util import make_ndarray

from qforge.report.tensorboard import TensorBoardSink


def test_a_point_is_readable_before_the_sink_closes(tmp_path):
    with closing(TensorBoardSink(tmp_path)) as sink:
        sink.scalar("卷积/loss", 0.25, 3)
        runs = EventMultiplexer().AddRunsFromDirectory(str(tmp_path)).Reload()
        [point] = runs.Tensors(*runs.Runs(), "卷积/loss")
    assert (point.step, make_ndarray(point.tensor_proto)) == (3, 0.25)


def test_no_folder_appears_without_a_point(tmp_path):
    TensorBoardSink(tmp_path / "curves").close()
    assert not list(tmp_path.iterdir())
