// Trains a Vision Transformer on MNIST, or on any data set in its format.

#include <iostream>
#include <map>
#include <string>

#include <vit/vit.hpp>

#include "common/mnist_download.hpp"
#include "common/resuming.hpp"
#include "common/training.hpp"
#include "mnist_presets.hpp"

namespace {

struct DataFlags {
  vit::Path folder;
  bool download = false;
  std::string url = "https://ossci-datasets.s3.amazonaws.com/mnist/";
  int hold_out = 0;

  void add_to(CLI::App& app) {
    CLI::App& group = *app.add_option_group("Data");
    examples::add_path(group, "--data", folder,
                       "A folder with MNIST or Fashion-MNIST; default: a sample of MNIST");
    group.add_flag("--download", download, "Fetch all of MNIST into --data, or into mnist/");
    group.add_option("--download-url", url, "Where --download finds the four files");
    group
        .add_option("--hold-out", hold_out,
                    "Score on the last N training images instead of the test set")
        ->check(CLI::NonNegativeNumber);
  }

  vit::Mnist load() {
    if (download && folder.empty()) folder = "mnist";
    if (download) examples::rank_0_first([&] { examples::download_mnist(url, folder); });
    if (!folder.empty()) return vit::load_mnist(folder);
    std::cout << "No --data: training on the bundled sample of 5,000 digits. --download fetches "
                 "all of MNIST.\n";
    return vit::load_mnist(vit::os::program_path().parent_path().parent_path() /
                           "share/vit/mnist-sample");
  }
};

void add_warp_flags(CLI::App& app, vit::RandomAffine& warp) {
  CLI::App& group = *app.add_option_group("Augmentation",
                                          "Limits of the random warp; these override the preset.");
  group.add_option("--rotate", warp.degrees, "In degrees");
  group.add_option("--zoom", warp.zoom, "As a share of the size");
  group.add_option("--shift", warp.shift, "In pixels");
  group.add_option("--bend", warp.bend, "In pixels, smoothly over the image");
}

/// The preset's model on this data, or the one in the file.
vit::ViTConfig choose_model(vit::ViTConfig preset, const vit::Path& config_file,
                            const vit::Dataset& data) {
  preset.image_size = static_cast<int>(data.sample_shape()[1]);
  if (config_file.empty()) return preset;
  const vit::ViTConfig defaults{
      .image_size = preset.image_size, .patch_size = preset.patch_size, .in_channels = 1};
  return vit::TransformerBuilder::from_file(config_file, defaults).config();
}

int train(CLI::App& app, int argc, char** argv) {
  const std::map<std::string, examples::MnistPreset (*)(const vit::Mnist&)> presets{
      {"tutorial", examples::tutorial_preset},
      {"default", examples::default_preset},
      {"best", examples::best_preset}};
  std::string preset_name = "default";
  vit::Path config_file;
  examples::MnistPreset chosen;
  DataFlags data_flags;
  examples::RunFlags run;
  app.add_option("--preset", preset_name, "The model and its recipe")
      ->check(CLI::IsMember(presets));
  examples::add_path(app, "--config", config_file,
                     "A JSON file that gives the model in place of the preset's");
  app.add_flag("--pytorch-init,!--no-pytorch-init", chosen.pytorch_init,
               "Start from PyTorch's default weights, not a truncated normal of 0.02");
  data_flags.add_to(app);
  examples::add_model_flags(app, chosen.model)
      .add_option("--image-size", chosen.model.image_size,
                  "A size above the data's pads the images");
  examples::add_recipe_flags(app, chosen.recipe);
  add_warp_flags(app, chosen.warp);
  run.add_to(app);
  app.parse(argc, argv);

  run.start();

  const vit::Mnist data = data_flags.load();
  const auto preset = presets.at(preset_name)(data);
  chosen = preset;
  chosen.model = choose_model(preset.model, config_file, data.train);
  const std::optional<vit::SavedRun> resumed = run.resumed();
  if (resumed) {
    chosen.recipe = resumed->recipe;
    chosen.warp =
        examples::saved_augmentation(*resumed, examples::mnist_warp_in_0_1_0(preset_name));
    if (config_file.empty()) chosen.model = resumed->config.value_or(chosen.model);
  }
  app.parse(argc, argv);  // again, so that the flags override the preset

  vit::manual_seed(chosen.recipe.seed);
  vit::VisionTransformer model(chosen.model);
  if (chosen.pytorch_init) vit::init_like_pytorch(model);
  const bool digits =
      data.kind == vit::Mnist::Kind::digits || data.kind == vit::Mnist::Kind::digits_sample;
  if (digits && chosen.model.in_channels == 1)
    model.set_preprocessing(vit::Preprocessing::plain(1, vit::ResizeMode::digit));
  run.place(model);

  const vit::Index size = data.train.size();
  const vit::Index kept = size - data_flags.hold_out;
  vit::require(kept > 0, "--hold-out ", data_flags.hold_out, " leaves none of the ", size,
               " training images");
  const vit::GreyImages plain = data.train.padded_to(chosen.model.image_size);
  const vit::GreyImages warped = plain.warped(chosen.warp);
  const vit::GreyImages test = data.test.padded_to(chosen.model.image_size);
  const vit::Subset held_out(plain, kept, size);

  if (!resumed && !preset.expected_accuracy.empty()) {
    std::cout << "expect  " << preset.expected_accuracy << " on the test set from the unchanged "
              << preset_name << " preset" << std::endl;
  }
  return run.fit(model, chosen.recipe, vit::Subset(warped, 0, kept),
                 kept < size ? static_cast<const vit::Dataset*>(&held_out) : &test,
                 {.settings = examples::settings_of(chosen.warp)});
}

}  // namespace

int main(int argc, char** argv) {
  return examples::run_program("mnist_train", "Trains a Vision Transformer on handwritten digits.",
                               argc, argv, train);
}
