// 16-bit floats in plain C++, as compilers differ in having them and none rounds in every mode.
#pragma once

#include "faults.h"

namespace AscendC {
enum class RoundMode { CAST_NONE, CAST_RINT, CAST_FLOOR, CAST_CEIL, CAST_ROUND, CAST_TRUNC, CAST_ODD };
}

namespace standin {
using AscendC::RoundMode;

inline double round_to_whole(double value, RoundMode mode)
{
    switch (mode) {
        case RoundMode::CAST_FLOOR: return __builtin_floor(value);
        case RoundMode::CAST_CEIL: return __builtin_ceil(value);
        case RoundMode::CAST_ROUND: return __builtin_round(value);
        case RoundMode::CAST_TRUNC: return __builtin_trunc(value);
        case RoundMode::CAST_ODD: {
            const double below = __builtin_floor(value);
            return below == value || __builtin_fmod(below, 2) != 0 ? below : below + 1;
        }
        default: return __builtin_rint(value);
    }
}

template <int ExponentBits, int MantissaBits>
class ShortFloat {
public:
    ShortFloat() = default;

    template <typename Number, typename = std::enable_if_t<std::is_arithmetic_v<Number>>>
    ShortFloat(Number number, RoundMode mode = RoundMode::CAST_RINT)
    {
        const double value = number;
        int magnitude = value != value ? INFINITE | (ONE >> 1) : INFINITE;
        if (__builtin_isfinite(value)) {
            int exponent = value == 0 ? LOWEST_EXPONENT : __builtin_ilogb(value);
            if (exponent < LOWEST_EXPONENT) exponent = LOWEST_EXPONENT;
            const double steps = round_to_whole(__builtin_ldexp(value, MantissaBits - exponent), mode);
            // The leading one adds into the exponent's field, and so does a carry from rounding.
            magnitude = (exponent - LOWEST_EXPONENT) * ONE + static_cast<int>(__builtin_fabs(steps));
        }
        if (value == value && magnitude > INFINITE) magnitude = INFINITE;
        bits_ = (__builtin_signbit(value) ? 0x8000 : 0) | magnitude;
    }

    operator float() const
    {
        const int magnitude = bits_ & 0x7fff, field = magnitude / ONE, mantissa = magnitude % ONE;
        const float value = magnitude > INFINITE    ? __builtin_nanf("")
                            : magnitude == INFINITE ? __builtin_inff()
                            : field == 0
                                ? __builtin_ldexp(mantissa, LOWEST_EXPONENT - MantissaBits)
                                : __builtin_ldexp(ONE + mantissa, LOWEST_EXPONENT + field - 1 - MantissaBits);
        return bits_ & 0x8000 ? -value : value;
    }

    ShortFloat& operator+=(float other) { return *this = *this + other; }
    ShortFloat& operator-=(float other) { return *this = *this - other; }
    ShortFloat& operator*=(float other) { return *this = *this * other; }
    ShortFloat& operator/=(float other) { return *this = *this / other; }

private:
    static constexpr int ONE = 1 << MantissaBits;
    static constexpr int INFINITE = ((1 << ExponentBits) - 1) * ONE;
    static constexpr int LOWEST_EXPONENT = 2 - (1 << (ExponentBits - 1));
    uint16_t bits_;
};
}  // namespace standin

using half = standin::ShortFloat<5, 10>;
using bfloat16_t = standin::ShortFloat<8, 7>;
