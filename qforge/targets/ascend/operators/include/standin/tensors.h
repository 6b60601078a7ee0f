// Global and on-chip memory. Every access passes through `global_bytes` or `local_bytes`, which check it.
#pragma once

#include "half.h"

namespace AscendC {
enum class TPosition { GM, VECIN, VECOUT, VECCALC, A1, B1, C1, A2, B2, C2, CO1, C2PIPE2GM };
using QuePosition = TPosition;
}  // namespace AscendC

namespace standin {
using AscendC::TPosition;

constexpr size_t BLOCK = 32;     // the unit of most copies, in bytes
constexpr int UNWRITTEN = 0xff;  // fills fresh memory, and reads as NaN in every float type

// One tensor in global memory, with a margin on each side that shows writes through raw pointers.
struct Allocation {
    static constexpr size_t MARGIN = 4096;
    char name[160];
    uint8_t* data;
    size_t size;
    Allocation* next;
};
inline Allocation* allocations = nullptr;

// `origin` says which tensor is meant, so that an offset that lands in another one is caught too.
inline uint8_t* global_bytes(const void* origin, size_t size, int64_t offset = 0)
{
    if (!origin) fail("buffer overflow", "the global tensor has no address; call SetGlobalBuffer first");
    for (const Allocation* each = allocations; each; each = each->next) {
        const int64_t start = reinterpret_cast<intptr_t>(origin) - reinterpret_cast<intptr_t>(each->data);
        if (start < -int64_t(Allocation::MARGIN) || start >= int64_t(each->size + Allocation::MARGIN))
            continue;
        if (start + offset < 0 || size > each->size || size_t(start + offset) > each->size - size) {
            fail("buffer overflow", "%zu bytes at offset %lld of %s, which has %zu", size,
                 static_cast<long long>(start + offset), each->name, each->size);
        }
        return each->data + start + offset;
    }
    fail("buffer overflow", "the global tensor's address is outside every argument");
}

enum Memory { UB, L1, L0A, L0B, L0C, BIAS_TABLE, FIXPIPE_BUFFER, MEMORY_COUNT };
struct MemoryTraits {
    const char* name;
    size_t capacity;
    size_t alignment;
};
constexpr size_t KIB = 1024;
constexpr MemoryTraits MEMORIES[MEMORY_COUNT] = {
    {"UB",
     (__NPU_ARCH__ == 2002   ? 256
      : __NPU_ARCH__ == 2201 ? 192
                             : 248) *
         KIB,
     32},
    {"L1", (__NPU_ARCH__ == 2201 ? 512 : 1024) * KIB, 32},
    {"L0A", 64 * KIB, 512},
    {"L0B", 64 * KIB, 512},
    {"L0C", (__NPU_ARCH__ == 2002 ? 256 : 128) * KIB, 1024},
    {"the bias table", 1 * KIB, 64},
    {"the Fixpipe buffer", 2 * KIB, 128},
};

constexpr Memory memory_at(TPosition position)
{
    constexpr Memory memories[] = {UB, UB, UB, UB, L1, L1, L1, L0A, L0B, BIAS_TABLE, L0C, FIXPIPE_BUFFER};
    return memories[static_cast<int>(position)];
}

// The units of a core, which run side by side unless a queue or a flag orders them.
enum class Unit { NONE, COPY_IN, COPY_OUT, LOAD, VECTOR, CUBE, FIXPIPE };
inline uint64_t synchronisations = 0;

struct Buffer {
    enum State { FREE, HELD, QUEUED, SCRATCH };
    uint8_t* data;
    size_t size;
    TPosition position;
    const void* owner;
    State state;
    uint64_t lease;  // counts AllocTensor calls, so that a tensor from an earlier one is known as stale
    Unit writer;
    uint64_t written_at;
};

struct LocalView {
    Buffer* buffer = nullptr;
    uint64_t lease = 0;
    size_t offset = 0;
};

inline Buffer& buffer_of(const LocalView& view)
{
    if (!view.buffer) fail("queue misuse", "the local tensor came from no AllocTensor, DeQue or Get");
    if (view.buffer->state == Buffer::FREE || view.lease != view.buffer->lease) {
        fail("queue misuse", "the tensor is used after FreeTensor");
    }
    if (view.buffer->state == Buffer::QUEUED)
        fail("queue misuse", "the tensor is used between EnQue and DeQue");
    return *view.buffer;
}

inline uint8_t* local_bytes(const LocalView& view, size_t size, size_t offset = 0)
{
    const Buffer& buffer = buffer_of(view);
    const size_t start = view.offset + offset;
    if (size > buffer.size || start > buffer.size - size) {
        fail("buffer overflow", "%zu bytes at offset %lld of a buffer of %zu in %s", size,
             static_cast<long long>(start), buffer.size, MEMORIES[memory_at(buffer.position)].name);
    }
    return buffer.data + start;
}

// What an instruction may ask of an operand, apart from its length.
inline void use(const LocalView& view, Unit unit, Memory memory)
{
    const Buffer& buffer = buffer_of(view);
    if (memory_at(buffer.position) != memory) {
        fail("wrong memory", "the operand is in %s and must be in %s",
             MEMORIES[memory_at(buffer.position)].name, MEMORIES[memory].name);
    }
    if (view.offset % MEMORIES[memory].alignment) {
        fail("unaligned address", "the operand starts at byte %zu, and %s needs a multiple of %zu",
             view.offset, MEMORIES[memory].name, MEMORIES[memory].alignment);
    }
    if (buffer.writer != Unit::NONE && buffer.writer != unit && buffer.written_at == synchronisations) {
        fail("queue misuse", "another unit may still be writing the tensor; pass it through EnQue and DeQue");
    }
}

inline void use_as_result(const LocalView& view, Unit unit, Memory memory)
{
    use(view, unit, memory);
    view.buffer->writer = unit;
    view.buffer->written_at = synchronisations;
}
}  // namespace standin

