// vit::compiled: threads and files.
#define VIT_DEFINE_IO
#include "vit/core/os.hpp"
#include "vit/core/parallel.hpp"
#include "vit/data/idx.hpp"
#include "vit/data/image_folder.hpp"
#include "vit/data/image_table.hpp"
#include "vit/data/mnist.hpp"
#include "vit/image/digit.hpp"
