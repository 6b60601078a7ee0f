"""For each model: how it is fed, and what "the same answer as the float model" means."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from experiments.zoo import inputs
from experiments.zoo.inputs import Arrays

Outputs = Sequence[np.ndarray]
"""The model's first output, for each sample."""


@dataclass(frozen=True)
class Measure:
    title: str
    required: float
    score: Callable[[Outputs, Outputs, Sequence[Arrays]], float]
    """Of the float model's outputs, the quantized model's, and the inputs."""


@dataclass(frozen=True)
class Task:
    calibration_size: int
    test_size: int
    settings: tuple[str, ...]
    """Overrides that describe the model's inputs. None of them touches how it is quantized."""
    make: Callable[[str], Iterator[Arrays]] | None = None
    """None for ImageNet."""
    measure: Measure | None = None
    """None for a model that only has to build and run."""
    state_pairs: dict[str, str] = field(default_factory=dict)
    targets: tuple[str, ...] = ("ax650",)


def same_class(exact: Outputs, rounded: Outputs, feeds: Sequence[Arrays]) -> float:
    return float(np.mean(np.argmax(exact, -1) == np.argmax(rounded, -1)))


def cosine(exact: Outputs, rounded: Outputs, feeds: Sequence[Arrays]) -> float:
    x, y = np.concatenate(exact), np.concatenate(rounded)
    return float(np.mean((x * y).sum(1) / np.linalg.norm(x, axis=1) / np.linalg.norm(y, axis=1)))


def pooled_cosine(exact: Outputs, rounded: Outputs, feeds: Sequence[Arrays]) -> float:
    masks = np.concatenate([feed["attention_mask"] for feed in feeds])[..., None]
    x, y = ([(np.concatenate(tokens) * masks).sum(1)] for tokens in (exact, rounded))
    return cosine(x, y, feeds)


def same_string(exact: Outputs, rounded: Outputs, feeds: Sequence[Arrays]) -> float:
    """Greedy CTC: repeats merge, and class 0 is the blank. Spaces count."""

    def decode(scores: np.ndarray) -> list[int]:
        return [symbol for symbol, _ in groupby(scores[0].argmax(-1).tolist()) if symbol]

    return float(np.mean([decode(x) == decode(y) for x, y in zip(exact, rounded, strict=True)]))


def text_iou(exact: Outputs, rounded: Outputs, feeds: Sequence[Arrays]) -> float:
    """The mean over the pages, at PaddleOCR's threshold."""
    x, y = (np.reshape(maps, (len(maps), -1)) > 0.3 for maps in (exact, rounded))
    return float(np.mean((x & y).sum(1) / (x | y).sum(1)))


def same_decision(exact: Outputs, rounded: Outputs, feeds: Sequence[Arrays]) -> float:
    return float(np.mean((np.array(exact) > 0.5) == (np.array(rounded) > 0.5)))


_IMAGENET = ("calibration.mean=[123.675,116.28,103.53]", "calibration.std=[58.395,57.12,57.375]")
_HALF = ("calibration.mean=[127.5,127.5,127.5]", "calibration.std=[127.5,127.5,127.5]")
_TOKEN_SHAPES = ";".join(
    f"{name}:1x{inputs.TOKENS}" for name in ("input_ids", "attention_mask", "token_type_ids")
)

TASKS = {
    "resnet18": Task(8, 2, _IMAGENET),
    "resnet18_dynamo": Task(8, 2, _IMAGENET),
    "resnet50": Task(8, 2, _IMAGENET),
    "efficientnet_lite0": Task(8, 2, _HALF),
    "vit_base": Task(16, 100, _HALF, measure=Measure("top-1 agreement", 0.96, same_class)),
    "dinov2_small": Task(32, 100, _IMAGENET, measure=Measure("cosine of embeddings", 0.99, cosine)),
    "minilm": Task(
        64,
        200,
        (f"input_shapes={_TOKEN_SHAPES}",),
        inputs.sentences,
        Measure("cosine of pooled embeddings", 0.99, pooled_cosine),
    ),
    "ppocr_rec": Task(
        64,
        200,
        (f"input_shapes=x:1x3x{inputs.LINE_HEIGHT}x{inputs.LINE_WIDTH}",),
        inputs.text_lines,
        Measure("same string", 0.95, same_string),
    ),
    "ppocr_det": Task(
        16,
        24,
        (f"input_shapes=x:1x3x{inputs.PAGE}x{inputs.PAGE}",),
        inputs.pages,
        Measure("IoU of the text map", 0.95, text_iou),
    ),
    "silero_vad": Task(
        32,
        50,
        (f"input_shapes=input:1x{inputs.CONTEXT + inputs.FRAME}",),
        inputs.speech,
        Measure("same decision", 0.98, same_decision),
        state_pairs={"hn": "h", "cn": "c"},
        targets=("ax650", "ax630c"),
    ),
}
