// The state of a launch, and how it ends when the kernel breaks a rule.
#pragma once

#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <type_traits>

namespace standin {
struct Launch {
    int64_t block = 0;
    int64_t blocks = 1;
    bool asked_for_block = false;
    uint64_t tiling_key = 0;
};
inline Launch launch;

// The last parameter of every API function. Its default value notes the kernel's line for `fail`.
struct Call {
    explicit Call(const char* name, const char* file = __builtin_FILE(), int line = __builtin_LINE())
    {
        latest = {name, file, line};
    }
    struct Site {
        const char* name;
        const char* file;
        int line;
    };
    static inline Site latest{};
};

[[noreturn]] __attribute__((format(printf, 2, 3))) inline void fail(const char* kind, const char* format, ...)
{
    std::FILE* report = std::fopen("fault", "w");
    std::fprintf(report, "%s in block %lld", kind, static_cast<long long>(launch.block));
    const Call::Site& site = Call::latest;
    if (site.name) std::fprintf(report, ", %s at %s:%d", site.name, site.file, site.line);
    std::fprintf(report, ": ");
    va_list values;
    va_start(values, format);
    std::vfprintf(report, format, values);
    va_end(values);
    std::exit(EXIT_FAILURE);
}

// For a case that does not fit the code, which is no fault of the kernel.
template <typename... Values>
[[noreturn]] void reject(const char* format, Values... values)
{
    std::fprintf(std::fopen("misfit", "w"), format, values...);
    std::exit(EXIT_FAILURE);
}

inline void expect(bool holds, const char* name, const char* file, int line, const char* condition)
{
    Call here(name, file, line);
    if (!holds) fail("failed assertion", "%s", condition);
}

inline void require_at_most(const char* parameter, uint64_t value, uint64_t limit)
{
    if (value > limit)
        fail("bad parameter", "%s is %zu, over its limit of %zu", parameter, size_t(value), size_t(limit));
}

template <typename T, typename... Options>
constexpr bool is_one_of = (std::is_same_v<T, Options> || ...);

constexpr size_t round_up(size_t value, size_t multiple)
{
    return (value + multiple - 1) / multiple * multiple;
}
}  // namespace standin
