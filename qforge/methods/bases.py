"""The matrices with which the graph passes mix channels."""

import numpy as np

_DAMPING = 1e-3  # of the mean eigenvalue. It bounds how far T stretches a direction that one side ignores


def balancing(made: np.ndarray, read: np.ndarray, damping: float = _DAMPING) -> np.ndarray:
    """The symmetric T for which T·made·T equals T⁻¹·read·T⁻¹, once both are damped."""
    made, read = (gram + damping * gram.diagonal().mean() * np.eye(len(gram)) for gram in (made, read))
    root, inverse_root = _power(made, 0.5), _power(made, -0.5)
    return _power(inverse_root @ _power(root @ read @ root, 0.5) @ inverse_root, 0.5)


def random_rotation(size: int) -> np.ndarray:
    return np.linalg.qr(np.random.default_rng(size).normal(size=(size, size))).Q


def rotation_about_ones(size: int) -> np.ndarray:
    """A random rotation that leaves the vector of ones as it is, and so the mean of any vector."""
    about_first_axis = np.eye(size)
    about_first_axis[1:, 1:] = random_rotation(size - 1)
    normal = np.eye(size)[0] - size**-0.5  # of the mirror that swaps the first axis with the ones
    mirror = np.eye(size) - 2 * np.outer(normal, normal) / (normal @ normal)
    return mirror @ about_first_axis @ mirror


def _power(symmetric: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(symmetric)
    return (vectors * values**exponent) @ vectors.T
