/// What makes two runs the same: a resumed one and its checkpoint, or two ranks of one job. For
/// `.impl.hpp` files alone.
#pragma once

#include <cmath>
#include <numeric>
#include <string>

#include "vit/core/communicator.hpp"
#include "vit/data/batch.hpp"
#include "vit/io/json.hpp"
#include "vit/models/vision_transformer.hpp"
#include "vit/train/recipe.hpp"

namespace vit::detail::identity {

inline Json describe(const ViTConfig& config) {
  Json json;
  ViTConfig::for_each_field(config, [&](const char* name, auto value) { json[name] = value; });
  return json;
}

inline Json describe(const Layer& model) {
  Json json = Json::object();
  if (const auto* transformer = dynamic_cast<const VisionTransformer*>(&model)) {
    ViTConfig config = transformer->config();
    config.mlp_dim = static_cast<int>(config.hidden_dim());
    json = describe(config);
    json.erase("mlp_ratio");
  }
  json["trainable_parameters"] = count_parameters(model.parameters()).trainable;
  return json;
}

inline Json describe(const Recipe& recipe) {
  Json json;
  recipe.for_each_field([&](const char* name, const auto& value) { json[name] = value; });
  return json;
}

inline Json describe(const Dataset& data) {
  RandomKey hash;
  for (Index i = 0; i < data.size(); ++i) hash = hash[data.label(i)];
  return {{"samples", data.size()},
          {"shape", text(data.sample_shape())},
          {"hash_of_labels", hash.bits}};
}

/// A few samples, augmented: the first ones, or with `spread` from all over the set.
inline Tensor probe(const Dataset& data, bool spread = false) {
  std::vector<Index> indices(std::min<Index>(data.size(), spread ? 32 : 8));
  for (Index i = 0; i < std::ssize(indices); ++i)
    indices[i] = spread ? (i + 1) * data.size() / std::ssize(indices) - 1 : i;
  return load_batch(data, indices).images;
}

/// A random projection, scaled to about 1. Unlike a hash it survives another machine's rounding.
inline double digest(const Tensor& tensor) {
  Random random(RandomKey{});
  double projection = 0;
  double squares = 1;
  for (const double value : tensor.to_vector()) {
    projection += value * random.normal();
    squares += value * value;
  }
  return std::isfinite(squares) ? projection / std::sqrt(squares) : 0;
}

inline bool same_samples(double digest, double other) { return std::abs(digest - other) < 1e-4; }
inline bool same_outputs(double digest, double other) { return std::abs(digest - other) < 1e-3; }

/// Tells apart models of a user's own whose tensors have the same names and shapes.
/// It is taken in fp32, so that a run may go on in another precision.
inline double output_digest(Layer& model, const Tensor& samples) {
  const DType precision = model.precision();
  if (precision != DType::f32) model.set_precision(DType::f32);
  const double result = digest(model.forward(samples.slice(0, 1)));
  if (precision != DType::f32) model.set_precision(precision);
  return result;
}

}  // namespace vit::detail::identity
