// TPipe hands out on-chip buffers. A queue's buffer goes round: free, held, queued, held, free.
#pragma once

#include "tensors.h"

namespace standin {
constexpr int MOST_BUFFERS = 64, MOST_QUEUE_BUFFERS_PER_POSITION = 8;
inline Buffer buffers[MOST_BUFFERS];
inline int buffer_count = 0;

inline Buffer* add_buffer(const void* owner, TPosition position, size_t size, Buffer::State state)
{
    if (buffer_count == MOST_BUFFERS) fail("queue misuse", "a kernel may have %d buffers", MOST_BUFFERS);
    const MemoryTraits& memory = MEMORIES[memory_at(position)];
    size = round_up(size, BLOCK);
    size_t total = size;
    int queued_here = 0;
    for (const Buffer* each = buffers; each < buffers + buffer_count; ++each) {
        if (memory_at(each->position) == memory_at(position)) total += round_up(each->size, memory.alignment);
        queued_here += each->position == position && each->state != Buffer::SCRATCH;
    }
    if (total > memory.capacity) {
        fail("buffer overflow", "the buffers take %zu bytes of %s, which has %zu", total, memory.name,
             memory.capacity);
    }
    if (state != Buffer::SCRATCH && queued_here == MOST_QUEUE_BUFFERS_PER_POSITION) {
        fail("queue misuse", "the queues of one position may have %d buffers",
             MOST_QUEUE_BUFFERS_PER_POSITION);
    }
    auto* data = static_cast<uint8_t*>(std::memset(std::malloc(size + 1), UNWRITTEN, size));
    buffers[buffer_count] = {data, size, position, owner, state, 0, Unit::NONE, 0};
    return &buffers[buffer_count++];
}

inline void release_buffers()
{
    for (Buffer* each = buffers; each < buffers + buffer_count; ++each) {
        if (each->state == Buffer::QUEUED)
            fail("queue misuse", "a tensor is still in its queue; DeQue is missing");
        if (each->state == Buffer::HELD)
            fail("queue misuse", "a tensor is never freed; FreeTensor is missing");
        std::free(each->data);
        *each = {};
    }
    buffer_count = 0;
}

class Queue {
public:
    Queue(TPosition position, int depth) : position_(position), depth_(depth) {}

    void init(int count, size_t size)
    {
        if (count < 1) fail("queue misuse", "a queue needs at least one buffer");
        count_ = count;
        first_ = buffers + buffer_count;
        while (count--) add_buffer(this, position_, size, Buffer::FREE);
    }

    template <typename T>
    AscendC::LocalTensor<T> AllocTensor(Call = Call("AllocTensor"))
    {
        if (!count_) fail("queue misuse", "InitBuffer was not called for this queue");
        for (Buffer* each = first_; each < first_ + count_; ++each) {
            if (each->state != Buffer::FREE) continue;
            std::memset(each->data, UNWRITTEN, each->size);
            each->state = Buffer::HELD;
            each->writer = Unit::NONE;
            return {{each, ++each->lease, 0}};
        }
        fail("queue misuse", "all %d buffers of the queue are taken; FreeTensor is missing", count_);
    }

    template <typename T>
    bool EnQue(const AscendC::LocalTensor<T>& tensor, Call = Call("EnQue"))
    {
        Buffer& buffer = own(tensor);
        if (waiting_count_ == depth_) fail("queue misuse", "the queue, of depth %d, is full", depth_);
        buffer.state = Buffer::QUEUED;
        waiting_[waiting_count_++] = &buffer;
        return true;
    }

    template <typename T>
    AscendC::LocalTensor<T> DeQue(Call = Call("DeQue"))
    {
        if (!waiting_count_) fail("queue misuse", "the queue is empty; EnQue is missing");
        Buffer* oldest = waiting_[0];
        std::memmove(waiting_, waiting_ + 1, --waiting_count_ * sizeof oldest);
        oldest->state = Buffer::HELD;
        ++synchronisations;
        return {{oldest, oldest->lease, 0}};
    }

