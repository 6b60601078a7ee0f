"""Makes each model's inputs: sentences, rendered text and synthetic speech. All of it is seeded.

The splits share no sentence, and draw their fonts, voices and noise independently.
"""

import io
import re
import shutil
import subprocess
import wave
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from scipy.signal import lfilter, resample_poly

from experiments.zoo.models import MINILM, hub_file
from qforge import UserError

Arrays = dict[str, np.ndarray]
SPLITS = ("calibration", "tuning", "test")
TOKENS, LINE_HEIGHT, LINE_WIDTH, PAGE = 64, 48, 320, 384
RATE, FRAME, CONTEXT, FRAMES = 16000, 512, 64, 160

_INSTALL = "apt-get install espeak-ng fortunes fonts-dejavu-core fonts-liberation"
_FORTUNES = Path("/usr/share/games/fortunes")
_TOPICS = ("literature", "science", "wisdom", "education", "food", "law", "medicine", "sports", "work")
_FONTS = Path("/usr/share/fonts/truetype")
_FACES = (
    *(f"DejaVu{family}{weight}" for family in ("Sans", "Serif", "SansMono") for weight in ("", "-Bold")),
    *(
        f"Liberation{family}-{style}"
        for family in ("Sans", "Serif")
        for style in ("Regular", "Bold", "Italic")
    ),
)
_VOICES = ("en-us", "en-gb", "en-gb-scotland", "en-029", "en-us+f2", "en-gb+f3", "en-us+f4", "en-gb+m3")


def _begin(kind: str, split: str) -> tuple[np.random.Generator, Iterator[str]]:
    """A random generator, and the split's sentences in random order, without end."""
    if not _FORTUNES.is_dir():
        raise UserError(f"There are no sentences in {_FORTUNES}: {_INSTALL}")
    text = "\n%\n".join((_FORTUNES / topic).read_text("utf-8", "replace") for topic in _TOPICS)
    sayings = (" ".join(re.split(r"\n\s+--", saying)[0].split()) for saying in text.split("\n%\n"))
    sentences = {sentence for saying in sayings for sentence in re.split(r"(?<=[.!?]) (?=[A-Z])", saying)}
    plain = sorted(s for s in sentences if re.fullmatch(r"[A-Z][A-Za-z0-9 ,;:'-]{20,240}[.!?]", s))
    own = plain[SPLITS.index(split) :: len(SPLITS)]
    random = np.random.default_rng(zlib.crc32(f"{kind}/{split}".encode()))

    def shuffled() -> Iterator[str]:
        while True:
            yield from random.permutation(own).tolist()

    return random, shuffled()


def sentences(split: str) -> Iterator[Arrays]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(hub_file(MINILM, "tokenizer.json")))
    tokenizer.enable_truncation(TOKENS)
    tokenizer.enable_padding(length=TOKENS)
    for sentence in _begin("sentences", split)[1]:
        tokens = tokenizer.encode(sentence)
        rows = {
            "input_ids": tokens.ids,
            "attention_mask": tokens.attention_mask,
            "token_type_ids": tokens.type_ids,
        }
        yield {name: np.array([row], np.int64) for name, row in rows.items()}


