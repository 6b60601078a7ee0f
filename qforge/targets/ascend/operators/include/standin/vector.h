// The vector unit, in the forms that take a count of elements. The types are those of Atlas A2.
#pragma once

#include "tensors.h"

namespace standin {
using AscendC::LocalTensor;

template <typename T>
constexpr bool is_float = is_one_of<T, half, float>;
template <typename T>
constexpr bool is_number = is_one_of<T, half, float, int16_t, int32_t>;

inline void require_type(bool supported)
{
    if (!supported) fail("unsupported", "the vector unit cannot do this on that type; Cast first");
}

template <typename T>
const T* operand(const LocalTensor<T>& tensor, size_t count)
{
    use(tensor, Unit::VECTOR, UB);
    return tensor.first(count);
}

template <typename T>
T* result(const LocalTensor<T>& tensor, size_t count)
{
    use_as_result(tensor, Unit::VECTOR, UB);
    return tensor.first(count);
}

template <typename T>
T saturate(double whole)
{
    const double span = __builtin_ldexp(1, 8 * sizeof(T) - std::is_signed_v<T>);
    const T highest = static_cast<T>(~uint64_t(0) >> (64 - 8 * sizeof(T) + std::is_signed_v<T>));
    const T lowest = ~highest;
    return whole != whole ? 0 : whole >= span ? highest : whole <= lowest ? lowest : static_cast<T>(whole);
}

template <typename To, typename From>
constexpr bool can_cast =
    is_one_of<From, int8_t, uint8_t> ? is_one_of<To, half>
    : is_one_of<From, half>          ? is_one_of<To, float, int32_t, int16_t, int8_t, uint8_t>
    : is_one_of<From, float>         ? is_one_of<To, float, half, bfloat16_t, int64_t, int32_t, int16_t>
    : is_one_of<From, bfloat16_t>    ? is_one_of<To, float, int32_t>
    : is_one_of<From, int16_t>       ? is_one_of<To, half, float>
    : is_one_of<From, int32_t>       ? is_one_of<To, float, half, int64_t, int16_t>
                                     : is_one_of<From, int64_t> && is_one_of<To, float, int32_t>;

template <typename To, typename From>
To convert(double value, RoundMode mode)
{
    if constexpr (std::is_integral_v<To>) {
        return saturate<To>(round_to_whole(value, mode));
    } else if constexpr (is_one_of<To, half, bfloat16_t>) {
        return To(value, mode);
    } else if constexpr (is_one_of<From, float>) {  // float to float rounds to a whole number
        return round_to_whole(value, mode);
    } else {
        const int spare_bits = value == 0 || !__builtin_isfinite(value) ? 0 : __builtin_ilogb(value) - 23;
        return __builtin_ldexp(round_to_whole(__builtin_ldexp(value, -spare_bits), mode), spare_bits);
    }
}

inline float dequantization_scale = __builtin_nanf("");
}  // namespace standin

