"""Archives, and the arrays, pickles, images and labels inside them."""

import bz2
import gzip
import io
import lzma
import pickletools
import struct
import tarfile
import zipfile
from functools import partial
from pathlib import Path
from random import Random

import numpy as np
import onnx_ir as ir
from PIL import Image

from qforge.config.schema import ConstProcessor
from qforge.core.graph import TensorSpec
from qforge.data.archive import open_archive
from qforge.data.arrays import ArrayDecoder
from qforge.data.fitting import Fit
from qforge.data.images import ImageDecoder
from qforge.data.labels import find_labels
from qforge.data.objects.reading import find_annotations
from qforge.frontend.processors import replace_constants
from scripts.fuzz.mutations import NUMBERS, WORDS, as_bytes, change_bytes, change_text
from scripts.fuzz.trial import Read, Subject

_ARRAY = np.arange(6, dtype=np.float32).reshape(2, 3)
_LABELS = "file,label\ncat/1.npy 0\n./dog/2.npy;1 # a note\n猫.npy\t2.0\n"
_SAMPLES = ["cat/1.npy", "dog/2.npy", "猫.npy"]
_BOX_LABELS = [
    {
        "labels/a.txt": "0 0.5 0.5 0.2 0.2\n1 0.1 0.1 0.9 0.1 0.5 0.9\n",
        "data.yaml": "names: {0: cat, 1: dog}\n",
    },
    {"labels/a.txt": "0 0.5 0.5 0.2 0.2 0.5 0.5 2\n", "data.yaml": "names: [cat]\nkpt_shape: [1, 3]\n"},
    {
        "a.json": '{"images": [{"id": 1, "file_name": "a.png", "width": 4, "height": 2}], '
        '"categories": [{"id": 3, "name": "cat"}], "annotations": [{"image_id": 1, "category_id": 3, '
        '"bbox": [0, 0, 1, 1], "iscrowd": 0, "area": 1, '
        '"segmentation": [[0, 0, 1, 1]], "keypoints": [1, 1, 2]}]}'
    },
    {
        "a.xml": "<annotation><size><width>4</width><height>2</height></size><object><name>cat</name><bndbox>"
        "<xmin>0</xmin><ymin>0</ymin><xmax>1</xmax><ymax>1</ymax></bndbox></object></annotation>"
    },
]
_PAX_KEYS = ["path", "linkpath", "size", "mtime", "hdrcharset", "GNU.sparse.size", "GNU.sparse.map"]
_COMPRESSIONS = [*[zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED] * 4, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]


def zipped(members: dict[str, bytes], compression: int = zipfile.ZIP_DEFLATED) -> bytes:
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as file:
        for name, content in members.items():
            file.writestr(zipfile.ZipInfo(name), content, compression)
    return stream.getvalue()


def _saved(value: object) -> bytes:
    np.save(stream := io.BytesIO(), value)  # type: ignore[arg-type]
    return stream.getvalue()


