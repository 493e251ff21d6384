/// What `image_train` does for labels in a CSV file: classes, tags or numbers.
#pragma once

#include <iostream>
#include <memory>

#include <vit/io/csv.hpp>

#include "image_flags.hpp"

namespace examples {

inline vit::TaskKind task_of(const vit::ImageModel& model) {
  if (model.problem_type() == vit::ProblemType::single_label) return vit::TaskKind::classification;
  return model.problem_type() == vit::ProblemType::multi_label ? vit::TaskKind::multi_label
                                                               : vit::TaskKind::regression;
}

/// From folders or from a CSV file. A model that is only scored says what the file's cells are.
inline vit::ImageSet read_images(const ImageFlags& flags, vit::ImageSetOptions options,
                                 const vit::ImageModel* model, bool scores_all) {
  options.task = vit::from_name<vit::TaskKind>(flags.task);
  std::error_code unreadable;  // reading it will tell
  if (!std::filesystem::is_regular_file(flags.data, unreadable)) {
    vit::require(
        options.task.value_or(vit::TaskKind::classification) == vit::TaskKind::classification,
        "--task ", flags.task, " needs a CSV file as --data, which ", flags.data, " is not");
    return scores_all ? vit::load_images_to_score(flags.data, options)
                      : vit::load_image_set(flags.data, options);
  }
  vit::require(!flags.folders_are_classes, "--folders-are-classes needs a folder as --data");
  if (flags.eval_only && model != nullptr) {
    vit::require(options.task.value_or(task_of(*model)) == task_of(*model), flags.model,
                 " is a model for ", task_of(*model), ", not for ", flags.task);
    options.task = task_of(*model);
  }
  const vit::Table table = vit::read_csv(flags.data);
  return scores_all ? vit::load_images_to_score(table, options)
                    : vit::load_image_set(table, options);
}

/// For tags and numbers. The model keeps its head if it has this task and these outputs, in any
/// order. To be scored, it may also know more tags than the data has.
inline void match_outputs(vit::VisionTransformer& model, vit::ImageSet& data,
                          const ImageFlags& flags) {
  const std::vector<std::string> names =
      (flags.eval_only ? data.validation : data.train).class_names;
  const bool same_names = std::ranges::is_permutation(names, model.labels());
  if (!flags.eval_only && !(same_names && task_of(model) == data.task))
    return model.reset_head(names);

  const auto is_known = [&](const std::string& name) {
    return std::ranges::count(model.labels(), name) > 0;
  };
  vit::require(
      data.task == vit::TaskKind::multi_label ? std::ranges::all_of(names, is_known) : same_names,
      flags.model, " gives ", vit::join(model.labels()), ", but ", flags.data, " has ",
      vit::join(names));
  const std::string whose = "the outputs of " + flags.model;
  data.validation = data.validation.relabelled(model.labels(), whose);
  if (!flags.eval_only || data.task == vit::TaskKind::regression)
    data.train = data.train.relabelled(model.labels(), whose);
}

/// A crop can cut a tag's object out, and a number may be a size, a place or a colour. So unless
/// the flags ask for more, tags get flips alone, numbers nothing, and both the whole image.
inline void keep_the_targets(ImageFlags& flags, const CLI::App& app, vit::TaskKind task,
                             const vit::ImageModel& model) {
  if (task == vit::TaskKind::classification) return;
  vit::require(flags.class_weights.empty(), "--class-weights is for classification, not ", task);
  if (flags.eval_only) return;
  if (flags.resize.empty() && model.preprocessing().resize != vit::ResizeMode::digit)
    flags.resize = model.preprocessing().resize == vit::ResizeMode::pad ? "pad" : "stretch";
  if (flags.resumed) return;  // with the settings of its checkpoint

  const auto by_default = [&](const char* flag, double& value, double mild) {
    if (app.count(flag) == 0) value = mild;
  };
  vit::Recipe& recipe = flags.preset.recipe;
  by_default("--label-smoothing", recipe.label_smoothing, 0);
  by_default("--mixup", recipe.mix.mixup, 0);
  by_default("--cutmix", recipe.mix.cutmix, 0);
  if (!flags.augment.empty()) return;
  vit::Augmentation& augmentation = flags.preset.augmentation;
  by_default("--crop-scale", augmentation.crop_scale, 1);
  by_default("--flip", augmentation.flip,
             task == vit::TaskKind::multi_label ? augmentation.flip : 0);
  by_default("--jitter", augmentation.jitter, 0);
  by_default("--hue", augmentation.hue, 0);
  by_default("--rotate", augmentation.rotation, 0);
  by_default("--erasing", augmentation.erasing, 0);
}

inline std::unique_ptr<vit::Task> make_task(vit::TaskKind task) {
  if (task == vit::TaskKind::classification) return std::make_unique<vit::Classification>();
  if (task == vit::TaskKind::multi_label) return std::make_unique<vit::MultiLabel>();
  return std::make_unique<vit::Regression>();
}

/// The first tags with their numbers of images, or the first targets with their ranges.
inline std::string describe_outputs(const vit::ImageSet& data) {
  constexpr std::size_t kMostShown = 20;
  const std::vector<std::string>& names = data.train.class_names;
  std::vector<std::string> parts;
  for (std::size_t k = 0; k < std::min(names.size(), kMostShown); ++k) {
    const auto value = [&](const vit::LabelledImages::Item& item) { return item.target[k]; };
    const auto [least, most] = std::ranges::minmax_element(data.train.items, {}, value);
    const auto count = [&](const vit::LabelledImages& images) {
      return std::ranges::count(images.items, 1.0F, value);
    };
    parts.push_back(vit::printable(names[k]) +
                    (data.task == vit::TaskKind::regression
                         ? vit::text(" (", value(*least), " to ", value(*most), ')')
                         : vit::text(" (", count(data.train), " + ", count(data.validation), ')')));
  }
  if (names.size() > kMostShown)
    parts.push_back(vit::text("and ", names.size() - kMostShown, " more"));
  return vit::text(data.task, ", ", names.size(), ": ", vit::join(parts));
}

/// `--eval-only`, for tags and numbers.
inline void print_output_scores(vit::VisionTransformer& model, const vit::ImageSet& data,
                                const vit::Dataset& scored, int batch_size) {
  std::unique_ptr<vit::Task> task = make_task(data.task);
  if (data.task == vit::TaskKind::regression && data.train.size() > 0) {
    std::vector<float> values;
    for (const auto& item : data.train.items)
      values.insert(values.end(), item.target.begin(), item.target.end());
    const auto targets = vit::Tensor::from(values, {data.train.size(), std::ssize(model.labels())});
    task = std::make_unique<vit::Regression>(vit::TensorDataset(targets, targets));
  }
  vit::expect_agreement(model, scored, ranks());
  const vit::Evaluation evaluation = vit::evaluate(model, *task, scored, batch_size, ranks());
  vit::require(std::isfinite(evaluation.loss), "the model's outputs are not finite");
  std::cout << task->describe(evaluation);
}

/// Adds where a run's model and data come from.
inline vit::Facts with_origins(const ImageFlags& flags, vit::Facts facts) {
  const std::string start =
      flags.model.empty() ? "random weights, from " + vit::utf8(flags.config_file) : flags.model;
  facts.insert(facts.begin(), {{"start", vit::printable(start)},
                               {"source", vit::printable(vit::utf8(flags.data))}});
  return facts;
}

}  // namespace examples
