/// The flags of `image_train`.
#pragma once

#include <exception>
#include <optional>
#include <string>

#include "common/resuming.hpp"
#include "common/training.hpp"
#include "image_presets.hpp"

namespace examples {

struct ImageFlags {
  vit::Path data;
  std::string task;
  std::optional<double> validation_share;
  bool verify = true;
  std::exception_ptr unverified_error;  ///< of an earlier try without `verify`
  bool folders_are_classes = false;
  bool group_duplicates = true;
  std::string model;
  vit::Path config_file;
  vit::ViTConfig config;
  vit::ImageSize image_size;
  bool freeze = false;
  vit::LoraOptions lora{.rank = 0};
  double patch_dropout = 0;
  bool eval_only = false;
  double merge_share = 0;
  bool recompute = false;
  std::string resize;
  std::string augment;
  std::vector<std::string> class_weights;
  ImagePreset preset;
  std::optional<vit::SavedRun> resumed;
  bool fits_head = false;  ///< to embeddings, and not by gradient steps

  void add_to(CLI::App& app) {
    add_path(app, "--data", data,
             "A folder for each class, perhaps under train/ and val/; a CSV file of images "
             "and labels; or CIFAR-10's binary files")
        ->required();
    app.add_option("--task", task, "What a CSV file's cells are; needed where they leave a doubt")
        ->check(CLI::IsMember({"classification", "multi-label", "regression"}));
    CLI::Option* pretrained = app.add_option(
        "--model", model, "A model to fine-tune: its folder, or its name on the Hugging Face hub");
    add_path(app, "--config", config_file,
             "A JSON file that describes a model to train from scratch")
        ->excludes(pretrained);
    app.add_flag("--freeze", freeze,
                 "Fit the head alone, to embeddings; with a recipe or augmentation flag, by "
                 "gradient steps")
        ->needs(pretrained);
    app.add_flag("--recompute", recompute, "Run each block again in backward, to save memory");
    CLI::Option* scoring =
        app.add_flag("--eval-only", eval_only,
                     "Score the model on the validation images, and train nothing")
            ->needs(pretrained);
    add_merging_option(app, merge_share)->needs(scoring);
    CLI::Option* adapters =
        app.add_option("--lora", lora.rank, "Train LoRA adapters of this rank, and the head")
            ->type_name("RANK")
            ->check(CLI::Range(1, 1 << 20))
            ->needs(pretrained)
            ->excludes(scoring, "--freeze");
    app.add_option("--lora-alpha", lora.alpha, "The update is scaled by alpha / rank; default: 16")
        ->needs(adapters);
    app.add_option("--patch-dropout", patch_dropout,
                   "Leave out this share of each image's patches in training, such as 0.5")
        ->type_name("SHARE")
        ->excludes(scoring);
    app.add_option("--resize", resize,
                   "How an image gets the model's shape; default: the model's own way, or crop")
        ->check(CLI::IsMember({"crop", "stretch", "pad"}));
    add_size_option(app, image_size, "Another input size than the model's own");
    app.add_option("--val-share", validation_share,
                   "Of each class, held out where there is no val/; default: 0.2; 0 trains on all");
    app.add_flag("--folders-are-classes", folders_are_classes,
                 "Take every folder in --data for a class, even if it looks like a split");
    app.add_flag(
        "--group-duplicates,!--no-group-duplicates", group_duplicates,
        "Where duplicates are many, hold out an image and its duplicates together; default: yes");
    app.add_flag("--verify,!--no-verify", verify,
                 "Decode every image first, to leave out damaged ones; default: yes");
    app.add_option("--class-weights", class_weights,
                   "'balanced', or a number for each class in the order of their names")
        ->delimiter(',');

    for (CLI::Option* flag : add_model_flags(app, config).get_options()) {
      if (!flag->check_lname("dropout") && !flag->check_lname("drop-path") &&
          !flag->check_lname("help"))
        flag->excludes(pretrained);
    }
    add_recipe_flags(app, preset.recipe);

    vit::Augmentation& values = preset.augmentation;
    CLI::App& group = *app.add_option_group("Augmentation", "The values override the level.");
    group.add_option("--augment", augment, "Default: light for fine-tuning, and full from scratch")
        ->check(CLI::IsMember({"none", "light", "full"}));
    group.add_option("--crop-scale", values.crop_scale,
                     "The least share of the area that a crop keeps");
    group.add_option("--flip", values.flip, "The chance of a mirror image");
    group.add_option("--jitter", values.jitter, "Of brightness, contrast and saturation");
    group.add_option("--hue", values.hue, "The largest change of hue, in turns");
    group.add_option("--rotate", values.rotation, "The largest rotation, in degrees");
    group.add_option("--erasing", values.erasing, "The chance of an erased box");
    app.callback([this] {
      vit::require(!model.empty() || !config_file.empty(),
                   "give --model to fine-tune, or --config to train from scratch");
    });
  }

