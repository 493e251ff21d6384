// Folders of pictures, reading ahead, mixing, and training that must not mislead.

#include <set>

#include "support/support.hpp"

namespace vit::test {
namespace {

void add_pictures(const Path& folder, int count) {
  create_folder(folder);
  for (int i = 0; i < count; ++i) save_png(noise({5 + i, 9}), folder / text(i, ".PNG"));
}

std::vector<std::string> names_and_labels(const LabelledImages& images) {
  std::vector<std::string> all;
  for (const auto& item : images.items) all.push_back(text(item.name, '=', item.label));
  return all;
}

class Streamed : public Subset {
 public:
  explicit Streamed(const Dataset& data) : Subset(data, 0, data.size()) {}
  bool streams() const override { return true; }
};

}  // namespace

TEST_CASE("classes are matched by name, and what is no picture is skipped and counted") {
  const TemporaryFolder folder;
  for (const char* name : {"train/a", "train/b b/deep", "train/ü", "train/.thumbnails", "Val/ü"})
    add_pictures(folder / path_of(name), 1);
  add_pictures(folder / "train/empty", 0);
  std::filesystem::copy(folder / "train/a/0.PNG", folder / "train/a/no extension");
#ifndef _WIN32  // where a link needs a privilege
  std::filesystem::create_directory_symlink(folder / "train", folder / "train/a/loop");
  std::filesystem::create_directory_symlink(folder / "train/b b/deep", folder / "train/b b/latest");
#endif
  write_file(folder / "train/a/notes.txt", "BMX");
  write_file(folder / "train/a/._0.PNG", "");
  write_file(folder / "train/a/cut.png", file_content(folder / "train/a/0.PNG").substr(0, 60));

  const ImageSet set = load_image_set(folder.path());
  CHECK(set.train.class_names == std::vector<std::string>{"a", "b b", "ü"});
  CHECK(names_and_labels(set.train) ==
        std::vector<std::string>{"a/0.PNG=0", "a/no extension=0", "b b/deep/0.PNG=1", "ü/0.PNG=2"});
  CHECK(names_and_labels(set.validation) == std::vector<std::string>{"ü/0.PNG=2"});
  CHECK(std::pair(set.skipped.hidden, set.skipped.other) == std::pair<Index, Index>(2, 2));
  REQUIRE(set.skipped.unreadable.size() == 1);
  CHECK_THAT(set.skipped.unreadable[0], Catch::Matchers::ContainsSubstring("cut.png"));

  add_pictures(folder / "Val/c", 1);
  CHECK_FAILS(load_image_set(folder.path()), "the class \"c\" is not among the classes of");
  CHECK_FAILS(load_image_set(folder / path_of("train/ü")), "no folders of readable pictures");
}

TEST_CASE("one tree is split by class, with each picture on one side") {
  const TemporaryFolder folder;
  add_pictures(folder / "car", 40);
  add_pictures(folder / "ship", 2);
  add_pictures(folder / "train", 10);  // the vehicle
  const ImageSet set = load_image_set(folder.path());
  std::vector<int> held_out(3);
  std::set<std::string> names;
  for (const auto& item : set.validation.items) ++held_out[item.label];
  for (const LabelledImages* side : {&set.train, &set.validation}) {
    for (const auto& item : side->items) CHECK(names.insert(item.name).second);
  }
  CHECK(held_out == std::vector{8, 1, 2});
  CHECK(names.size() == 52);
}

TEST_CASE(
    "folders beside train/ are named, scored if they are a test set, and refused if unclear") {
  const TemporaryFolder folder;
  for (const char* name : {"train/a", "train/b", "test/b"}) add_pictures(folder / name, 2);
  CHECK(load_image_set(folder.path()).skipped.folders ==
        std::vector{text(folder / "test", " is not used")});
  CHECK(names_and_labels(load_images_to_score(folder.path()).validation) ==
        std::vector<std::string>{"b/0.PNG=0", "b/1.PNG=0"});
  add_pictures(folder / "bus", 1);
  CHECK_FAILS(load_image_set(folder.path()), "is the training set, or a class like");
#ifndef _WIN32  // whose names are not bytes
  add_pictures(folder / "train/caf\xe9", 1);
  CHECK_FAILS(load_image_set(folder / "train"), "not UTF-8");
#endif
}

TEST_CASE("CIFAR-10's records become pictures") {
  const TemporaryFolder folder;
  const std::string record =
      '\7' + std::string(1024, 10) + std::string(1024, 20) + std::string(1023, 30) + '\37';
  for (int i = 1; i <= 5; ++i) write_file(folder / text("data_batch_", i, ".bin"), record + record);
  write_file(folder / "test_batch.bin", record);
  const ImageSet set = load_image_set(folder.path());
  CHECK((set.is_cifar && set.train.size() == 10));
  CHECK(set.validation.class_names.at(set.validation.items.at(0).label) == "horse");
  const Image image = set.validation.items[0].load();
  CHECK(std::vector(image.bytes().end() - 4, image.bytes().end()) ==
        std::vector<std::uint8_t>{30, 10, 20, 31});
  write_file(folder / "test_batch.bin", record.substr(1));
  CHECK_FAILS(load_image_set(folder.path()), "test_batch.bin\" is cut short");
}

TEST_CASE("batches that are read ahead are the same batches, and an error in one is thrown") {
  const TemporaryFolder folder;
  add_pictures(folder / "a", 11);
  const ImageDataset data(load_image_set(folder.path(), {.validation_share = 0}).train,
                          Augmentation::full().transform({}, 8));
  const Epoch epoch(11, 3, 0, true);
  DataLoader loader(data, {.batch_size = 4, .seed = 3});
  Index batches = 0;
  for (const Batch& batch : loader)
    CHECK(batch.images.to_vector() ==
          load_batch(data, epoch.batch(batches++, 4), epoch.augmentation).images.to_vector());
  CHECK(batches == 3);

  std::filesystem::remove(folder / "a/7.PNG");
  const auto read_all = [&] {
    for (const Batch& batch : loader) batches += batch.labels.size();
  };
  CHECK_FAILS(read_all(), "7.PNG\": No such file");
  CHECK_FAILS(load_batch(ImageDataset(load_image_set(folder.path()).train, Resize(4)),
                         std::vector<Index>{0, 5}),
              "resize or crop them alike");
}

TEST_CASE("mixup and CutMix give each label the share of its pixels, with Beta's spread") {
  const Mix mix = GENERATE(Mix{.mixup = 0.2}, Mix{.mixup = 4}, Mix{.cutmix = 1});
  const Batch batch{Tensor::zeros({2, 2, 6, 7}), Tensor::from<std::int32_t>({2, 0})};
  batch.images.slice(0, 1).copy_from(Tensor::full({1, 2, 6, 7}, 1));
  double variance = 0;
  for (std::uint64_t draw = 0; draw < 1000; ++draw) {
    const Batch mixed = mix(batch, 3, RandomKey{}[draw]);
    const double own = std::accumulate(mixed.images.data(), mixed.images.data() + 84, 0.0) / 84;
    check_close(mixed.labels, {1 - own, 0, own, own, 0, 1 - own}, 4, 1);
    variance += (own - 0.5) * (own - 0.5) / 1000;
  }
  CHECK(variance > 0);
  if (mix.mixup > 0) CHECK(std::abs(variance * 4 * (2 * mix.mixup + 1) - 1) < 0.15);
}

TEST_CASE("a mixed run is the same however its batches are cut up and read", "[device-fp32]") {
  const TensorDataset data = small_dataset(25);
  const auto logits = [&](const Dataset& source, int threads, int accumulation, Mix mix) {
    const ScopedThreads scoped(threads);
    manual_seed(0);
    VisionTransformer model(small_config());
    randomize(model);
    place(model);
    Trainer(model, {.epochs = 1,
                    .batch_size = 12 / accumulation,
                    .accumulation_steps = accumulation,
                    .eps = 1e-4,
                    .mix = mix})
        .fit(source, {.quiet = true});
    return model.forward(load_batch(data, std::vector<Index>{0, 1, 2}).images);
  };
  const Tensor whole = logits(data, 1, 1, {1, 1});
  check_close(logits(Streamed(data), 3, 1, {1, 1}), whole, kThroughLayers);
  check_close(logits(data, 1, 3, {1, 1}), whole, kThroughLayers);
  CHECK(logits(data, 1, 1, {}).to_vector() != whole.to_vector());
}

TEST_CASE("balanced accuracy shows what plain accuracy hides") {
  std::vector<std::int32_t> labels(21, 0);
  labels.back() = 2;
  const TensorDataset data(Tensor::zeros({21, 1}), labels);
  const Linear always_the_first(1, 3);
  const Evaluation scores = evaluate(always_the_first, data);
  CHECK(score_table(scores, {"cat", "dog", "lynx"}) ==
        "accuracy 95.24%, balanced 50.00%; always guessing the largest class scores 95.24%, "
        "balanced 50.00%\n"
        "  recall  correct       of  class\n"
        "  100.0%       20       20  cat\n"
        "       -        0        0  dog\n"
        "    0.0%        0        1  lynx\n");
  CHECK(balanced_class_weights(data, 3) == std::vector{0.35F, 0.0F, 7.0F});
}

TEST_CASE("the best epoch's model is kept beside the last, also across a resume") {
  const TensorDataset train = small_dataset(60);
  // Labels that training contradicts, so that the first epoch is the best.
  const Batch all = load_batch(train, Epoch(60, 0, 0, false).order);
  std::vector<std::int32_t> wrong = all.labels.to_vector<std::int32_t>();
  for (std::int32_t& label : wrong) label = (label + 1) % 5;
  const TensorDataset validation(all.images, wrong);

  const TemporaryFolder folder;
  std::atomic<bool> stop = false;
  const auto fit = [&](const std::atomic<bool>* flag) {
    manual_seed(0);
    VisionTransformer model(small_config());
    return Trainer(model, {.epochs = 8, .batch_size = 8, .lr = 0.01})
        .fit(train, validation,
             {.out = folder.path(),
              .resume = true,
              .quiet = true,
              .stop = flag,
              .on_epoch = [&](const EpochMetrics&) { stop = true; },
              .keep_best = true});
  };
  fit(&stop);
  std::filesystem::remove_all(folder / "best");  // as if killed just after the checkpoint
  const History history = fit(nullptr).history;
  REQUIRE(best_epoch(history).epoch < 8);
  CHECK(evaluate(VisionTransformer::load(folder / "best"), validation, 8).loss ==
        best_epoch(history).test_loss);
  CHECK(evaluate(VisionTransformer::load(folder.path()), validation, 8).loss ==
        history.back().test_loss);

  VisionTransformer model(small_config());
  CHECK_FAILS(Trainer(model, {.epochs = 8, .batch_size = 8, .lr = 0.01})
                  .fit(train, train, {.out = folder.path(), .resume = true, .keep_best = true}),
              "validation was");
}

}  // namespace vit::test
