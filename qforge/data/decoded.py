"""Each image is decoded once: its pixels stay in memory for this build, and in the cache for the next."""

import numpy as np

from qforge import reuse
from qforge.core.graph import Sample
from qforge.data.arrays import Shape
from qforge.data.fitting import Geometry
from qforge.data.images import ImageDecoder, peak_of_16_bits

_HELD_BYTES = 64 << 20


class DecodedOnce:
    """A `Decoder` for the members of one archive."""

    def __init__(self, decoder: ImageDecoder) -> None:
        self.identity = self.images = decoder
        self._held: dict[str, np.ndarray] = {}
        self._room = _HELD_BYTES
        self.peaks: dict[str, int] = {}
        """The largest value of each checked image that has 16 bits a channel."""

    def decode(self, name: str, data: bytes) -> Sample:
        return self.images.normalise(self._pixels(name, data))

    def check(self, name: str, data: bytes) -> dict[str, Shape]:
        if (peak := peak_of_16_bits(data)) is not None:
            self.peaks[name] = peak
        if self._room <= 0:
            return self.images.check(name, data)
        self._pixels(name, data)
        return {self.images.spec.name: self.images.spec.shape[-3:]}

    def geometry(self, name: str, data: bytes) -> Geometry:
        return self.images.geometry(data)

    def _pixels(self, name: str, data: bytes) -> np.ndarray:
        if name in self._held:
            return self._held[name]
        decoder = self.images
        entry = reuse.cache().remember(
            ["pixels", decoder, data], lambda: reuse.Entry(arrays={"pixels": decoder.pixels(data)})
        )
        pixels = entry.arrays["pixels"]
        if self._room > 0:
            self._held[name] = pixels
            self._room -= pixels.nbytes
        return pixels
