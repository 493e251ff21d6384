/// Changes of bytes seldom leave JSON valid, so half of the fuzzer's changes are to one value.
#pragma once

#include <vector>

#include <vit/core/random.hpp>
#include <vit/io/json.hpp>

namespace vit::fuzz {

inline void collect_values(Json& value, std::vector<Json*>& all) {
  all.push_back(&value);
  if (!value.is_structured()) return;
  for (Json& inner : value) collect_values(inner, all);
}

inline void change_one_value(Json& document, Random& random) {
  static const Json awkward = Json::parse(R"([0, 1, 2, 3, -1, 16.0, 0.5, 1e-30, 1e30, -1e308, 1023,
      4096, 65536, 1048576, 2147483647, 2147483648, 9007199254740992, 18446744073709551615, "",
      "../x.safetensors", "\u0000", null, true, false, [], {}, [0], [0, 0], [1, 1048576], [[]],
      [65536, 65536, 65536], {"height": 1, "width": 100000}, {"shortest_edge": 30000}])");
  std::vector<Json*> values;
  collect_values(document, values);
  const auto any_of = [&](auto& items) -> auto& {
    return items[random.below(static_cast<Index>(items.size()))];
  };
  Json& value = *any_of(values);
  const Index kind = random.below(4);
  if (kind == 0 && value.is_structured() && !value.empty()) {
    value.erase(std::next(value.begin(), random.below(static_cast<Index>(value.size()))));
  } else {
    value = Json(kind == 1 ? *any_of(values) : any_of(awkward));
  }
}

}  // namespace vit::fuzz
