// pointer_fields.h: finds the pointers in a kernel's argument struct.
//
// Brace initialisation flattens nested structs and arrays, so a list of values that turn into
// all ones for a pointer, and zero for anything else, makes a map of the struct.
#ifndef GL_EMU_POINTER_FIELDS_H
#define GL_EMU_POINTER_FIELDS_H
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>
#include <vector>

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmissing-braces"
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

namespace emu {

struct Marker {
    template <typename T, typename = std::enable_if_t<!std::is_aggregate_v<T>>>
    operator T() const {
        if constexpr (std::is_pointer_v<T>)
            return reinterpret_cast<T>(UINTPTR_MAX);
        else
            return T{};
    }
};

template <typename Args, size_t... Field>
auto marked(std::index_sequence<Field...>) -> decltype(Args{(void(Field), Marker{})...}) {
    return {(void(Field), Marker{})...};
}

template <typename Args, size_t Count, typename = void>
constexpr bool has_fields = false;
template <typename Args, size_t Count>
constexpr bool has_fields<Args, Count,
                          std::void_t<decltype(marked<Args>(std::make_index_sequence<Count>()))>> =
    true;

template <typename Args, size_t Least = 0, size_t Most = sizeof(Args)>
constexpr size_t count_fields() {
    constexpr size_t middle = (Least + Most + 1) / 2;
    if constexpr (Least == Most)
        return Least;
    else if constexpr (has_fields<Args, middle>)
        return count_fields<Args, middle, Most>();
    else
        return count_fields<Args, Least, middle - 1>();
}

template <typename Args>
std::vector<size_t> pointer_offsets() {
    static_assert(std::is_aggregate_v<Args> && std::is_trivially_copyable_v<Args>);
    /* It is static, so that its padding is zero. */
    static const Args map = marked<Args>(std::make_index_sequence<count_fields<Args>()>());
    std::vector<size_t> offsets;
    for (size_t at = 0; at + sizeof(uintptr_t) <= sizeof map; at += sizeof(uintptr_t)) {
        uintptr_t word = 0;
        memcpy(&word, reinterpret_cast<const char *>(&map) + at, sizeof word);
        if (word == UINTPTR_MAX)
            offsets.push_back(at);
    }
    return offsets;
}

} // namespace emu

#pragma GCC diagnostic pop
#endif