    template <typename T>
    void FreeTensor(const AscendC::LocalTensor<T>& tensor, Call = Call("FreeTensor"))
    {
        own(tensor).state = Buffer::FREE;
    }

    bool HasTensorInQue() const { return waiting_count_ > 0; }
    bool VacantInQue() const { return waiting_count_ < depth_; }

private:
    Buffer& own(const LocalView& tensor) const
    {
        Buffer& buffer = buffer_of(tensor);
        if (buffer.owner != this) fail("queue misuse", "the tensor belongs to another queue or to a TBuf");
        return buffer;
    }

    TPosition position_;
    int depth_, count_ = 0, waiting_count_ = 0;
    Buffer* first_ = nullptr;
    Buffer* waiting_[MOST_QUEUE_BUFFERS_PER_POSITION];
};
}  // namespace standin

enum pipe_t { PIPE_S, PIPE_V, PIPE_M, PIPE_MTE1, PIPE_MTE2, PIPE_MTE3, PIPE_FIX, PIPE_ALL };
enum event_t { EVENT_ID0, EVENT_ID1, EVENT_ID2, EVENT_ID3, EVENT_ID4, EVENT_ID5, EVENT_ID6, EVENT_ID7 };
inline void pipe_barrier(pipe_t pipe) { standin::synchronisations += pipe == PIPE_ALL; }

namespace AscendC {
template <TPosition Source, TPosition Destination, int Depth>
struct TQueBind : standin::Queue {
    TQueBind() : Queue(Source == TPosition::GM ? Destination : Source, Depth) {}
};

template <TPosition Position, int Depth>
using TQue = TQueBind<Position, Position, Depth>;

template <TPosition Position = TPosition::VECCALC>
struct TBuf {
    template <typename T>
    LocalTensor<T> Get(uint32_t count = 0, standin::Call call = standin::Call("Get")) const
    {
        return GetWithOffset<T>(count, 0, call);
    }

    template <typename T>
    LocalTensor<T> GetWithOffset(uint32_t count, uint32_t offset,
                                 standin::Call = standin::Call("GetWithOffset")) const
    {
        if (!buffer) standin::fail("queue misuse", "InitBuffer was not called for this TBuf");
        const LocalTensor<T> tensor{{buffer, 0, offset}};
        tensor.first(count);
        return tensor;
    }

    standin::Buffer* buffer = nullptr;
};

enum class HardEvent {
    MTE2_V,
    V_MTE2,
    MTE3_V,
    V_MTE3,
    MTE2_MTE3,
    MTE3_MTE2,
    S_V,
    V_S,
    S_MTE2,
    MTE2_S,
    S_MTE3,
    MTE3_S,
    MTE2_MTE1,
    MTE1_MTE2,
    MTE1_M,
    M_MTE1,
    M_FIX,
    FIX_M,
    MTE2_FIX,
    FIX_MTE2,
    M_V,
    V_M,
};

struct TPipe {
    bool InitBuffer(standin::Queue& queue, int count, uint32_t size,
                    standin::Call = standin::Call("InitBuffer"))
    {
        queue.init(count, size);
        return true;
    }

    template <TPosition Position>
    bool InitBuffer(TBuf<Position>& scratch, uint32_t size, standin::Call = standin::Call("InitBuffer"))
    {
        scratch.buffer = standin::add_buffer(&scratch, Position, size, standin::Buffer::SCRATCH);
        return true;
    }

    void Reset(standin::Call = standin::Call("Reset")) { standin::release_buffers(); }
    int32_t FetchEventID(HardEvent) { return EVENT_ID0; }
};

inline TPipe* GetTPipePtr()
{
    static TPipe pipe;
    return &pipe;
}

template <pipe_t Pipe>
void PipeBarrier()
{
    pipe_barrier(Pipe);
}

template <HardEvent>
void SetFlag(int32_t)
{
}

template <HardEvent>
void WaitFlag(int32_t)
{
    ++standin::synchronisations;
}
}  // namespace AscendC
