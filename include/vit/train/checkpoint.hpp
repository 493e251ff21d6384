/// A checkpoint is one fp32 safetensors file: the weights and Adam's moments as tensors, and all
/// else as JSON in its metadata. For `.impl.hpp` files alone.
#pragma once

#include <cmath>
#include <numeric>
#include <string>

#include "vit/models/timm_config.hpp"
#include "vit/models/vision_transformer.hpp"
#include "vit/models/weights.hpp"
#include "vit/train/metrics.hpp"
#include "vit/train/training_step.hpp"

namespace vit {

/// Where a run stands.
struct RunState {
  History history{};  ///< the finished epochs
  Index updates = 0;  ///< of the unfinished epoch, as are the rest
  Totals totals{};
  double seconds = 0;
};

inline Json to_json(const EpochMetrics& metrics) {
  Json json = {{"epoch", metrics.epoch},
               {"train_loss", metrics.train_loss},
               {"train_accuracy", metrics.train_accuracy},
               {"seconds", metrics.seconds}};
  if (metrics.test_loss) json["test_loss"] = *metrics.test_loss;
  if (metrics.test_accuracy) json["test_accuracy"] = *metrics.test_accuracy;
  if (metrics.test_balanced_accuracy)
    json["test_balanced_accuracy"] = *metrics.test_balanced_accuracy;
  return json;
}

class Checkpoint {
 public:
  Checkpoint(Path path, Layer& model, Optimizer& optimizer, const Recipe& recipe,
             const Dataset& data, const Dataset* validation)
      : path_(std::move(path)),
        model_(model),
        optimizer_(optimizer),
        identity_{
            {"model", describe(model)}, {"recipe", describe(recipe)}, {"data", describe(data)}},
        probe_(first_samples(data)),
        epochs_(recipe.epochs),
        updates_an_epoch_(recipe.updates_an_epoch(data.size())) {
    // The best epoch must be chosen on one set.
    if (validation != nullptr) identity_["data"]["validation"] = describe(*validation);
  }

  void save(const RunState& state) const {
    Json run = identity_;
    run["format_version"] = kFormatVersion;
    run["sample_digest"] = digest(probe_);
    run["output_digest"] = output_digest();
    run["history"] = Json::array();
    for (const EpochMetrics& metrics : state.history) run["history"].push_back(to_json(metrics));
    run["epoch_so_far"] = {{"updates", state.updates},
                           {"loss", state.totals.loss},
                           {"correct", state.totals.correct},
                           {"seconds", state.seconds}};
    for (const auto& entry : optimizer_.flat().entries())
      run["adam_updates"][entry.parameter.name()] = entry.updates;

    AtomicFile file(path_);
    write_safetensors(file, tensors(), {{kMetadataKey, to_text(run)}});
    file.commit();
  }

  /// Restores the model and the optimizer, if the file is from this very run.
  RunState load() const {
    SafetensorsFile file(path_);
    require(file.metadata().contains(kMetadataKey), path_, " is not a checkpoint");
    const Json json = parse_json(file.metadata().at(kMetadataKey), text(path_));
    const JsonValue run(json, text(path_));
    expect_known_format(run["format_version"]);
    expect_same_run(run);

    RunState state;
    for (const JsonValue& epoch : run["history"].elements())
      state.history.push_back(read_metrics(epoch));
    const JsonValue so_far = run["epoch_so_far"];
    state.updates = so_far["updates"].as<Index>();
    state.totals = {so_far["loss"].as<double>(), so_far["correct"].as<double>()};
    state.seconds = so_far["seconds"].as<double>();
    run["history"].expect(std::ssize(state.history) <= epochs_, "within the run's epochs");
    so_far["updates"].expect(state.updates >= 0 && state.updates <= updates_an_epoch_,
                             "within an epoch");

    file.read_into(tensors());
    model_.mark_changed();
    require(std::abs(run["output_digest"].as<double>() - output_digest()) < 1e-3, "cannot resume ",
            path_, ", whose model was another: the same weights now give other outputs");
    for (auto& entry : optimizer_.flat().entries()) {
      entry.updates = run["adam_updates"][entry.parameter.name()].as<std::uint64_t>();
    }
    return state;
  }

