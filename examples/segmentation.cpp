// Semantic segmentation with a linear head on a frozen, pretrained ViT:
//
//   image ──backbone──► tokens ──Linear──► logits a patch ──UpsampleTokens──► logits a pixel
//   [3, H, W]           [N, D]             [N, classes]                       [classes, H, W]
//
// docs/segmentation.md has a command to try.

#include <iostream>
#include <mutex>

#include "common/hub.hpp"
#include "common/program.hpp"

namespace {

struct Folders {
  vit::Path images;
  vit::Path masks;
};

struct Flags {
  std::string model = "facebook/dinov2-small";
  Folders train;
  Folders test;
  vit::MaskClasses classes;
  vit::ImageSize size;  // 0 for the model's own
  vit::Recipe recipe{.epochs = 10, .batch_size = 8, .lr = 1e-2};
  vit::Path out;
  examples::DeviceFlags device;

  void add_to(CLI::App& app) {
    using examples::add_path;
    app.add_option("--model", model, "A folder, or a name on the hub")->capture_default_str();
    add_path(app, "--images", train.images, "The images to learn from")->required();
    add_path(app, "--masks", train.masks, "Their masks: PNGs of class numbers")->required();
    add_path(app, "--test-images", test.images, "The images to score")->required();
    add_path(app, "--test-masks", test.masks, "Their masks")->required();
    app.add_option("--classes", classes.names, "The names of the classes 0, 1..., as sky,road")
        ->delimiter(',')
        ->required();
    app.add_option("--ignore", classes.ignore_index, "The number that marks unlabelled pixels");
    examples::add_size_option(app, size, "What images are stretched to. Default: the model's own");
    app.add_option("--epochs", recipe.epochs)->capture_default_str();
    app.add_option("--batch-size", recipe.batch_size)->capture_default_str();
    app.add_option("--lr", recipe.lr, "The peak learning rate")->capture_default_str();
    app.add_option("--seed", recipe.seed)->capture_default_str();
    add_path(app, "--out", out, "A new folder for the model and the overlays")->required();
    device.add_to(app);
  }
};

vit::VisionTransformer load_backbone(const Flags& flags) {
  vit::VisionTransformer backbone = vit::VisionTransformer::load(examples::find_model(flags.model));
  const vit::ImageSize size = flags.size.height > 0 ? flags.size : backbone.config().input_size();
  const int patch = backbone.config().patch_size;
  vit::require(size.height % patch == 0 && size.width % patch == 0,
               "--image-size must be a multiple of ", patch, ", so that patches cover the image");
  backbone.set_image_size(size);
  return backbone;
}

vit::MaskedImages open(const Folders& folders, const vit::MaskClasses& classes,
                       const vit::VisionTransformer& backbone) {
  vit::MaskedImages data(folders.images, folders.masks, classes, backbone.preprocessing(),
                         backbone.config().input_size());
  if (data.images_without_masks() > 0) {
    std::cout << "left out " << data.images_without_masks() << " of the images in "
              << folders.images << ", for want of a mask in " << folders.masks << '\n';
  }
  return data;
}

/// The backbone is frozen and nothing is augmented, so an image has the same tokens in every epoch.
/// This is the slow part, and it happens once.
vit::TensorDataset compute_tokens(const vit::VisionTransformer& backbone,
                                  const vit::MaskedImages& data) {
  const vit::ViTConfig& config = backbone.config();
  const vit::ImageSize size = config.input_size();
  const auto tokens = vit::Tensor::empty({data.size(), config.num_tokens(), config.embed_dim});
  const auto masks = vit::Tensor::empty({data.size(), size.height, size.width});
  vit::parallel_each(data.size(), [&](vit::Index i) {
    const auto [image, mask] = vit::load_batch(data, {&i, 1});
    tokens.slice(i, i + 1).copy_from(backbone.forward_features(image));
    masks.slice(i, i + 1).copy_from(mask);
  });
  return {tokens, masks};
}

/// Predicts each image at its own size, so that no mask is resized to be scored.
vit::IouScores score_and_draw(const vit::VisionTransformer& backbone, const vit::Linear& classifier,
                              const vit::MaskedImages& data, const Flags& flags) {
  vit::IouScores scores(flags.classes);
  std::mutex scoring;
  vit::parallel_each(data.size(), [&](vit::Index i) {
    const auto [image, mask] = data.load(i);
    const vit::Tensor tokens = backbone.forward_features(backbone.preprocess(image.view()));
    const vit::UpsampleTokens upsample(backbone.config().grid(), image.size());
    const vit::Image predicted = vit::predicted_mask(upsample.forward(classifier.forward(tokens)));

    const vit::Path file = flags.out / "overlays" / vit::path_of(data.name(i) + ".jpg");
    vit::create_folder(file.parent_path());
    vit::write_file(file, vit::encode_jpeg(vit::overlay_mask(image, predicted)));
    const std::scoped_lock lock(scoring);
    scores.add(mask, predicted);
  });
  return scores;
}

int run(CLI::App& app, int argc, char** argv) {
  Flags flags;
  flags.add_to(app);
  app.parse(argc, argv);
  flags.recipe.checked();
  flags.device.set_threads();
  vit::require(flags.device.precision != "int8", "int8 is for inference; train in fp32 or bf16");
  vit::require(!exists(flags.out / "model"), flags.out, " holds a model; choose another --out");
  vit::manual_seed(flags.recipe.seed);
  vit::Segmentation task(flags.classes);

  // The data, all of which is checked now.
  vit::VisionTransformer backbone = load_backbone(flags);
  const vit::MaskedImages train = open(flags.train, flags.classes, backbone);
  const vit::MaskedImages test = open(flags.test, flags.classes, backbone);
  backbone.set_preprocessing(train.preprocessing({}));  // stretched, where it was cropped
  vit::create_folder(flags.out);

  // The model.
  const vit::ViTConfig config = backbone.config();
  vit::Sequential head;
  const vit::Linear& classifier = head.add(vit::Linear(config.embed_dim, flags.classes.size()));
  head.add(vit::UpsampleTokens(config.grid(), config.input_size()));
  vit::BackboneWithHead model(std::move(backbone), std::move(head));
  task.label(model);
  flags.device.place(model);

  // Only the head learns.
  std::cout << "computing the tokens of " << train.size() << " images" << std::endl;
  vit::Trainer(model.head(), task, flags.recipe).fit(compute_tokens(model.backbone(), train));
  model.save(flags.out / "model");

  std::cout << "scoring " << test.size() << " images" << std::endl;
  std::cout << score_and_draw(model.backbone(), classifier, test, flags);
  std::cout << "the model and the overlays are in " << flags.out << '\n';
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  return examples::run_program("segmentation", "Trains a head that labels every pixel.", argc, argv,
                               run);
}
