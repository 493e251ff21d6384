#pragma once

/// A checkpoint is one fp32 safetensors file: the weights and Adam's moments as tensors, and all
/// else as JSON in its metadata. It does not depend on the device or on the number of ranks.

#include <string>

#include "vit/train/fit.hpp"
#include "vit/train/run_identity.hpp"
#include "vit/train/run_state.hpp"

namespace vit::detail {

inline constexpr int kCheckpointFormat = 2;
inline constexpr const char* kCheckpointKey = "vit.checkpoint";

inline Json read_checkpoint_json(const SafetensorsFile& file) {
  require(file.metadata().contains(kCheckpointKey), file.path(), " is not a checkpoint");
  Json json = parse_json(file.metadata().at(kCheckpointKey), text(file.path()));
  expect_format({json, text(file.path())}, kCheckpointFormat);
  return json;
}

/// A data set, or null, and what stands for its samples if they have been read.
struct KnownData {
  const Dataset* data = nullptr;
  std::optional<identity::Contents> contents{};
};

class Checkpoint {
 public:
  /// `state` has not been trained or loaded yet.
  Checkpoint(Path path, Path history, const RunState& state, const Recipe& recipe,
             const KnownData& train, const KnownData& validation, const Settings& settings)
      : path_(std::move(path)),
        archive_{std::move(history)},
        identity_{{"model", identity::describe(state.model)},
                  {"recipe", identity::describe(state.task, recipe)},
                  {"data", identity::describe(*train.data)},
                  {"contents", Json::object()},
                  {"frozen_at_start", frozen_names(state.model)},
                  {"start_digests", Json::object()}},
        probe_(identity::probe(*train.data)),
        epochs_(recipe.epochs),
        updates_an_epoch_(recipe.updates_an_epoch(train.data->size())) {
    if (validation.data != nullptr)
      identity_["data"]["validation"] = identity::describe(*validation.data);
    if (train.contents) identity_["contents"]["train"] = to_json(*train.contents);
    if (validation.contents) identity_["contents"]["validation"] = to_json(*validation.contents);
    if (!settings.empty()) identity_["settings"] = settings;
    if (train.data->streams()) identity_["jpeg_decoder"] = jpeg_decoder();
    identity_["dropout_digest"] = identity::dropout_digest(state.model, probe_);
    identity_["sample_digest"] = identity::digest(probe_);
    for (const Parameter& parameter : state.model.parameters())
      identity_["start_digests"][parameter.name()] = identity::weight_digest(parameter);
  }

  void save(const RunState& state) {
    archive_.update(state.history);
    Json run = identity_;
    run["output_digest"] = identity::output_digest(state.model, probe_);
    run["archived_history_bytes"] = archive_.bytes;
    run.update(state.as_json(archive_.epochs));
    const NamedTensors tensors = state.tensors();
    const bool as_at_start =  // `on_epoch` has changed nothing but values
        run["model"] == identity::describe(state.model) &&
        run["frozen"] == run["frozen_at_start"] && run.value("patch_dropout", 0.0) == 0 &&
        tensors.size() + 2 * run["frozen"].size() == 3 * state.model.parameters().size();
    const bool is_format_1 = as_at_start && archive_.bytes == 0 && state.first_comparable == 0 &&
                             state.task.name() == Classification::kName && state.ema == nullptr &&
                             run["recipe"]["patience"] == 0;
    run["format_version"] = is_format_1 ? 1 : kCheckpointFormat;

    AtomicFile file(path_);
    write_safetensors(file, tensors, {{kCheckpointKey, to_text(run)}});
    file.commit();
  }

  /// Restores the state, with its model and optimizer, if the file is from this very run. If not,
  /// the model stays as it was. False if its epochs were scored on another validation set.
  bool load(RunState& state) {
    SafetensorsFile file(path_);
    const Json json = read_checkpoint_json(file);
    const JsonValue run(json, text(path_));
    require(!run.has("head_fit"), "cannot resume ", path_,
            ": it fits the head alone, and this run trains by gradient steps");
    expect_same_run(run);
    expect_same_start(run, file, state.model);

    NamedTensors before;
    for (const auto& [name, weight] : named_weights(state.model))
      before[name] = weight.to(Device::cpu()).clone();
    const std::set<std::string> frozen_before = frozen_names(state.model);
    try {
      restore(run, file, state);
    } catch (const Error&) {
      for (const auto& [name, weight] : named_weights(state.model)) weight.copy_from(before[name]);
      state.set_frozen(frozen_before);
      throw;
    }
    if (identity_["contents"].empty())
      identity_["contents"] = json.value("contents", Json::object());
    if (run.has("settings")) identity_["settings"] = json["settings"];  // as the run was started
    identity_["model"].update(json["model"]);
    identity_["start_digests"] = json.value("start_digests", Json::object());
    identity_["frozen_at_start"] = json.value("frozen_at_start", identity_["frozen_at_start"]);
    return json["data"].value("validation", Json()) ==
               identity_["data"].value("validation", Json()) &&
           same_contents(run, "validation");
  }

