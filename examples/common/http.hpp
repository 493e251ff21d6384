#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include <vit/core/file.hpp>

namespace examples {

struct Request {
  std::string url;
  std::uint64_t most_bytes;
  std::string token{};  ///< sent to this URL's host alone, and not along a redirect to another
  /// Called with the bytes so far and in all (0 if unknown).
  std::function<void(std::uint64_t, std::uint64_t)> on_progress{};
};

struct Response {
  long status = 0;
  std::map<std::string, std::string>
      headers{};         ///< in lower case; the first of each, over all redirects
  std::string sha256{};  ///< of the body
};

/// Writes the body to `file`, which is whole if the status is 200. A transfer that breaks off, or
/// that Ctrl-C ends, throws.
Response http_get(const Request& request, vit::AtomicFile& file);

std::string sha256(std::string_view bytes);

}  // namespace examples
