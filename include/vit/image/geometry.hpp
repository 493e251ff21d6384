/// Resizing, cropping, flipping and turning images. For RGB and grey, the bytes are Pillow's.
#pragma once

#include <array>
#include <cstring>
#include <optional>
#include <span>

#include "vit/core/api.hpp"
#include "vit/image/image.hpp"
#include "vit/image/reduced.hpp"
#include "vit/image/resampling.hpp"

#ifdef VIT_DEFINE_PIXELS
#include "vit/image/line_mixer.hpp"
#endif

namespace vit {

/// A pixel, in the order of its image's channels.
using Fill = std::array<std::uint8_t, 4>;

/// The box `window` of the image resized to `size`; nothing else of it is computed. Where the
/// window leaves the image, it has `fill`.
VIT_API Image resize(const ReducedView& image, ImageSize size, Filter filter, const Box& window,
                     const Fill& fill = {});

inline Image resize(const ImageView& image, ImageSize size, Filter filter, const Box& window,
                    const Fill& fill = {}) {
  return resize(ReducedView{image}, size, filter, window, fill);
}

/// The same with no rounding to bytes, as torchvision resizes a tensor of floats with antialiasing.
/// Writes the pixels / 255 as [channels, height, width].
VIT_API void resize_as_floats(const ReducedView& image, ImageSize size, Filter filter,
                              const Box& window, const Fill& fill, std::span<float> planes);

inline Image resize(const ImageView& image, ImageSize size, Filter filter = Filter::bilinear) {
  return resize(image, size, filter, {.size = size});
}

/// Where the box leaves the image, it is black.
inline Image crop(const ImageView& image, const Box& box) {
  return resize(image, image.size(), Filter::nearest, box);
}

VIT_API Image flip_horizontally(const ImageView& image);

/// Counter-clockwise about the centre, from the nearest pixels. The corners come out black.
VIT_API Image rotate(const ImageView& image, double degrees);

/// The size with the same shape whose short side is `side`. The long one is rounded down.
inline ImageSize with_short_side(ImageSize size, Index side) {
  if (size.width <= size.height) return {side * size.height / size.width, side};
  return {side, side * size.width / size.height};
}

/// Where a box stands in the middle, when the margin is odd.
enum class Centring : std::uint8_t { torchvision, transformers };
constexpr std::array<std::string_view, 2> names_of(Centring /*type*/) {
  return {"torchvision", "transformers"};
}

inline Box centred(ImageSize size, ImageSize within, Centring centring = Centring::torchvision) {
  const auto offset = [centring](Index margin) {
    if (centring == Centring::transformers) return margin >> 1;  // down
    return margin < 0
               ? margin / 2
               : static_cast<Index>(std::nearbyint(0.5 * static_cast<double>(margin)));  // to even
  };
  return {offset(within.height - size.height), offset(within.width - size.width), size};
}

#ifdef VIT_DEFINE_PIXELS
namespace detail {

/// The rows and the columns of an image of `size` that are in `window`.
inline std::pair<Range, Range> visible_part(ImageSize size, const Box& window) {
  constexpr Index kFarthest = Index{1} << 48;
  require(size.height > 0 && size.width > 0 && std::max(size.height, size.width) < kFarthest,
          "resize: cannot resize to ", size.width, " by ", size.height);
  require(std::max(window.top, window.left) < kFarthest &&
              std::min(window.top, window.left) > -kFarthest,
          "resize: the window is out of reach");
  const auto [height, width] = window.size.checked("Image");
  return {{std::max<Index>(window.top, 0), std::min(window.top + height, size.height)},
          {std::max<Index>(window.left, 0), std::min(window.left + width, size.width)}};
}

}  // namespace detail

VIT_API Image resize(const ReducedView& image, ImageSize size, Filter filter, const Box& window,
                     const Fill& fill) {
  const auto [rows, columns] = detail::visible_part(size, window);
  const ImageView& pixels = image.pixels;
  Image result(window.size, pixels.format());
  const int channels = pixels.channels();
  if (ImageSize(rows.size(), columns.size()) != window.size) {
    for (std::size_t at = 0; at < result.bytes().size(); at += channels)
      std::copy_n(fill.begin(), channels, &result.bytes()[at]);
  }
  if (rows.size() <= 0 || columns.size() <= 0) return result;
  std::uint8_t* corner =
      result.row(rows.begin - window.top) + (columns.begin - window.left) * channels;

  // An axis that keeps its size is skipped.
  std::optional<detail::LineMixer> across;
  std::optional<detail::LineMixer> down;
  if (image.factor > 1 || size.width != pixels.width())
    across.emplace(Taps(image.columns(), image.factor, size.width, columns, filter));
  if (image.factor > 1 || size.height != pixels.height())
    down.emplace(Taps(image.rows(), image.factor, size.height, rows, filter));
  const Range from_rows = down ? down->inputs() : rows;
  const Range from_columns = across ? across->inputs() : columns;
  const ImageView source =
      pixels.part({from_rows.begin, from_columns.begin, {from_rows.size(), from_columns.size()}});

  if (across && down) {
    // The first pass rounds to bytes, so the order shows. This is Pillow 13's.
    const bool down_first =
        pixels.height() - size.height > std::max<Index>(2 * (pixels.width() - size.width), 0);
    Image between(down_first ? ImageSize(rows.size(), source.width())
                             : ImageSize(source.height(), columns.size()),
                  pixels.format());
    if (down_first) {
      detail::resize_columns(source, *down, between.row(0), between.row_bytes());
      detail::resize_rows(between, *across, corner, result.row_bytes());
    } else {
      detail::resize_rows(source, *across, between.row(0), between.row_bytes());
      detail::resize_columns(between, *down, corner, result.row_bytes());
    }
  } else if (across) {
    detail::resize_rows(source, *across, corner, result.row_bytes());
  } else if (down) {
    detail::resize_columns(source, *down, corner, result.row_bytes());
  } else {
    for (Index y = 0; y < rows.size(); ++y)
      std::copy_n(source.row(y), source.row_bytes(), corner + y * result.row_bytes());
  }
  return result;
}

VIT_API void resize_as_floats(const ReducedView& image, ImageSize size, Filter filter,
                              const Box& window, const Fill& fill, std::span<float> planes) {
  const auto [rows, columns] = detail::visible_part(size, window);
  const int channels = image.pixels.channels();
  const Index plane = window.size.height * window.size.width;
  require(std::ssize(planes) == channels * plane, "resize: ", channels, " planes of ", plane,
          " pixels do not fill ", planes.size(), " values");
  for (int channel = 0; channel < channels; ++channel)
    std::fill_n(&planes[channel * plane], plane, static_cast<float>(fill[channel]) / 255);
  if (rows.size() <= 0 || columns.size() <= 0) return;
  detail::mix_as_floats(
      image.pixels, Taps(image.rows(), image.factor, size.height, rows, filter),
      Taps(image.columns(), image.factor, size.width, columns, filter),
      &planes[(rows.begin - window.top) * window.size.width + columns.begin - window.left],
      window.size);
}

VIT_API Image flip_horizontally(const ImageView& image) {
  Image result(image.size(), image.format());
  detail::with_channels(image.channels(), [&, width = image.width()]<int Channels>() {
    for (Index y = 0; y < image.height(); ++y) {
      const std::uint8_t* from = image.row(y);
      std::uint8_t* to = result.row(y);
      for (Index x = 0; x < width; ++x)
        std::memcpy(to + x * Channels, from + (width - 1 - x) * Channels, Channels);
    }
  });
  return result;
}

VIT_API Image rotate(const ImageView& image, double degrees) {
  require(std::isfinite(degrees), "rotate: the angle is ", degrees);
  const double angle = std::fmod(degrees, 360) * std::numbers::pi / 180;
  const double cosine = std::cos(angle);
  const double sine = std::sin(angle);
  // Where each pixel's centre comes from, in Pillow's fixed point of 16 bits.
  const auto fixed = [](double value) {
    return static_cast<Index>(std::floor(value * 0x1p16 + 0.5));
  };
  const double half_width = 0.5 * static_cast<double>(image.width());
  const double half_height = 0.5 * static_cast<double>(image.height());
  const Index first_x =
      fixed(half_width + cosine * (0.5 - half_width) - sine * (0.5 - half_height));
  const Index first_y =
      fixed(half_height + sine * (0.5 - half_width) + cosine * (0.5 - half_height));

  Image result(image.size(), image.format());
  detail::with_channels(
      image.channels(), [&, source = image, c = fixed(cosine), s = fixed(sine)]<int Channels>() {
        const ImageView from = source;  // a local, which the bytes written cannot alias
        for (Index y = 0; y < from.height(); ++y) {
          std::uint8_t* to = result.row(y);
          Index at_x = first_x - y * s;
          Index at_y = first_y + y * c;
          for (Index x = from.width(); x > 0; --x, to += Channels, at_x += c, at_y += s) {
            if (at_x < 0 || at_y < 0 || at_x >> 16 >= from.width() || at_y >> 16 >= from.height())
              continue;
            std::memcpy(to, from.row(at_y >> 16) + (at_x >> 16) * Channels, Channels);
          }
        }
      });
  return result;
}

#endif

}  // namespace vit
