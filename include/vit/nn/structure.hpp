#pragma once

#include <string>
#include <typeindex>
#include <vector>

#include "vit/nn/linear.hpp"

namespace vit {

/// All about a layer but its weights' values, which LoRA adapters count as. Two that are equal
/// compute the same function.
class Structure {
 public:
  explicit Structure(const Layer& layer) { add("", layer); }

  /// The first way in which this differs from `expected`, or nothing.
  std::string difference_from(const Structure& expected) const {
    const auto [own, other] =
        std::mismatch(parts_.begin(), parts_.end(), expected.parts_.begin(), expected.parts_.end());
    if (own == parts_.end()) return other == expected.parts_.end() ? "" : "it lacks " + other->path;
    if (other == expected.parts_.end() || own->path != other->path || own->type != other->type)
      return "it has another " + own->path;
    return text(own->path, " has ", own->settings,
                other->settings.empty() ? "" : ", not " + other->settings);
  }

 private:
  struct Part {
    std::string path;
    std::type_index type;
    std::string settings;

    bool operator==(const Part&) const = default;
  };

  void add(const std::string& path, const Layer& layer) {
    parts_.push_back({path, typeid(layer), layer.settings()});
    const auto below = [&](std::string_view name) {
      return path + (path.empty() || name.empty() ? "" : ".") + std::string(name);
    };
    layer.list({[&](std::string_view name, const Parameter& parameter) {
                  if (typeid(layer) == typeid(Linear) && LoraAdapter::is_name(name)) return;
                  parts_.push_back(
                      {below(name), typeid(Parameter), text("the shape ", parameter.shape())});
                },
                [&](std::string_view name, Layer& sublayer) { add(below(name), sublayer); }});
  }

  std::vector<Part> parts_;
};

}  // namespace vit
