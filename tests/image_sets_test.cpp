// Folders of images, reading ahead, mixing, and training that must not mislead.

#include <cstring>
#include <set>

#include "../examples/imagenet_ids.hpp"
#include "support/support.hpp"
#include "vit/core/hash.hpp"

namespace vit::test {
namespace {

/// No two are the same.
void add_images(const Path& folder, int count, const char* prefix = "") {
  static std::uint32_t serial = 0;
  create_folder(folder);
  for (int i = 0; i < count; ++i) {
    Image image = noise({5 + i, 9});
    std::memcpy(image.row(0), &++serial, sizeof serial);
    save_png(image, folder / text(prefix, i, ".PNG"));
  }
}

/// Gives each of the folders, which spaces separate, two images. "a/b." names them b.0 and b.1.
void add_layout(const TemporaryFolder& root, const std::string& folders) {
  std::istringstream all(folders);
  for (std::string name; all >> name;) {
    const Path path = root.path() / name;
    if (name.ends_with('.')) {
      add_images(path.parent_path(), 2, utf8(path.filename()).c_str());
    } else {
      add_images(path, 2);
    }
  }
}

/// Items named 0 to 9 in the class "a", and 10 to 19 in "b", with their numbers as their hashes.
LabelledImages numbered_items() {
  LabelledImages images{.class_names = {"a", "b"}};
  for (int i = 0; i < 20; ++i) images.items.push_back({text(i), i / 10, {}, i});
  return images;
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

TEST_CASE("classes are matched by name, and what is no image is skipped and counted") {
  const TemporaryFolder folder;
  for (const char* name : {"train/a", "train/b b/deep", "train/ü", "train/.thumbnails", "Val/ü"})
    add_images(folder / path_of(name), 1);
  add_images(folder / "train/empty", 0);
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

  add_images(folder / "Val/c", 1);
  CHECK_FAILS(load_image_set(folder.path()), "the class \"c\" is not among the classes of");
  CHECK_FAILS(load_image_set(folder / path_of("train/ü")), "no folders of readable images");
}

TEST_CASE("one tree is split by class, with each image on one side") {
  const TemporaryFolder folder;
  add_images(folder / "car", 40);
  add_images(folder / "ship", 2);
  add_images(folder / "train", 10);  // the vehicle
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
  for (const char* name : {"train/a", "train/b", "test/b"}) add_images(folder / name, 2);
  CHECK(load_image_set(folder.path()).skipped.folders ==
        std::vector{text(folder / "test", " is not used")});
  CHECK(names_and_labels(load_images_to_score(folder.path()).validation) ==
        std::vector<std::string>{"b/0.PNG=0", "b/1.PNG=0"});
  add_images(folder / "bus", 1);
  CHECK_FAILS(load_image_set(folder.path()), "is the training set, or a class like");
#ifndef _WIN32  // whose names are not bytes
  add_images(folder / "train/caf\xe9", 1);
  CHECK_FAILS(load_image_set(folder / "train"), "not UTF-8");
#endif
}

TEST_CASE("folders that might be splits are refused, unless they are said to be classes") {
  const auto [layout, found] = GENERATE(table<const char*, const char*>({
      {"training_set/cat training_set/dog test_set/cat test_set/dog", "both hold cat, dog"},
      {"a/a/cat a/a/dog b/b/Cat b/b/Dog c/c", "both hold cat, dog"},
      {"fit/cat fit/dog holdout/dog", "both hold dog"},
      {"cat/flickr cat/google dog/flickr dog/google", "both hold flickr, google"},
      {"patient1/0 patient1/1 patient2/0 patient2/1", "both hold 0, 1"},
      {"cat dog holdout/cat", "cat is both in"},
      {"train/cat. train/dog. test", "test\" is named like a split"},
      {"train/cat. train/dog. unlabelled", "are named cat, dog"},
      {"cat dog test1", "test1\" is named like a split"},
      {"TrainImages TestImages", "TrainImages\" is beside"},
      {"train valid", "train\" is beside"},
      {"labelled/cat labelled/dog samples", "holds the folders cat, dog"},
      {"train train/cat train/dog extra", "is the training set, or a class like"},
      {"train/good test/good test/bent ground_truth/bent", "is the training set, or a class like"},
      {"bus/p1 bus/p2 train/p3 train/p4", "is the training set, or a class like"},
  }));
  CAPTURE(layout);
  const TemporaryFolder folder;
  add_layout(folder, layout);
  CHECK_FAILS(load_image_set(folder.path()), found);
  if (!exists(folder / "test/good")) CHECK_FAILS(load_images_to_score(folder.path()), found);

  std::set<std::string> all;
  for (const auto& entry : std::filesystem::directory_iterator(folder.path()))
    all.insert(utf8(entry.path().filename()));
  const ImageSetOptions options{.folders_are_classes = true};
  CHECK(join(load_image_set(folder.path(), options).train.class_names) == join(all));
  CHECK(join(load_images_to_score(folder.path(), options).validation.class_names) == join(all));
}

TEST_CASE("classes are found where the structure is clear") {
  const auto [layout, classes, training,
              scored] = GENERATE(table<const char*, const char*, int, int>({
      {"cat/p1 cat/p2 dog/p3 dog/p4", "cat, dog", 6, 8},
      {"bus/images train/images", "bus, train", 2, 4},
      {"bus/coach. bus/minibus. train/engine. train/railcar.", "bus, train", 6, 8},
      {"invalid valid", "invalid, valid", 2, 4},
      {"test_tube train train_station valley", "test_tube, train, train_station, valley", 4, 8},
      {"bus car ship/ferry ship/tanker", "bus, car, ship", 5, 8},
      {"cat dog test/cat test/dog/more test/dog", "cat, dog", 2, 6},
      {"train/cat train/dog test val", "cat, dog", 2, 4},
      {"train/bus/x train/bus/y train/train/x train/train/y val/bus val/train", "bus, train", 8, 4},
      {"train/train/cat train/train/dog val/val/cat val/val/dog", "cat, dog", 4, 4},
  }));
  CAPTURE(layout);
  const TemporaryFolder folder;
  add_layout(folder, layout);
  const LabelledImages train = load_image_set(folder.path()).train;
  CHECK((join(train.class_names) == classes && train.size() == training));
  const LabelledImages to_score = load_images_to_score(folder.path()).validation;
  CHECK((join(to_score.class_names) == classes && to_score.size() == scored));
}

TEST_CASE("a folder that only wraps the classes is no class") {
  const TemporaryFolder folder;
  add_layout(folder, "archive/pets/cat archive/pets/dog");
  CHECK_FAILS(load_image_set(folder.path()), text("give ", folder / "archive" / "pets", " as the"));
}

TEST_CASE("duplicates of training images are neither validated on nor scored") {
  const std::string split = GENERATE("val", "test");
  const ImageSetOptions options{.verify = GENERATE(true, false)};
  const TemporaryFolder folder;
  add_layout(folder, "train/a train/b");
  std::filesystem::copy(folder / "train", folder / split, std::filesystem::copy_options::recursive);
  CHECK_FAILS(load_images_to_score(folder.path(), options), "is a duplicate of a training image");
  CHECK(load_images_to_score(folder / split, options).validation.size() == 4);
  if (split == "val") {
    CHECK_FAILS(load_image_set(folder.path(), options), "is a duplicate of a training image");
    CHECK(load_image_set(folder.path(), {.validation_share = 0}).train.size() == 4);
  }

  std::filesystem::rename(folder / split / "a/0.PNG", folder / split / "b/misfiled.PNG");
  add_images(folder / split / "a", 1);
  const ImageSet set = split == "val" ? load_image_set(folder.path(), options)
                                      : load_images_to_score(folder.path(), options);
  REQUIRE(names_and_labels(set.validation) == std::vector<std::string>{"a/0.PNG=0"});
  CHECK(set.validation.items[0].content_hash ==
        hash_bytes(file_content(folder / split / "a/0.PNG")));
  REQUIRE(set.skipped.duplicates.size() == 4);
  CHECK_THAT(set.skipped.duplicates[3], Catch::Matchers::Matches("b/misfiled.PNG .*a/0.PNG"));
}

TEST_CASE("a split keeps duplicates on one side, and is otherwise decided by names") {
  // As in version 0.1.0, whose checkpoints depend on it.
  const std::string by_names = "1=0, 4=0, 5=0, 11=1, 13=1, 16=1";
  CHECK(join(names_and_labels(numbered_items().split_off(0.3))) == by_names);

  // Class a has five pairs. Class b has two images of its own, and eight of two of a's pairs.
  LabelledImages images = numbered_items();
  for (int i = 0; i < 18; ++i) images.items[i].content_hash = i < 10 ? i / 2 : i % 2;
  CHECK(join(names_and_labels(LabelledImages(images).split_off(0.3, false))) == by_names);
  std::multiset<std::uint64_t> held_out;
  for (const auto& item : images.split_off(0.7).items)
    held_out.insert(item.content_hash.value_or(0));
  CHECK((held_out.size() == 5 && images.size() == 15));
  for (const auto& item : images.items) CHECK(!held_out.contains(item.content_hash.value_or(0)));
}

TEST_CASE("a few duplicates leave the training set as it is, and many are held out together") {
  const TemporaryFolder folder;
  add_images(folder / "a", 20);
  const auto copy = [&](const std::string& from, const std::string& to) {
    write_file(folder / to, file_content(folder / from));
  };
  const ImageSet before = load_image_set(folder.path());
  copy(before.train.items[0].name, before.validation.items[0].name);
  const ImageSet few = load_image_set(folder.path());
  CHECK(names_and_labels(few.train) == names_and_labels(before.train));
  CHECK((few.validation.size() == 3 && few.skipped.duplicates.size() == 1));

  for (int i = 1; i < 3; ++i) copy(before.train.items[i].name, before.validation.items[i].name);
  CHECK(load_image_set(folder.path(), {.group_duplicates = false}).validation.size() == 1);
  const ImageSet many = load_image_set(folder.path());
  CHECK((many.validation.size() >= 3 && many.train.size() + many.validation.size() == 20));
  for (const auto& item : many.validation.items)
    CHECK(std::ranges::count(many.train.items, item.content_hash,
                             &LabelledImages::Item::content_hash) == 0);
}

TEST_CASE("classes of nothing but copies leave nothing to validate on") {
  const TemporaryFolder folder;
  add_images(folder / "a", 1);
  std::filesystem::copy(folder / "a/0.PNG", folder / "a/copy.PNG");
  CHECK_FAILS(load_image_set(folder.path()), "without the duplicates, no class");
}

TEST_CASE("CIFAR-10's records become images, and its test batch is only for scoring") {
  const TemporaryFolder folder;
  const auto record = [](int last) {
    return '\7' + std::string(1024, 10) + std::string(1024, 20) + std::string(1023, 30) +
           static_cast<char>(last);
  };
  for (int i = 1; i <= 5; ++i)
    write_file(folder / text("data_batch_", i, ".bin"), record(i) + record(10 + i));
  write_file(folder / "test_batch.bin", record(31) + '\1' + record(2).substr(1));
  const ImageSet set = load_image_set(folder.path(), {.validation_share = 0.3});
  CHECK((set.is_cifar && set.train.size() == 7 && set.validation.size() == 3));
  for (const auto& item : set.validation.items) CHECK(item.name.starts_with("data_batch_"));

  const LabelledImages test = load_images_to_score(folder.path()).validation;
  REQUIRE(names_and_labels(test) == std::vector<std::string>{"test_batch.bin #0=7"});
  CHECK(test.class_names.at(7) == "horse");
  const Image image = test.items[0].load();
  CHECK(std::vector(image.bytes().end() - 4, image.bytes().end()) ==
        std::vector<std::uint8_t>{30, 10, 20, 31});
  write_file(folder / "test_batch.bin", record(0).substr(1));
  CHECK_FAILS(load_images_to_score(folder.path()), "test_batch.bin\" is cut short");
}

TEST_CASE("ImageNet's labels are known in their usual spellings, and only in their order") {
  const std::vector<std::string> ids = examples::imagenet_wordnet_ids();
  REQUIRE(ids.size() == 1000);
  CHECK(std::ranges::adjacent_find(ids, std::greater_equal{}) == ids.end());
  CHECK(join(std::vector{ids[0], ids[134], ids[517], ids[999]}) ==
        "n01440764, n02012849, n03126707, n15075141");

  std::vector<std::string> labels = imagenet_labels();
  labels[0] = "tench, Tinca tinca";
  labels[2] = "Great_white_shark";
  CHECK(examples::are_imagenet_labels(labels));
  CHECK(!examples::are_imagenet_labels({labels.begin(), labels.end() - 1}));
  std::swap(labels[7], labels[314]);  // cock and cockroach
  CHECK(!examples::are_imagenet_labels(labels));
}

TEST_CASE("batches that are read ahead are the same batches, and an error in one is thrown") {
  const TemporaryFolder folder;
  add_images(folder / "a", 11);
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
  const FitResult result = fit(nullptr);
  const History& history = result.history;
  REQUIRE(result.best_epoch < 8);
  CHECK(evaluate(VisionTransformer::load(folder / "best"), validation, 8).loss ==
        history.at(result.best_epoch - 1).test_loss);
  CHECK(evaluate(VisionTransformer::load(folder.path()), validation, 8).loss ==
        history.back().test_loss);
}

}  // namespace vit::test
