// What a tiling function may ask about the chip.
#pragma once

#include "register/op_def_registry.h"

namespace platform_ascendc {
enum class CoreMemType { UB, L1, L0_A, L0_B, L0_C };

struct PlatformAscendC {
    explicit PlatformAscendC(const void*) {}
    uint32_t GetCoreNumAic() const { return __NPU_ARCH__ == 2201 ? 20 : __NPU_ARCH__ == 2002 ? 8 : 1; }
    uint32_t GetCoreNumAiv() const { return GetCoreNumAic() * (__NPU_ARCH__ == 2201 ? 2 : 1); }
    uint32_t GetCoreNum() const { return GetCoreNumAiv(); }
    uint32_t GetLibApiWorkSpaceSize() const { return 0; }
    void GetCoreMemSize(CoreMemType memory, uint64_t& size) const
    {
        size = standin::MEMORIES[int(memory)].capacity;
    }
};
}  // namespace platform_ascendc
