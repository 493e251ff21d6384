// vit::compiled: the loops over pixels, built for the same instruction set as the CPU's ops.
#include "vit/data/colour.impl.hpp"
#include "vit/data/geometry.impl.hpp"
#include "vit/data/grey_images.impl.hpp"
#include "vit/data/random_affine.impl.hpp"
#include "vit/io/image_file.impl.hpp"
