// A tensor list is one argument, made of 64-bit words: the byte offset of the addresses; for each
// tensor its rank (low half) and the list's length (high half), then its shape; then the addresses.
#pragma once

#include "kernel_operator.h"

namespace AscendC {
template <typename T>
class TensorDesc {
public:
    void SetShapeAddr(uint64_t*) {}
    uint64_t GetDim() const { return static_cast<uint32_t>(entry_[0]); }
    uint64_t GetShape(uint32_t axis) const { return entry_[1 + axis]; }
    T* GetDataPtr() const { return data_; }

private:
    friend class ListTensorDesc;
    const uint64_t* entry_ = nullptr;
    T* data_ = nullptr;
};

class ListTensorDesc {
public:
    explicit ListTensorDesc(void* list = nullptr) { Init(list); }
    void Init(void* list) { words_ = static_cast<const uint64_t*>(list); }
    uint32_t GetSize() const { return words_ ? words_[1] >> 32 : 0; }

    template <typename T>
    T* GetDataPtr(uint32_t index, standin::Call = standin::Call("GetDataPtr")) const
    {
        if (index >= GetSize())
            standin::fail("buffer overflow", "tensor %u of a list of %u", index, GetSize());
        return reinterpret_cast<T*>(words_[words_[0] / 8 + index]);
    }

    template <typename T>
    void GetDesc(TensorDesc<T>& description, uint32_t index,
                 standin::Call call = standin::Call("GetDesc")) const
    {
        description.data_ = GetDataPtr<T>(index, call);
        description.entry_ = words_ + 1;
        while (index--) description.entry_ += 1 + description.GetDim();
    }

private:
    const uint64_t* words_;
};
}  // namespace AscendC
