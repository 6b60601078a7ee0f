"""Models that a config asks for by name: the bundled demo, and those of timm and torchvision."""

import copy
from pathlib import Path

from qforge.config.inputs import input_config, input_processor, parse_input_shapes
from qforge.config.schema import DEFAULT, BuildConfig, ColorSpace, InputQuantConfig
from qforge.core import events
from qforge.core.errors import UserError
from qforge.models.named import INPUT_NAME, ImageModel, exported, models_folder
from qforge.models.stated import use_metadata

_DEMO_FOLDER = Path(__file__).parent / "demo"
DEMO = ImageModel(_DEMO_FOLDER / "model.onnx", mean=[33.0], std=[78.0])
DEMO_CALIBRATION = _DEMO_FOLDER / "calibration.tar.gz"
DEMO_HELD_OUT = _DEMO_FOLDER / "held_out.tar.gz"
_DEMO_CALIBRATION_SIZE = 128


def resolve_model(config: BuildConfig) -> BuildConfig:
    """A copy that names a model file, with what that model needs wherever the user set nothing."""
    config = copy.deepcopy(config)
    if config.input:
        _warn_if_source_is_unused(config)
        use_metadata(config)
    elif config.model.source in ("timm", "torchvision"):
        _use_library_model(config)
    elif config.model.name:
        raise UserError(f"model.name is {config.model.name!r}: also set model.source to timm or torchvision.")
    elif config.quant.input_configs and not config.model.source:  # a Pulsar2 file that names no model
        raise UserError("No model is given. Set `input` to an ONNX file.")
    else:
        _use_demo(config)
    return config


def _warn_if_source_is_unused(config: BuildConfig) -> None:
    path = Path(config.input)
    resolved_already = path == DEMO.path or path.is_relative_to(models_folder())
    if (config.model.source or config.model.name) and not resolved_already:
        events.warn(f"model.source and model.name have no effect, since input is {config.input}.")


def _use_demo(config: BuildConfig) -> None:
    if not config.model.pretrained:
        events.warn("model.pretrained has no effect on the demo model, which is always the trained one.")
    if config.calibration.dataset or config.eval.dataset:
        events.warn("Your data goes to the demo model, which reads digits. For your own, set input=FILE.")
    else:
        events.note(
            "The model is the demo, a small CNN that reads MNIST digits. For your own, set input=FILE."
        )
    config.model.source = "demo"
    if not config.quant.input_configs:
        config.quant.input_configs = [InputQuantConfig(INPUT_NAME, calibration_size=_DEMO_CALIBRATION_SIZE)]
    entry = _use(config, DEMO)
    entry.calibration_dataset = entry.calibration_dataset or str(DEMO_CALIBRATION)
    config.eval.dataset = config.eval.dataset or str(DEMO_HELD_OUT)


def _use_library_model(config: BuildConfig) -> None:
    if not config.model.name:
        raise UserError(f"model.source is {config.model.source}: also set model.name, such as resnet18.")
    entry = input_config(config, INPUT_NAME)
    if entry is None or not entry.calibration_dataset:  # say so before the download, not after
        raise UserError(f"{config.model.name} needs images to calibrate on: set calibration.dataset=PATH.")
    shape = parse_input_shapes(config.input_shapes).get(INPUT_NAME)
    model = exported(config.model, shape, config.seed)
    _use(config, model)
    if (
        len(model.mean) == 3
        and input_processor(config, INPUT_NAME).tensor_format is ColorSpace.AutoColorSpace
    ):
        config.calibration.color = ColorSpace.RGB


def _use(config: BuildConfig, model: ImageModel) -> InputQuantConfig:
    """Returns the entry of `quant.input_configs` that covers the model's input, for filling in."""
    config.input = str(model.path)
    entries = {entry.tensor_name: entry for entry in config.quant.input_configs}
    entry = entries.get(INPUT_NAME) or entries.get(DEFAULT)
    if entry is None:
        entry = InputQuantConfig(INPUT_NAME)
        config.quant.input_configs.append(entry)
    entry.calibration_mean = entry.calibration_mean or list(model.mean)
    entry.calibration_std = entry.calibration_std or list(model.std)
    return entry
