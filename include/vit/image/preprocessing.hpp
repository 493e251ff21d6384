#pragma once

#include <cmath>
#include <vector>

#include "vit/core/tensor.hpp"
#include "vit/image/colour.hpp"
#include "vit/image/digit.hpp"
#include "vit/image/geometry.hpp"

namespace vit {

/// How an image of any shape becomes one of the model's size.
enum class ResizeMode : std::uint8_t {
  crop,     ///< keeps its shape, and loses what sticks out
  stretch,  ///< keeps all of it, in another shape
  pad,      ///< keeps all of it and its shape, with a border of the mean colour
  digit,    ///< finds the ink, and brings it to MNIST's form
};
constexpr std::array<std::string_view, 4> names_of(ResizeMode /*type*/) {
  return {"crop", "stretch", "pad", "digit"};
}

/// What a model expects of its images. It is saved with the model.
struct Preprocessing {
  ResizeMode resize = ResizeMode::crop;
  Filter filter = Filter::bilinear;
  /// The image is resized to the model's size divided by this, and its middle is kept.
  double crop_share = 1;
  Centring centring = Centring::torchvision;
  /// By channel: the model takes (pixel / 255 - mean) / deviation.
  std::vector<double> mean{0.485, 0.456, 0.406};
  std::vector<double> deviation{0.229, 0.224, 0.225};
  /// `input` resizes floats and never rounds them to bytes, as DINOv3's image processor does.
  bool resizes_floats = false;

  /// Pixels from 0 to 1.
  static Preprocessing plain(int channels, ResizeMode resize = ResizeMode::crop) {
    return {.resize = resize,
            .mean = std::vector<double>(channels, 0),
            .deviation = std::vector<double>(channels, 1)};
  }

  const Preprocessing& checked(std::string_view who, int channels) const {
    require(std::ssize(mean) == channels && mean.size() == deviation.size(), who, ": ", mean.size(),
            " means and ", deviation.size(), " deviations for ", channels, " channels");
    for (std::size_t i = 0; i < mean.size(); ++i) {
      require(std::abs(mean[i]) < 1e9 && deviation[i] > 1e-9 && deviation[i] < 1e9, who,
              ": cannot normalise by a mean of ", mean[i], " and a deviation of ", deviation[i]);
    }
    require(crop_share >= 0.01 && crop_share <= 100, who, ": cannot crop a share of ", crop_share);
    return *this;
  }

  /// Sets `crop_share` so that an image is resized to exactly `resized` for a model of `kept`.
  void set_crop(ImageSize kept, ImageSize resized) {
    crop_share = static_cast<double>(kept.height) / static_cast<double>(resized.height);
    const auto comes_out_short = [&](Index crop, Index whole) {
      return static_cast<double>(crop) / crop_share < static_cast<double>(whole);
    };
    for (int step = 0; step < 4; ++step) {
      if (comes_out_short(kept.height, resized.height) ||
          comes_out_short(kept.width, resized.width))
        crop_share = std::nextafter(crop_share, 0);
    }
  }

  /// A drawing's ink may be in its alpha channel alone.
  PixelFormat format_to_load() const {
    return resize == ResizeMode::digit ? PixelFormat::rgba : PixelFormat::rgb;
  }

  /// The size to which an image is resized for a model of `size`; its own if every pixel matters.
  ImageSize size_needed(ImageSize image, ImageSize size) const {
    return resize == ResizeMode::digit || filter == Filter::nearest ? image : resized(image, size);
  }

  /// The image as the model sees it, before normalisation: RGB, or grey for one channel.
  Image fit(const ImageView& image, ImageSize size) const { return fit(ReducedView{image}, size); }

  Image fit(const ReducedView& image, ImageSize size) const {
    const PixelFormat format = model_format();
    if (resize == ResizeMode::digit) return {to_mnist_form(image.pixels, size), format};
    const bool converts_first = format == PixelFormat::grey || resize == ResizeMode::pad;
    if (converts_first && image.pixels.format() != format)
      return fit(image.with_pixels(Image(image.pixels, format)), size);

    const ImageSize whole = resized(image.size(), size);
    Image fitted = vit::resize(image, whole, filter, window(size, whole), border());
    return fitted.format() == format ? std::move(fitted) : Image(fitted, format);
  }

  /// The image as the model's input, a batch of one: [1, channels, height, width].
  Tensor input(const ReducedView& image, ImageSize size) const {
    const PixelFormat format = model_format();
    const bool in_floats = resizes_floats && resize != ResizeMode::digit;
    if (in_floats && image.pixels.format() != format)
      return input(image.with_pixels(Image(image.pixels, format)), size);

    Tensor batch = Tensor::empty({1, channels_of(format), size.height, size.width});
    if (in_floats) {
      const ImageSize whole = resized(image.size(), size);
      resize_as_floats(image, whole, filter, window(size, whole), border(), batch.values());
    } else {
      to_planes(fit(image, size), batch.values());
    }
    normalize({batch.values(), channels_of(format), size}, mean, deviation);
    return batch;
  }

  bool operator==(const Preprocessing&) const = default;

 private:
  PixelFormat model_format() const {
    require(mean.size() == 1 || mean.size() == 3,
            "preprocess: an image has 1 or 3 channels, and the model takes ", mean.size());
    return mean.size() == 1 ? PixelFormat::grey : PixelFormat::rgb;
  }

  /// What a model of `size` sees of an image that was resized to `whole`.
  Box window(ImageSize size, ImageSize whole) const {
    return centred(size, whole, resize == ResizeMode::pad ? Centring::torchvision : centring);
  }

  Fill border() const {
    Fill colour{};
    for (std::size_t i = 0; i < mean.size() && resize == ResizeMode::pad; ++i)
      colour[i] = static_cast<std::uint8_t>(std::nearbyint(255 * std::clamp(mean[i], 0.0, 1.0)));
    return colour;
  }

  /// The image's size before the crop, rounded as timm does.
  ImageSize resized(ImageSize image, ImageSize model) const {
    const auto uncropped = [&](Index side) {
      return std::max(std::floor(static_cast<double>(side) / crop_share), 1.0);
    };
    const double height = uncropped(model.height);
    const double width = uncropped(model.width);
    if (resize == ResizeMode::stretch)
      return {static_cast<Index>(height), static_cast<Index>(width)};
    if (resize == ResizeMode::crop && height == width)
      return with_short_side(image, static_cast<Index>(width));

    const double down = static_cast<double>(image.height) / height;
    const double across = static_cast<double>(image.width) / width;
    const double shrink =
        resize == ResizeMode::pad ? std::max(down, across) : std::min(down, across);
    const auto shrunk = [&](Index side) {
      return std::max<Index>(std::llrint(static_cast<double>(side) / shrink), 1);
    };
    return {shrunk(image.height), shrunk(image.width)};
  }
};

}  // namespace vit
