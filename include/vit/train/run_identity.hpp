/// What makes two runs the same: a resumed one and its checkpoint, or two ranks of one job.
#pragma once

#include <cmath>
#include <numeric>
#include <string>

#include "vit/core/communicator.hpp"
#include "vit/data/batch.hpp"
#include "vit/io/json.hpp"
#include "vit/models/image_model.hpp"
#include "vit/nn/lora.hpp"
#include "vit/train/classification.hpp"

namespace vit::detail::identity {

inline Json describe(const ViTConfig& config) {
  Json json;
  ViTConfig::for_each_field(config, [&](const char* name, auto value) { json[name] = value; });
  return json;
}

inline Json describe(const Layer& model) {
  Json json = Json::object();
  if (const ImageModel* whole = model.as_image_model()) {
    ViTConfig config = whole->config();
    config.mlp_dim = static_cast<int>(config.hidden_dim());
    json = describe(config);
    json.erase("mlp_ratio");
    json["patch_dropout"] = whole->patch_dropout();
  }
  const std::optional<LoraOptions> lora = lora_options(model);
  json["lora"] = lora ? text(*lora) : "none";
  json["trainable_parameters"] = count_parameters(model.parameters()).trainable;
  return json;
}

inline Json describe(const Task& task, const Recipe& recipe) {
  Json json = {{"task", task.name()}};
  Recipe::for_each_field(recipe, [&](const char* name, const auto& value) { json[name] = value; });
  json["optimizer"] = recipe.optimizer_name();
  return json;
}

inline Json describe(const Dataset& data) {
  RandomKey hash;
  for (Index i = 0; i < data.size() && !data.target_shape(); ++i) hash = hash[data.label(i)];
  return {{"samples", data.size()},
          {"shape", text(data.sample_shape())},
          {"hash_of_labels", hash.bits}};
}

/// Throws unless a checkpoint's `part` has all the values of `now`. `defaults` has those of the
/// fields that the file leaves out.
inline void expect_same(const Path& checkpoint, const char* part, const JsonValue& saved,
                        const Json& now, const Json& defaults) {
  std::vector<std::string> changes;
  for (const auto& [name, value] : now.items()) {
    const Json was = saved.has(name) ? saved[name].json() : defaults.value(name, Json());
    if (was != value)
      changes.push_back(text(name, " was ", to_text(was), " and is now ", to_text(value)));
  }
  require(changes.empty(), "cannot resume ", checkpoint, ", whose ", part,
          " was another: ", join(changes, "; "));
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
  const std::vector<DType> precisions = model.precisions();
  model.set_precision(DType::f32);
  const double result = digest(model.forward(samples.slice(0, 1)));
  model.set_precisions(precisions);
  return result;
}

/// Of a user's own model, which has no config to give its rates.
inline double dropout_digest(Layer& model, const Tensor& samples) {
  if (model.image_model() != nullptr || !model.keeps_samples_apart()) return 0;
  model.train();
  Tape tape({.key = RandomKey{}});
  const auto unsaved = tape.in_mode(Tape::Mode::paused);
  model.forward(samples.slice(0, 1), tape);
  return static_cast<float>(tape.dropout_digest());
}

/// Stands for every sample of a data set.
struct Contents {
  std::uint64_t hash = 0;  ///< of those that have a `content_hash`
  double digest = 0;       ///< of the others, as they are read
};

/// The result means nothing if `stop` was raised.
inline Contents contents(const Dataset& data, const std::atomic<bool>* stop = nullptr) {
  struct Sample {
    std::uint64_t hash = 0;
    double projection = 0;
    double squares = 0;
  };
  constexpr Index kChunk = 16;
  std::vector<Sample> samples(data.size());
  parallel_each(ceil_div(data.size(), kChunk), [&](Index chunk) {
    for (Index i = chunk * kChunk; i < std::min(data.size(), (chunk + 1) * kChunk); ++i) {
      if (stop != nullptr && *stop) return;
      const std::optional<std::uint64_t> hash = data.content_hash(i);
      samples[i].hash = hash.value_or(0);
      if (hash && !data.target_shape()) continue;
      Batch batch;
      try {
        batch = load_batch(data, {&i, 1});
      } catch (const Error&) {
        continue;  // the run will meet it, and say
      }
      for (const Tensor& part : {batch.images, batch.labels}) {
        if (part.dtype() != DType::f32) continue;
        const RandomKey signs = RandomKey{}[i][part.size()];
        std::uint32_t element = 0;
        for (const double value : part.values()) {
          samples[i].projection +=
              value * (static_cast<double>(signs.word(element++)) / 0x1p31 - 1);
          samples[i].squares += value * value;
        }
      }
    }
  });
  Sample all{.squares = 1};
  for (const Sample& sample : samples) {
    all.hash = RandomKey{all.hash}[sample.hash].bits;
    if (!std::isfinite(sample.squares)) continue;
    all.projection += sample.projection;
    all.squares += sample.squares;
  }
  return {all.hash, all.projection / std::sqrt(all.squares)};
}

/// Of a thousand or so of a weight's elements, which is enough to tell it from a fine-tuned one.
inline double weight_digest(const Tensor& weight) {
  const Tensor all = weight.borrowed().to(Device::cpu());
  std::vector<float> some;
  for (Index i = 0; i < all.size(); i += all.size() / 1024 | 1) some.push_back(all.data()[i]);
  return digest(Tensor::from(some));
}

inline bool same_weight(double digest, double other) { return std::abs(digest - other) < 1e-5; }

}  // namespace vit::detail::identity
