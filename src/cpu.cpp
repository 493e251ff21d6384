// The CPU's ops, built for a particular instruction set.
#include "vit/cpu/backend.impl.hpp"
