/// Images that were decoded at a fraction of their size, and still know the whole one's geometry.
#pragma once

#include "vit/core/function_ref.hpp"
#include "vit/core/parallel.hpp"
#include "vit/image/image.hpp"

namespace vit {

/// From an image's size, upright, to the size at which the caller will use it.
using SizeNeeded = FunctionRef<ImageSize(ImageSize)>;

/// Pixels that each stand for `factor` × `factor` of the original's.
struct ReducedView {
  ImageView pixels;
  int factor = 1;
  /// Where the original lies in `pixels` enlarged by `factor`. It falls short of an edge if
  /// `factor` does not divide its size.
  Box original{.size = pixels.size()};

  /// The original's.
  ImageSize size() const { return original.size; }
  Range rows() const { return {original.top, original.top + original.size.height}; }
  Range columns() const { return {original.left, original.left + original.size.width}; }

  /// A view of a box of the original.
  ReducedView part(const Box& box) const {
    const Index top = original.top + box.top;
    const Index left = original.left + box.left;
    const Box within{top % factor, left % factor, box.size};
    const ImageSize covering(ceil_div(within.top + box.size.height, factor),
                             ceil_div(within.left + box.size.width, factor));
    return {pixels.part({top / factor, left / factor, covering}), factor, within};
  }

  /// The same geometry, on a copy of the pixels in another format.
  ReducedView with_pixels(const ImageView& others) const { return {others, factor, original}; }
};

/// A `ReducedView` that owns its pixels.
struct ReducedImage {
  Image pixels;
  int factor = 1;
  Box original{.size = pixels.size()};

  ReducedView view() const& { return {pixels, factor, original}; }
  ReducedView view() const&& = delete;
};

}  // namespace vit
