#pragma once

#include "vit/core/api.hpp"
#include "vit/core/image.hpp"

namespace vit {

/// One digit, photographed, scanned or drawn, as MNIST would have it: light on black, 20 pixels at
/// its longest, with its centre of mass in the middle of `size`. Light ink on a dark ground works
/// too, and so does ink on a transparent one. A picture that has this form already is kept.
VIT_API Image to_mnist_form(const ImageView& picture, ImageSize size = 28);

}  // namespace vit

#ifndef VIT_COMPILED
#include "vit/data/digit.impl.hpp"
#endif