// Each gives `dst[i]` as an expression of `a` and `b`.
#define STANDIN_BINARY(Name, supported, expression)                                              \
    template <typename T>                                                                        \
    void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1, \
              int32_t count, standin::Call = standin::Call(#Name))                               \
    {                                                                                            \
        standin::require_type(supported);                                                        \
        const T *left = standin::operand(src0, count), *right = standin::operand(src1, count);   \
        T* out = standin::result(dst, count);                                                    \
        for (int32_t i = 0; i < count; ++i) {                                                    \
            const T a = left[i], b = right[i];                                                   \
            out[i] = static_cast<T>(expression);                                                 \
        }                                                                                        \
    }

#define STANDIN_WITH_SCALAR(Name, supported, expression)                                          \
    template <typename T, typename Scalar = T>                                                    \
    void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, Scalar scalar, int32_t count, \
              standin::Call = standin::Call(#Name))                                               \
    {                                                                                             \
        standin::require_type(supported);                                                         \
        const T *left = standin::operand(src, count), b = static_cast<T>(scalar);                 \
        T* out = standin::result(dst, count);                                                     \
        for (int32_t i = 0; i < count; ++i) {                                                     \
            const T a = left[i];                                                                  \
            out[i] = static_cast<T>(expression);                                                  \
        }                                                                                         \
    }

#define STANDIN_UNARY(Name, supported, expression)                                 \
    template <typename T>                                                          \
    void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, int32_t count, \
              standin::Call = standin::Call(#Name))                                \
    {                                                                              \
        standin::require_type(supported);                                          \
        const T* left = standin::operand(src, count);                              \
        T* out = standin::result(dst, count);                                      \
        for (int32_t i = 0; i < count; ++i) {                                      \
            const T a = left[i];                                                   \
            out[i] = static_cast<T>(expression);                                   \
        }                                                                          \
    }

// Gives `dst[0]` by folding each element `b` into `a`.
#define STANDIN_REDUCTION(Name, start, expression)                                              \
    template <typename T>                                                                       \
    void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<T>& work, \
              int32_t count, standin::Call = standin::Call(#Name))                              \
    {                                                                                           \
        standin::require_type(standin::is_float<T>);                                            \
        standin::use(work, standin::Unit::VECTOR, standin::UB);                                 \
        const T* values = standin::operand(src, count);                                         \
        double a = start;                                                                       \
        for (int32_t i = 0; i < count; ++i) {                                                   \
            const double b = values[i];                                                         \
            a = expression;                                                                     \
        }                                                                                       \
        *standin::result(dst, 1) = static_cast<T>(a);                                           \
    }

namespace AscendC {
STANDIN_BINARY(Add, standin::is_number<T>, a + b)
STANDIN_BINARY(Sub, standin::is_number<T>, a - b)
STANDIN_BINARY(Mul, standin::is_number<T>, a* b)
STANDIN_BINARY(Div, standin::is_float<T>, a / b)
STANDIN_BINARY(Max, standin::is_number<T>, a > b || a != a ? a : b)
STANDIN_BINARY(Min, standin::is_number<T>, a < b || a != a ? a : b)
STANDIN_BINARY(And, (standin::is_one_of<T, int16_t, uint16_t>), int(a) & int(b))
STANDIN_BINARY(Or, (standin::is_one_of<T, int16_t, uint16_t>), int(a) | int(b))

STANDIN_WITH_SCALAR(Adds, standin::is_number<T>, a + b)
STANDIN_WITH_SCALAR(Muls, standin::is_number<T>, a* b)
STANDIN_WITH_SCALAR(Maxs, standin::is_number<T>, a < b ? b : a)
STANDIN_WITH_SCALAR(Mins, standin::is_number<T>, a > b ? b : a)
STANDIN_WITH_SCALAR(LeakyRelu, standin::is_float<T>, a < 0 ? a * b : +a)
STANDIN_WITH_SCALAR(Axpy, standin::is_float<T>, out[i] + a * b)

STANDIN_UNARY(Relu, (standin::is_one_of<T, half, float, int32_t>), a < 0 ? 0 : +a)
STANDIN_UNARY(Abs, standin::is_float<T>, __builtin_fabs(a))
STANDIN_UNARY(Exp, standin::is_float<T>, __builtin_exp(a))
STANDIN_UNARY(Ln, standin::is_float<T>, __builtin_log(a))
STANDIN_UNARY(Sqrt, standin::is_float<T>, __builtin_sqrt(a))
STANDIN_UNARY(Rsqrt, standin::is_float<T>, 1 / __builtin_sqrt(a))
STANDIN_UNARY(Reciprocal, standin::is_float<T>, 1.0 / a)

STANDIN_REDUCTION(ReduceSum, 0, a + b)
STANDIN_REDUCTION(ReduceMax, -__builtin_inf(), a > b || a != a ? a : b)
STANDIN_REDUCTION(ReduceMin, __builtin_inf(), a < b || a != a ? a : b)

template <typename T, typename Scalar = T>
void Duplicate(const LocalTensor<T>& dst, Scalar scalar, int32_t count,
               standin::Call = standin::Call("Duplicate"))
{
    standin::require_type(sizeof(T) == 2 || sizeof(T) == 4);
    T* out = standin::result(dst, count);
    for (int32_t i = 0; i < count; ++i) out[i] = static_cast<T>(scalar);
}

inline void SetDeqScale(half scale) { standin::dequantization_scale = scale; }

template <typename To, typename From>
void Cast(const LocalTensor<To>& dst, const LocalTensor<From>& src, RoundMode mode, uint32_t count,
          standin::Call = standin::Call("Cast"))
{
    if (!standin::can_cast<To, From>) {
        standin::fail("unsupported", "no Cast joins these types; 8-bit types convert only to and from half");
    }
    const bool dequantizes = std::is_same_v<From, int32_t> && std::is_same_v<To, half>;
    const double scale = dequantizes ? standin::dequantization_scale : 1;
    if (scale != scale) standin::fail("unsupported", "a Cast from int32 to half needs SetDeqScale first");
    const From* values = standin::operand(src, count);
    To* out = standin::result(dst, count);
    for (uint32_t i = 0; i < count; ++i) out[i] = standin::convert<To, From>(values[i] * scale, mode);
}
}  // namespace AscendC
