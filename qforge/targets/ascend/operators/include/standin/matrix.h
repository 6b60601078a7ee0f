// The matrix path: global memory to L1 (NZ), to L0A (ZZ) and L0B (ZN), Mmad into L0C (NZ), Fixpipe out.
// Every layout is made of fractals of 16 rows by 32 bytes, except that L0C's are 16 by 16 elements.
#pragma once

#include "copies.h"
#include "vector.h"

enum QuantMode_t { NoQuant, F322F16, F322BF16, DEQF16, VDEQF16, REQ8, VREQ8 };

namespace AscendC {
constexpr int32_t BLOCK_CUBE = 16;
using ::QuantMode_t;

struct Nd2NzParams {
    Nd2NzParams() = default;
    Nd2NzParams(uint16_t count, uint16_t rows, uint16_t columns, uint16_t srcMatrix, uint16_t srcRow,
                uint16_t dstBlock, uint16_t dstRow, uint16_t dstMatrix)
        : ndNum(count),
          nValue(rows),
          dValue(columns),
          srcNdMatrixStride(srcMatrix),
          srcDValue(srcRow),
          dstNzC0Stride(dstBlock),
          dstNzNStride(dstRow),
          dstNzMatrixStride(dstMatrix)
    {
    }
    uint16_t ndNum = 0, nValue = 0, dValue = 0, srcNdMatrixStride = 0, srcDValue = 0;
    uint16_t dstNzC0Stride = 0, dstNzNStride = 0, dstNzMatrixStride = 0;
};

struct LoadData2DParams {
    uint16_t startIndex = 0;
    uint8_t repeatTimes = 0;
    uint16_t srcStride = 0;
    uint8_t sid = 0;
    uint16_t dstGap = 0;
    bool ifTranspose = false;
    uint8_t addrMode = 0;
};
using LoadData2dParams = LoadData2DParams;

template <typename T>
struct LoadData3DParamsV2 {
    uint8_t padList[4] = {};  // left, right, top, bottom
    uint16_t l1H = 0, l1W = 0, channelSize = 0, kExtension = 0, mExtension = 0, kStartPt = 0, mStartPt = 0;
    uint8_t strideW = 1, strideH = 1, filterW = 1, filterH = 1, dilationFilterW = 1, dilationFilterH = 1;
    T padValue = 0;
};

struct MmadParams {
    uint16_t m = 0, n = 0, k = 0;
    uint8_t unitFlag = 0;
    bool cmatrixSource = false, cmatrixInitVal = true;
};

struct FixpipeParamsV220 {
    uint16_t nSize = 0, mSize = 0, srcStride = 0;
    uint32_t dstStride = 0;
    bool reluEn = false;
    QuantMode_t quantPre = NoQuant;
    uint64_t deqScalar = 0;
    uint16_t ndNum = 1, srcNdStride = 0, dstNdStride = 0;
    uint8_t unitFlag = 0;
};

enum class CO2Layout { NZ, ROW_MAJOR };
struct FixpipeConfig {
    CO2Layout format;
};
inline constexpr FixpipeConfig CFG_NZ{CO2Layout::NZ}, CFG_ROW_MAJOR{CO2Layout::ROW_MAJOR};
}  // namespace AscendC

