"""Finds the layers whose rounding harms the outputs, and the outlier channels that often cause it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from qforge.analysis.diagnoses.diagnosis import LAYER_CONFIGS, Diagnosis
from qforge.analysis.layers import Layer, LayerError
from qforge.config.schema import QuantConfig
from qforge.core import events
from qforge.core.graph import Sample, name_of
from qforge.core.op_traits import SHARES_GRID
from qforge.core.plan import Edge, QuantPlan
from qforge.core.scheme import Scheme
from qforge.engine.network import Network
from qforge.quant.equalize.regions import find_regions
from qforge.quant.fake_quantized import FakeQuantized
from qforge.quant.method import chosen_methods
from qforge.quant.similarity import HEALTHY_DB, Similarity

_SUSPECTS = 16  # each costs two runs of the model
_LEAST_SHARE = 0.05  # of the worst cause's noise
_OUTLIER_RATIO = 16


@dataclass(frozen=True)
class Cause:
    node: ir.Node
    part: str
    """`activations` or `weights`."""
    sqnr_db: float
    """The worst output's SQNR when nothing else is rounded."""


@torch.no_grad()
def find_causes(
    network: Network, plan: QuantPlan, errors: Sequence[LayerError], samples: Sequence[Sample]
) -> list[Cause]:
    """Tests each suspect alone, since a large error may die out later, or be just a saturated mask."""
    batches = list(network.batches(samples))
    exact = [network.forward(batch) for batch in batches]

    def worst_db(partial_plan: QuantPlan) -> float:
        similarities = {name: Similarity() for name in network.outputs}
        for batch, expected in zip(batches, exact, strict=True):
            for name, tensor in network.forward(batch, FakeQuantized(network, partial_plan)).items():
                similarities[name].add(expected[name].cpu().numpy(), tensor.cpu().numpy())
        return min(similarity.sqnr_db for similarity in similarities.values())

    whole = worst_db(plan)
    if whole >= HEALTHY_DB:
        return []
    ranked = sorted(errors, key=lambda error: error.similarity.sqnr_db)
    suspects = list(dict.fromkeys(e.layer for e in ranked if e.layer.node.op_type not in SHARES_GRID))[
        :_SUSPECTS
    ]
    causes = []
    with events.progress("Tracing the loss", len(suspects)) as advance:
        for layer in suspects:
            causes += [
                Cause(layer.node, part, worst_db(alone)) for part, alone in _alone(layer, plan, network)
            ]
            advance(1)
    causes.sort(key=lambda cause: cause.sqnr_db)
    limit = max(causes[0].sqnr_db if causes else 0, whole) - 10 * math.log10(_LEAST_SHARE)
    return [cause for cause in causes if cause.sqnr_db < max(limit, HEALTHY_DB + 3)]


def find_weak_layers(
    causes: Sequence[Cause], plan: QuantPlan, scheme: Scheme, quant: QuantConfig
) -> Iterator[Diagnosis]:
    if not causes:
        return
    widest, widest_weight = max(scheme.activation_bits), max(scheme.weight_bits)
    activations = [name_of(cause.node) for cause in causes if cause.part == "activations"]
    weights = [name_of(cause.node) for cause in causes if cause.part == "weights"]
    narrow = [name for name in weights if plan.weights[name].dtype.bits < widest_weight]
    signed = [name for name in activations if (grid := plan.edge_grid(Edge(name, 0))) and grid.dtype.signed]
    entries = [
        {"layer_names": [name for name in activations if name not in signed], "data_type": f"U{widest}"},
        {"layer_names": signed, "data_type": f"S{widest}"},
        {"layer_names": narrow, "weight_data_type": f"S{widest_weight}"},
    ]
    settings: dict[str, Any] = {}
    if entries := [entry for entry in entries if entry["layer_names"]]:
        settings[LAYER_CONFIGS] = entries
    solves = any(method.name == "Solver" for method in chosen_methods(quant))
    if narrow != weights and not solves:  # no wider type is left, so they must be rounded better
        settings["quant.enable_solver"] = True
    listed = "; ".join(f"the {cause.part} of {cause.node.name!r}, {cause.sqnr_db:.1f} dB" for cause in causes)
    yield Diagnosis(
        "weak_layers",
        f"These lose the most accuracy (each with the output's SQNR when nothing else is rounded): {listed}. "
        "If the settings below are not enough, quant=auto searches all the layers.",
        settings,
    )


@torch.no_grad()
def find_outlier_channels(
    network: Network, causes: Sequence[Cause], samples: Sequence[Sample], settings: QuantConfig
) -> Iterator[Diagnosis]:
    """Reports them only where the layers on both sides can absorb a rescaling of the channels."""
    weak = {cause.node for cause in causes if cause.part == "activations"}
    axes = {
        name_of(value): region.tensors[value]
        for region in (find_regions(network.model.graph) if weak else ())
        for reader in region.readers
        if reader in weak and (value := reader.inputs[0]) is not None
    }
    runs = [network.forward(batch, keep=axes) for batch in network.batches(samples if axes else ())]
    ratios = {}
    for name, axis in axes.items():
        rows = torch.cat([run[name] for run in runs]).movedim(axis + 1, -1).flatten(0, -2)
        peaks = rows.abs().amax(0).cpu().numpy()
        if peaks.any() and (ratio := float(peaks.max() / np.median(peaks[peaks > 0]))) >= _OUTLIER_RATIO:
            ratios[f"channel {peaks.argmax()} of {name!r}"] = ratio
    if ratios:
        applied = settings.equalization.max_gain if settings.enable_balancing else 1
        gain = 2.0 ** math.ceil(math.log2(max(ratios.values()) * applied))
        listed = "; ".join(f"{where} is {ratio:.0f} times the median one" for where, ratio in ratios.items())
        yield Diagnosis(
            "outlier_channels",
            f"Outlier channels leave the others few steps: {listed}. Balancing them is free at run time.",
            {"quant.enable_balancing": True, "quant.equalization.max_gain": gain},
        )


def _alone(layer: Layer, plan: QuantPlan, network: Network) -> Iterator[tuple[str, QuantPlan]]:
    """Plans that round only the layer's activations, which its `data_type` widens, or only its weights."""
    name = name_of(layer.node)
    edges = {edge: group for edge, group in plan.edges.items() if edge.node == name}
    ends = {
        n: plan.tensors[n] for n in map(name_of, layer.outputs) if n in network.outputs and n in plan.tensors
    }
    if edges or ends:
        yield "activations", QuantPlan(plan.groups, ends, edges)
    if name in plan.weights:
        yield "weights", QuantPlan(weights={name: plan.weights[name]})
