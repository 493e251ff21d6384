/// For `.impl.hpp` files alone.
#pragma once

#include "vit/io/json.hpp"
#include "vit/models/weights.hpp"
#include "vit/train/metrics.hpp"
#include "vit/train/training_step.hpp"

namespace vit::detail {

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

/// All that changes as a run goes on: what a checkpoint keeps, and what rank 0 gives the others.
struct RunState {
  Layer& model;
  Optimizer& optimizer;
  History history{};  ///< the finished epochs
  Index updates = 0;  ///< of the unfinished epoch, as are the rest
  Totals totals{};
  double seconds = 0;

  void end_epoch(const EpochMetrics& metrics) {
    history.push_back(metrics);
    updates = 0;
    totals = {};
    seconds = 0;
  }

  /// The weights and Adam's moments themselves, not copies.
  NamedTensors tensors() const {
    const auto& entries = optimizer.flat().entries();
    NamedTensors all = named_weights(model, "model.");
    for (const auto& entry : entries) {
      if (!entry.packed) continue;
      all["adam.mean." + entry.parameter.name()] = entry.mean;
      all["adam.variance." + entry.parameter.name()] = entry.variance;
    }
    return all;
  }

  /// The history, the unfinished epoch's sums, and Adam's step counts.
  Json as_json() const {
    Json json = {{"history", Json::array()},
                 {"epoch_so_far",
                  {{"updates", updates},
                   {"loss", totals.loss},
                   {"correct", totals.correct},
                   {"seconds", seconds}}}};
    for (const EpochMetrics& metrics : history) json["history"].push_back(to_json(metrics));
    for (const auto& entry : optimizer.flat().entries())
      json["adam_updates"][entry.parameter.name()] = entry.updates;
    return json;
  }

  void read_json(const JsonValue& json) {
    history.clear();
    for (const JsonValue& epoch : json["history"].elements())
      history.push_back(read_metrics(epoch));
    const JsonValue so_far = json["epoch_so_far"];
    updates = so_far["updates"].as<Index>();
    totals = {so_far["loss"].as<double>(), so_far["correct"].as<double>()};
    seconds = so_far["seconds"].as<double>();
    for (auto& entry : optimizer.flat().entries())
      entry.updates = json["adam_updates"][entry.parameter.name()].as<std::uint64_t>();
  }

  /// Makes every rank's state that of rank 0.
  void share(Communicator& ranks) {
    if (ranks.size() == 1) return;
    const Json first =
        parse_json(ranks.gather(ranks.rank() == 0 ? to_text(as_json()) : "")[0], "rank 0");
    read_json({first, "rank 0"});
    for (const auto& [name, tensor] : tensors()) {
      const Tensor on_host = tensor.to(Device::cpu());
      ranks.broadcast(std::as_writable_bytes(on_host.values()));
      if (!tensor.device().is_host()) tensor.copy_from(on_host);
    }
    model.mark_changed();
  }

 private:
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
};

}  // namespace vit::detail
