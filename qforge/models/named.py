"""The cache of models exported from timm and torchvision. A hit imports neither."""

import hashlib
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from qforge.config.schema import ModelConfig
from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.files import cache_folder, file_stems

INPUT_NAME = "input"
OUTPUT_NAME = "logits"
_MODEL_FILE = "model.onnx"
_NORMALISATION_FILE = "normalisation.json"


@dataclass(frozen=True)
class ImageModel:
    path: Path
    mean: list[float]
    """For each channel, on the 0..255 scale; so is `std`."""
    std: list[float]


def models_folder() -> Path:
    return cache_folder() / "models"


def exported(model: ModelConfig, shape: tuple[int, ...] | None, seed: int) -> ImageModel:
    """The model as ONNX for an input of `shape`, or else of the size that it was trained at."""
    identity = json.dumps([model.name, shape, "pretrained" if model.pretrained else seed])
    digest = hashlib.sha256(identity.encode()).hexdigest()[:8]
    folder = models_folder() / f"{model.source}-{file_stems([model.name])[model.name]}-{digest}"
    if not all((folder / name).is_file() for name in (_MODEL_FILE, _NORMALISATION_FILE)):
        events.note(f"Exporting {model.name} from {model.source} to {folder}")
        try:
            _export(model, shape, seed, folder)
        except OSError as error:
            raise UserError(
                f"Cannot write to the cache ({error}). Set QFORGE_CACHE to another folder."
            ) from error
    return ImageModel(folder / _MODEL_FILE, **json.loads((folder / _NORMALISATION_FILE).read_text()))


def _export(model: ModelConfig, shape: tuple[int, ...] | None, seed: int, folder: Path) -> None:
    from qforge.models.libraries import load, write_onnx

    folder.parent.mkdir(parents=True, exist_ok=True)
    network = load(model, seed, downloads=folder.parent / "downloads")
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as name:
        staging = Path(name)
        write_onnx(network, shape or network.shape, staging / _MODEL_FILE, INPUT_NAME, OUTPUT_NAME)
        (staging / _NORMALISATION_FILE).write_text(json.dumps({"mean": network.mean, "std": network.std}))
        folder.mkdir(exist_ok=True)
        # The model moves last: once it is there, so is all that it needs.
        for file in sorted(staging.iterdir(), key=lambda file: file.name == _MODEL_FILE):
            file.replace(folder / file.name)
