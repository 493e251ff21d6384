#pragma once

#include <string>
#include <vector>

#include "vit/data/preprocessing.hpp"
#include "vit/models/config.hpp"
#include "vit/models/positions.hpp"

namespace vit {

/// What a saved model says about its inputs and outputs, besides its shape.
struct ModelInfo {
  std::vector<std::string> labels{};  ///< by class
  Preprocessing preprocessing{};
  PositionFilter position_filter = PositionFilter::antialiased;
};

inline std::vector<std::string> numbered_labels(Index classes) {
  std::vector<std::string> labels;
  for (Index label = 0; label < classes; ++label) labels.push_back(std::to_string(label));
  return labels;
}

/// All that a model folder's JSON files say.
struct ModelDescription {
  ViTConfig config{.dropout = 0};  ///< at the size of the stored position table
  ModelInfo info{};
  ImageSize input_size{};
  bool qkv_bias = true;
};

}  // namespace vit
