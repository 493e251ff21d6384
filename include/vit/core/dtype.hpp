#pragma once

#include <cstddef>
#include <cstdint>
#include <ostream>
#include <type_traits>

namespace vit {

/// The type of a tensor's elements. Labels are `i32`; `f16` and `bf16` are for saved weights.
enum class DType : std::uint8_t { f32, f16, bf16, i32 };

constexpr std::size_t size_of(DType dtype) {
  return dtype == DType::f16 || dtype == DType::bf16 ? 2 : 4;
}

template <class T>
concept Element = std::is_same_v<T, float> || std::is_same_v<T, std::int32_t>;

template <Element T>
constexpr DType kDTypeOf = std::is_same_v<T, float> ? DType::f32 : DType::i32;

inline std::ostream& operator<<(std::ostream& out, DType dtype) {
  constexpr const char* kNames[] = {"fp32", "fp16", "bf16", "int32"};
  return out << kNames[static_cast<int>(dtype)];
}

}  // namespace vit