namespace AscendC {
template <typename T>
class GlobalTensor {
public:
    void SetGlobalBuffer(T* address, uint64_t count = 0)
    {
        origin_ = address;
        offset_ = 0;
        count_ = count;
    }
    GlobalTensor operator[](int64_t index) const
    {
        GlobalTensor rest = *this;
        rest.offset_ += index * int64_t(sizeof(T));
        rest.count_ = count_ > uint64_t(index) ? count_ - index : 0;
        return rest;
    }
    uint64_t GetSize() const { return count_; }
    T* GetPhyAddr(uint64_t index = 0) const { return origin_ + offset_ / int64_t(sizeof(T)) + index; }
    T GetValue(int64_t index, standin::Call = standin::Call("GetValue")) const { return *at(index); }
    void SetValue(int64_t index, T value, standin::Call = standin::Call("SetValue")) const
    {
        *at(index) = value;
    }

    uint8_t* bytes(size_t size, int64_t offset = 0) const
    {
        return standin::global_bytes(origin_, size, offset_ + offset);
    }
    T* at(int64_t index) const { return reinterpret_cast<T*>(bytes(sizeof(T), index * int64_t(sizeof(T)))); }

private:
    T* origin_ = nullptr;
    int64_t offset_ = 0;
    uint64_t count_ = 0;
};

template <typename T>
struct LocalTensor : standin::LocalView {
    LocalTensor operator[](int64_t index) const { return {{buffer, lease, offset + index * sizeof(T)}}; }
    template <typename U>
    LocalTensor<U> ReinterpretCast() const
    {
        return {{buffer, lease, offset}};
    }
    uint32_t GetSize() const { return buffer ? (buffer->size - offset) / sizeof(T) : 0; }
    T GetValue(int64_t index, standin::Call = standin::Call("GetValue")) const { return *at(index); }
    void SetValue(int64_t index, T value, standin::Call = standin::Call("SetValue")) const
    {
        *at(index) = value;
    }

    uint8_t* bytes(size_t size, size_t start = 0) const { return standin::local_bytes(*this, size, start); }
    T* first(size_t count) const { return reinterpret_cast<T*>(bytes(count * sizeof(T))); }
    T* at(int64_t index) const { return reinterpret_cast<T*>(bytes(sizeof(T), index * sizeof(T))); }
    standin::Memory memory() const { return standin::memory_at(standin::buffer_of(*this).position); }
};
}  // namespace AscendC
