#pragma once

#include <algorithm>
#include <memory>

#include "vit/core/image.hpp"
#include "vit/data/dataset.hpp"
#include "vit/data/idx.hpp"
#include "vit/data/random_affine.hpp"

namespace vit {

/// Square grey images, kept as bytes and read as [1, size, size] floats from 0 to 1.
/// Copies share the pixels.
class GreyImages : public Dataset {
 public:
  /// `images` is [N, side, side] and `labels` is [N].
  GreyImages(ByteArray images, ByteArray labels, std::vector<std::string> class_names = {}) {
    expect_cpu_for_pixels();
    require(images.shape.rank() == 3 && images.shape[1] == images.shape[2],
            "GreyImages: expected square images [count, side, side], not ", images.shape);
    require(labels.shape == Shape{images.shape[0]}, "GreyImages: there are ", images.shape[0],
            " images, but the labels have the shape ", labels.shape);
    for (const ByteArray* array : {&images, &labels}) {
      require(std::ssize(array->bytes) == array->shape.elements(),
              "GreyImages: ", array->bytes.size(), " bytes do not fill the shape ", array->shape);
    }
    side_ = padded_side_ = images.shape[1];
    stored_ = std::make_shared<const Stored>(
        Stored{std::move(images.bytes), std::move(labels.bytes), std::move(class_names)});
  }

  /// These images in the middle of a larger black square.
  GreyImages padded_to(Index side) const {
    require(side >= side_, "GreyImages: image size ", side,
            " is smaller than the images, which have ", side_, " pixels a side");
    GreyImages changed = *this;
    changed.padded_side_ = side;
    return changed;
  }

  /// These images, warped anew each time that they are read.
  GreyImages warped(const RandomAffine& warp) const {
    require(std::abs(warp.degrees) <= 180, "GreyImages: a rotation of ", warp.degrees,
            " degrees is not within 180");
    require(std::abs(warp.zoom) <= 0.9F, "GreyImages: a zoom of ", warp.zoom, " is not within 0.9");
    require(std::abs(warp.shift) <= static_cast<float>(padded_side_), "GreyImages: a shift of ",
            warp.shift, " is not within the image's ", padded_side_, " pixels");
    require_between("GreyImages: bend", warp.bend, 0, static_cast<double>(padded_side_));
    GreyImages changed = *this;
    changed.warp_ = warp;
    return changed;
  }

  Index size() const override { return std::ssize(stored_->labels); }
  Shape sample_shape() const override { return {1, padded_side_, padded_side_}; }
  std::int32_t label(Index index) const override { return stored_->labels[checked(index)]; }
  std::vector<std::string> class_names() const override { return stored_->class_names; }

  VIT_API void read(Index index, Random& random, std::span<float> sample) const override;

  void prefetch([[maybe_unused]] Index index) const override {
#ifdef __GNUC__
    const std::uint8_t* pixels = stored_->pixels.data() + index * side_ * side_;
    for (Index offset = 0; offset < side_ * side_; offset += 64)
      __builtin_prefetch(pixels + offset);
#endif
  }

 private:
  struct Stored {
    std::vector<std::uint8_t> pixels;
    std::vector<std::uint8_t> labels;
    std::vector<std::string> class_names;
  };

  std::shared_ptr<const Stored> stored_;
  Index side_ = 0;
  Index padded_side_ = 0;
  RandomAffine warp_;
};

}  // namespace vit

#ifndef VIT_COMPILED
#include "vit/data/grey_images.impl.hpp"
#endif
