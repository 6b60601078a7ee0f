"""Which members of an archive are samples, and what they are called inside it."""

import posixpath
from collections import Counter
from collections.abc import Sequence

from qforge.config.inputs import TensorSettings
from qforge.config.schema import DataFormat
from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.graph import TensorSpec
from qforge.core.messages import require_known
from qforge.data.archive import Archive
from qforge.data.arrays import NUMPY_SUFFIXES, RAW_SUFFIXES
from qforge.data.companions import SAMPLE_WORDS, find_companions
from qforge.data.images import IMAGE_SUFFIXES
from qforge.data.names import words

_SUFFIXES = {
    DataFormat.Image: IMAGE_SUFFIXES,
    DataFormat.Numpy: NUMPY_SUFFIXES,
    DataFormat.Binary: RAW_SUFFIXES,
}
SAMPLE_SUFFIXES = (*IMAGE_SUFFIXES, *NUMPY_SUFFIXES, *RAW_SUFFIXES)
_UNREAD_IMAGE_SUFFIXES = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".dng", ".exr")
_STRAY = 4  # a format is ignored if another has this many times more files

CALIBRATION_SPLITS = ("calib", "calibration", "train", "training")
EVALUATION_SPLITS = ("val", "valid", "validation", "dev", "eval", "test", "testing")


def sample_files(archive: Archive, splits: Sequence[str]) -> list[str]:
    """The images and arrays; among folders such as train/ and val/, those of the first of `splits`."""
    names = archive.names
    if unread := [name for name in names if name.lower().endswith(_UNREAD_IMAGE_SUFFIXES)]:
        events.warn(f"Skipping {len(unread)} images of a kind such as {archive.describe(unread[0])}.")
    if files := [name for name in names if name.lower().endswith(SAMPLE_SUFFIXES)]:
        return _of_one_split(archive, files, splits)
    endings = Counter(posixpath.splitext(name)[1] or "no ending" for name in names).most_common(3)
    content = "its files have " + ", ".join(ending for ending, _ in endings) if names else "it is empty"
    raise UserError(f"{archive.path} holds no images and no .npy, .npz or .bin files: {content}.")


def split_of(folder: str) -> str | None:
    """`val` for `val`, `Val2017` and `val_images`."""
    said = [
        word for word in words(folder) if not word.isdigit() and word not in ("set", "data", *SAMPLE_WORDS)
    ]
    return said[0] if len(said) == 1 and said[0] in (*CALIBRATION_SPLITS, *EVALUATION_SPLITS) else None


def _of_one_split(archive: Archive, files: list[str], splits: Sequence[str]) -> list[str]:
    folders = [posixpath.dirname(name) for name in relative_names(files)]
    found = {folder: next(filter(None, map(split_of, folder.split("/"))), None) for folder in set(folders)}
    kinds = set(found.values()) - {None}
    # A single folder named train/ may be a class, as in COCO, and not a split.
    wanted = next((split for split in splits if split in kinds), None) if len(kinds) > 1 else None
    if wanted is None:
        return files
    kept = [name for name, folder in zip(files, folders, strict=True) if found[folder] == wanted]
    events.note(f"Of the parts of {archive.path}, using the one named {wanted}.")
    return kept


def without_companions(archive: Archive, files: list[str]) -> list[str]:
    relative = relative_names(files)
    companions = find_companions(relative)
    skipped = [name for name, short in zip(files, relative, strict=True) if short in companions]
    if skipped:
        events.note(
            f"Not samples, but their masks, labels or the like: {len(skipped):,} of the files, "
            f"such as {archive.describe(skipped[0])}."
        )
    return [name for name, short in zip(files, relative, strict=True) if short not in companions]


def of_one_format(
    archive: Archive, files: list[str], stated: DataFormat | None, *, takes_images: bool
) -> tuple[DataFormat, list[str]]:
    """The files of the stated format, or else of the one that clearly is the dataset's."""
    kinds = {
        kind: members
        for kind, suffixes in _SUFFIXES.items()
        if (members := [name for name in files if name.lower().endswith(suffixes)])
    }
    if stated and (own := kinds.get(DataFormat.Numpy if stated is DataFormat.NumpyObject else stated)):
        return stated, own
    if not takes_images and len(kinds) > 1:
        kinds.pop(DataFormat.Image, None)
    kind, *others = sorted(kinds, key=lambda kind: -len(kinds[kind]))
    if others:
        count, rival = len(kinds[kind]), kinds[others[0]]
        # Photos are often kept with the arrays that were made from them.
        if count < _STRAY * len(rival) and not (count == len(rival) >= _STRAY):
            raise UserError(
                f"{archive.path} holds {count} files such as {kinds[kind][0]} and {len(rival)} such as "
                f"{rival[0]}. Keep only the samples, or set calibration.format to {kind} or {others[0]}."
            )
        events.note(f"Reading {archive.path} as {kind}, without the {len(rival)} files such as {rival[0]}.")
    return kind, kinds[kind]


def relative_names(members: Sequence[str]) -> list[str]:
    """The names without the folders that all of them share."""
    shared = posixpath.commonprefix(list(members)).rfind("/") + 1
    return [name[shared:] for name in members]


def first_folders(members: Sequence[str]) -> list[str]:
    """Each member's first folder below those that all share; "" if it has none."""
    return [name.partition("/")[0] if "/" in name else "" for name in relative_names(members)]


def fed_inputs(config: TensorSettings, inputs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """The inputs that need data: all but a streaming model's states."""
    names = [spec.name for spec in inputs]
    states = config.quant.state_pairs.values()
    for state in states:
        require_known(state, names, "quant.state_pairs: the model has no input")
    fed = [spec for spec in inputs if spec.name not in states]
    if not fed:
        raise UserError("The model has no input that data could feed, other than quant.state_pairs.")
    return fed


def size_limit(size: int, field: str) -> int | None:
    if size == 0:
        raise UserError(f"{field} is 0. Give a number of samples, or -1 for all.")
    return None if size < 0 else size