  /// Sets `preset` and `config` to what the other flags imply.
  void choose_preset(bool is_cifar) {
    const ImagePreset from_scratch = is_cifar ? cifar_preset() : from_scratch_preset();
    preset = model.empty() ? from_scratch : freeze ? frozen_preset() : fine_tuning_preset();
    if (lora.rank != 0) preset = lora_preset();
    if (augment == "full") preset.augmentation = from_scratch.augmentation;
    if (augment == "light") preset.augmentation = vit::Augmentation::light();
    if (augment == "none") preset.augmentation = {};
    if (augment == "none" || augment == "light") preset.recipe.mix = {};
    if (resumed) preset = resumed_preset(*resumed, is_cifar);
    if (fits_head) preset.augmentation = {};
    if (config_file.empty()) return;
    config = vit::TransformerBuilder::from_file(
                 config_file,
                 is_cifar ? vit::ViTConfig{.image_size = 32, .patch_size = 4} : vit::ViTConfig{})
                 .config();
  }

  /// For the checkpoint.
  vit::Settings settings() const {
    vit::Settings all = settings_of(preset.augmentation);
    if (!augment.empty()) all["level " + augment] = 1;
    return all;
  }

  /// What the run was started with, unless `--augment` names another level than it did then.
  ImagePreset resumed_preset(const vit::SavedRun& saved, bool is_cifar) const {
    if (!augment.empty() && !saved.settings.empty() && !saved.settings.contains("level " + augment))
      return {saved.recipe, preset.augmentation};
    const std::string level = !augment.empty() ? augment : model.empty() ? "full" : "light";
    return {saved.recipe, saved_augmentation(saved, image_augmentation_in_0_1_0(level, is_cifar))};
  }

  /// The two model flags that a trained model can take too.
  void set_dropout_of(vit::VisionTransformer& transformer, const CLI::App& app) const {
    const vit::ViTConfig unsaid =
        resumed ? resumed->config.value_or(transformer.config()) : transformer.config();
    transformer.set_dropout(app.count("--dropout") > 0 ? config.dropout : unsaid.dropout,
                            app.count("--drop-path") > 0 ? config.drop_path : unsaid.drop_path);
  }

  /// By label, which need not be the order of the names.
  std::vector<float> class_weights_for(const vit::Dataset& training) const {
    const std::vector<std::string> names = training.class_names();
    if (class_weights.empty())
      return resumed ? resumed->recipe.class_weights : std::vector<float>{};
    if (class_weights == std::vector<std::string>{"balanced"})
      return vit::balanced_class_weights(training, std::ssize(names));
    vit::require(class_weights.size() == names.size(), "--class-weights needs 'balanced', or ",
                 names.size(), " numbers");
    std::vector<std::string> sorted = names;
    std::sort(sorted.begin(), sorted.end());
    std::vector<float> weights;
    for (const std::string& name : names) {
      const std::string& given =
          class_weights[std::lower_bound(sorted.begin(), sorted.end(), name) - sorted.begin()];
      std::istringstream in(given);
      vit::require(in >> weights.emplace_back() && in.eof(), "--class-weights: ", given,
                   " is not a number");
    }
    return weights;
  }
};

}  // namespace examples
