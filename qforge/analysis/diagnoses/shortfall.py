"""Says what would work, for a model whose verdict is not good."""

from dataclasses import replace

from qforge.analysis.diagnoses.diagnosis import Diagnosis
from qforge.analysis.judge import Judge
from qforge.config.schema import QuantConfig
from qforge.core.plan import QuantPlan
from qforge.core.scheme import Scheme
from qforge.engine.network import Network
from qforge.quant.method import chosen_methods, learns
from qforge.quant.protection.structure import USUAL_BITS

_SAMPLES = 16


def explain_shortfall(
    judge: Judge, network: Network, plan: QuantPlan, settings: QuantConfig, scheme: Scheme
) -> Diagnosis:
    if not settings.protect:
        message = "Protection is off, so no layer was given more bits than you asked for."
        return Diagnosis("unprotected", message, {"quant.protect": True})
    judge.remember()
    with_float_weights = judge.verdict(
        network, replace(plan, weights={}), None if settings.state_pairs else _SAMPLES
    )
    if with_float_weights.headroom_db >= 0:
        return _of_weights(settings, scheme)
    return _of_activations(settings, scheme)


def _of_weights(settings: QuantConfig, scheme: Scheme) -> Diagnosis:
    found = "With float weights the model would be good, so the loss is in rounding them."
    if not any(method.name == "Solver" for method in chosen_methods(settings)):
        return Diagnosis(
            "weights",
            f"{found} The solver, which is the default method, rounds them better.",
            {"quant.enable_solver": True},
        )
    if settings.weight_bits < USUAL_BITS and not (settings.enable_auto or scheme.dictates_types):
        message = f"{found} quant=auto gives 8 bits to the layers that need them."
        return Diagnosis("weights", message, {"quant.enable_auto": True})
    remedies = [
        "more calibration samples",
        *["a learned method such as quant=brecq"] * (not learns(settings)),
    ]
    wider = "target=generic, which has 16-bit weights"
    return Diagnosis(
        "weights", f"{found} Try {', '.join(remedies)}{f', or {wider}' * (max(scheme.weight_bits) <= 8)}."
    )


def _of_activations(settings: QuantConfig, scheme: Scheme) -> Diagnosis:
    found = "The model is not good even with float weights, so the loss is in rounding the activations."
    if settings.activation_bits < USUAL_BITS:
        message = f"{found} Protection does not change a width that you set."
        return Diagnosis("activations", message, {"quant.activation_bits": USUAL_BITS})
    if settings.layer_configs:
        remedy = "Protection leaves alone what your quant.layer_configs set: try without them."
    elif scheme.dictates_types or max(scheme.activation_bits) <= USUAL_BITS:
        remedy = (
            f"{scheme.name} has no wider type left. It needs a target with 16-bit integers and float, "
            "such as ax650 or generic, or output_names to cut the model before the layers that lose the most."
        )
    else:
        remedy = (
            "quant.precision_analysis=true names the layers; give those FP32, or cut the model before them."
        )
    return Diagnosis("activations", f"{found} {remedy}")
