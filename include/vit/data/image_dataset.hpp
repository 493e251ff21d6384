#pragma once

#include <string>
#include <vector>

#include "vit/core/hash.hpp"
#include "vit/data/dataset.hpp"
#include "vit/data/labelled_images.hpp"
#include "vit/image/compose.hpp"
#include "vit/image/image_file.hpp"

#ifdef VIT_DEFINE_IO
#include "vit/image/preprocessing_finder.hpp"
#endif

namespace vit {

/// An item's `load` for a file. With it, `ImageDataset` decodes a large JPEG only as finely as its
/// transform needs.
struct ImageFileLoader {
  Path::string_type path;  ///< a `Path` takes several times the memory
  PixelFormat format = PixelFormat::rgb;

  Image operator()() const { return load_image(path, format); }

  ReducedImage reduced(SizeNeeded size_needed) const {
    return decode_reduced(read_file(path, kMostImageFileBytes), size_needed, format,
                          text(Path(path)));
  }
};

/// Images as a model's samples: each is loaded and transformed whenever it is read.
class ImageDataset : public Dataset {
 public:
  /// The transform must give every image the same size.
  ImageDataset(LabelledImages images, Compose transform)
      : images_(std::move(images)), transform_(std::move(transform)) {
    require(images_.size() > 0, "ImageDataset: there are no images");
    for (const LabelledImages::Item& item : images_.items) {
      require(item.target.size() == targets(), "ImageDataset: ", item.name, " has ",
              item.target.size(), " targets, and the first image ", targets());
    }
    Random random(RandomKey{});
    shape_ = shape_of(pixels(images_.items.front(), random));
  }

  Index size() const override { return images_.size(); }
  Shape sample_shape() const override { return shape_; }
  std::int32_t label(Index index) const override { return images_.items[checked(index)].label; }
  std::string name(Index index) const override { return images_.items[checked(index)].name; }
  std::vector<std::string> class_names() const override { return images_.class_names; }
  bool streams() const override { return true; }

  std::optional<std::uint64_t> content_hash(Index index) const override {
    const LabelledImages::Item& item = images_.items[checked(index)];
    if (!item.content_hash || targets() == 0) return item.content_hash;
    return RandomKey{*item.content_hash}[hash_bytes(item.target.data(), targets() * sizeof(float))]
        .bits;
  }

  std::optional<Shape> target_shape() const override {
    return targets() == 0 ? std::nullopt : std::optional(Shape{static_cast<Index>(targets())});
  }

  void read_target(Index index, Random& /*random*/, std::span<float> target) const override {
    std::ranges::copy(images_.items[checked(index)].target, target.begin());
  }

  VIT_API std::optional<Preprocessing> preprocessing(
      const std::optional<Preprocessing>& model) const override;

  void read(Index index, Random& random, std::span<float> sample) const override {
    const LabelledImages::Item& item = images_.items[checked(index)];
    const Image image = pixels(item, random);
    require(shape_of(image) == shape_, "ImageDataset: ", item.name, " becomes ", shape_of(image),
            " and the first image ", shape_, "; the transform must resize or crop them alike");
    transform_.floats(image, random, sample);
  }

 private:
  std::size_t targets() const { return images_.items.front().target.size(); }

  static Shape shape_of(const Image& image) {
    return {image.channels(), image.height(), image.width()};
  }

  Image pixels(const LabelledImages::Item& item, Random& random) const {
    const auto needed = [&](ImageSize whole) { return transform_.size_needed(whole, random); };
    const auto* file = item.load.target<ImageFileLoader>();
    ReducedImage image = file != nullptr ? file->reduced(needed) : ReducedImage{item.load()};
    try {
      return transform_.pixels(std::move(image), random);
    } catch (const Error& error) {
      fail(item.name, ": ", error.what());
    }
  }

  LabelledImages images_;
  Compose transform_;
  Shape shape_;
};

#ifdef VIT_DEFINE_IO

VIT_API std::optional<Preprocessing> ImageDataset::preprocessing(
    const std::optional<Preprocessing>& model) const {
  std::vector<Image> some;
  for (Index i = 0; i < size(); i += ceil_div(size(), 6)) {
    try {
      some.push_back(images_.items[i].load());
    } catch (const Error&) {
      if (i == 0) throw;  // the run will meet any other, and say
    }
  }
  return PreprocessingFinder(transform_, std::move(some), shape_).find(model);
}

#endif

}  // namespace vit