def text_lines(split: str) -> Iterator[Arrays]:
    """As PaddleOCR feeds them: the height is fixed, and the rest of the width is zeros."""
    random, text = _begin("lines", split)
    while True:
        font = _font(random, int(random.integers(30, 39)))
        words = next(text).split()
        if not (line := _fitting(words[random.integers(len(words)) // 2 :], font, LINE_WIDTH - 12)):
            continue
        width = int(font.getlength(line)) + 12
        paper, ink = _colours(random)
        image = Image.new("RGB", (width, LINE_HEIGHT), paper)
        ImageDraw.Draw(image).text((6, LINE_HEIGHT / 2 + random.uniform(-2, 2)), line, ink, font, anchor="lm")
        yield {"x": np.pad(_photographed(image, random), [(0, 0)] * 3 + [(0, LINE_WIDTH - width)])}


def pages(split: str) -> Iterator[Arrays]:
    """Paragraphs of several sizes, on a page that is a little askew."""
    random, text = _begin("pages", split)
    while True:
        paper, ink = _colours(random)
        image = Image.new("RGB", (PAGE, PAGE), paper)
        top = random.uniform(8, 40)
        while top < PAGE - 40:
            size, left = int(random.integers(13, 27)), random.uniform(8, 60)
            font, words = _font(random, size), next(text).split()
            while top < PAGE - 1.5 * size and (line := _fitting(words, font, PAGE - left - 12)):
                ImageDraw.Draw(image).text((left, top), line, ink, font)
                words, top = words[len(line.split()) :], top + 1.5 * size
            top += random.uniform(4, 36)
        image = image.rotate(random.uniform(-3, 3), Image.Resampling.BICUBIC, fillcolor=paper)
        yield {"x": _photographed(image, random)}


def speech(split: str) -> Iterator[Arrays]:
    """Five seconds of phrases and pauses in noise, as the frames of one sequence."""
    random, text = _begin("speech", split)
    length = FRAMES * FRAME
    while True:
        voice = np.zeros(0)
        while len(voice) < length:
            pause = np.zeros(int(random.uniform(0.2, 1.2) * RATE))
            phrase = " ".join(next(text).split()[: random.integers(2, 8)])
            voice = np.concatenate([voice, pause, _spoken(phrase, random)])
        voice = voice[:length] * random.uniform(0.1, 0.8) / np.abs(voice).max()
        noise = lfilter([1], [1, -random.uniform(0, 0.98)], random.normal(size=length))  # white to rumbling
        noise *= voice.std() / noise.std() * 10 ** (-random.uniform(10, 35) / 20)
        signal = np.pad((voice + noise).clip(-1, 1), (CONTEXT, 0)).astype(np.float32)
        yield {"input": np.lib.stride_tricks.sliding_window_view(signal, CONTEXT + FRAME)[::FRAME, None]}


@cache
def _font_file(face: str) -> Path:
    if (path := next(_FONTS.glob(f"*/{face}.ttf"), None)) is None:
        raise UserError(f"The font {face} is not in {_FONTS}: {_INSTALL}")
    return path


def _font(random: np.random.Generator, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(_font_file(str(random.choice(_FACES))), size)


def _fitting(words: list[str], font: ImageFont.FreeTypeFont, width: float) -> str:
    """As many of the first words as fit."""
    lines = (" ".join(words[:count]) for count in range(min(len(words), 16), 0, -1))
    return next((line for line in lines if font.getlength(line) <= width), "")


def _colours(random: np.random.Generator) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Paper and ink. One time in five, the ink is the light one."""
    light, dark = (tuple(random.integers(*span, 3).tolist()) for span in ((190, 256), (0, 80)))
    return (dark, light) if random.random() < 0.2 else (light, dark)


def _photographed(image: Image.Image, random: np.random.Generator) -> np.ndarray:
    """Blurred and noisy, in NCHW from -1 to 1."""
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(random.uniform(0, 0.8))))
    pixels = (pixels + random.normal(0, random.uniform(0, 6), pixels.shape)).round().clip(0, 255)
    return (pixels / 127.5 - 1).transpose(2, 0, 1)[None].astype(np.float32)


def _spoken(phrase: str, random: np.random.Generator) -> np.ndarray:
    if not shutil.which("espeak-ng"):
        raise UserError(f"espeak-ng is missing: {_INSTALL}")
    manner = ["-v", random.choice(_VOICES), "-s", random.integers(130, 200), "-p", random.integers(30, 70)]
    command = ["espeak-ng", "--stdout", "--stdin", *map(str, manner)]
    said = subprocess.run(command, input=phrase.encode(), capture_output=True, check=True).stdout
    with wave.open(io.BytesIO(said)) as sound:
        samples = np.frombuffer(sound.readframes(len(said)), np.int16)
        return resample_poly(samples / 2**15, RATE, sound.getframerate())
