"""Which members of an archive are samples, and what they are called inside it."""

import posixpath
from collections import Counter
from collections.abc import Sequence

from qforge.config.schema import BuildConfig, DataFormat
from qforge.core import events
from qforge.core.errors import UserError, did_you_mean
from qforge.core.graph import TensorSpec
from qforge.data.archive import Archive
from qforge.data.arrays import NUMPY_SUFFIXES, RAW_SUFFIXES
from qforge.data.images import IMAGE_SUFFIXES

_SUFFIXES = {
    DataFormat.Image: IMAGE_SUFFIXES,
    DataFormat.Numpy: NUMPY_SUFFIXES,
    DataFormat.NumpyObject: NUMPY_SUFFIXES,
    DataFormat.Binary: RAW_SUFFIXES,
}
_UNREAD_IMAGE_SUFFIXES = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".dng")


def find_samples(archive: Archive, preferred: DataFormat) -> tuple[DataFormat, list[str]]:
    """The members of the preferred format in name order; failing that, those of another."""
    names = archive.names
    for data_format in (preferred, *_SUFFIXES):
        if members := [name for name in names if name.lower().endswith(_SUFFIXES[data_format])]:
            unread = [name for name in names if name.lower().endswith(_UNREAD_IMAGE_SUFFIXES)]
            if unread and data_format is DataFormat.Image:
                events.warn(f"Skipping {len(unread)} images of a kind such as {archive.describe(unread[0])}.")
            return data_format, members
    endings = Counter(posixpath.splitext(name)[1] or "no ending" for name in names).most_common(3)
    content = "its files have " + ", ".join(ending for ending, _ in endings) if names else "it is empty"
    raise UserError(f"{archive.path} holds no images and no .npy, .npz or .bin files: {content}.")


def relative_names(members: Sequence[str]) -> list[str]:
    """The names without the folders that all of them share."""
    shared = posixpath.commonprefix(list(members)).rfind("/") + 1
    return [name[shared:] for name in members]


def first_folders(members: Sequence[str]) -> list[str]:
    """Each member's first folder below those that all share; "" if it has none."""
    return [name.partition("/")[0] if "/" in name else "" for name in relative_names(members)]


def fed_inputs(config: BuildConfig, inputs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """The inputs that need data: all but a streaming model's states."""
    names = [spec.name for spec in inputs]
    states = config.quant.state_pairs.values()
    for state in states:
        if state not in names:
            raise UserError(
                f"quant.state_pairs: the model has no input {state!r}.{did_you_mean(state, names)}"
            )
    fed = [spec for spec in inputs if spec.name not in states]
    if not fed:
        raise UserError("The model has no input that data could feed, other than quant.state_pairs.")
    return fed


def size_limit(size: int, field: str) -> int | None:
    if size == 0:
        raise UserError(f"{field} is 0. Give a number of samples, or -1 for all.")
    return None if size < 0 else size
