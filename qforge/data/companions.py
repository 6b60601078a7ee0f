"""Telling a dataset's samples from the masks, labels and depth maps that are kept with them."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

from qforge.data.names import words


def _set(names: str) -> frozenset[str]:
    return frozenset(names.split())


_SAMPLE_FOLDERS = _set("image images img imgs jpegimages photos rgb input inputs")
SAMPLE_WORDS = _SAMPLE_FOLDERS | _set("photo color colour frames")
_NEVER_A_CLASS = _set("annotation annotations masks labels depth depths gt groundtruth segmentation trimaps")
_COMPANION_WORDS = _NEVER_A_CLASS | _set(
    "ann anno annot mask label lbl disparity seg segs segmentations semantic panoptic instance instances "
    "trimap matte mattes alpha normals truth target targets output outputs"
)
_LOSSY = (".jpg", ".jpeg", ".jfif")


def find_companions(names: Sequence[str]) -> set[str]:
    """The files that are not samples. A word such as `mask` is rarely enough, as it may be a class."""
    found = _in_companion_folders(names)
    found |= _beside_their_samples([name for name in names if name not in found])
    return found if len(found) < len(names) else set()


def _in_companion_folders(names: Sequence[str]) -> set[str]:
    folders: dict[str, list[str]] = defaultdict(list)
    for name in names:
        folders[posixpath.dirname(name)].append(name)
    suspect = {folder for folder in folders if _COMPANION_WORDS.intersection(words(folder))}
    plain = [folder for folder in folders if folder not in suspect]
    of_samples = {folder for folder in plain if any(map(_names_samples, folder.split("/")))}
    if not plain or not (suspect or 0 < len(of_samples) < len(folders)):
        return set()
    subjects = {_subject(name) for folder in of_samples or plain for name in folders[folder]}
    found = set()
    for folder, files in folders.items():
        mirrors = 2 * sum(_subject(name) in subjects for name in files) > len(files)
        if folder not in suspect:
            is_companion = bool(of_samples) and folder not in of_samples and mirrors
        else:
            is_companion = (
                bool(of_samples)
                or any(set(words(part)[:1]) & _NEVER_A_CLASS for part in folder.split("/"))
                or (mirrors and len(folders) <= 4 * len(suspect) and not files[0].lower().endswith(_LOSSY))
            )
        if is_companion:
            found.update(files)
    return found


def _names_samples(folder: str) -> bool:
    """True for `images`, `train_images`, `img_dir` and `leftImg8bit`, but not for the class `photo`."""
    said = [word for word in words(folder) if not word.isdigit()]
    return bool(said) and (set(said) <= _SAMPLE_FOLDERS or bool({"images", "imgs", "img"}.intersection(said)))


def _beside_their_samples(names: Sequence[str]) -> set[str]:
    """`7_mask.png` or `7.png` beside `7.jpg`, `label.npy` beside `input.npy`."""
    suspect = {name for name in names if _COMPANION_WORDS.intersection(_stem_words(name))}
    samples = {
        (posixpath.dirname(name), _subject(name))
        for name in (names if suspect else ())
        if name not in suspect
    }
    photos = {posixpath.splitext(name)[0] for name in names if name.lower().endswith(_LOSSY)}
    return {
        name
        for name in suspect
        if _COMPANION_WORDS.issuperset(_stem_words(name))
        or (posixpath.dirname(name), _subject(name)) in samples
    } | {name for name in names if name.lower().endswith(".png") and name[:-4] in photos}


def _subject(name: str) -> tuple[str, ...]:
    """What `img_7.jpg` and `7_mask.png` have in common."""
    return tuple(
        word for word in _stem_words(name) if word not in SAMPLE_WORDS and word not in _COMPANION_WORDS
    )


@lru_cache(maxsize=4)
def _stem_words(name: str) -> list[str]:
    return words(posixpath.splitext(posixpath.basename(name))[0]) or [""]
