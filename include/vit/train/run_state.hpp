#pragma once

#include <set>

#include "vit/nn/weights.hpp"
#include "vit/train/history_files.hpp"
#include "vit/train/task.hpp"

namespace vit::detail {

inline std::set<std::string> frozen_names(const Layer& model) {
  std::set<std::string> names;
  for (const Parameter& parameter : model.parameters()) {
    if (!parameter.trainable()) names.insert(parameter.name());
  }
  return names;
}

/// Gives every rank the values that rank 0 has.
inline void broadcast(const NamedTensors& tensors, Communicator& ranks) {
  for (const auto& [name, tensor] : tensors) {
    const Tensor on_host = tensor.to(Device::cpu());
    ranks.broadcast(std::as_writable_bytes(on_host.values()));
    tensor.copy_from(on_host);
  }
}

/// All that changes as a run goes on: what a checkpoint keeps, and what rank 0 gives the others.
struct RunState {
  Layer& model;
  const Task& task;
  Optimizer& optimizer;
  Ema* ema;  ///< or null

  History history{};  ///< the finished epochs
  /// The first of them that was scored on the present validation set, and the best from there on.
  std::size_t first_comparable = 0;
  std::optional<std::size_t> best{};
  bool callback_due = false;  ///< `on_epoch` has not yet had the last of them

  Index updates = 0;             ///< of the unfinished epoch, as are the rest
  std::vector<double> totals{};  ///< the loss, then the task's statistics
  double seconds = 0;

  void end_epoch(const EpochMetrics& metrics) {
    history.push_back(metrics);
    consider_as_best(history.size() - 1);
    updates = 0;
    totals = {};
    seconds = 0;
  }

  bool is_out_of_patience(const Recipe& recipe) const {
    return recipe.patience > 0 && best && std::ssize(history) < recipe.epochs &&
           std::cmp_greater(history.size() - *best, recipe.patience);
  }

  bool is_over(const Recipe& recipe) const {
    return std::ssize(history) >= recipe.epochs || is_out_of_patience(recipe);
  }

  /// Runs `work` on the model that is scored and saved: with a moving average, that.
  void with_scored_model(FunctionRef<void()> work) const {
    ema != nullptr ? ema->with_average(work) : work();
  }

  /// The weights, their averages and Adam's moments themselves, not copies.
  NamedTensors tensors() const {
    const auto& entries = optimizer.flat().entries();
    NamedTensors all = named_weights(model, "model.");
    for (const auto& entry : entries) {
      if (!entry.packed && entry.updates == 0) continue;
      all["adam.mean." + entry.parameter.name()] = entry.mean;
      all["adam.variance." + entry.parameter.name()] = entry.variance;
    }
    if (ema == nullptr) return all;
    for (const auto& [parameter, average] : ema->averages())
      all["ema." + parameter.name()] = average;
    return all;
  }

  /// All but the tensors and the first `skipped` epochs.
  Json as_json(std::size_t skipped) const {
    Json json = {{"history", Json::array()},
                 {"first_comparable_epoch", first_comparable},
                 {"callback_due", callback_due},
                 {"frozen", frozen_names(model)},
                 {"epoch_so_far", {{"updates", updates}, {"seconds", seconds}}}};
    for (const EpochMetrics& metrics : std::span(history).subspan(skipped))
      json["history"].push_back(to_json(metrics));
    if (const ImageModel* whole = model.image_model()) {
      json["dropout"] = {whole->config().dropout, whole->config().drop_path};
      json["patch_dropout"] = whole->patch_dropout();
    }
    std::size_t k = 0;
    for (const std::string& name : total_names())
      json["epoch_so_far"][name] = totals.empty() ? 0 : totals[k++];
    for (const auto& entry : optimizer.flat().entries())
      json["adam_updates"][entry.parameter.name()] = entry.updates;
    if (ema != nullptr) json["ema_updates"] = ema->updates;
    return json;
  }

  /// Also sets what is frozen and the dropout rates, which `on_epoch` may have changed.
  void read_json(const JsonValue& json, History skipped) {
    history = std::move(skipped);
    for (const JsonValue& epoch : json["history"].elements()) history.push_back(read_epoch(epoch));
    first_comparable = json.value_or<std::size_t>("first_comparable_epoch", 0);
    best.reset();
    for (std::size_t i = first_comparable; i < history.size(); ++i) consider_as_best(i);
    callback_due = json.value_or("callback_due", false) && !history.empty();

    const JsonValue so_far = json["epoch_so_far"];
    updates = so_far["updates"].as<Index>();
    seconds = so_far["seconds"].as<double>();
    totals.clear();
    for (const std::string& name : total_names()) totals.push_back(so_far[name].as<double>());

    if (ImageModel* whole = model.image_model(); whole != nullptr && json.has("dropout")) {
      const std::vector<double> rates = json["dropout"].as_list<double>();
      json["dropout"].expect(rates.size() == 2, "two rates");
      whole->set_dropout(rates[0], rates[1]);
      whole->set_patch_dropout(json.value_or("patch_dropout", 0.0));
    }
    if (ema != nullptr) ema->updates = json["ema_updates"].as<std::uint64_t>();
    if (json.has("frozen")) {
      const std::vector<std::string> names = json["frozen"].as_list<std::string>();
      set_frozen({names.begin(), names.end()});
    }
    for (auto& entry : optimizer.flat().entries()) {
      entry.updates = json["adam_updates"][entry.parameter.name()].as<std::uint64_t>();
      if (entry.mean.defined() || entry.updates == 0) continue;
      entry.mean = entry.parameter.value().empty_like();  // of one that has been frozen since
      entry.variance = entry.mean.empty_like();
    }
  }

  void set_frozen(const std::set<std::string>& names) const {
    for (const Parameter& parameter : model.parameters())
      names.contains(parameter.name()) ? parameter.freeze() : parameter.unfreeze();
  }

  /// Makes every rank's state that of rank 0.
  void share(Communicator& ranks) {
    if (ranks.size() == 1) return;
    const auto of_rank_0 = [&](const std::string& own) {
      return ranks.gather(ranks.rank() == 0 ? own : "")[0];
    };
    const Json first = parse_json(of_rank_0(to_text(as_json(history.size()))), "rank 0");
    read_json({first, "rank 0"}, from_lines(of_rank_0(to_lines(history)), "rank 0"));
    broadcast(tensors(), ranks);
  }

 private:
  std::vector<std::string> total_names() const {
    std::vector<std::string> names = task.statistics();
    names.insert(names.begin(), "loss");
    return names;
  }

  void consider_as_best(std::size_t epoch) {
    const auto rank = [&](std::size_t i) {
      if (!history[i].test_loss) return std::pair(0.0, 0.0);  // there is no set to score
      const double merit = task.merit(history[i].test);
      return std::pair(std::isfinite(merit) ? merit : std::numeric_limits<double>::lowest(),
                       -*history[i].test_loss);
    };
    if (!best || rank(epoch) > rank(*best)) best = epoch;
  }
};

}  // namespace vit::detail
