/// torchvision's transforms, with its arguments and its distributions. Those on pixels are called
/// as `Image(Image, Random&)`, and those on floats as `void(Planes, Random&)`. Those that resize
/// also take a reduced image, and say beforehand what size they need: see `ShrinkingTransform`.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>

#include "vit/core/random.hpp"
#include "vit/image/colour.hpp"
#include "vit/image/preprocessing.hpp"

namespace vit {

/// The least and the most that a random draw may give.
struct Interval {
  double least = 0;
  double most = 0;

  double uniform(Random& random) const { return least + (most - least) * random.uniform(); }
  double log_uniform(Random& random) const {
    return least * std::pow(most / least, random.uniform());
  }

  void expect_positive(const char* what) const {
    require(least > 0 && least <= most && most < 1e9, what, " must be positive and in order, not ",
            least, " to ", most);
  }
};

/// To a height and a width, or with one number to that short side.
class Resize {
 public:
  explicit Resize(Index short_side, Filter filter = Filter::bilinear)
      : size_(short_side), keeps_shape_(true), filter_(filter) {}
  Resize(Index height, Index width, Filter filter = Filter::bilinear)
      : size_(height, width), filter_(filter) {}

  ImageSize size_needed(ImageSize image, Random /*random*/) const {
    return filter_ == Filter::nearest ? image : resized(image);
  }

  Image operator()(const ReducedView& image, Random& /*random*/) const {
    const ImageSize size = resized(image.size());
    return resize(image, size, filter_, {.size = size});
  }

  Image operator()(const Image& image, Random& random) const {
    return (*this)(ReducedView{image}, random);
  }

 private:
  friend class PreprocessingFinder;

  ImageSize resized(ImageSize image) const {
    return keeps_shape_ ? with_short_side(image, size_.checked("Resize").width) : size_;
  }

  ImageSize size_;
  bool keeps_shape_ = false;
  Filter filter_;
};

/// A model's own resizing and cropping, to this size.
struct Fit {
  Preprocessing preprocessing;
  ImageSize size;

  ImageSize size_needed(ImageSize image, Random /*random*/) const {
    return preprocessing.size_needed(image, size);
  }

  Image operator()(const ReducedView& image, Random& /*random*/) const {
    return preprocessing.fit(image, size);
  }

  Image operator()(const Image& image, Random& /*random*/) const {
    return preprocessing.fit(image, size);
  }
};

/// An image that is too small gets a black border.
struct CenterCrop {
  ImageSize size;

  Image operator()(const Image& image, Random& /*random*/) const {
    return crop(image, centred(size, image.size()));
  }
};

/// A random box, resized to `size`.
struct RandomResizedCrop {
  ImageSize size;
  Interval scale{0.08, 1};           ///< its share of the area
  Interval ratio{3.0 / 4, 4.0 / 3};  ///< its width over its height
  Filter filter = Filter::bilinear;

  Box choose(ImageSize within, Random& random) const {
    scale.expect_positive("RandomResizedCrop: scale");
    ratio.expect_positive("RandomResizedCrop: ratio");
    const auto height = static_cast<double>(within.height);
    const auto width = static_cast<double>(within.width);
    for (int attempt = 0; attempt < 10; ++attempt) {
      const double area = height * width * scale.uniform(random);
      const double aspect = ratio.log_uniform(random);
      const ImageSize box(std::llround(std::sqrt(area / aspect)),
                          std::llround(std::sqrt(area * aspect)));
      if (box.height < 1 || box.height > within.height || box.width < 1 || box.width > within.width)
        continue;
      return {random.below(within.height - box.height + 1),
              random.below(within.width - box.width + 1), box};
    }
    const ImageSize largest(std::clamp<Index>(std::llround(width / ratio.least), 1, within.height),
                            std::clamp<Index>(std::llround(height * ratio.most), 1, within.width));
    return centred(largest, within, Centring::transformers);
  }

  /// That of the whole image at the scale of the box that `random` will choose.
  ImageSize size_needed(ImageSize image, Random random) const {
    if (filter == Filter::nearest) return image;
    const ImageSize box = choose(image, random).size;
    size.checked("RandomResizedCrop");
    return {ceil_div(image.height * size.height, box.height),
            ceil_div(image.width * size.width, box.width)};
  }

  Image operator()(const ReducedView& image, Random& random) const {
    return resize(image.part(choose(image.size(), random)), size, filter, {.size = size});
  }

  Image operator()(const Image& image, Random& random) const {
    return (*this)(ReducedView{image}, random);
  }
};

struct RandomHorizontalFlip {
  double chance = 0.5;

  Image operator()(Image image, Random& random) const {
    return random.uniform() < chance ? flip_horizontally(image) : std::move(image);
  }
};

/// Each factor is drawn from 1 ± its limit, and the hue from ± its own. Their order is random.
struct ColorJitter {
  double brightness = 0;
  double contrast = 0;
  double saturation = 0;
  double hue = 0;

  Image operator()(Image image, Random& random) const {
    const auto factor = [&](double limit) {
      return static_cast<float>(Interval{std::max(1 - limit, 0.0), 1 + limit}.uniform(random));
    };
    std::array order{0, 1, 2, 3};
    for (int i = 3; i > 0; --i) std::swap(order[i], order[random.below(i + 1)]);
    for (const int step : order) {
      if (step == 0 && brightness != 0) adjust_brightness(image, factor(brightness));
      if (step == 1 && contrast != 0) adjust_contrast(image, factor(contrast));
      if (step == 2 && saturation != 0) adjust_saturation(image, factor(saturation));
      if (step == 3 && hue != 0)
        adjust_hue(image, static_cast<float>(Interval{-hue, hue}.uniform(random)));
    }
    return image;
  }
};

/// By up to `degrees` either way.
struct RandomRotation {
  double degrees = 0;

  Image operator()(const Image& image, Random& random) const {
    return rotate(image, Interval{-degrees, degrees}.uniform(random));
  }
};

struct Normalize {
  std::vector<double> mean;
  std::vector<double> deviation;

  void operator()(const Planes& planes, Random& /*random*/) const {
    normalize(planes, mean, deviation);
  }
};

/// Sets a random box to `value`.
struct RandomErasing {
  double chance = 0.5;
  Interval scale{0.02, 0.33};  ///< its share of the area
  Interval ratio{0.3, 3.3};    ///< its height over its width
  float value = 0;

  void operator()(const Planes& planes, Random& random) const {
    scale.expect_positive("RandomErasing: scale");
    ratio.expect_positive("RandomErasing: ratio");
    if (random.uniform() >= chance) return;
    const auto [height, width] = planes.size;
    for (int attempt = 0; attempt < 10; ++attempt) {
      const double area = static_cast<double>(height * width) * scale.uniform(random);
      const double aspect = ratio.log_uniform(random);
      const Index rows = std::llround(std::sqrt(area * aspect));
      const Index columns = std::llround(std::sqrt(area / aspect));
      if (rows >= height || columns >= width) continue;
      const Index top = random.below(height - rows + 1);
      const Index left = random.below(width - columns + 1);
      for (int channel = 0; channel < planes.channels; ++channel) {
        for (Index y = top; y < top + rows; ++y)
          std::fill_n(planes.plane(channel) + y * width + left, columns, value);
      }
      return;
    }
  }
};

}  // namespace vit
