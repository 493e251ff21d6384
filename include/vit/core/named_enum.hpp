/// An enumeration gets names, for files and flags, from an overload of `names_of` that lists them
/// in the order of its values.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <ostream>
#include <string_view>
#include <type_traits>

namespace vit {

template <class T>
concept NamedEnum = std::is_enum_v<T> && requires {
  names_of(T{});
};

template <NamedEnum T>
std::string_view name_of(T value) {
  return names_of(value).at(static_cast<std::size_t>(value));
}

template <NamedEnum T>
std::optional<T> from_name(std::string_view name) {
  const auto names = names_of(T{});
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) return std::nullopt;
  return static_cast<T>(found - names.begin());
}

template <NamedEnum T>
std::ostream& operator<<(std::ostream& out, T value) {
  return out << name_of(value);
}

}  // namespace vit
