"""Ops that read or write at indices which may only be known at run time."""

import math

import numpy as np

from qforge.lowering.fixed_point import Result, on_common_grid, real
from qforge.lowering.primitives import Shape, Value, cast, constant, cut, emit, strides_of, take, view
from qforge.lowering.rules import Method, Site, rule

_FOLDS = {"none": None, "add": "add", "mul": "multiply", "max": "max", "min": "min"}


@rule("Gather", Method.MOVEMENT)
def gather(site: Site) -> Result:
    return take(site[0], site[1], site.attribute("axis", 0))


@rule("GatherElements", Method.MOVEMENT)
def gather_elements(site: Site) -> Result:
    return take_along(site[0], site[1], site.attribute("axis", 0))


def take_along(x: Value, indices: Value, axis: int) -> Value:
    return take(view(x, [x.size]), _element_places(x.shape, indices, axis))


@rule("GatherND", Method.MOVEMENT)
def gather_nd(site: Site) -> Result:
    x, indices, batch_rank = site[0], site[1], site.attribute("batch_dims", 0)
    depth = batch_rank + indices.shape[-1]
    slices = view(x, (math.prod(x.shape[:depth]), math.prod(x.shape[depth:])))
    batches = np.arange(math.prod(x.shape[:batch_rank])) * math.prod(x.shape[batch_rank:depth])
    batches = batches.reshape(x.shape[:batch_rank] + (1,) * (indices.rank - batch_rank))
    return take(slices, _tuple_places(x.shape[batch_rank:depth], indices) + batches)


@rule("ScatterElements", Method.MOVEMENT, "in float if it adds or multiplies")
def scatter_elements(site: Site) -> Result:
    return _scatter(site, _element_places(site.shape, site[1], site.attribute("axis", 0)))


@rule("ScatterND", Method.MOVEMENT, "in float if it adds or multiplies")
def scatter_nd(site: Site) -> Result:
    depth = site[1].shape[-1]
    width = math.prod(site.shape[depth:])
    return _scatter(site, _tuple_places(site.shape[:depth], site[1]) * width + np.arange(width))


def _scatter(site: Site, places: Value) -> Value:
    function = _FOLDS[site.attribute("reduction", "none")]
    operands = [site[0], site[2]]
    x, updates = (
        map(real, operands) if function in ("add", "multiply") else on_common_grid(operands, site.grid)
    )
    inputs = [x, view(places, [places.size]), view(updates, [updates.size])]
    return emit("scatter", inputs, x.shape, x.dtype, x.grid, function=function)


def _offsets(indices: Value, size: int, stride: int) -> Value:
    """index · stride. Looking it up also resolves negative indices and refuses those out of range."""
    return take(constant(np.arange(size, dtype=np.int64) * stride), cast(indices, np.int64))


def _element_places(shape: Shape, indices: Value, axis: int) -> Value:
    """Flat positions in `shape`: `indices` along `axis`, and their own position along the others."""
    axis %= len(shape)
    strides = strides_of(shape)
    own = np.indices(indices.shape, sparse=True)
    others = sum((own[other] * strides[other] for other in range(len(shape)) if other != axis), np.array(0))
    return _offsets(indices, shape[axis], strides[axis]) + others


def _tuple_places(shape: Shape, indices: Value) -> Value:
    """Flat positions in `shape` of the coordinates on the last axis of `indices`, which stays with size 1."""
    places = [
        _offsets(cut(indices, {-1: range(axis, axis + 1)}), size, stride)
        for axis, (size, stride) in enumerate(zip(shape, strides_of(shape), strict=True))
    ]
    return sum(places[1:], places[0])