namespace standin {
constexpr size_t ROWS = 16, FRACTAL = ROWS * BLOCK;

// Where (row, column) is when fractals of `width` columns follow each other along a row (ZZ)...
inline size_t zz_index(size_t row, size_t column, size_t columns, size_t width)
{
    return row / ROWS * ROWS * round_up(columns, width) + column / width * ROWS * width + row % ROWS * width +
           column % width;
}

// ...and when they follow each other down a column (NZ; ZN is this for the transposed matrix).
inline size_t nz_index(size_t row, size_t column, size_t row_pitch, size_t width)
{
    return (column / width * row_pitch + row) * width + column % width;
}

template <typename C, typename A>
void multiply(const LocalTensor<C>& dst, const LocalTensor<A>& a, const LocalTensor<A>& b, const C* bias,
              const AscendC::MmadParams& params)
{
    if (!(is_one_of<A, int8_t> ? is_one_of<C, int32_t>
                               : is_one_of<A, half, bfloat16_t, float> && is_one_of<C, float>)) {
        fail("unsupported", "int8 operands give int32, and float operands give float");
    }
    const size_t m = params.m, n = params.n, k = params.k, width = BLOCK / sizeof(A);
    const size_t rows = round_up(m, ROWS), columns = round_up(n, ROWS), depth = round_up(k, width);
    require_at_most("m", m, 4095);
    require_at_most("n", n, 4095);
    require_at_most("k", k, 4095);
    use(a, Unit::CUBE, L0A);
    use(b, Unit::CUBE, L0B);
    use_as_result(dst, Unit::CUBE, L0C);
    const A *left = a.first(rows * depth), *right = b.first(columns * depth);
    C* out = dst.first(rows * columns);

    // Unpacking first keeps the inner loop quick in a build without optimisation.
    C *row_values = new C[k + 1], *column_values = new C[n * k + 1];
    for (size_t at = 0; at < n * k; ++at) column_values[at] = right[nz_index(at / k, at % k, columns, width)];
    for (size_t row = 0; row < m; ++row) {
        for (size_t i = 0; i < k; ++i) row_values[i] = left[zz_index(row, i, k, width)];
        for (size_t column = 0; column < n; ++column) {
            C& cell = out[nz_index(row, column, rows, ROWS)];
            C sum = bias ? bias[column] : params.cmatrixInitVal ? C(0) : cell;
            for (size_t i = 0; i < k; ++i) sum += row_values[i] * column_values[column * k + i];
            cell = sum;
        }
    }
    delete[] row_values;
    delete[] column_values;
}

// A parameter holds the top 19 bits of a float32 scale, an optional right shift and a 9-bit offset.
template <typename Out, typename In>
Out fix_value(In sum, uint64_t parameter, const AscendC::FixpipeParamsV220& params)
{
    if (params.reluEn && sum < 0) sum = 0;
    if (params.quantPre < DEQF16) return static_cast<Out>(sum);
    const uint32_t scale_bits = parameter & 0xFFFFE000;
    float scale;
    std::memcpy(&scale, &scale_bits, sizeof scale);
    const int shift = parameter >> 36 & 1 ? (parameter >> 32 & 15) + 1 : 0;
    const float value = static_cast<float>(static_cast<int32_t>(sum) >> shift) * scale;
    if constexpr (std::is_integral_v<Out>) {
        if ((parameter >> 46 & 1) != std::is_signed_v<Out>) {
            fail("bad parameter", "bit 46 must be set for int8 output and clear for uint8");
        }
        const int offset = int(parameter >> 37 & 255) - int(parameter >> 37 & 256);
        return saturate<Out>(__builtin_rint(value < -256 ? -256 : value > 255 ? 255 : value) + offset);
    } else {
        return value;
    }
}

template <typename Out, typename In>
void fixpipe(const GlobalTensor<Out>& dst, const LocalTensor<In>& src, const uint64_t* per_column,
             const AscendC::FixpipeParamsV220& params, AscendC::CO2Layout layout)
{
    const QuantMode_t mode = params.quantPre;
    const bool fits = mode == NoQuant    ? is_one_of<Out, In>
                      : mode == F322F16  ? is_one_of<In, float> && is_one_of<Out, half>
                      : mode == F322BF16 ? is_one_of<In, float> && is_one_of<Out, bfloat16_t>
                      : mode < REQ8      ? is_one_of<In, int32_t> && is_one_of<Out, half>
                                         : is_one_of<In, int32_t> && is_one_of<Out, int8_t, uint8_t>;
    if (__NPU_ARCH__ == 2002) fail("unsupported", "this chip has no Fixpipe");
    if (!fits) fail("bad parameter", "quantPre does not convert the source's type to the destination's");
    if ((mode == VDEQF16 || mode == VREQ8) != (per_column != nullptr)) {
        fail("bad parameter", "a tensor of parameters goes with VDEQF16 and VREQ8, and with no other mode");
    }
    if (layout == AscendC::CO2Layout::NZ && sizeof(Out) == 1)
        fail("unsupported", "the stand-in has no 8-bit NZ output");
    if (params.unitFlag) ++synchronisations;
    use(src, Unit::FIXPIPE, L0C);
    for (size_t matrix = 0; matrix < params.ndNum; ++matrix) {
        for (size_t row = 0; row < params.mSize; ++row) {
            for (size_t column = 0; column < params.nSize; ++column) {
                const In sum = *src.at(matrix * params.srcNdStride * ROWS * ROWS +
                                       nz_index(row, column, params.srcStride, ROWS));
                const size_t target =
                    layout == AscendC::CO2Layout::ROW_MAJOR
                        ? matrix * params.dstNdStride + row * params.dstStride + column
                        : column / ROWS * params.dstStride * BLOCK / sizeof(Out) + row * ROWS + column % ROWS;
                *dst.at(target) =
                    fix_value<Out>(sum, per_column ? per_column[column] : params.deqScalar, params);
            }
        }
    }
}
}  // namespace standin

namespace AscendC {
template <typename T>
void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const Nd2NzParams& params,
              standin::Call = standin::Call("DataCopy"))
{
    using standin::BLOCK;
    standin::require_at_most("nValue", params.nValue, 16384);
    standin::start_copy(dst, src);
    const size_t size = params.dValue * sizeof(T);
    for (size_t matrix = 0; matrix < params.ndNum; ++matrix) {
        for (size_t row = 0; row < params.nValue; ++row) {
            const uint8_t* source =
                src.bytes(size, (matrix * params.srcNdMatrixStride + row * params.srcDValue) * sizeof(T));
            const size_t start =
                matrix * params.dstNzMatrixStride * sizeof(T) + row * params.dstNzNStride * BLOCK;
            for (size_t at = 0; at < size; at += BLOCK) {
                void* block = std::memset(dst.bytes(BLOCK, start + at * params.dstNzC0Stride), 0, BLOCK);
                std::memcpy(block, source + at, size - at < BLOCK ? size - at : BLOCK);
            }
        }
    }
}

