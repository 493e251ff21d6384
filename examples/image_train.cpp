// Trains or fine-tunes a Vision Transformer on folders of images, or on CIFAR-10.

#include <algorithm>
#include <iostream>
#include <string>

#include <vit/vit.hpp>

#include "common/hub.hpp"
#include "common/training.hpp"
#include "image_flags.hpp"
#include "image_freeze.hpp"
#include "image_tasks.hpp"
#include "imagenet_ids.hpp"

namespace {

using examples::ImageFlags;

vit::VisionTransformer new_model(const ImageFlags& flags, const vit::ImageSet& data) {
  vit::ViTConfig config = flags.config;
  config.num_classes = static_cast<int>(data.train.class_names.size());
  if (flags.image_size != 0) config.set_input_size(flags.image_size);
  vit::require(config.in_channels == 1 || config.in_channels == 3,
               "images have 1 or 3 channels, not the config's ", config.in_channels);
  vit::VisionTransformer model(config);
  vit::Preprocessing preprocessing{.crop_share = data.is_cifar ? 1 : 0.875};
  if (config.in_channels == 1) preprocessing.mean = preprocessing.deviation = {0.5};
  model.set_preprocessing(preprocessing);
  return model;
}

/// ImageNet's folders are named by WordNet id, and its models' labels by words that are not unique.
void match_labels_or_ids(vit::LabelledImages& images, const std::vector<std::string>& labels,
                         const std::string& whose) {
  const std::vector<std::string> ids = examples::imagenet_wordnet_ids();
  const auto id = std::ranges::find_first_of(images.class_names, ids);
  if (id == images.class_names.end() || std::ranges::count(labels, *id) > 0) {
    images = images.relabelled(labels, whose);
    return;
  }
  vit::require(examples::are_imagenet_labels(labels), *id, " is a class of ImageNet-1k, but ",
               whose, " are not its 1,000 classes in the standard order");
  images = images.relabelled(ids, "the WordNet ids of ImageNet-1k");
  images.class_names = labels;
}

/// The model keeps its head if the data has the same classes, or for `--eval-only` some of them.
void match_classes(vit::VisionTransformer& model, vit::ImageSet& data, const ImageFlags& flags) {
  if (data.task != vit::TaskKind::classification) return match_outputs(model, data, flags);
  const std::vector<std::string>& classes = data.train.class_names;
  if (!flags.eval_only && (!std::ranges::is_permutation(classes, model.labels()) ||
                           model.problem_type() == vit::ProblemType::regression))
    return model.reset_head(classes);
  vit::require(!model.labels().empty(), flags.model,
               " has no head, so there is nothing to evaluate");
  const std::string whose = "the labels of " + flags.model;
  if (flags.eval_only) return match_labels_or_ids(data.validation, model.labels(), whose);
  data.validation = data.validation.relabelled(model.labels(), whose);
  data.train = data.train.relabelled(model.labels(), whose);
}

void choose_resize(vit::VisionTransformer& model, vit::ResizeMode mode) {
  vit::Preprocessing preprocessing = model.preprocessing();
  if (mode == vit::ResizeMode::crop && preprocessing.resize == mode) return;
  preprocessing.resize = mode;
  preprocessing.crop_share = mode == vit::ResizeMode::crop ? 0.875 : 1;
  model.set_preprocessing(preprocessing);
}

/// So that the trained model gets the same pixels in timm.
void crop_as_timm_does(vit::VisionTransformer& model) {
  vit::Preprocessing preprocessing = model.preprocessing();
  preprocessing.centring = vit::Centring::torchvision;
  preprocessing.resizes_floats = false;
  model.set_preprocessing(preprocessing);
}

void report(const vit::Skipped& skipped) {
  const auto say = [](const std::string& reason) {
    std::clog << "image_train: skipped: " << vit::printable(reason) << '\n';
  };
  std::ranges::for_each(skipped.unreadable, say);
  std::ranges::for_each(skipped.folders, say);
  const std::size_t shown = std::min<std::size_t>(skipped.duplicates.size(), 10);
  std::for_each_n(skipped.duplicates.begin(), shown, say);
  if (shown < skipped.duplicates.size())
    say(vit::text(skipped.duplicates.size() - shown, " more duplicates"));
}

vit::ImageSet load_data(const ImageFlags& flags, const vit::VisionTransformer* model) {
  const auto format = model ? model->preprocessing().format_to_load() : vit::PixelFormat::rgb;
  const bool scores_all = flags.eval_only && !flags.validation_share;
  const vit::ImageSetOptions options{.validation_share = flags.validation_share.value_or(0.2),
                                     .verify = flags.verify,
                                     .format = format,
                                     .folders_are_classes = flags.folders_are_classes,
                                     .group_duplicates = flags.group_duplicates};
  vit::ImageSet data = read_images(flags, options, model, scores_all);
  if (flags.unverified_error && data.skipped.unreadable.empty())
    std::rethrow_exception(flags.unverified_error);
  report(data.skipped);
  if (!data.validation_split.empty()) {
    std::cout << "scoring the split " << data.validation_split << '\n';
  } else if (scores_all) {
    std::cout << "scoring all of " << vit::printable(vit::text(data.validation_source))
              << (data.is_cifar
                      ? ""
                      : "; if the model was trained on that, --val-share 0.2 scores those held out")
              << '\n';
  }
  const std::vector<std::string>& classes = data.train.class_names;
  vit::require(flags.eval_only || classes.size() > 1 || data.task != vit::TaskKind::classification,
               flags.data, " has only the class \"", vit::join(classes), "\"; training needs two");
  if (data.validation.size() > 0) return data;
  vit::require(options.validation_share == 0, flags.data,
               " has too few images to hold any out; a class needs two");
  vit::require(!flags.eval_only, "--val-share 0 leaves nothing to score");
  return data;
}

std::string describe(const vit::Skipped& skipped) {
  const auto duplicates = std::ssize(skipped.duplicates);
  return vit::text(skipped.hidden + skipped.other + std::ssize(skipped.unreadable) + duplicates,
                   ": ", skipped.hidden, " hidden, ", skipped.other, " not images, ",
                   skipped.unreadable.size(), " unusable, ", duplicates, " duplicates");
}

/// The first classes by name, with their numbers of images, and the range of the others'.
std::string describe_classes(const vit::ImageSet& data) {
  if (data.task != vit::TaskKind::classification) return examples::describe_outputs(data);
  constexpr std::size_t kMostShown = 20;
  const std::vector<std::string>& names = data.train.class_names;
  std::vector<vit::Index> training(names.size());
  std::vector<vit::Index> validation(names.size());
  for (const auto& item : data.train.items) ++training[item.label];
  for (const auto& item : data.validation.items) ++validation[item.label];
  const bool validates = data.validation.size() > 0;
  std::vector<std::string> parts;
  for (std::size_t i = 0; i < std::min(names.size(), kMostShown); ++i) {
    parts.push_back(vit::text(vit::printable(names[i]), " (", training[i],
                              validates ? vit::text(" + ", validation[i]) : "", ')'));
  }
  if (names.size() > kMostShown) {
    const auto [least, most] = std::minmax_element(training.begin() + kMostShown, training.end());
    parts.push_back(vit::text("and ", names.size() - kMostShown, " more with ", *least, " to ",
                              *most, " for training"));
  }
  return vit::text(names.size(), ": ", vit::join(parts));
}

/// Gives the model the size, resizing, token merging and frozen layers that the flags ask for.
void adjust(vit::VisionTransformer& model, const ImageFlags& flags) {
  if (flags.image_size != 0) model.set_image_size(flags.image_size);
  if (const auto mode = vit::from_name<vit::ResizeMode>(flags.resize)) choose_resize(model, *mode);
  model.set_recomputation(flags.recompute);
  model.set_token_merging(flags.merge_share);
  if (!flags.eval_only) crop_as_timm_does(model);
  if (flags.freeze) {
    model.freeze();
    model.head().unfreeze();
  }
  if (flags.lora.rank != 0) model.add_lora(flags.lora);
  model.set_patch_dropout(flags.patch_dropout);
}

void print_scores(vit::VisionTransformer& model, const vit::ImageSet& set, const vit::Dataset& data,
                  int batch_size) {
  if (set.task != vit::TaskKind::classification)
    return examples::print_output_scores(model, set, data, batch_size);
  vit::expect_agreement(model, data, examples::ranks());
  const vit::Evaluation evaluation = vit::evaluate(model, data, batch_size, examples::ranks());
  vit::require(std::isfinite(evaluation.loss), "the model's outputs are not finite");
  std::cout << vit::score_table(evaluation, model.labels());
}

int load_and_train(const CLI::App& app, ImageFlags& flags, examples::RunFlags& run) {
  vit::Recipe& recipe = flags.preset.recipe;
  if (!flags.resumed && app.count("--head-lr") == 0 && recipe.head_lr < recipe.lr)
    recipe.head_lr = 0;
  vit::manual_seed(recipe.checked().seed);

  std::optional<vit::VisionTransformer> loaded;
  if (!flags.model.empty()) {
    vit::Path folder;
    vit::Path base;
    examples::rank_0_first([&] {
      folder = examples::find_model(flags.model);
      base = examples::find_base_model(folder);
    });
    loaded = flags.eval_only ? run.load(flags.model, folder, base)
                             : vit::VisionTransformer::load(folder, {.base_model = base});
  }
  vit::ImageSet data = load_data(flags, loaded ? &*loaded : nullptr);
  if (loaded) match_classes(*loaded, data, flags);
  vit::VisionTransformer model = loaded ? std::move(*loaded) : new_model(flags, data);
  keep_the_targets(flags, app, data.task, model);
  adjust(model, flags);
  flags.set_dropout_of(model, app);
  if (!flags.eval_only) run.place(model);

  const vit::ImageSize size = model.config().input_size();
  std::optional<vit::ImageDataset> validation;
  if (data.validation.size() > 0)
    validation.emplace(data.validation, vit::Augmentation{}.transform(model.preprocessing(), size));
  if (flags.eval_only && validation) {
    std::cout << "skipped " << describe(data.skipped) << '\n';
    print_scores(model, data, *validation, recipe.batch_size);
    return 0;
  }
  const vit::ImageDataset training(
      data.train, flags.preset.augmentation.transform(model.preprocessing(), size));
  recipe.class_weights = flags.class_weights_for(training);
  const vit::FitOptions options{
      .keep_best = validation.has_value(),
      .facts =
          with_origins(flags, {{"skipped", describe(data.skipped)},
                               {data.task == vit::TaskKind::classification ? "classes" : "task",
                                describe_classes(data)},
                               {"resize", vit::text(model.preprocessing().resize)},
                               {"augment", vit::text(flags.preset.augmentation)}}),
      .settings = flags.settings()};
  const std::unique_ptr<vit::Task> task = examples::make_task(data.task);
  const vit::Dataset* scored = validation ? &*validation : nullptr;
  if (flags.fits_head)
    return examples::fit_head(model, *task, recipe, run, training, scored, options);
  return run.fit_with(vit::Trainer(model, *task, recipe, examples::ranks()), training, scored,
                      options);
}

int train(CLI::App& app, int argc, char** argv) {
  ImageFlags flags;
  examples::RunFlags run;
  flags.add_to(app);
  run.add_to(app);
  for (const char* output : {"--out", "--metrics"})
    app.get_option("--eval-only")->excludes(app.get_option(output));
  app.parse(argc, argv);
  run.start();
  flags.resumed = run.resumed();
  flags.fits_head = examples::fits_head_to_embeddings(flags, app);
  flags.choose_preset(vit::find_cifar(flags.data).has_value());
  app.parse(argc, argv);  // again, so that the flags override the preset

  const auto work = [&] { return load_and_train(app, flags, run); };
  return flags.fits_head ? examples::verify_only_on_failure(flags, run, work) : work();
}

}  // namespace

int main(int argc, char** argv) {
  return examples::run_program(
      "image_train", "Trains or fine-tunes a Vision Transformer on images.", argc, argv, train);
}
