/// Numbers for people to read.
#pragma once

#include <cmath>
#include <iomanip>
#include <string>

#include "vit/core/shape.hpp"

namespace vit {

/// 1234567 as "1,234,567".
inline std::string with_commas(Index number) {
  std::string digits = std::to_string(number);
  for (Index at = std::ssize(digits) - 3; at > 0; at -= 3) digits.insert(at, 1, ',');
  return digits;
}

inline std::string decimals(double value, int places) {
  return text(std::fixed, std::setprecision(places), value);
}
inline std::string percent(double share, int places = 2) {
  return decimals(100 * share, places) + '%';
}

/// "0.25 s", "42 s", "3:07" or "1:02:03".
inline std::string duration(double seconds) {
  if (seconds < 59.5) return decimals(seconds, seconds < 10 ? 2 : 0) + " s";
  const Index whole = std::llround(seconds);
  const auto two_digits = [](Index value) {
    return text(':', std::setfill('0'), std::setw(2), value % 60);
  };
  return whole < 3600 ? text(whole / 60, two_digits(whole))
                      : text(whole / 3600, two_digits(whole / 60), two_digits(whole));
}

}  // namespace vit
