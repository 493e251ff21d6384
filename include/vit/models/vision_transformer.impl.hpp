/// A model's folder.
#pragma once

#include "vit/models/saved_config.hpp"
#include "vit/models/summary.hpp"
#include "vit/models/vision_transformer.hpp"
#include "vit/models/weights.hpp"

namespace vit {

VIT_API void VisionTransformer::save(const Path& folder, DType dtype) const {
  create_folder(folder);
  AtomicFile weights(folder / kWeightsFile);
  AtomicFile config(folder / kConfigFile);
  write_weights(weights, *this, dtype);
  config.write(to_text(write_saved_config(config_, info_), 2) + '\n');
  // Both are on the disk before either replaces a file of an earlier model.
  config.finish();
  weights.commit();
  config.commit();
}

VIT_API VisionTransformer VisionTransformer::load(const Path& folder) {
  const std::string source = text(folder / kConfigFile);
  const Json json = parse_json(read_file(folder / kConfigFile, kMostJsonBytes), source);
  const JsonValue document(json, source);
  require(is_saved_config(document), source, " was not written by vit: it has no \"vit\" key");
  const ViTConfig config = read_saved_config(document).checked(source);
  ModelInfo info = read_saved_info(document);

  // Before anything is allocated on the config's word.
  SafetensorsFile weights(folder / kWeightsFile);
  const Index expected = summarize(config).total_parameters;
  require(weights.elements() == expected, folder / kWeightsFile, " is of another model: it holds ",
          weights.elements(), " parameters, but ", kConfigFile, " describes ", expected);

  const ScopedValue uninitialized(detail::skip_initialization, true);
  VisionTransformer model(config);
  weights.read_into(named_weights(model));
  model.set_labels(std::move(info.labels));
  model.set_normalization(std::move(info.mean), std::move(info.deviation));
  return model;
}

}  // namespace vit
