/// Segmentation masks: grey images whose pixels are class numbers.
#pragma once

#include <array>
#include <cmath>
#include <numbers>
#include <string>
#include <string_view>

#include "vit/image/image_file.hpp"

#ifdef VIT_DEFINE_PIXELS
#include <zlib.h>

#include "vit/image/codecs/chunks.hpp"
#endif

namespace vit {

namespace detail {
VIT_API Image decode_mask(std::string_view bytes, const std::string& source);
}

/// The class numbers in a PNG file's bytes: its grey values, or its palette's indices, as Pascal
/// VOC has them. `source` names the bytes in errors.
inline Image decode_mask(std::string_view bytes, const std::string& source = "the mask") {
  expect_cpu_for_pixels();
  return detail::decode_mask(bytes, source);
}

inline Image load_mask(const Path& path) {
  return decode_mask(read_file(path, kMostImageFileBytes), text(path));
}

/// A bright colour, far in hue from those of the classes next to it.
inline std::array<std::uint8_t, 3> class_colour(int label) {
  std::array<std::uint8_t, 3> colour{};
  for (int channel = 0; channel < 3; ++channel) {
    const double turns = label * std::numbers::phi + channel / 3.0;
    const double level = std::clamp(0.5 + 0.8 * std::cos(2 * std::numbers::pi * turns), 0.0, 1.0);
    colour[channel] = static_cast<std::uint8_t>(level * (255 - 50 * (label % 3)));
  }
  return colour;
}

/// The image, with each pixel halfway to the colour of its class.
inline Image overlay_mask(const ImageView& image, const ImageView& mask) {
  require(mask.format() == PixelFormat::grey && mask.size() == image.size(),
          "overlay_mask: the mask must be grey, and of the image's size");
  std::array<std::array<std::uint8_t, 3>, 256> colours{};
  for (int label = 0; label < 256; ++label) colours[label] = class_colour(label);
  Image overlay(image, PixelFormat::rgb);
  for (Index y = 0; y < overlay.height(); ++y) {
    std::uint8_t* row = overlay.row(y);
    for (Index i = 0; i < overlay.row_bytes(); ++i)
      row[i] = static_cast<std::uint8_t>((row[i] + colours[mask.row(y)[i / 3]][i % 3]) / 2);
  }
  return overlay;
}

#ifdef VIT_DEFINE_PIXELS
namespace detail {

/// The same PNG with a palette whose colour i is the grey i, so that it decodes to its indices.
inline std::string with_index_palette(std::string_view png, int colours) {
  const auto big_endian = [](std::uint64_t number) {
    std::string digits;
    for (const int shift : {24, 16, 8, 0}) digits += static_cast<char>(number >> shift);
    return digits;
  };
  std::string palette = "PLTE";
  for (int i = 0; i < colours; ++i) palette.append(3, static_cast<char>(i));
  const auto checksum = crc32_z(0, reinterpret_cast<const Bytef*>(palette.data()), palette.size());

  std::string_view old;
  for_each_png_chunk(png, [&](std::string_view chunk, std::uint64_t /*checksum*/) {
    if (chunk.starts_with("PLTE")) old = chunk;
  });
  std::string changed(png);
  if (old.empty()) return changed;  // which the decoder refuses
  // A chunk lies between its length and its checksum, of 4 bytes each.
  return changed.replace(old.data() - png.data() - 4, old.size() + 8,
                         big_endian(palette.size() - 4) + palette + big_endian(checksum));
}

}  // namespace detail

VIT_API Image detail::decode_mask(std::string_view bytes, const std::string& source) {
  constexpr std::uint64_t kPalette = 3;  // the colour type
  const Bytes header{bytes};
  require(bytes.starts_with("\x89PNG") && header.part(12, 4) == "IHDR", source,
          " is not a PNG file, as a mask must be to keep its class numbers exactly");
  const std::uint64_t bits = header.number(24, 1);
  require(bits >= 1 && bits <= 8, source, " has ", bits, " bits a pixel; a mask has up to 8");
  const int values = 1 << bits;
  if (header.number(25, 1) == kPalette)
    return decode_image(with_index_palette(bytes, values), PixelFormat::grey, source);

  const Image rgb = decode_image(bytes, PixelFormat::rgb, source);
  const int step = 255 / (values - 1);  // the decoder spreads fewer bits over 0 to 255
  Image mask(rgb.size(), PixelFormat::grey);
  const std::uint8_t* pixel = rgb.row(0);
  for (std::uint8_t& label : mask.bytes()) {
    require(pixel[0] == pixel[1] && pixel[0] == pixel[2], source,
            " holds colours, not class numbers; convert it to a grey or palette PNG");
    label = static_cast<std::uint8_t>(pixel[0] / step);
    pixel += 3;
  }
  return mask;
}

#endif

}  // namespace vit
