// A CPU stand-in for the Ascend C vector and basic matrix API. It runs a kernel's blocks one after
// another, and stops at the first thing that the chip would get wrong without saying so.
#pragma once

#include "standin/copies.h"
#include "standin/matrix.h"
#include "standin/queues.h"
#include "standin/vector.h"

#define __global__
#define __aicore__
#define __vector__
#define __cube__
#define __gm__
#define __ubuf__
#define GM_ADDR uint8_t*

// Kernels hide their `<<<...>>>` launch from a CPU build behind one of these.
#define ASCENDC_CPU_DEBUG 1
#define __CCE_KT_TEST__ 1

#define ASCEND_IS_AIC (true)
#define ASCEND_IS_AIV (true)
#define KERNEL_TASK_TYPE_DEFAULT(type)
#define ASSERT(condition) standin::expect((condition), "assertion", __FILE__, __LINE__, #condition)
#define ASCENDC_ASSERT(condition, ...) ASSERT(condition)

#define TILING_KEY_IS(key) (standin::launch.tiling_key == (key))
#define REGISTER_TILING_DEFAULT(Type) using RegisteredTiling = Type
#define GET_TILING_DATA(name, address) GET_TILING_DATA_WITH_STRUCT(RegisteredTiling, name, address)
#define GET_TILING_DATA_WITH_STRUCT(Type, name, address) Type name = standin::read_tiling<Type>(address)

namespace standin {
template <typename Tiling>
Tiling read_tiling(const void* address, Call = Call("GET_TILING_DATA"))
{
    Tiling tiling;
    std::memcpy(&tiling, global_bytes(address, sizeof tiling), sizeof tiling);
    return tiling;
}
}  // namespace standin

namespace AscendC {
constexpr int32_t ONE_BLK_SIZE = 32;

inline int64_t GetBlockIdx()
{
    standin::launch.asked_for_block = true;
    return standin::launch.block;
}
inline int64_t GetBlockNum() { return standin::launch.blocks; }
inline uint8_t* GetUserWorkspace(uint8_t* workspace) { return workspace; }

using std::printf;
}  // namespace AscendC

#define PRINTF printf