template <typename T>
void LoadData(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LoadData2DParams& params,
              standin::Call = standin::Call("LoadData"))
{
    using standin::FRACTAL, standin::ROWS;
    if (params.ifTranspose && sizeof(T) != 2)
        standin::fail("unsupported", "ifTranspose is for 16-bit types only");
    if (params.addrMode) standin::fail("unsupported", "the stand-in has only addrMode 0");
    standin::use(src, standin::Unit::LOAD, standin::L1);
    standin::use_as_result(dst, standin::Unit::LOAD,
                           dst.memory() == standin::L0B ? standin::L0B : standin::L0A);
    for (size_t repeat = 0; repeat < params.repeatTimes; ++repeat) {
        auto* source = reinterpret_cast<T*>(
            src.bytes(FRACTAL, (params.startIndex + repeat * params.srcStride) * FRACTAL));
        auto* target = reinterpret_cast<T*>(dst.bytes(FRACTAL, repeat * (1 + params.dstGap) * FRACTAL));
        for (size_t at = 0; at < FRACTAL / sizeof(T); ++at) {
            target[at] = source[params.ifTranspose ? at % ROWS * ROWS + at / ROWS : at];
        }
    }
}

// im2col of a C1HWC0 image: a row for each output pixel, and columns in the order (c1, kh, kw, c0).
template <typename T>
void LoadData(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LoadData3DParamsV2<T>& params,
              standin::Call = standin::Call("LoadData"))
{
    const int width = standin::BLOCK / sizeof(T), taps = params.filterH * params.filterW;
    const int reach =
        params.l1W + params.padList[0] + params.padList[1] - params.dilationFilterW * (params.filterW - 1);
    if (!taps || !params.strideW || !params.strideH || reach < 1) {
        standin::fail("bad parameter",
                      "the filter and strides must be positive, and the filter fit the image");
    }
    if (params.channelSize % width)
        standin::fail("unsupported", "the stand-in needs whole blocks of channels");
    standin::require_at_most("a stride", params.strideW > params.strideH ? params.strideW : params.strideH,
                             63);
    standin::require_at_most("kStartPt + kExtension", params.kStartPt + params.kExtension,
                             params.channelSize * taps);
    standin::use(src, standin::Unit::LOAD, standin::L1);
    standin::use_as_result(dst, standin::Unit::LOAD, standin::L0A);
    const int output_width = (reach - 1) / params.strideW + 1;
    for (int row = 0; row < params.mExtension; ++row) {
        for (int column = 0; column < params.kExtension; ++column) {
            const int pixel = params.mStartPt + row, k = params.kStartPt + column, tap = k / width % taps;
            const int y = pixel / output_width * params.strideH +
                          tap / params.filterW * params.dilationFilterH - params.padList[2];
            const int x = pixel % output_width * params.strideW +
                          tap % params.filterW * params.dilationFilterW - params.padList[0];
            const bool inside = y >= 0 && y < params.l1H && x >= 0 && x < params.l1W;
            *dst.at(standin::zz_index(row, column, params.kExtension, width)) =
                inside ? *src.at(((k / width / taps * params.l1H + y) * params.l1W + x) * width + k % width)
                       : params.padValue;
        }
    }
}

template <typename C, typename A>
void Mmad(const LocalTensor<C>& dst, const LocalTensor<A>& a, const LocalTensor<A>& b,
          const MmadParams& params, standin::Call = standin::Call("Mmad"))
{
    if (params.cmatrixSource) standin::fail("unsupported", "the stand-in takes a bias only as an operand");
    standin::multiply<C>(dst, a, b, nullptr, params);
}

template <typename C, typename A>
void Mmad(const LocalTensor<C>& dst, const LocalTensor<A>& a, const LocalTensor<A>& b,
          const LocalTensor<C>& bias, const MmadParams& params, standin::Call = standin::Call("Mmad"))
{
    if (__NPU_ARCH__ == 2002) standin::fail("unsupported", "this chip's Mmad has no bias operand");
    standin::use(bias, standin::Unit::CUBE, standin::BIAS_TABLE);
    standin::multiply<C>(dst, a, b, bias.first(params.n), params);
}

template <typename Out, typename In, const FixpipeConfig& Config = CFG_ROW_MAJOR>
void Fixpipe(const GlobalTensor<Out>& dst, const LocalTensor<In>& src, const FixpipeParamsV220& params,
             standin::Call = standin::Call("Fixpipe"))
{
    standin::fixpipe(dst, src, nullptr, params, Config.format);
}

template <typename Out, typename In, const FixpipeConfig& Config = CFG_ROW_MAJOR>
void Fixpipe(const GlobalTensor<Out>& dst, const LocalTensor<In>& src, const LocalTensor<uint64_t>& perColumn,
             const FixpipeParamsV220& params, standin::Call = standin::Call("Fixpipe"))
{
    standin::use(perColumn, standin::Unit::FIXPIPE, standin::L1);
    standin::fixpipe(dst, src, perColumn.first(params.nSize), params, Config.format);
}
}  // namespace AscendC
