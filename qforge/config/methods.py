"""Our own keys under `quant`: bit widths, method switches and each method's constants."""

from dataclasses import dataclass
from typing import Any

from qforge.config.auto import AutoSettings
from qforge.config.fields import setting

SWITCHES = {
    "enable_equalization": "Equalization",
    "enable_rotation": "Rotation",
    "enable_smooth_quant": "SmoothQuant",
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
    """The settings of a file or of flags, with the solver if they neither choose a method nor refuse it."""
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
    candidates: int = setting(100, "MSE and KL: ranges tried for each end.", minimum=2, maximum=1000)
    bins: int = setting(8192, "Histogram bins on each side of zero.", choices=[2**n for n in range(8, 17)])
    softmax_depth: float = setting(
        16.0, "Softmax inputs further than this below their row's largest may saturate.", minimum=1
    )


@dataclass
class EqualizationSettings:
    sweeps: int = setting(10, "Cross-layer equalisation: passes over all layers.", minimum=1)
    max_gain: float = setting(16.0, "The most by which a channel is scaled up or down.", minimum=1)
    balance_strength: float = setting(
        0.5, "Channel balancing: 0 evens out the weights, 1 the activations.", minimum=0, maximum=1
    )


@dataclass
class CropSettings:
    fill_to: int = setting(
        0, "With fewer samples, each colour image adds crops of itself until there are this many.", minimum=0
    )
    smallest: float = setting(
        0.45, "The least share of each side that a crop keeps.", minimum=0.05, maximum=1
    )
    largest: float = setting(0.85, "The greatest.", minimum=0.05, maximum=1)
    mirror: bool = setting(True, "Flip every other crop from left to right.")


@dataclass
class SolverSettings:
    columns: int = setting(20000, "Input patches sampled for a layer's statistics.", minimum=1)
    min_columns_per_input: int = setting(8, "Wide layers get at least this many for each input.", minimum=1)
    max_columns_per_input: int = setting(
        256, "Narrow layers get at most this many for each input.", minimum=1
    )
    max_inputs: int = setting(8192, "A wider layer is solved in independent slices of this size.", minimum=1)
    damping: float = setting(0.01, "Pull towards the float weights, in mean input variances.", minimum=1e-6)
    scarcity_damping: float = setting(1.0, "Added damping when inputs outnumber patches.", minimum=0)
    shrinkage: float = setting(
        1.0, "How far sampling noise is discounted when undoing earlier layers' errors.", minimum=0
    )
    restore_gain: float = setting(
        0.5,
        "Undoes the shrinking of least squares: 0.5 restores each channel's variance.",
        minimum=0,
        maximum=2,
    )
    scale_candidates: int = setting(24, "Weight scales tried for each channel.", minimum=1)
    smallest_scale: float = setting(0.4, "The first of them, relative to min/max.", minimum=0.01, maximum=1)
    largest_scale: float = setting(1.25, "The last of them.", minimum=1)
    search_inputs: int = setting(
        1300, "Up to this width, each scale is judged after full rounding.", minimum=0
    )
    error_power: float = setting(2.0, "Wider layers judge a scale by this power of the error.", minimum=1)
    descent_sweeps: int = setting(3, "Passes of coordinate descent after rounding.", minimum=0)
    quick_bits: int = setting(8, "Weights this wide or wider get the quick recipe, below.", minimum=0)
    quick_inputs: int = setting(1280, "In it, `max_inputs` is at most this.", minimum=1)
    quick_columns: int = setting(8000, "In it, the most patches sampled.", minimum=1)
    quick_search_inputs: int = setting(200, "In it, wider layers skip scale search and descent.", minimum=0)
    pooled_weight: float = setting(
        2.5, "Extra weight on the error of each sample's mean, which pooling does not average out.", minimum=0
    )
    correct_shortcut: bool = setting(True, "Let a residual branch also undo its shortcut's error.")


@dataclass
class EasyQuantSettings:
    candidates: int = setting(24, "Scales tried for each weight channel and each activation.", minimum=2)
    smallest_scale: float = setting(
        0.5, "The first, relative to the calibrated one.", minimum=0.01, maximum=1
    )
    largest_scale: float = setting(1.25, "The last.", minimum=1)
    columns: int = setting(4096, "Input patches sampled to judge an activation scale.", minimum=1)


@dataclass
class FinetuneSettings:
    rounding_rate: float = setting(600.0, "Rate of the rounding logits, times `finetune_lr`.", minimum=0)
    weight_rate: float = setting(50.0, "LSQ: rate of the weights in codes, times `finetune_lr`.", minimum=0)
    weight_scale_rate: float = setting(
        3.0, "Rate of the weights' log-scales, times `finetune_lr`.", minimum=0
    )
    bias_rate: float = setting(5.0, "Rate of the biases in output spreads, times `finetune_lr`.", minimum=0)
    step_rate: float = setting(2.0, "Rate of the activations' log-steps, times `finetune_lr`.", minimum=0)
    offset_rate: float = setting(1.0, "LSQ+: rate of the zero points in ranges; 0 is plain LSQ.", minimum=0)
    regularization: float = setting(
        1.5, "Weight of the term that drives weights onto their codes.", minimum=0
    )
    regularization_growth: float = setting(
        10.0, "The factor by which that weight grows until the last step.", minimum=1
    )
    leaning: float = setting(
        0.1,
        "How far weights start from the solver's codes towards their real values.",
        minimum=0.01,
        maximum=1,
    )
    relative_regularization: bool = setting(
        True, "Measure that weight in each weight's own curvature; off, it is the papers' λ."
    )
    warmup: float = setting(0.0, "Share of the steps before that term starts.", minimum=0, maximum=1)
    beta_start: float = setting(4.0, "Its exponent when it starts.", minimum=1)
    beta_end: float = setting(2.0, "Its exponent at the last step.", minimum=1)
    scarcity_slowdown: float = setting(
        20.0, "Slows the weights of a layer that has few patches for each of its inputs.", minimum=0
    )
    pooled_weight: float = setting(2.5, "Extra weight on the error of each sample's mean.", minimum=0)
    step_positions: int = setting(
        0,
        "A step takes fewer samples if the block's output would have more positions; 0 is no limit.",
        minimum=0,
    )
    drop_probability: float = setting(
        0.5, "QDrop: chance that an activation stays float.", minimum=0, maximum=1
    )
    fisher: bool = setting(False, "Weight each block's error by its effect on the model's outputs.")
    holdout: float = setting(
        0.0625,
        "Share of the samples kept out of training, to judge it; 0 keeps every result.",
        minimum=0,
        maximum=0.5,
    )
    fast_path: bool = setting(True, "On CUDA, fuse the quantizers and replay the step as a CUDA graph.")
    tf32: bool = setting(True, "On CUDA, take gradient steps in TF32. Results are judged in FP32.")


@dataclass
class MethodSettings:
    weight_bits: int = setting(
        8, "Width of the weights, where no `layer_configs` entry sets it.", minimum=2, maximum=16
    )
    activation_bits: int = setting(8, "Width of the activations, likewise.", minimum=2, maximum=16)
    end_layer_bits: int = setting(
        0, "Least width of the first and last layers' weights, inputs and the outputs.", minimum=0, maximum=16
    )
    protect: bool = setting(
        True, "Give wider types, or the CPU, to what would not work at these widths; off, types are uniform."
    )
    per_channel: bool = setting(True, "One weight scale for each output channel; off, one for each layer.")
    symmetric_weights: bool = setting(True, "Weights have no zero point.")
    symmetric_activations: bool = setting(False, "Activations are signed and have no zero point.")
    memory_budget_gb: float = setting(
        4.0, "Host memory to stay under. It limits cached activations and training batches.", minimum=0
    )
    enable_equalization: bool = setting(False, "Cross-layer equalisation of the weights' ranges.")
    enable_rotation: bool = setting(False, "Mix the channels between layers that have no activation between.")
    enable_balancing: bool = setting(False, "Even out the channels of each activation, from the data.")
    enable_solver: bool = setting(False, "Choose weights, scales and biases in closed form.")
    enable_bias_correction: bool = setting(False, "Remove each layer's mean error through its bias.")
    enable_qdrop: bool = setting(False, "BRECQ with activations left in float at random while it learns.")
    enable_auto: bool = setting(
        False, "Choose the cheapest mix of types that meets the goal in `quant.auto`."
    )
    extra_methods: list[str] = setting(
        [], "Registered methods, each run after the built-in ones of its kind."
    )
    init: str = setting("solve", "Where the learned methods start.", choices=("solve", "nearest"))
    auto: AutoSettings = setting(AutoSettings(), "The goal of `quant=auto`.")
    observer: ObserverSettings = setting(ObserverSettings(), "Settings of the calibration methods.")
    equalization: EqualizationSettings = setting(EqualizationSettings(), "Settings of the equalisers.")
    crops: CropSettings = setting(CropSettings(), "More samples for the solver and the learned methods.")
    solver: SolverSettings = setting(SolverSettings(), "Settings of the closed-form solver.")
    easy_quant: EasyQuantSettings = setting(EasyQuantSettings(), "Settings of EasyQuant.")
    finetune: FinetuneSettings = setting(FinetuneSettings(), "Settings of the learned methods.")
