// Copies between global memory and the chip's buffers, and among those.
#pragma once

#include "tensors.h"

namespace AscendC {
// For DataCopy the length and the gaps count 32-byte blocks. For DataCopyPad the length, and a gap in
// global memory, count bytes.
struct DataCopyParams {
    DataCopyParams() : DataCopyParams(1, 0, 0, 0) {}
    DataCopyParams(uint16_t count, uint16_t length, uint16_t srcGap, uint16_t dstGap)
        : blockCount(count), blockLen(length), srcStride(srcGap), dstStride(dstGap)
    {
    }
    uint16_t blockCount, blockLen, srcStride, dstStride;
};

struct DataCopyExtParams {
    DataCopyExtParams(uint16_t count = 1, uint32_t length = 0, uint32_t srcGap = 0, uint32_t dstGap = 0,
                      uint32_t reserved = 0)
        : blockCount(count), blockLen(length), srcStride(srcGap), dstStride(dstGap), rsv(reserved)
    {
    }
    uint16_t blockCount;
    uint32_t blockLen, srcStride, dstStride, rsv;
};

template <typename T>
struct DataCopyPadExtParams {
    DataCopyPadExtParams(bool pad = false, uint8_t left = 0, uint8_t right = 0, T value = 0)
        : isPad(pad), leftPadding(left), rightPadding(right), paddingValue(value)
    {
    }
    bool isPad;
    uint8_t leftPadding, rightPadding;
    T paddingValue;
};
using DataCopyPadParams = DataCopyPadExtParams<uint64_t>;
}  // namespace AscendC

namespace standin {
using AscendC::GlobalTensor;
using AscendC::LocalTensor;

// Checks a copy's route and its operands. Returns the bytes in one of its blocks.
template <typename T>
size_t start_copy(const LocalTensor<T>& dst, const GlobalTensor<T>&)
{
    use_as_result(dst, Unit::COPY_IN, dst.memory() == L1 ? L1 : UB);
    return BLOCK;
}

template <typename T>
size_t start_copy(const GlobalTensor<T>&, const LocalTensor<T>& src)
{
    use(src, Unit::COPY_OUT, src.memory() == L1 ? L1 : UB);
    return BLOCK;
}

template <typename T>
size_t start_copy(const LocalTensor<T>& dst, const LocalTensor<T>& src)
{
    const Memory to = dst.memory();
    const bool from_l1 = to == BIAS_TABLE || to == FIXPIPE_BUFFER;
    const Unit unit = from_l1 ? Unit::LOAD : to == L1 ? Unit::COPY_OUT : Unit::VECTOR;
    use(src, unit, from_l1 ? L1 : UB);
    use_as_result(dst, unit, from_l1 || to == L1 ? to : UB);
    return MEMORIES[to].alignment;
}

template <typename Params>
void start_padded_copy(const Params& params)
{
    if (__NPU_ARCH__ == 2002) fail("unsupported", "this chip has no DataCopyPad");
    require_at_most("blockCount", params.blockCount, 4095);
}
}  // namespace standin

namespace AscendC {
template <typename Destination, typename Source>
void DataCopy(const Destination& dst, const Source& src, uint32_t count,
              standin::Call = standin::Call("DataCopy"))
{
    standin::start_copy(dst, src);
    const size_t size = count * sizeof(*src.at(0));
    if (size % standin::BLOCK) {
        standin::fail("unaligned copy",
                      "%u elements are %zu bytes, of which the chip would copy %zu; "
                      "use a multiple of 32 bytes, or DataCopyPad",
                      count, size, size - size % standin::BLOCK);
    }
    std::memmove(dst.bytes(size), src.bytes(size), size);
}

template <typename Destination, typename Source>
void DataCopy(const Destination& dst, const Source& src, const DataCopyParams& params,
              standin::Call = standin::Call("DataCopy"))
{
    standin::require_at_most("blockCount", params.blockCount, 4095);
    const size_t unit = standin::start_copy(dst, src), size = params.blockLen * unit;
    for (size_t row = 0; row < params.blockCount; ++row) {
        std::memmove(dst.bytes(size, row * (size + params.dstStride * unit)),
                     src.bytes(size, row * (size + params.srcStride * standin::BLOCK)), size);
    }
}

template <typename T, typename Params = DataCopyExtParams, typename Padding = T>
void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const Params& params,
                 const DataCopyPadExtParams<Padding>& pad, standin::Call = standin::Call("DataCopyPad"))
{
    standin::start_padded_copy(params);
    standin::use_as_result(dst, standin::Unit::COPY_IN, standin::UB);
    const size_t left = pad.leftPadding * sizeof(T), right = pad.rightPadding * sizeof(T);
    standin::require_at_most("the padding in bytes", left > right ? left : right, standin::BLOCK);
    const size_t padded = standin::round_up(left + params.blockLen + right, standin::BLOCK);
    for (size_t row = 0; row < params.blockCount; ++row) {
        uint8_t* target = dst.bytes(padded, row * (padded + params.dstStride * standin::BLOCK));
        std::memset(target, standin::UNWRITTEN, padded);
        for (size_t at = 0; pad.isPad && at < padded; at += sizeof(T)) {
            std::memcpy(target + at, &pad.paddingValue, sizeof(T));
        }
        std::memcpy(target + left,
                    src.bytes(params.blockLen, row * (size_t(params.blockLen) + params.srcStride)),
                    params.blockLen);
    }
}

template <typename T, typename Params = DataCopyExtParams>
void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src, const Params& params,
                 standin::Call = standin::Call("DataCopyPad"))
{
    standin::start_padded_copy(params);
    standin::use(src, standin::Unit::COPY_OUT, standin::UB);
    const size_t size = params.blockLen;
    const size_t pitch = standin::round_up(size, standin::BLOCK) + params.srcStride * standin::BLOCK;
    for (size_t row = 0; row < params.blockCount; ++row) {
        std::memcpy(dst.bytes(size, row * (size + params.dstStride)), src.bytes(size, row * pitch), size);
    }
}
}  // namespace AscendC
