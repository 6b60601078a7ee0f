"""Runs the quantization methods in order, to turn a float network into a plan."""

import tempfile
from dataclasses import replace
from pathlib import Path

from qforge.config.schema import QuantConfig
from qforge.core.graph import Samples, name_of
from qforge.core.plan import QuantPlan
from qforge.core.scheme import Scheme
from qforge.engine.network import Network
from qforge.quant.annotate import Annotation
from qforge.quant.layerwise.method import LayerMethod
from qforge.quant.method import chosen_methods
from qforge.quant.placement import place_types
from qforge.quant.probing import ALL_OUTPUTS, OutputWeights
from qforge.quant.ranges import calibrate_ranges, unclipped_groups
from qforge.quant.reconstruct import Reconstruction
from qforge.quant.tables import weights_from_tables
from qforge.quant.ties import break_ties
from qforge.quant.weights import round_to_nearest, settle_bias, snap_grids


def quantize(
    network: Network,
    samples: Samples,
    settings: QuantConfig,
    scheme: Scheme,
    seed: int = 0,
    work_folder: Path | None = None,
    annotation: Annotation | None = None,
    weights: OutputWeights = ALL_OUTPUTS,
) -> QuantPlan:
    """The graph passes must have run already. Caches that do not fit in memory go to `work_folder`.

    `annotation` is the result of `place_types`, if the caller has it already. Its plan is filled in.
    """
    if weights.task and not weights.task.mirrors:
        settings = replace(settings, crops=replace(settings.crops, mirror=False))
    annotation = annotation or place_types(network.model.graph, settings, scheme)
    reconstruction = Reconstruction(network, annotation, settings, seed, weights)
    plan = annotation.plan
    if plan.groups or not scheme.computes_in_half:
        calibrate_ranges(network, annotation, samples, settings, weights)
    fixed = unclipped_groups(network.model.graph, annotation)
    for method in chosen_methods(settings, LayerMethod):
        method(settings).refine_grids(network, plan, samples, fixed, seed)
    snap_grids(plan)
    if not plan.datapath.snaps:
        break_ties(network.nodes, plan)
    for node, dtype in annotation.weight_types.items():
        plan.weights[name_of(node)] = round_to_nearest(node, dtype, plan, settings)
    for node, layer in weights_from_tables(network.model.graph, plan).items():
        plan.weights[name_of(node)] = settle_bias(node, layer, plan, settings)
        del annotation.weight_types[node]  # no method may change its codes
    reconstruction.run(samples, work_folder or Path(tempfile.gettempdir()))
    return plan
