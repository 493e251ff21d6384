// vit::compiled: threads and files.
#include "vit/core/os.impl.hpp"
#include "vit/core/parallel.impl.hpp"
#include "vit/data/digit.impl.hpp"
#include "vit/data/idx.impl.hpp"
#include "vit/data/image_folder.impl.hpp"
#include "vit/data/mnist.impl.hpp"
