"""Small datasets, and configs that point at them."""

import io
import tarfile
import zipfile

import numpy as np
from PIL import Image

from qforge.config.schema import BuildConfig, CalibrationConfig, EvalConfig
from qforge.core.graph import TensorSpec
from qforge.data import open_calibration, open_evaluation


def spec(*shape, name="x", dtype="float32"):
    return TensorSpec(name, shape, np.dtype(dtype))


def npy(array, dtype=None):
    file = io.BytesIO()
    np.save(file, array if dtype is None else np.array(array, dtype))
    return file.getvalue()


def npz(**arrays):
    file = io.BytesIO()
    np.savez_compressed(file, **arrays)
    return file.getvalue()


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


def flat(colour, mode="RGB", kind="PNG"):
    return encoded(Image.new(mode, (8, 8), colour), kind)


def noise(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def pack(path, files):
    """Writes the files, in the order given, as the kind of archive that `path` ends in; else as a folder."""
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in files.items():
                archive.writestr(name, data)
    elif path.suffix:
        with tarfile.open(path, "w" if path.suffix == ".tar" else f"w:{path.suffix[1:]}") as archive:
            for name, data in files.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))
    else:
        path.mkdir()
        for name, data in files.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(data)
    return str(path)


def calibration(dataset, *inputs, processor=None, state_pairs=None, **settings):
    config = BuildConfig(calibration=CalibrationConfig(dataset, **settings))
    config.input_processors = [processor] if processor else []
    config.quant.state_pairs = state_pairs or {}
    return open_calibration(config, inputs)


def evaluation(dataset, *inputs, size=-1, **settings):
    config = BuildConfig(calibration=CalibrationConfig(**settings), eval=EvalConfig(dataset, size))
    return open_evaluation(config, inputs or [spec(1, 3, 2, 2)])


def firsts(samples, name="x"):
    """The first element of each sample, by which the tests tell them apart."""
    return [sample[name].flat[0] for sample in samples]
