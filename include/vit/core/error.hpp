#pragma once

#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>

#include "vit/core/api.hpp"
#include "vit/core/function_ref.hpp"

namespace vit {

/// A name from a file, fit for a terminal: control characters become escapes such as \x1b.
inline std::string printable(std::string_view name) {
  std::string shown;
  for (const char letter : name) {
    const auto code = static_cast<unsigned char>(letter);
    if (code >= ' ' && code != 0x7f) {
      shown += letter;
    } else {
      shown += {'\\', 'x', "01234567"[code / 16], "0123456789abcdef"[code % 16]};
    }
  }
  return shown;
}

/// What the library throws for bad input. The message is one line: who, the cause and the value.
class Error : public std::runtime_error {
 public:
  explicit Error(std::string_view message) : std::runtime_error(printable(message)) {}
};

namespace detail {

/// Not inlined: a stream's set-up is a kilobyte of code, and there are hundreds of messages.
inline VIT_NEVER_INLINE std::string streamed(FunctionRef<void(std::ostream&)> write) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  write(out);
  return out.str();
}

}  // namespace detail

/// The parts, streamed into one string.
template <class... Parts>
std::string text(const Parts&... parts) {
  return detail::streamed([&](std::ostream& out) { (out << ... << parts); });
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
