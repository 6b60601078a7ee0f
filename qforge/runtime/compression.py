"""The compression of constants, in the file and on their way from DDR."""

import math
import zlib

import numpy as np


def compress(data: np.ndarray) -> bytes:
    """Huffman codes alone. Weights seldom repeat, and this is what a DMA engine can undo as it goes."""
    coder = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
    return coder.compress(data.tobytes()) + coder.flush()


def decompress(packed: bytes, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Never makes more bytes than the shape calls for. Raises ValueError or `zlib.error` on bad data."""
    size = math.prod(shape) * dtype.itemsize
    return np.frombuffer(zlib.decompressobj().decompress(packed, size + 1), dtype).reshape(shape)
