"""Finding the label file of each photo, and the file that names the classes."""

import posixpath
from collections.abc import Iterator, Sequence
from pathlib import Path

from qforge.core.files import text_of
from qforge.data.archive import Archive, Files
from qforge.data.names import words

_PHOTO_FOLDERS = ("images", "jpegimages", "imgs", "img")
_LABEL_FOLDERS = ("labels", "annotations", "Annotations", "Labels")
_LEFT_OUT = {*_PHOTO_FOLDERS, *map(str.lower, _LABEL_FOLDERS)}
_CLASS_FILES = ("classes.txt", "classes.names", "obj.names", "coco.names", "_darknet.labels")


def label_texts(archive: Archive, members: Sequence[str], suffix: str) -> Iterator[tuple[str, str, str]]:
    """Each photo that has a label file, with where that is and its text."""
    files = {_key(name): name for name in archive.names if name.lower().endswith(suffix)}
    found = {member: files[key] for member in members if (key := _key(member)) in files}
    if not found:  # the folders have other names, such as photos/ and boxes/
        stems = {stem: name for (_, stem), name in files.items()}
        photo_stems = {_key(member)[1]: member for member in members}
        if len(stems) == len(files) and 2 * len(photo_stems.keys() & stems.keys()) > len(stems):
            found = {member: stems[stem] for stem, member in photo_stems.items() if stem in stems}
    if not found and isinstance(archive, Files):  # the dataset is images/val, or a list of photos
        on_disk = {member: file for member in members if (file := _beside(archive.files[member], suffix))}
        found = {member: str(number) for number, member in enumerate(on_disk)}
        archive = Files(Path(suffix), dict(zip(found.values(), on_disk.values(), strict=True)))
    for (member, name), content in zip(found.items(), archive.read(list(found.values())), strict=True):
        yield member, archive.describe(name), text_of(content, archive.path_of(name))


def listed_classes(archive: Archive) -> list[str]:
    """The class names, from the file with one name on each line that labelling tools save."""
    files = [name for name in archive.names if posixpath.basename(name).lower() in _CLASS_FILES]
    return [line.strip() for line in archive.text(files[0]).split("\n") if line.strip()] if files else []


def spelled(class_name: str) -> str:
    """The same for `Dining table`, `dining_table` and `diningtable`."""
    return "".join(words(class_name)) or class_name


def _key(name: str) -> tuple[tuple[str, ...], str]:
    *folders, stem = posixpath.splitext(name)[0].casefold().split("/")
    return tuple(folder for folder in folders if folder not in _LEFT_OUT), stem


def _beside(photo: Path, suffix: str) -> Path | None:
    parts = photo.absolute().with_suffix(suffix).parts
    places = [place for place, part in enumerate(parts[:-1]) if part.lower() in _PHOTO_FOLDERS][-1:]
    mirrored = [Path(*parts[:at], folder, *parts[at + 1 :]) for at in places for folder in _LABEL_FOLDERS]
    return next((file for file in (*mirrored, Path(*parts)) if file.is_file()), None)
