"""Image classifiers from timm and torchvision, with the preprocessing that they were trained with."""

import importlib
import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import torch

from qforge.config.schema import ModelConfig
from qforge.core.errors import UserError, did_you_mean

_LARGEST_SINGLE_FILE = 1 << 30  # well inside protobuf's limit of 2 GB


@dataclass(frozen=True)
class Network:
    name: str
    module: torch.nn.Module
    shape: tuple[int, ...]
    mean: list[float]
    std: list[float]


def load(model: ModelConfig, seed: int, downloads: Path) -> Network:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return (_from_timm if model.source == "timm" else _from_torchvision)(model, downloads)


def write_onnx(
    network: Network, shape: tuple[int, ...], path: Path, input_name: str, output_name: str
) -> None:
    module, example = network.module.eval(), torch.zeros(shape)
    try:
        with torch.no_grad():
            module(example)
    except (RuntimeError, AssertionError, ValueError, IndexError) as error:
        raise UserError(
            f"input_shapes: {network.name} does not take the shape {list(shape)}: {error}"
        ) from error
    weight_bytes = sum(tensor.nbytes for tensor in module.state_dict().values())
    try:
        with quiet_exporter():
            torch.onnx.export(
                module,
                (example,),
                path,
                input_names=[input_name],
                output_names=[output_name],
                external_data=weight_bytes > _LARGEST_SINGLE_FILE,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise UserError(f"torch cannot export {network.name} to ONNX: {cause}") from error


def _from_timm(model: ModelConfig, downloads: Path) -> Network:
    timm = _import("timm")
    architecture, _, tag = model.name.partition(".")
    trained = timm.list_pretrained()
    if not timm.is_model(architecture) or (tag and model.name not in trained):
        raise _unknown(model, trained if tag else timm.list_models())
    with _downloading(model):
        module = timm.create_model(model.name, pretrained=model.pretrained, cache_dir=downloads)
    data = timm.data.resolve_model_data_config(module)
    return Network(
        model.name, module, (1, *data["input_size"]), _in_pixels(data["mean"]), _in_pixels(data["std"])
    )


def _from_torchvision(model: ModelConfig, downloads: Path) -> Network:
    models = _import("torchvision").models
    architecture, _, tag = model.name.partition(".")
    classifiers = models.list_models(module=models)
    if architecture not in classifiers:
        raise _unknown(model, classifiers)
    choices = models.get_model_weights(architecture).__members__
    weights = choices.get(tag.upper() or "DEFAULT")
    if weights is None:
        raise _unknown(model, [f"{architecture}.{name}" for name in choices])
    usual_folder = torch.hub.get_dir()
    torch.hub.set_dir(downloads)
    try:
        with _downloading(model):
            module = models.get_model(architecture, weights=weights if model.pretrained else None)
    finally:
        torch.hub.set_dir(usual_folder)
    data = weights.transforms()
    side = data.crop_size[0]
    return Network(model.name, module, (1, 3, side, side), _in_pixels(data.mean), _in_pixels(data.std))


def _import(library: str) -> ModuleType:
    try:
        return importlib.import_module(library)
    except ImportError as error:
        raise UserError(
            f"model.source={library} needs an extra: pip install 'qforge[models]' ({error})"
        ) from error


def _unknown(model: ModelConfig, known: Iterable[str]) -> UserError:
    return UserError(
        f"model.name: {model.source} has no classifier {model.name!r}.{did_you_mean(model.name, known)}"
    )


def _in_pixels(fractions: Iterable[float]) -> list[float]:
    return [round(255 * fraction, 6) for fraction in fractions]


@contextmanager
def _downloading(model: ModelConfig) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each HTTP client has its own family of errors
        if not model.pretrained:
            raise
        raise UserError(
            f"Cannot get the trained weights of {model.name} from {model.source}: {error}"
        ) from error


@contextmanager
def quiet_exporter() -> Iterator[None]:
    """torch's exporter warns of its own internals, which our user can do nothing about."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
