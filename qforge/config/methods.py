"""Our own keys under `quant`: bit widths, method switches and each method's constants."""

from dataclasses import dataclass
from typing import Any

from qforge.config.auto import AutoSettings
from qforge.config.fields import setting

SWITCHES = {
    "enable_equalization": "Equalization",
    "enable_rotation": "Rotation",
    "enable_smooth_quant": "SmoothQuant",
    "enable_splitting": "Splitting",
    "enable_balancing": "Balancing",
    "enable_easy_quant": "EasyQuant",
    "enable_solver": "Solver",
    "enable_bias_correction": "BiasCorrection",
    "enable_adaround": "AdaRound",
    "enable_brecq": "BRECQ",
    "enable_qdrop": "QDrop",
    "enable_lsq": "LSQ",
}
"""The method that each switch turns on, in the order in which they run."""


def with_default_method(settings: dict[str, Any]) -> dict[str, Any]:
    """Turns the solver on if a file or flags neither choose a method nor turn it off."""
    quant = settings.get("quant", {})
    if any(map(quant.get, [*SWITCHES, "extra_methods"])):
        return settings
    return settings | {"quant": {"enable_solver": True} | quant}


@dataclass
class ObserverSettings:
    percentile: float = setting(
        99.999, "Percentile: the share of values kept, in %.", minimum=50, maximum=100
    )
    error_power: float = setting(2.0, "MSE: the power of the error that is minimised.", minimum=1, maximum=8)
    candidates: int = setting(
        100, "MSE, KL and Fisher: how many values are tried for each end of a range.", minimum=2, maximum=1000
    )
    gradient_samples: int = setting(32, "Fisher: the most samples whose gradients are taken.", minimum=1)
    bins: int = setting(
        8192, "The histogram's bins on each side of zero.", choices=[2**n for n in range(8, 17)]
    )
    softmax_depth: float = setting(
        16.0, "A Softmax input that is this far below its row's largest may be clipped.", minimum=1
    )


@dataclass
class EqualizationSettings:
    sweeps: int = setting(10, "Cross-layer equalisation: the passes over all layers.", minimum=1)
    max_gain: float = setting(16.0, "The largest factor by which a channel is scaled up or down.", minimum=1)
    balance_strength: float | None = setting(
        None,
        "Channel balancing: 0 evens out the weights, 1 the activations. Unset, each tensor gets its own.",
        minimum=0,
        maximum=1,
    )


@dataclass
class CropSettings:
    fill_to: int = setting(
        0, "Add random crops of colour images until there are this many samples.", minimum=0
    )
    smallest: float = setting(
        0.45, "The least share of each side that a crop keeps.", minimum=0.05, maximum=1
    )
    largest: float = setting(
        0.85, "The greatest share of each side that a crop keeps.", minimum=0.05, maximum=1
    )
    mirror: bool = setting(True, "Flip every other crop from left to right, unless the model reads text.")


@dataclass
class SolverSettings:
    columns: int = setting(20000, "How many input patches are sampled for a layer's statistics.", minimum=1)
    min_columns_per_input: int = setting(
        8, "The fewest patches sampled for each of a layer's inputs.", minimum=1
    )
    max_columns_per_input: int = setting(
        256, "The most patches sampled for each of a layer's inputs.", minimum=1
    )
    max_inputs: int = setting(
        8192, "A layer with more inputs is solved in independent slices of this size.", minimum=1
    )
    damping: float = setting(
        0.01, "How strongly the solution is pulled towards the float weights.", minimum=1e-6
    )
    scarcity_damping: float = setting(
        1.0, "Extra damping for a layer that has few patches for each input.", minimum=0
    )
    shrinkage: float = setting(
        1.0, "How far the correction of earlier layers' errors is reduced for sampling noise.", minimum=0
    )
    restore_gain: float = setting(
        0.5,
        "Scales up channels that least squares has shrunk. 0.5 restores their variance.",
        minimum=0,
        maximum=2,
    )
    scale_candidates: int = setting(24, "How many weight scales are tried for each channel.", minimum=1)
    smallest_scale: float = setting(
        0.4, "The smallest scale tried, relative to the min/max scale.", minimum=0.01, maximum=1
    )
    largest_scale: float = setting(1.25, "The largest scale tried, relative to the min/max scale.", minimum=1)
    search_inputs: int = setting(
        1300, "In layers with up to this many inputs, each scale is judged after full rounding.", minimum=0
    )
    error_power: float = setting(
        2.0, "Larger layers judge a scale by this power of the rounding error.", minimum=1
    )
    descent_sweeps: int = setting(3, "The passes of coordinate descent after rounding.", minimum=0)
    quick_bits: int = setting(8, "Weights with at least this many bits get a quicker recipe.", minimum=0)
    quick_inputs: int = setting(1280, "Quick recipe: the upper limit of `max_inputs`.", minimum=1)
    quick_columns: int = setting(8000, "Quick recipe: the most patches sampled.", minimum=1)
    quick_search_inputs: int = setting(
        200, "Quick recipe: layers with more inputs skip the scale search and the descent.", minimum=0
    )
    pooled_weight: float = setting(
        2.5, "Extra weight for error that is the same all over a sample, as pooling keeps it.", minimum=0
    )
    correct_shortcut: bool = setting(True, "Let a residual branch also undo its shortcut's error.")


