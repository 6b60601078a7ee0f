"""Train the bundled demo model and write it, with its data, to qforge/models/demo/.

    pip install mlxtend && python scripts/train_demo.py

Seeded and on one thread, so the same torch build writes the same files.
"""

import argparse
import gzip
import io
import tarfile
from pathlib import Path

import numpy as np
import onnx
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from qforge.core.files import replacing
from qforge.models import DEMO, DEMO_CALIBRATION, DEMO_HELD_OUT
from qforge.models.named import INPUT_NAME, OUTPUT_NAME

SEED = 0
HELD_OUT_COUNT = 1000
CALIBRATION_COUNT = 256
BATCH_SIZE = 64


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def conv(inputs: int, outputs: int, kernel: int, *, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [layer, nn.BatchNorm2d(outputs)]


def digit_net() -> nn.Module:
    """Nine weighted layers: one ResNet block, one MobileNetV2 block, and what joins them."""
    return nn.Sequential(
        *conv(1, 16, 5, stride=2), nn.ReLU(),
        Residual(*conv(16, 16, 3), nn.ReLU(), *conv(16, 16, 3)), nn.ReLU(),
        *conv(16, 24, 3, stride=2),
        Residual(*conv(24, 72, 1), nn.ReLU6(), *conv(72, 72, 3, groups=72), nn.ReLU6(), *conv(72, 24, 1)),
        *conv(24, 48, 3, stride=2), nn.ReLU(),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, 10),
    )  # fmt: skip


def normalised(images: Tensor) -> Tensor:
    return (images - DEMO.mean[0]) / DEMO.std[0]


def jittered(images: Tensor) -> Tensor:
    """A little random rotation, shear, zoom and shift."""
    theta = torch.eye(2, 3) + 0.15 * (2 * torch.rand(len(images), 2, 3) - 1)
    grid = functional.affine_grid(theta, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, align_corners=False)


def train(images: Tensor, labels: Tensor, epochs: int) -> nn.Module:
    model = digit_net()
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.02)
    steps = epochs * -(-len(images) // BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, max_lr=0.01, total_steps=steps)
    for epoch in range(epochs):
        losses = []
        for batch in torch.randperm(len(images)).split(BATCH_SIZE):
            loss = functional.cross_entropy(model(normalised(jittered(images[batch]))), labels[batch])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
            losses.append(loss.item())
        print(f"epoch {epoch + 1}: loss {np.mean(losses):.4f}", flush=True)
    return model.eval()


def write_model(model: nn.Module, path: Path) -> None:
    example = (torch.zeros(1, 1, 28, 28),)
    names = {"input_names": [INPUT_NAME], "output_names": [OUTPUT_NAME]}
    proto = torch.onnx.export(model, example, dynamo=True, verbose=False, **names).model_proto
    graph = proto.graph
    for item in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        item.ClearField("metadata_props")  # stack traces, with this machine's paths
    with replacing(path) as partial:
        partial.write_bytes(proto.SerializeToString())
    onnx.checker.check_model(path, full_check=True)


def write_archive(path: Path, digits: np.ndarray, labels: np.ndarray | None = None) -> None:
    files = {}
    for index, digit in enumerate(digits):
        png = io.BytesIO()
        Image.fromarray(digit).save(png, "PNG", compress_level=0)  # gzip does better on all at once
        files[f"{index:04}.png"] = png.getvalue()
    if labels is not None:
        rows = [f"{name} {label}\n" for name, label in zip(files, labels, strict=True)]
        files["labels.txt"] = "".join(rows).encode()
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    with replacing(path) as partial:
        partial.write_bytes(gzip.compress(archive.getvalue(), mtime=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--output_dir", type=Path, default=DEMO.path.parent)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(SEED)

    from mlxtend.data import mnist_data  # no extra installs it: nothing else needs it

    pixels, labels = mnist_data()
    order = np.random.default_rng(SEED).permutation(len(labels))
    digits, labels = pixels[order].reshape(-1, 28, 28).astype(np.uint8), labels[order]
    images, targets = torch.from_numpy(digits).float().unsqueeze(1), torch.from_numpy(labels).long()
    held_out, training = slice(HELD_OUT_COUNT), slice(HELD_OUT_COUNT, None)

    model = train(images[training], targets[training], args.epochs)
    with torch.no_grad():
        correct = model(normalised(images[held_out])).argmax(1) == targets[held_out]
    print(f"top-1 on {HELD_OUT_COUNT} held-out digits: {correct.float().mean():.1%}")

    write_model(model, args.output_dir / DEMO.path.name)
    write_archive(args.output_dir / DEMO_CALIBRATION.name, digits[training][:CALIBRATION_COUNT])
    write_archive(args.output_dir / DEMO_HELD_OUT.name, digits[held_out], labels[held_out])


if __name__ == "__main__":
    main()
