// What the generated `main` calls: it loads tensors from the working folder, launches, and saves them.
#pragma once

#include <initializer_list>
#include <utility>

#include "kernel_operator.h"

namespace standin {
extern "C" unsigned alarm(unsigned) noexcept;  // unistd.h would take names that kernels use, such as `pipe`

constexpr int MARGIN_FILL = 0xa5;

inline uint8_t* allocate(const char* name, size_t size, int fill)
{
    const size_t total = round_up(size + 2 * Allocation::MARGIN, 512);
    auto* start = static_cast<uint8_t*>(std::aligned_alloc(512, total));
    if (!start) fail("out of memory", "%s needs %zu bytes", name, size);
    std::memset(start, MARGIN_FILL, total);
    allocations = new Allocation{{}, start + Allocation::MARGIN, size, allocations};
    std::snprintf(allocations->name, sizeof allocations->name, "%s", name);
    return static_cast<uint8_t*>(std::memset(allocations->data, fill, size));
}

inline uint8_t* load(const char* name, size_t size, const char* file)
{
    uint8_t* data = allocate(name, size, UNWRITTEN);
    if (std::FILE* stream = std::fopen(file, "rb")) {
        if (std::fread(data, 1, size, stream) != size) fail("short read", "%s", name);
        std::fclose(stream);
    }
    return data;
}

inline void save(const uint8_t* data, size_t size, const char* file)
{
    std::FILE* stream = std::fopen(file, "wb");
    if (!stream || std::fwrite(data, 1, size, stream) != size || std::fclose(stream))
        fail("short write", "%s", file);
}

inline uint8_t* tensor_list(const char* name, std::initializer_list<uint64_t> header,
                            std::initializer_list<uint8_t*> tensors)
{
    uint8_t* list = allocate(name, 8 * (header.size() + tensors.size()), 0);
    std::memcpy(list, header.begin(), 8 * header.size());
    std::memcpy(list + 8 * header.size(), tensors.begin(), 8 * tensors.size());
    return list;
}

// One entry of the case, ready to become whatever the kernel's parameter is.
struct Argument {
    enum Kind { TENSOR, SCALAR, SECOND_NAME };  // the last is the output entry of an in-place tensor
    Kind kind;
    const char* name;
    uint8_t* data;
    size_t size;
    long double value;
};

template <typename Parameter>
Parameter as_parameter(const Argument& argument)
{
    if constexpr (std::is_pointer_v<Parameter>) {
        return reinterpret_cast<Parameter>(argument.data);
    } else if constexpr (std::is_arithmetic_v<Parameter> || is_one_of<Parameter, half, bfloat16_t>) {
        if (argument.kind != Argument::SCALAR)
            reject("%s is a tensor, but the kernel takes a scalar there", argument.name);
        const Parameter value = static_cast<Parameter>(argument.value);
        if (std::is_integral_v<Parameter> && value != argument.value) {
            reject("the kernel's parameter for %s cannot hold %Lg", argument.name, argument.value);
        }
        return value;
    } else {
        Parameter value;
        if (argument.size != sizeof value) {
            reject("%s has %zu bytes, but the kernel takes a struct of %zu there", argument.name,
                   argument.size, sizeof value);
        }
        std::memcpy(&value, argument.data, sizeof value);
        return value;
    }
}

inline void check_margins()
{
    for (const Allocation* each = allocations; each; each = each->next) {
        for (size_t at = 0; at < Allocation::MARGIN; ++at) {
            if (each->data[each->size + at] != MARGIN_FILL || *(each->data - 1 - at) != MARGIN_FILL) {
                fail("buffer overflow", "the kernel wrote outside %s, which has %zu bytes", each->name,
                     each->size);
            }
        }
    }
}

template <typename... Parameters, size_t... Index>
void call(void (*kernel)(Parameters...), const Argument** arguments, std::index_sequence<Index...>)
{
    kernel(as_parameter<Parameters>(*arguments[Index])...);
}

// `spare` are those of `arguments`, at the end, that the kernel is free not to take.
template <typename... Parameters>
void run(void (*kernel)(Parameters...), std::initializer_list<Argument> arguments, size_t spare,
         bool blocks_are_a_guess)
{
    const size_t wanted = sizeof...(Parameters), listed = arguments.size() - spare;
    const Argument** chosen = new const Argument*[arguments.size()];
    size_t count = 0;
    for (const Argument& argument : arguments) {
        if (argument.kind != Argument::SECOND_NAME || wanted >= listed) chosen[count++] = &argument;
    }
    if (wanted > count || wanted < count - spare) {
        reject("the kernel takes %zu arguments, but the case gives %zu", wanted,
               wanted > count ? count : listed);
    }
    for (launch.block = 0; launch.block < launch.blocks; ++launch.block) {
        call(kernel, chosen, std::index_sequence_for<Parameters...>());
        Call::latest = {};
        release_buffers();
        check_margins();
        if (blocks_are_a_guess && !launch.asked_for_block) launch.blocks = 1;
    }
    save(reinterpret_cast<uint8_t*>(&launch.blocks), sizeof launch.blocks, "blocks");
}
}  // namespace standin
