/// A folder of images and a folder of their masks, as a data set for segmentation.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "vit/data/dataset.hpp"
#include "vit/data/image_folder.hpp"
#include "vit/image/colour.hpp"
#include "vit/image/mask.hpp"
#include "vit/nn/loss.hpp"

namespace vit {

/// What the numbers in masks mean.
struct MaskClasses {
  std::vector<std::string> names{};            ///< by number
  std::optional<std::int32_t> ignore_index{};  ///< of pixels that are neither learnt nor scored

  Index size() const { return std::ssize(names); }

  /// Each class's pixels. A number that means nothing is an error, which starts with `who`.
  template <class Label>
  std::vector<Index> count(std::string_view who, std::span<Label> mask) const {
    return count_labels(who, mask, size(), ignore_index);
  }
};

/// Each mask goes with the image that has its path, but for the extension. A sample is the whole
/// image stretched to one size, and its target [H, W] the mask's nearest pixels.
class MaskedImages : public Dataset {
 public:
  struct Pair {
    Image image;
    Image mask;
  };

  /// `settings` give the filter and the normalisation. Every pair is read once, so that a bad one
  /// is found now and not hours into a run.
  MaskedImages(const Path& images, const Path& masks, MaskClasses classes, Preprocessing settings,
               ImageSize size)
      : classes_(std::move(classes)),
        settings_(std::move(settings)),
        size_(size.checked("MaskedImages")) {
    settings_.resize = ResizeMode::stretch;  // a crop would leave pixels of the mask unseen
    settings_.crop_share = 1;
    const auto image_files = files_by_name(images);
    for (const auto& [name, mask] : files_by_name(masks)) {
      require(image_files.contains(name), "the mask ", mask, " has no image of its name in ",
              images);
      items_.push_back({name, image_files.at(name), mask});
    }
    images_without_masks_ = std::ssize(image_files) - std::ssize(items_);
    parallel_each(std::ssize(items_), [&](Index index) { load(index); });
  }

  /// At their own size.
  Pair load(Index index) const {
    const Item& item = items_[checked_index("MaskedImages: sample", index, std::ssize(items_))];
    Pair pair{load_image(item.image), load_mask(item.mask)};
    require(pair.mask.size() == pair.image.size(), "the mask ", item.mask, " has ",
            pair.mask.width(), " by ", pair.mask.height(), " pixels, and its image ",
            pair.image.width(), " by ", pair.image.height());
    classes_.count(text(item.mask), pair.mask.bytes());
    return pair;
  }

  /// They are left out, so that the splits of a data set can share a folder of images.
  Index images_without_masks() const { return images_without_masks_; }

  Index size() const override { return std::ssize(items_); }
  Shape sample_shape() const override {
    return {std::ssize(settings_.mean), size_.height, size_.width};
  }
  std::optional<Shape> target_shape() const override { return Shape{size_.height, size_.width}; }
  /// The path within either folder, with no extension.
  std::string name(Index index) const override { return items_[checked(index)].name; }
  std::vector<std::string> class_names() const override { return classes_.names; }
  bool streams() const override { return true; }

  std::optional<Preprocessing> preprocessing(
      const std::optional<Preprocessing>& /*model*/) const override {
    return settings_;
  }

  void read(Index index, Random& /*random*/, std::span<float> sample) const override {
    const Image image = settings_.fit(load_image(items_[checked(index)].image), size_);
    normalize(to_planes(image, sample), settings_.mean, settings_.deviation);
  }

  void read_target(Index index, Random& /*random*/, std::span<float> target) const override {
    const Image mask = resize(load_mask(items_[checked(index)].mask), size_, Filter::nearest);
    std::ranges::copy(mask.bytes(), target.begin());
  }

 private:
  struct Item {
    std::string name;
    Path image;
    Path mask;
  };

  static std::map<std::string, Path> files_by_name(const Path& folder) {
    Skipped skipped;
    std::map<std::string, Path> files;
    for (const Path& file : find_images(folder, skipped)) {
      const auto [known, is_new] =
          files.emplace(utf8(file.lexically_relative(folder).replace_extension()), file);
      require(is_new, known->second, " and ", file, " have one name, so they cannot be paired");
    }
    require(skipped.unreadable.empty(), join(skipped.unreadable));
    require(!files.empty(), folder, " holds no images");
    return files;
  }

  MaskClasses classes_;
  Preprocessing settings_;
  ImageSize size_;
  std::vector<Item> items_;
  Index images_without_masks_ = 0;
};

}  // namespace vit
