// vit::compiled: the loops over pixels, built for the same instruction set as the CPU's ops.
#define VIT_DEFINE_PIXELS
#include "vit/data/grey_images.hpp"
#include "vit/image/colour.hpp"
#include "vit/image/geometry.hpp"
#include "vit/image/image_file.hpp"
#include "vit/image/mask.hpp"
#include "vit/image/random_affine.hpp"
