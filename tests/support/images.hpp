/// For the tests of decoding.
#pragma once

#include "support.hpp"

namespace vit::test {

inline double largest_difference(const Image& image, const Tensor& expected) {
  REQUIRE(Shape{image.height(), image.width(), 3} == expected.shape());
  double largest = 0;
  for (Index i = 0; i < expected.size(); ++i)
    largest = std::max(largest, std::abs(1.0 * image.bytes()[i] - expected.data()[i]));
  return largest;
}

inline double mean_difference(const Image& a, const Image& b) {
  REQUIRE(a.size() == b.size());
  double total = 0;
  for (std::size_t i = 0; i < a.bytes().size(); ++i) total += std::abs(a.bytes()[i] - b.bytes()[i]);
  return total / static_cast<double>(a.bytes().size());
}

/// Each start of the file is refused, or gives the whole file's pixels.
inline void check_cuts_of(const std::string& bytes) {
  for (std::size_t kept = 0; kept < bytes.size(); kept += 7) {
    try {
      const Image image = decode_image(bytes.substr(0, kept));  // it may have lost no pixel
      CHECK(image == decode_image(bytes));
    } catch (const Error& error) {
      CHECK_THAT(error.what(), Catch::Matchers::StartsWith("the image"));
    }
  }
}

/// Skips the test in a build whose JPEG decoder is stb_image.
inline void needs_libjpeg() {
#ifndef VIT_WITH_JPEG
  SKIP("this build has no libjpeg-turbo");
#endif
}

}  // namespace vit::test
