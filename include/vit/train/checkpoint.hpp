/// A checkpoint is one fp32 safetensors file: the weights and Adam's moments as tensors, and all
/// else as JSON in its metadata. It does not depend on the device or on the number of ranks. For
/// `.impl.hpp` files alone.
#pragma once

#include <string>

#include "vit/train/run_identity.hpp"
#include "vit/train/run_state.hpp"

namespace vit::detail {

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
    run["format_version"] = kFormat;
    run["sample_digest"] = identity::digest(probe_);
    run["output_digest"] = identity::output_digest(state.model, probe_);
    run.update(state.as_json());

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
    expect_format(run, kFormat);
    expect_same_run(run);

    state.read_json(run);
    run["history"].expect(std::ssize(state.history) <= epochs_, "within the run's epochs");
    run["epoch_so_far"]["updates"].expect(state.updates >= 0 && state.updates <= updates_an_epoch_,
                                          "within an epoch");
    const auto output_digest = run["output_digest"].as<double>();

    const NamedTensors weights = named_weights(state.model);
    NamedTensors before;
    for (const auto& [name, tensor] : weights) before[name] = tensor.to(Device::cpu()).clone();
    file.read_into(state.tensors());
    state.model.mark_changed();
    if (identity::same_outputs(output_digest, identity::output_digest(state.model, probe_))) return;
    for (const auto& [name, tensor] : weights) tensor.copy_from(before[name]);
    state.model.mark_changed();
    fail("cannot resume ", path_,
         ", which is damaged, or whose model was another: the same weights now give other outputs");
  }

 private:
  static constexpr int kFormat = 1;
  static constexpr const char* kMetadataKey = "vit.checkpoint";

  void expect_same_run(const JsonValue& run) const {
    Json defaults = identity::describe(ViTConfig{});  // for fields that the file leaves out
    defaults.update(identity::describe(Recipe{}));
    // Until an epoch has been scored, the validation set may change: a bad picture may be removed.
    const bool scored = !run["history"].elements().empty();
    for (const char* part : {"model", "recipe", "data"}) {
      std::vector<std::string> changes;
      for (const auto& [name, now] : identity_[part].items()) {
        const Json saved = run[part].has(name) ? run[part][name].json() : defaults[name];
        if (saved != now && (scored || name != "validation"))
          changes.push_back(text(name, " was ", to_text(saved), " and is now ", to_text(now)));
      }
      require(changes.empty(), "cannot resume ", path_, ", whose ", part,
              " was another: ", join(changes, "; "));
    }
    require(!scored || !run["data"].has("validation") || identity_["data"].contains("validation"),
            "cannot resume ", path_, " without keep_best: its best model would go stale");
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

}  // namespace vit::detail
