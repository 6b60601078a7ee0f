"""What each op type is like, said once. Each trait is built from the narrower ones, so they cannot disagree.

An op that is not named here has no trait: it computes, and has a grid of its own on every float tensor.
"""


def op_set(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Moving values

RESHAPES = op_set("Identity Reshape Flatten Squeeze Unsqueeze")
"""The same elements in the same order."""
REARRANGES = RESHAPES | op_set("Transpose DepthToSpace SpaceToDepth")
"""The same elements, in any order."""
GATHERS = op_set("Gather GatherElements GatherND")
COPIES = REARRANGES | GATHERS | op_set("Concat Split Slice Expand Tile")
"""Each result is an element of an input, chosen by its place alone."""
TAKES_EXTREMES = op_set("MaxPool GlobalMaxPool ReduceMax ReduceMin TopK")
MOVES_DATA = COPIES | TAKES_EXTREMES
"""Each result is an element of an input, so rounding it again changes nothing."""
SHARES_GRID = MOVES_DATA | op_set("Resize Pad")

# Elementwise

CLAMPS = op_set("Relu Clip")
SATURATES = op_set("Sigmoid HardSigmoid Tanh Softsign")
"""Flat far from zero, on both sides."""
ACTIVATIONS = (
    CLAMPS
    | SATURATES
    | op_set("LeakyRelu PRelu ThresholdedRelu Elu Selu Celu Silu Gelu Mish HardSwish Softplus")
)
SUMS = op_set("Add Sub")
ARITHMETIC = SUMS | op_set("Mul Div")
COMMUTATIVE = op_set("Add Mul And Or")
CHOOSES = op_set("Min Max Where")
"""Each result is one of the operands at its place."""
ROUNDS = op_set("Floor Ceil Round Sign")
"""Yields whole numbers in a float type."""
COMPARISONS = op_set("Equal Greater GreaterOrEqual Less LessOrEqual")
MAGNIFIES = op_set("Log Reciprocal Sqrt")
"""A small error in a small input is a large one in the result, as in a divisor."""
ELEMENTWISE = ACTIVATIONS | ARITHMETIC | CHOOSES | ROUNDS | MAGNIFIES | op_set("Abs Neg Exp Erf Pow Mod Cast")

# Across elements

CONVOLUTIONS = op_set("Conv ConvTranspose")
LAYERS = CONVOLUTIONS | {"FullyConnected"}
"""These have weights, if their other inputs are constants."""
PRODUCTS = LAYERS | {"MatMul"}
POOLS = op_set("MaxPool AveragePool LpPool")
WINDOWED = POOLS | CONVOLUTIONS
GLOBAL_MEANS = op_set("GlobalAveragePool ReduceMean")
AVERAGES = GLOBAL_MEANS | {"AveragePool"}
ROW_NORMS = op_set("LayerNormalization RMSNormalization")
NORMS = ROW_NORMS | op_set("GroupNormalization InstanceNormalization")
SOFTMAXES = op_set("Softmax LogSoftmax")
RANKS = op_set("ArgMax ArgMin Hardmax TopK NonMaxSuppression")
"""Chooses by comparing elements, so a tiny error can change the choice."""

RANDOM = op_set("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")

# What follows for quantization

BOUNDED = SATURATES | {"Softmax"}
"""The rare large values of these ops matter most, so no calibration method may clip them."""
DISCONTINUOUS = COMPARISONS | RANKS | ROUNDS | op_set("Mod NonZero Unique QuantizeLinear")
ABSORBS_CLAMP = LAYERS | op_set("Add Mul")
"""An NPU applies a Relu or Clip to these results before it rounds them."""
COMMUTES_WITH_SCALING = RESHAPES | AVERAGES | op_set("Relu LeakyRelu PRelu MaxPool GlobalMaxPool Resize")
"""f(s·x) = s·f(x) for a positive s, channel by channel. Not Clip: its bounds do not scale."""
LINEAR = RESHAPES | AVERAGES | SUMS | {"Resize"}
"""Commutes with any mixing of the channels."""
ONLY_FIRST_INPUT_IS_DATA = NORMS | op_set("Clip Resize Pad Pow")