 private:
  static constexpr const char* kMetadataKey = "vit.checkpoint";

  NamedTensors tensors() const {
    const auto& entries = optimizer_.flat().entries();
    NamedTensors all = named_weights(model_, "model.");
    for (const auto& entry : entries) {
      if (!entry.packed) continue;
      all["adam.mean." + entry.parameter.name()] = entry.mean;
      all["adam.variance." + entry.parameter.name()] = entry.variance;
    }
    return all;
  }

  static Json describe(const ViTConfig& config) {
    Json json;
    ViTConfig::for_each_field(config, [&](const char* name, auto value) { json[name] = value; });
    return json;
  }

  static Json describe(const Layer& model) {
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

  static Json describe(const Recipe& recipe) {
    Json json;
    recipe.for_each_field([&](const char* name, const auto& value) { json[name] = value; });
    return json;
  }

  static Json describe(const Dataset& data) {
    RandomKey hash;
    for (Index i = 0; i < data.size(); ++i) hash = hash[data.label(i)];
    return {{"samples", data.size()},
            {"shape", text(data.sample_shape())},
            {"hash_of_labels", hash.bits}};
  }

  static Tensor first_samples(const Dataset& data) {
    std::vector<Index> first(std::min<Index>(data.size(), 8));
    std::iota(first.begin(), first.end(), 0);
    return load_batch(data, first).images;
  }

  /// A random projection, scaled to about 1. Unlike a hash it survives another machine's rounding.
  static double digest(const Tensor& tensor) {
    Random random(RandomKey{});
    double projection = 0;
    double squares = 1;
    for (const double value : tensor.to_vector()) {
      projection += value * random.normal();
      squares += value * value;
    }
    return std::isfinite(squares) ? projection / std::sqrt(squares) : 0;
  }

  /// Tells apart models of a user's own whose tensors have the same names and shapes.
  /// It is taken in fp32, so that a run may go on in another precision.
  double output_digest() const {
    const DType precision = model_.precision();
    if (precision != DType::f32) model_.set_precision(DType::f32);
    const double result = digest(model_.forward(probe_.slice(0, 1)));
    if (precision != DType::f32) model_.set_precision(precision);
    return result;
  }

  void expect_same_run(const JsonValue& run) const {
    Json defaults = describe(ViTConfig{});  // for fields that the file leaves out
    defaults.update(describe(Recipe{}));
    for (const char* part : {"model", "recipe", "data"}) {
      std::vector<std::string> changes;
      for (const auto& [name, now] : identity_[part].items()) {
        const Json saved = run[part].has(name) ? run[part][name].json() : defaults[name];
        if (saved != now)
          changes.push_back(text(name, " was ", to_text(saved), " and is now ", to_text(now)));
      }
      require(changes.empty(), "cannot resume ", path_, ", whose ", part,
              " was another: ", join(changes, "; "));
    }
    require(std::abs(run["sample_digest"].as<double>() - digest(probe_)) < 1e-4, "cannot resume ",
            path_, ", whose data was another: the pixels or their augmentation have changed");
  }

  static EpochMetrics read_metrics(const JsonValue& json) {
    const auto optional = [&](const char* name) {
      return json.has(name) ? std::optional(json[name].as<double>()) : std::nullopt;
    };
    return {json["epoch"].as<int>(),
            json["train_loss"].as<double>(),
            json["train_accuracy"].as<double>(),
            optional("test_loss"),
            optional("test_accuracy"),
            json["seconds"].as<double>(),
            optional("test_balanced_accuracy")};
  }

  Path path_;
  Layer& model_;
  Optimizer& optimizer_;
  Json identity_;
  Tensor probe_;  // a few samples, augmented
  Index epochs_;
  Index updates_an_epoch_;
};

}  // namespace vit