def _tar(random: Random, folder: Path) -> Read:
    """Headers are changed before their checksums are made."""
    blocks = []
    for name, content in {**dict.fromkeys(_SAMPLES, b"data"), "labels.txt": _LABELS.encode()}.items():
        entry = tarfile.TarInfo(name)
        entry.size = len(content)
        match random.randrange(12):
            case 0:
                entry.type, entry.linkname = random.choice(tarfile.SUPPORTED_TYPES), random.choice(_SAMPLES)
            case 1:
                values = [*NUMBERS, "", "x", "0,1", "0,99999999999", "..", "BINARY"]
                entry.pax_headers = {key: str(random.choice(values)) for key in random.sample(_PAX_KEYS, 2)}
            case 2:
                entry.name = random.choice(WORDS).replace("\ud800", "")
        header = bytearray(entry.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape"))
        if random.random() < 0.2:
            header[:512] = _changed_tar_header(header[:512], random)
        blocks += [header, content.ljust(512, b"\0")]
    compress = random.choice([bytes, bytes, partial(gzip.compress, mtime=0), bz2.compress, _quick_xz])
    content = compress(b"".join(blocks) + bytes(1024))
    return _reading_archive(
        folder / "a.tar", change_bytes(content, random) if random.random() < 0.3 else content
    )


def _quick_xz(content: bytes) -> bytes:
    return lzma.compress(content, preset=0)


def _changed_tar_header(header: bytearray, random: Random) -> bytearray:
    if random.random() < 0.5:
        size = random.choice([*NUMBERS[:-1], -512, -1024])
        header[124:136] = (b"\xff" if size < 0 else b"\x80") + (size % 256**11).to_bytes(11)
        header[156] = random.choice(b"00xgLKS5")
    else:
        header = bytearray(change_bytes(bytes(header), random)[:512].ljust(512, b"\0"))
    header[148:156] = b" " * 8
    header[148:155] = b"%06o\0" % sum(header)
    return header


def _zip(random: Random, folder: Path) -> Read:
    members = {**dict.fromkeys(_SAMPLES, b"data"), "labels.txt": _LABELS.encode()}
    content = zipped(members, random.choice(_COMPRESSIONS))
    return _reading_archive(folder / "a.zip", change_bytes(content, random))


def _labels(random: Random, folder: Path) -> Read:
    content = change_text(_LABELS, random).encode(
        random.choice(["utf-8", "utf-8", "utf-8-sig", "gbk"]), "replace"
    )
    return _reading_archive(folder / "a.zip", zipped({**dict.fromkeys(_SAMPLES, b""), "labels.txt": content}))


def _reading_archive(path: Path, content: bytes) -> Read:
    def read() -> None:
        archive = open_archive(str(path))
        members = [name for name in archive.names if name.endswith(".npy")]
        list(archive.read(members))
        if members:
            find_labels(archive, members)

    path.write_bytes(content)
    return read


def _boxes(random: Random, folder: Path) -> Read:
    files = random.choice(_BOX_LABELS)
    changed = random.choice(list(files))
    members = {
        name: as_bytes(change_text(text, random) if name == changed else text) for name, text in files.items()
    }
    (path := folder / "a.zip").write_bytes(zipped(members))
    return lambda: find_annotations(open_archive(str(path)), ["images/a.png"], ["dog", "cat"])


def _damaged_npy(random: Random) -> bytes:
    shape = random.choice([(2, 3), (2, 3), (0, 3), ()])
    descr = random.choice(["<f4", "<f4", ">i2", "|b1", "<f16", "|O", [("a", "<f4", (2,))]])
    header = as_bytes(change_text(repr({"descr": descr, "fortran_order": False, "shape": shape}), random))
    version, length = (1, "<H") if len(header) < 2**16 and random.random() < 0.7 else (2, "<I")
    content = np.lib.format.magic(version, 0) + struct.pack(length, len(header)) + header + _ARRAY.tobytes()
    return change_bytes(content, random) if random.random() < 0.2 else content


def _npy(random: Random, folder: Path) -> Read:
    return _decoding("a.npy", _damaged_npy(random), random)


def _npz(random: Random, folder: Path) -> Read:
    inside = random.random() < 0.3
    members = {"x.npy": _damaged_npy(random) if inside else _saved(_ARRAY), "y.npy": _saved(_ARRAY)}
    content = zipped(members, random.choice(_COMPRESSIONS))
    return _decoding("a.npz", content if inside else change_bytes(content, random), random)


def _pickle(random: Random, folder: Path) -> Read:
    """Whole opcodes are moved about and added, and then perhaps single bytes."""
    content = _saved({"x": _ARRAY, "y": np.float32(1), "z": 2})
    header, body = content[:128], content[128:]
    starts = [position for _, _, position in pickletools.genops(body)]
    pieces = [body[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]
    pieces = [piece for piece in pieces if piece[:1] != b"\x95"]  # a frame states its length
    opcode = random.choice(pickletools.opcodes).code.encode("latin-1")
    argument = (random.choice(NUMBERS) % 2**64).to_bytes(8, "little")[: random.choice([0, 1, 4, 8])]
    at = random.randrange(len(pieces))
    pieces[at : at + random.randrange(2)] = [random.choice([opcode + argument, random.choice(pieces), b""])]
    body = b"".join(pieces)
    return _decoding(
        "a.npy", header + (change_bytes(body, random) if random.random() < 0.3 else body), random
    )


def _decoding(name: str, content: bytes, random: Random) -> Read:
    spec = TensorSpec("x", (2, 3), np.dtype(random.choice(["float32", "int64", "bool"])))
    return partial(ArrayDecoder([spec]).decode, name, content)


def _constant(random: Random, folder: Path) -> Read:
    """The `data_path` of a const processor."""
    text = as_bytes(change_text("[[1, 2.0, 3], # a note\n [4; 5e0 6]]", random))
    contents = {"npy": _damaged_npy(random), "txt": text, "bin": change_bytes(_ARRAY.tobytes(), random)}
    suffix, content = random.choice(list(contents.items()))
    (path := folder / f"a.{suffix}").write_bytes(content)
    value = ir.val("x", random.choice([ir.DataType.FLOAT, ir.DataType.INT64]), [2, 3])
    graph = ir.Graph([value], [value], nodes=[])
    return partial(replace_constants, graph, [ConstProcessor("x", data_path=str(path))])


def _image(random: Random, folder: Path) -> Read:
    image = Image.frombytes("RGB", (6, 5), random.randbytes(90)).convert(random.choice(["RGB", "L"]))
    exif = Image.Exif()
    exif[274] = 6  # the orientation
    kind = random.choice(["JPEG", "PNG", "BMP", "WEBP", "TIFF", "PPM", "GIF"])
    image.save(stream := io.BytesIO(), kind, exif=exif)
    spec = TensorSpec("x", (1, random.choice([1, 3, 4]), 4, 4), np.dtype(np.float32))
    fit = random.choice(["stretch", "center_crop", "letterbox"])
    library = random.choice(["pillow", "opencv"])
    decoder = ImageDecoder(spec, False, True, np.float32([0]), np.float32([1]), Fit(fit, 0.875, library))
    return partial(
        random.choice([decoder.decode, decoder.check]), "a", change_bytes(stream.getvalue(), random)
    )


SUBJECTS: dict[str, Subject] = {
    "tar": _tar,
    "zip": _zip,
    "labels": _labels,
    "boxes": _boxes,
    "npy": _npy,
    "npz": _npz,
    "pickle": _pickle,
    "constant": _constant,
    "image": _image,
}
