"""The networks for which Axera publishes board timings. Those are in timings.csv.

They have no trained weights, and each is within 2% of its published parameter count and 1% of its MACs. Axera
does not state the exact variants: the CNN classifiers are torchvision's, YOLOv6s is its first release, and
the detectors end after their last convolutions. To add a timing, add a row there and an entry to
`ARCHITECTURES`.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from scripts.architectures import classifiers, detectors
from scripts.architectures.builder import Builder


class Architecture(NamedTuple):
    layers: Callable[[Builder], list[ir.Value]]
    size: int
    mega_parameters: float
    giga_macs: float
    """Like the parameters, as its authors state them. They show that the graph is the right one."""

    def model(self, batch: int = 1) -> ir.Model:
        builder = Builder(self.size, batch)
        return builder.model(self.layers(builder))


ARCHITECTURES = {
    "MobileNetV2": Architecture(classifiers.mobilenet_v2, 224, 3.50, 0.301),
    "SqueezeNet 1.0": Architecture(classifiers.squeezenet, 227, 1.25, 0.83),
    "InceptionV1": Architecture(classifiers.inception_v1, 224, 6.62, 1.50),
    "ResNet18": Architecture(
        partial(classifiers.resnet, repeats=(2, 2, 2, 2), bottleneck=False), 224, 11.7, 1.81
    ),
    "ResNet50": Architecture(
        partial(classifiers.resnet, repeats=(3, 4, 6, 3), bottleneck=True), 224, 25.6, 4.09
    ),
    "VGG16": Architecture(classifiers.vgg16, 224, 138.4, 15.47),
    "Swin-T": Architecture(classifiers.swin_tiny, 224, 28.3, 4.49),
    "ViT-B": Architecture(classifiers.vit_base, 224, 86.6, 17.56),
    "YOLOv3": Architecture(detectors.yolo_v3, 608, 61.9, 140.69 / 2),
    "YOLOv5s": Architecture(detectors.yolo_v5s, 640, 7.2, 16.5 / 2),
    "YOLOv6s": Architecture(detectors.yolo_v6s, 640, 17.2, 44.2 / 2),
    "YOLOv7-tiny": Architecture(detectors.yolo_v7_tiny, 640, 6.2, 13.8 / 2),
    "YOLOv8n": Architecture(partial(detectors.yolo_v8, stem=16), 640, 3.2, 8.7 / 2),
    "YOLOv8s": Architecture(partial(detectors.yolo_v8, stem=32), 640, 11.2, 28.6 / 2),
    "YOLO11s": Architecture(detectors.yolo_11s, 640, 9.4, 21.5 / 2),
    "YOLOX-s": Architecture(detectors.yolox_s, 640, 9.0, 26.8 / 2),
}
