#pragma once

#include <optional>

#include "vit/train/fit.hpp"
#include "vit/train/task.hpp"

#ifdef VIT_DEFINE_TRAIN
#include "vit/train/checkpoint.hpp"
#include "vit/train/run_folder.hpp"
#endif

namespace vit {

/// How a run was started, as its checkpoint says. What the release that wrote it did not yet have
/// keeps its default, which is to do as that release did.
struct SavedRun {
  Recipe recipe{};
  std::optional<ViTConfig> config{};  ///< of a whole model that the `Trainer` trains
  Settings settings{};                ///< `FitOptions::settings`
  bool fits_head = false;             ///< it is a `HeadTrainer`'s run, not a `Trainer`'s
};

/// Nothing if the folder has no checkpoint. Every rank gets what rank 0 finds.
VIT_API std::optional<SavedRun> read_saved_run(const Path& folder,
                                               Communicator& ranks = Communicator::alone());

#ifdef VIT_DEFINE_TRAIN

namespace detail {

inline Recipe read_recipe(const JsonValue& json) {
  Recipe recipe;
  Recipe::for_each_field(recipe, [&]<class T>(const char* name, T& field) {
    if (!json.has(name)) return;
    if constexpr (std::is_same_v<T, OptimizerKind>) {
      field = json[name].as<std::string>() == "Adam" ? OptimizerKind::adam : OptimizerKind::adamw;
    } else if constexpr (std::is_same_v<T, std::vector<float>>) {
      field = json[name].as_list<float>();
    } else if constexpr (std::is_same_v<T, std::uint64_t>) {  // a seed may use all its bits
      json[name].expect(json[name].json().is_number_unsigned(), "a whole number");
      field = json[name].json().get<std::uint64_t>();
    } else {
      json.read(name, field);
    }
  });
  return recipe;
}

}  // namespace detail

VIT_API std::optional<SavedRun> read_saved_run(const Path& folder, Communicator& ranks) {
  const Path path = folder / RunFolder::kCheckpoint;
  std::string content;
  fail_together(ranks, [&] {
    if (ranks.rank() == 0 && std::filesystem::exists(path))
      content = to_text(detail::read_checkpoint_json(SafetensorsFile(path)));
  });
  content = ranks.gather(content)[0];
  if (content.empty()) return std::nullopt;

  const Json json = parse_json(content, text(path));
  const JsonValue run(json, text(path));
  SavedRun saved{.recipe = detail::read_recipe(run["recipe"]), .fits_head = run.has("head_fit")};
  if (run.has("model") && run["model"].has("embed_dim")) {
    ViTConfig::for_each_field(saved.config.emplace(), [&](const char* name, auto& field) {
      run["model"].read(name, field);
    });
  }
  if (run.has("settings")) {
    for (const std::string& name : run["settings"].keys())
      saved.settings[name] = run["settings"][name].as<double>();
  }
  return saved;
}

#endif

}  // namespace vit
