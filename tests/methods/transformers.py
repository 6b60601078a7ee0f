"""Small transformers of each family, with random weights, as PyTorch exports them."""

import io
import warnings
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import nn
from torch.nn import functional

from qforge.frontend import canonicalize

WIDTH, HEADS, TOKENS, WORDS = 32, 4, 16, 300
SIZE = WIDTH // HEADS
OUTLIER = 20
"""The gain of one channel of each norm, which the layers after it give little weight."""


def uneven(size, spread=1.0):
    return torch.randn(size).mul(spread).exp()


def linear(inputs, outputs, bias=True, spread=0.0):
    layer = nn.Linear(inputs, outputs, bias)
    layer.weight.data *= uneven(outputs, spread)[:, None]
    layer.weight.data[:, 3] /= OUTLIER
    return layer


class Norm(nn.Module):
    def __init__(self, centres=True):
        super().__init__()
        self.gain, self.shift = nn.Parameter(uneven(WIDTH, 0.3)), nn.Parameter(torch.randn(WIDTH))
        self.gain.data[3] = OUTLIER
        self.centres = centres

    def forward(self, x):
        if self.centres:
            return functional.layer_norm(x, [WIDTH], self.gain, self.shift)
        return self.gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


class Attention(nn.Module):
    def __init__(self, fused=False, causal=False, shared=1, rotary=False, bias=True):
        super().__init__()
        self.fused, self.causal, self.shared, self.rotary = fused, causal, shared, rotary
        widths = [3 * WIDTH] if fused else [WIDTH, WIDTH // shared, WIDTH // shared]
        self.layers = nn.ModuleList(linear(WIDTH, width, bias, 0.5) for width in widths)
        self.projection = linear(WIDTH, WIDTH, bias)

    def forward(self, x):
        batch, tokens = int(x.shape[0]), int(x.shape[1])
        if self.fused:
            q, k, v = (
                self.layers[0](x).reshape(batch, tokens, 3, HEADS, SIZE).permute(2, 0, 3, 1, 4).unbind(0)
            )
        else:
            q, k, v = (layer(x).view(batch, tokens, -1, SIZE).transpose(1, 2) for layer in self.layers)
        if self.rotary:
            angles = torch.arange(tokens)[:, None] * 0.3 ** torch.arange(SIZE // 2).repeat(2)
            q, k = (
                each * angles.cos()
                + torch.cat([-each[..., SIZE // 2 :], each[..., : SIZE // 2]], -1) * angles.sin()
                for each in (q, k)
            )
        if self.shared > 1:
            k, v = (each[:, :, None].expand(-1, -1, self.shared, -1, -1).flatten(1, 2) for each in (k, v))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        return self.projection(mixed.transpose(1, 2).reshape(batch, tokens, WIDTH))


class Mlp(nn.Module):
    """Three hidden channels are thirty times the rest, and matter no more."""

    def __init__(self, gated=False):
        super().__init__()
        self.up, self.down = linear(WIDTH, 4 * WIDTH, not gated), linear(4 * WIDTH, WIDTH, not gated)
        self.gate = linear(WIDTH, 4 * WIDTH, False) if gated else None
        self.up.weight.data[5:8] *= 30
        self.down.weight.data[:, 5:8] /= 30

    def forward(self, x):
        return self.down(
            functional.silu(self.gate(x)) * self.up(x) if self.gate else functional.gelu(self.up(x))
        )


class Block(nn.Module):
    def __init__(self, post_norm=False, layer_scale=False, llama=False, **attention):
        super().__init__()
        self.branches = nn.ModuleList([Attention(**attention), Mlp(llama)])
        self.norms = nn.ModuleList(Norm(not llama) for _ in range(2))
        self.scales = nn.Parameter(uneven((2, WIDTH), 0.3)) if layer_scale else None
        self.post_norm = post_norm

    def forward(self, x):
        for number, (branch, norm) in enumerate(zip(self.branches, self.norms, strict=True)):
            y = branch(x if self.post_norm else norm(x))
            x = x + (y if self.scales is None else y * self.scales[number])
            x = norm(x) if self.post_norm else x
        return x


def blocks(**kind):
    return nn.Sequential(Block(**kind), Block(**kind))


class Vit(nn.Module):
    """With `classes=0` it is DINOv2, which returns the class token after the last norm."""

    def __init__(self, classes=10, **kind):
        super().__init__()
        self.patches, self.blocks, self.norm = nn.Conv2d(3, WIDTH, 4, 4), blocks(**kind), Norm()
        self.token, self.positions = (nn.Parameter(torch.randn(1, n, WIDTH)) for n in (1, TOKENS + 1))
        self.head = linear(WIDTH, classes) if classes else nn.Identity()

    def forward(self, x):
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), self.patches(x).flatten(2).transpose(1, 2)], 1)
        return self.head(self.norm(self.blocks(x + self.positions))[:, 0])


class Language(nn.Module):
    def __init__(self, tied=False, **kind):
        super().__init__()
        self.words, self.positions = nn.Embedding(WORDS, WIDTH), nn.Parameter(torch.randn(TOKENS, WIDTH))
        self.blocks, self.norm, self.kind = blocks(**kind), Norm(not kind.get("llama")), kind
        self.head = linear(WIDTH, WORDS, bias=False)
        self.words.weight.data *= uneven((WORDS, 1), 0.5)
        if tied:
            self.head.weight = self.words.weight

    def forward(self, x):
        x = self.words(x) if self.kind.get("rotary") else self.words(x) + self.positions[: x.shape[1]]
        if self.kind.get("post_norm"):
            return self.blocks(self.norm(x))
        return self.head(self.norm(self.blocks(x)))


class Audio(nn.Module):
    """An activation writes the stream. Whisper returns the last norm; in SVTR a convolution reads it."""

    def __init__(self, head=False):
        super().__init__()
        self.stem, self.blocks, self.norm = nn.Conv1d(3, WIDTH, 3, padding=1), blocks(fused=head), Norm()
        self.head = nn.Conv1d(WIDTH, 8, 1) if head else None

    def forward(self, x):
        x = self.norm(self.blocks(functional.gelu(self.stem(x)).transpose(1, 2)))
        return self.head(x.transpose(1, 2)) if self.head else x


_IMAGE, _SOUND, _TEXT = (1, 3, 16, 16), (1, 3, TOKENS), (1, TOKENS)
_LLAMA = {"llama": True, "rotary": True, "causal": True, "shared": 2, "bias": False}
FAMILIES = {
    "vit": (lambda: Vit(fused=True), _IMAGE),
    "vit_in_batches": (Vit, (2, *_IMAGE[1:])),
    "dinov2": (lambda: Vit(classes=0, layer_scale=True), _IMAGE),
    "bert": (lambda: Language(post_norm=True), _TEXT),
    "gpt": (lambda: Language(fused=True, causal=True), _TEXT),
    "llama": (lambda: Language(**_LLAMA), _TEXT),
    "tied_llama": (lambda: Language(tied=True, **_LLAMA), _TEXT),
    "whisper": (Audio, _SOUND),
    "svtr": (lambda: Audio(head=True), _SOUND),
}


def samples_for(family, count=16, seed=1):
    shape, random = FAMILIES[family][1], np.random.default_rng(seed)
    return [
        {"x": random.integers(WORDS, size=shape) if shape == _TEXT else random.normal(size=shape).astype("f")}
        for _ in range(count)
    ]


@cache
def exported(family):
    torch.manual_seed(0)
    file, example = io.BytesIO(), torch.from_numpy(samples_for(family, 1)[0]["x"])
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": ["x"], "output_names": ["y"]}
        torch.onnx.export(
            FAMILIES[family][0]().eval(), (example,), file, dynamo=False, opset_version=17, **names
        )
    return ir.from_proto(onnx.load_from_string(file.getvalue()))


@cache
def transformer(family):
    return canonicalize(exported(family))
