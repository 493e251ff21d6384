#pragma once

#include <concepts>
#include <functional>
#include <vector>

#include "vit/core/tensor.hpp"
#include "vit/image/colour.hpp"
#include "vit/image/reduced.hpp"

namespace vit {

template <class Step>
concept PixelTransform = std::invocable<const Step&, Image, Random&>;
template <class Step>
concept FloatTransform = std::invocable<const Step&, const Planes&, Random&>;

/// A transform on pixels that can start from a reduced image. `size_needed` gets a copy of the
/// stream from which the transform will then draw.
template <class Step>
concept ShrinkingTransform = requires(const Step& step, ReducedView image, Random& random) {
  step.size_needed(ImageSize{}, random);
  step(image, random);
};

/// Transforms, one after the other. Between those on pixels and those on floats, the image is
/// divided by 255 and laid out as [channels, height, width]: torchvision's `ToTensor`.
class Compose {
 public:
  template <class... Steps>
  requires((PixelTransform<Steps> || FloatTransform<Steps>)&&...) Compose(Steps... steps) {
    (add(std::move(steps)), ...);
  }

  template <PixelTransform Step>
  void add(Step step) {
    require(on_floats_.empty(),
            "Compose: a transform on pixels cannot follow one on floats, such as Normalize");
    if (on_pixels_.size() == leading_greys_) {
      if constexpr (std::same_as<Step, Grayscale>) ++leading_greys_;
      if constexpr (ShrinkingTransform<Step>) {
        size_needed_ = std::bind_front(&Step::size_needed, step);
        shrink_ = step;
      }
    }
    on_pixels_.emplace_back(std::move(step));
  }

  template <FloatTransform Step>
  void add(Step step) {
    on_floats_.emplace_back(std::move(step));
  }

  /// The first half.
  Image pixels(Image image, Random& random) const {
    for (const auto& step : on_pixels_) image = step(std::move(image), random);
    return image;
  }

  /// The size at which the steps need an image: its own, unless they start by resizing it.
  ImageSize size_needed(ImageSize image, const Random& random) const {
    return size_needed_ ? size_needed_(image, random) : image;
  }

  /// The first half, from an image that was decoded for `size_needed`.
  Image pixels(ReducedImage reduced, Random& random) const {
    if (reduced.factor == 1) return pixels(std::move(reduced.pixels), random);
    require(shrink_ != nullptr, "Compose: a reduced image needs steps that start by resizing it");
    if (leading_greys_ > 0) reduced.pixels = Grayscale{}(reduced.pixels, random);
    Image image = shrink_(reduced.view(), random);
    for (const auto& step : std::span(on_pixels_).subspan(leading_greys_ + 1))
      image = step(std::move(image), random);
    return image;
  }

  /// The second half, into `sample`.
  void floats(const Image& image, Random& random, std::span<float> sample) const {
    const Planes planes = to_planes(image, sample);
    for (const auto& step : on_floats_) step(planes, random);
  }

  /// Both, with draws from `manual_seed`'s stream: [channels, height, width].
  Tensor operator()(Image source) const {
    Random random(next_random_key());
    const Image image = pixels(std::move(source), random);
    Tensor sample = Tensor::empty({image.channels(), image.height(), image.width()});
    floats(image, random, sample.values());
    return sample;
  }

 private:
  friend class PreprocessingFinder;

  std::vector<std::function<Image(Image, Random&)>> on_pixels_;
  std::vector<std::function<void(const Planes&, Random&)>> on_floats_;

  // The first step that is not `Grayscale`, if it is a `ShrinkingTransform`.
  std::size_t leading_greys_ = 0;
  std::function<ImageSize(ImageSize, Random)> size_needed_;
  std::function<Image(const ReducedView&, Random&)> shrink_;
};

}  // namespace vit
