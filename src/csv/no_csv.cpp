#include "vit/io/csv.hpp"

namespace vit {

bool reads_csv() { return false; }

Table parse_csv(std::string_view /*bytes*/, const Path& source) {
  fail("cannot read ", source, ": vit was built without libcsv");
}

}  // namespace vit