@dataclass
class EasyQuantSettings:
    candidates: int = setting(
        24, "How many scales are tried for each weight channel and each activation.", minimum=2
    )
    smallest_scale: float = setting(
        0.5, "The smallest scale tried, relative to the calibrated one.", minimum=0.01, maximum=1
    )
    largest_scale: float = setting(
        1.25, "The largest scale tried, relative to the calibrated one.", minimum=1
    )
    columns: int = setting(
        4096, "How many input patches are sampled to judge an activation's scale.", minimum=1
    )


@dataclass
class FinetuneSettings:
    rounding_rate: float = setting(600.0, "The learning rate of the rounding logits.", minimum=0)
    weight_rate: float = setting(50.0, "LSQ: the learning rate of the weights, measured in codes.", minimum=0)
    weight_scale_rate: float = setting(
        3.0, "The learning rate of the logarithms of the weight scales.", minimum=0
    )
    bias_rate: float = setting(
        5.0, "The learning rate of the biases, in units of the output's spread.", minimum=0
    )
    step_rate: float = setting(
        2.0, "The learning rate of the logarithms of the activation scales.", minimum=0
    )
    offset_rate: float = setting(
        1.0, "LSQ+: the learning rate of the zero points, in ranges. 0 gives plain LSQ.", minimum=0
    )
    regularization: float = setting(
        1.5, "The strength of the regulariser, which drives weights onto their codes.", minimum=0
    )
    regularization_growth: float = setting(
        10.0, "The factor by which the regulariser's strength grows during training.", minimum=1
    )
    leaning: float = setting(
        0.1,
        "How far each weight starts from the solver's code towards its real value.",
        minimum=0.01,
        maximum=1,
    )
    relative_regularization: bool = setting(
        True, "Scale the regulariser by each weight's curvature. If false, it is the papers' λ."
    )
    warmup: float = setting(
        0.0, "The share of the iterations that pass before the regulariser starts.", minimum=0, maximum=1
    )
    beta_start: float = setting(4.0, "The regulariser's exponent when it starts.", minimum=1)
    beta_end: float = setting(2.0, "The regulariser's exponent at the last iteration.", minimum=1)
    scarcity_slowdown: float = setting(
        20.0, "Slows the learning of a layer that has few patches for each input.", minimum=0
    )
    pooled_weight: float = setting(
        2.5, "Extra weight for error that is the same all over a sample.", minimum=0
    )
    step_positions: int = setting(
        0,
        "An iteration takes fewer samples if a block's output has more positions. 0 means no limit.",
        minimum=0,
    )
    drop_probability: float = setting(
        0.5, "QDrop: the chance that an activation stays float.", minimum=0, maximum=1
    )
    fisher: bool = setting(True, "Weight each channel's error by its effect on the model's outputs.")
    holdout: float = setting(
        0.0625,
        "The share of the samples held out to judge training. 0 keeps every result.",
        minimum=0,
        maximum=0.5,
    )
    fast_path: bool = setting(True, "On CUDA, fuse the quantizers and replay each iteration as a CUDA graph.")
    tf32: bool = setting(True, "On CUDA, train in TF32. Results are still judged in FP32.")


@dataclass
class MethodSettings:
    weight_bits: int = setting(
        8, "The bits of the weights, where `layer_configs` does not say.", minimum=2, maximum=16
    )
    activation_bits: int = setting(
        8, "The bits of the activations, where `layer_configs` does not say.", minimum=2, maximum=16
    )
    end_layer_bits: int = setting(
        0,
        "The fewest bits for the first and last layers with weights, and for the outputs.",
        minimum=0,
        maximum=16,
    )
    protect: bool = setting(
        True, "Give wider types or float to the parts of the model that would break without."
    )
    per_channel: bool = setting(
        True, "Give each output channel its own weight scale. If false, each layer has one."
    )
    symmetric_weights: bool = setting(True, "Weights have no zero point.")
    symmetric_activations: bool = setting(False, "Activations are signed and have no zero point.")
    memory_budget_gb: float = setting(4.0, "The host memory to stay under, in GB.", minimum=0)
    enable_equalization: bool = setting(False, "Even out the weights' ranges across layers.")
    enable_rotation: bool = setting(
        False,
        "Mix the channels where that cancels out: between layers, in attention and in residual streams.",
    )
    enable_balancing: bool = setting(False, "Even out the ranges of each activation's channels.")
    enable_splitting: bool = setting(
        False, "Split a layer whose channels differ greatly in size into parts that have their own scales."
    )
    enable_solver: bool = setting(False, "Choose codes, scales and biases by least squares.")
    enable_bias_correction: bool = setting(False, "Remove each layer's mean error through its bias.")
    enable_qdrop: bool = setting(
        False, "Learn as BRECQ does, with activations left in float at random (QDrop)."
    )
    enable_auto: bool = setting(
        False, "Choose the cheapest mix of types that meets the goal in `quant.auto`."
    )
    extra_methods: list[str] = setting([], "Your own methods to run, by their registered names.")
    init: str = setting(
        "solve",
        "Whether the learned methods start from the solver's codes or the nearest ones.",
        choices=("solve", "nearest"),
    )
    auto: AutoSettings = setting(AutoSettings(), "The goals and budgets of `quant=auto`.")
    observer: ObserverSettings = setting(ObserverSettings(), "The calibration methods.")
    equalization: EqualizationSettings = setting(EqualizationSettings(), "The equalisers.")
    crops: CropSettings = setting(CropSettings(), "More samples for the solver and the learned methods.")
    solver: SolverSettings = setting(SolverSettings(), "The solver.")
    easy_quant: EasyQuantSettings = setting(EasyQuantSettings(), "EasyQuant.")
    finetune: FinetuneSettings = setting(FinetuneSettings(), "The learned methods.")
