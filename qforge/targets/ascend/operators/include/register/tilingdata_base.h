// The older way to declare tiling data: with macros, in the host's folder.
#pragma once

#include "op_def_registry.h"

#define BEGIN_TILING_DATA_DEF(Name)                                                          \
    struct Name {                                                                            \
        size_t GetDataSize() const { return sizeof *this; }                                  \
        void SaveToBuffer(void* buffer, size_t capacity) const                               \
        {                                                                                    \
            standin::require_at_most("the size of the tiling data", sizeof *this, capacity); \
            std::memcpy(buffer, this, sizeof *this);                                         \
        }
#define TILING_DATA_FIELD_DEF(Type, name)         \
    Type name{};                                  \
    void set_##name(Type value) { name = value; } \
    Type get_##name() const { return name; }
#define TILING_DATA_FIELD_DEF_ARR(Type, count, name)                                \
    Type name[count]{};                                                             \
    void set_##name(const Type* values) { std::memcpy(name, values, sizeof name); } \
    Type* get_##name() { return name; }
#define END_TILING_DATA_DEF }
#define REGISTER_TILING_DATA_CLASS(Op, Type) using RegisteredTiling = Type;
