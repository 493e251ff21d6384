#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "vit/core/api.hpp"

namespace vit {

/// What the library throws for bad input. The message is one line: who, the cause and the value.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The parts, streamed into one string.
template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return out.str();
}

template <class... Parts>
[[noreturn]] VIT_NEVER_INLINE void fail(const Parts&... parts) {
  throw Error(text(parts...));
}

/// Throws an `Error` made of the parts unless `holds`, in every build type.
template <class... Parts>
VIT_ALWAYS_INLINE void require(bool holds, const Parts&... parts) {
  if (!holds) [[unlikely]]
    fail(parts...);
}

inline void require_between(const char* what, double value, double least, double most) {
  require(value >= least && value <= most, what, " must be between ", least, " and ", most,
          ", not ", value);
}

/// The items, streamed with `separator` between them.
template <class Items>
std::string join(const Items& items, const char* separator = ", ") {
  std::string joined;
  const char* before = "";
  for (const auto& item : items) {
    joined += text(before, item);
    before = separator;
  }
  return joined;
}

}  // namespace vit