 private:
  static Json to_json(const identity::Contents& contents) {
    return {{"hash", text(contents.hash)}, {"digest", contents.digest}};
  }

  /// Whether a digest of the samples, or of the outputs for them, is the saved one. Another JPEG
  /// decoder moves it by a few hundredths, where other images move it by about 1.
  bool same_digest(const JsonValue& run, double saved, double now,
                   bool (*same)(double, double)) const {
    const auto decoder = run.value_or<std::string>("jpeg_decoder", "stb_image");
    if (identity_.value("jpeg_decoder", decoder) == decoder) return same(saved, now);
    return std::abs(saved - now) < 0.15;
  }

  /// True also if the file does not say.
  bool same_contents(const JsonValue& run, const char* which) const {
    if (!run.has("contents") || !run["contents"].has(which) ||
        !identity_["contents"].contains(which))
      return true;
    const JsonValue saved = run["contents"][which];
    const Json& now = identity_["contents"][which];
    return saved["hash"].json() == now["hash"] &&
           same_digest(run, saved["digest"].as<double>(), now["digest"], identity::same_samples);
  }

  void expect_same_run(const JsonValue& run) const {
    Json defaults = identity::describe(ViTConfig{});  // for fields that the file leaves out
    defaults.update(identity::describe(Classification(), Recipe{}));
    defaults.update({{"lora", "none"}, {"patch_dropout", 0.0}});
    Json now = identity_;
    now["data"].erase("validation");
    // A model that is still in memory is as the run's `on_epoch` has left it.
    const Json& frozen = identity_["frozen_at_start"];
    const auto saved_as = [&](const char* key, const Json& value) {
      return run.has(key) && run[key].json() == value;
    };
    Json& model = now["model"];
    if (saved_as("frozen", frozen)) model.erase("trainable_parameters");
    if (saved_as("patch_dropout", model.value("patch_dropout", 0.0))) model.erase("patch_dropout");
    if (saved_as("dropout", {model.value("dropout", 0.0), model.value("drop_path", 0.0)})) {
      model.erase("dropout");
      model.erase("drop_path");
    }

    for (const char* part : {"model", "recipe", "data"})
      identity::expect_same(path_, part, run[part], now[part], defaults);
    require(!run.has("frozen") || saved_as("frozen", frozen) || saved_as("frozen_at_start", frozen),
            "cannot resume ", path_, ", whose model was another: other parameters were frozen");
    const double rates = identity_["dropout_digest"];
    require(run.value_or("dropout_digest", rates) == rates, "cannot resume ", path_,
            ", whose model was another: its dropout rates have changed");
    require(same_digest(run, run["sample_digest"].as<double>(), identity_["sample_digest"],
                        identity::same_samples) &&
                same_contents(run, "train"),
            "cannot resume ", path_,
            ", whose data was another: the pixels or their augmentation have changed");
  }

  /// Weights that were loaded for this run must be those that it started from, or has reached.
  /// Random ones say nothing.
  void expect_same_start(const JsonValue& run, const SafetensorsFile& file,
                         const Layer& model) const {
    if (!run.has("start_digests")) return;
    const JsonValue started = run["start_digests"];
    for (const Parameter& parameter : model.parameters()) {
      const std::string& name = parameter.name();
      const double digest = identity_["start_digests"][name];
      if (!parameter.is_as_loaded() ||
          identity::same_weight(started.value_or(name, digest), digest))
        continue;
      const auto has_reached = [&](const std::string& tensor) {
        const Tensor reached = Tensor::empty(parameter.value().shape());
        file.read(tensor, reached);
        return identity::same_weight(identity::weight_digest(reached), digest);
      };
      require(has_reached("model." + name) ||
                  (file.entries().contains("ema." + name) && has_reached("ema." + name)),
              "cannot resume ", path_, ", which started from another model: its ", name,
              " had other values");
    }
  }

  void restore(const JsonValue& run, const SafetensorsFile& file, RunState& state) {
    state.read_json(run, archive_.read(run.value_or<std::uint64_t>("archived_history_bytes", 0)));
    run["history"].expect(std::ssize(state.history) <= epochs_, "within the run's epochs");
    run["epoch_so_far"]["updates"].expect(state.updates >= 0 && state.updates <= updates_an_epoch_,
                                          "within an epoch");
    if (!run.has("frozen")) {  // such a file has no moments of a frozen parameter
      for (auto& entry : state.optimizer.flat().entries()) entry.updates *= entry.packed ? 1 : 0;
    }
    file.read_into(state.tensors());
    require(
        same_digest(run, run["output_digest"].as<double>(),
                    identity::output_digest(state.model, probe_), identity::same_outputs),
        "cannot resume ", path_,
        ", which is damaged, or whose model was another: the same weights now give other outputs");
  }

  Path path_;
  HistoryArchive archive_;
  Json identity_;
  Tensor probe_;
  Index epochs_;
  Index updates_an_epoch_;
};

}  // namespace vit::detail
