/// A checkpoint is one fp32 safetensors file: the weights and Adam's moments as tensors, and all
/// else as JSON in its metadata. It does not depend on the device or on the number of ranks. For
/// `.impl.hpp` files alone.
#pragma once

#include <string>

#include "vit/train/run_identity.hpp"
#include "vit/train/run_state.hpp"

namespace vit {

class Checkpoint {
 public:
  Checkpoint(Path path, const Layer& model, const Recipe& recipe, const Dataset& data,
             const Dataset* validation)
      : path_(std::move(path)),
        identity_{{"model", identity::describe(model)},
                  {"recipe", identity::describe(recipe)},
                  {"data", identity::describe(data)}},
        probe_(identity::probe(data)),
        epochs_(recipe.epochs),
        updates_an_epoch_(recipe.updates_an_epoch(data.size())) {
    // The best epoch must be chosen on one set.
    if (validation != nullptr) identity_["data"]["validation"] = identity::describe(*validation);
  }

  void save(const RunState& state) const {
    Json run = identity_;
    run["format_version"] = kFormatVersion;
    run["sample_digest"] = identity::digest(probe_);
    run["output_digest"] = identity::output_digest(state.model, probe_);
    run.update(state.numbers());

    AtomicFile file(path_);
    write_safetensors(file, state.tensors(), {{kMetadataKey, to_text(run)}});
    file.commit();
  }

  /// Restores the state, with its model and optimizer, if the file is from this very run.
  void load(RunState& state) const {
    SafetensorsFile file(path_);
    require(file.metadata().contains(kMetadataKey), path_, " is not a checkpoint");
    const Json json = parse_json(file.metadata().at(kMetadataKey), text(path_));
    const JsonValue run(json, text(path_));
    expect_known_format(run["format_version"]);
    expect_same_run(run);

    file.read_into(state.tensors());
    state.model.mark_changed();
    require(identity::same_outputs(run["output_digest"].as<double>(),
                                   identity::output_digest(state.model, probe_)),
            "cannot resume ", path_,
            ", whose model was another: the same weights now give other outputs");
    state.read_numbers(run);
    run["history"].expect(std::ssize(state.history) <= epochs_, "within the run's epochs");
    run["epoch_so_far"]["updates"].expect(state.updates >= 0 && state.updates <= updates_an_epoch_,
                                          "within an epoch");
  }

 private:
  static constexpr const char* kMetadataKey = "vit.checkpoint";

  void expect_same_run(const JsonValue& run) const {
    Json defaults = identity::describe(ViTConfig{});  // for fields that the file leaves out
    defaults.update(identity::describe(Recipe{}));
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
    require(identity::same_samples(run["sample_digest"].as<double>(), identity::digest(probe_)),
            "cannot resume ", path_,
            ", whose data was another: the pixels or their augmentation have changed");
  }

  Path path_;
  Json identity_;
  Tensor probe_;
  Index epochs_;
  Index updates_an_epoch_;
};

}  // namespace vit
