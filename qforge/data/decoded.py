"""Each image is decoded once: its pixels stay in memory for this build, and in the cache for the next."""

import numpy as np

from qforge import reuse
from qforge.core.graph import Sample
from qforge.data.arrays import Shape
from qforge.data.images import ImageDecoder

_HELD_BYTES = 64 << 20


class DecodedOnce:
    """A `Decoder` for the members of one archive."""

    def __init__(self, decoder: ImageDecoder) -> None:
        self.identity = self._decoder = decoder
        self._held: dict[str, np.ndarray] = {}
        self._room = _HELD_BYTES

    def decode(self, name: str, data: bytes) -> Sample:
        return self._decoder.normalise(self._pixels(name, data))

    def check(self, name: str, data: bytes) -> dict[str, Shape]:
        if self._room <= 0:
            return self._decoder.check(name, data)
        self._pixels(name, data)
        return {self._decoder.spec.name: self._decoder.spec.shape[-3:]}

    def _pixels(self, name: str, data: bytes) -> np.ndarray:
        if name in self._held:
            return self._held[name]
        decoder = self._decoder
        entry = reuse.cache().remember(
            ["pixels", decoder, data], lambda: reuse.Entry(arrays={"pixels": decoder.pixels(data)})
        )
        pixels = entry.arrays["pixels"]
        if self._room > 0:
            self._held[name] = pixels
            self._room -= pixels.nbytes
        return pixels
