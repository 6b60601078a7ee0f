"""What each op type is like, said once. Each trait is built from the narrower ones, so they cannot disagree.

An op that is not named here has no trait: it computes, and has a grid of its own on every float tensor.
"""


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Moving values

RESHAPES = _ops("Identity Reshape Flatten Squeeze Unsqueeze")
"""The same elements in the same order."""
REARRANGES = RESHAPES | _ops("Transpose DepthToSpace SpaceToDepth")
"""The same elements, in any order."""
GATHERS = _ops("Gather GatherElements GatherND")
COPIES = REARRANGES | GATHERS | _ops("Concat Split Slice Expand Tile")
"""Each result is an element of an input, chosen by its place alone."""
TAKES_EXTREMES = _ops("MaxPool GlobalMaxPool ReduceMax ReduceMin TopK")
MOVES_DATA = COPIES | TAKES_EXTREMES
"""Each result is an element of an input, so rounding it again changes nothing."""
SHARES_GRID = MOVES_DATA | _ops("Resize Pad")

# Elementwise

CLAMPS = _ops("Relu Clip")
SATURATES = _ops("Sigmoid HardSigmoid Tanh Softsign")
"""Flat far from zero, on both sides."""
ACTIVATIONS = (
    CLAMPS
    | SATURATES
    | _ops("LeakyRelu PRelu ThresholdedRelu Elu Selu Celu Silu Gelu Mish HardSwish Softplus")
)
SUMS = _ops("Add Sub")
ARITHMETIC = SUMS | _ops("Mul Div")
COMMUTATIVE = _ops("Add Mul And Or")
CHOOSES = _ops("Min Max Where")
"""Each result is one of the operands at its place."""
ROUNDS = _ops("Floor Ceil Round Sign")
"""Yields whole numbers in a float type."""
COMPARISONS = _ops("Equal Greater GreaterOrEqual Less LessOrEqual")
MAGNIFIES = _ops("Log Reciprocal Sqrt")
"""A small error in a small input is a large one in the result, as in a divisor."""
ELEMENTWISE = ACTIVATIONS | ARITHMETIC | CHOOSES | ROUNDS | MAGNIFIES | _ops("Abs Neg Exp Erf Pow Mod Cast")

# Across elements

CONVOLUTIONS = _ops("Conv ConvTranspose")
LAYERS = CONVOLUTIONS | {"FullyConnected"}
"""These have weights, if their other inputs are constants."""
PRODUCTS = LAYERS | {"MatMul"}
POOLS = _ops("MaxPool AveragePool LpPool")
WINDOWED = POOLS | CONVOLUTIONS
GLOBAL_MEANS = _ops("GlobalAveragePool ReduceMean")
AVERAGES = GLOBAL_MEANS | {"AveragePool"}
NORMS = _ops("LayerNormalization RMSNormalization GroupNormalization InstanceNormalization")
SOFTMAXES = _ops("Softmax LogSoftmax")
RANKS = _ops("ArgMax ArgMin Hardmax TopK NonMaxSuppression")
"""Chooses by comparing elements, so a tiny error can change the choice."""

RANDOM = _ops("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")

# What follows for quantization

BOUNDED = SATURATES | {"Softmax"}
"""The rare large value is the signal here, so no calibration method may clip it."""
DISCONTINUOUS = COMPARISONS | RANKS | ROUNDS | _ops("Mod NonZero Unique QuantizeLinear")
ABSORBS_CLAMP = LAYERS | _ops("Add Mul")
"""An NPU applies a Relu or Clip to these results before it rounds them."""
COMMUTES_WITH_SCALING = RESHAPES | AVERAGES | _ops("Relu LeakyRelu PRelu MaxPool GlobalMaxPool Resize")
"""f(s·x) = s·f(x) for a positive s, channel by channel. Not Clip: its bounds do not scale."""
LINEAR = RESHAPES | AVERAGES | SUMS | {"Resize"}
"""Commutes with any mixing of the channels."""
ONLY_FIRST_INPUT_IS_DATA = NORMS | _ops("Clip Resize Pad Pow")
