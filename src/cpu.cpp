// The CPU's ops: the one file of vit::compiled that is built for a particular instruction set.
#include "vit/cpu/backend.impl.hpp"
