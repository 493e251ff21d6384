// The Trainer: its updates, its checkpoints and what it writes.

#include <atomic>

#include "support/support.hpp"

namespace vit::test {
namespace {

using Catch::Matchers::ContainsSubstring;

VisionTransformer model_to_train(double dropout = 0.1) {
  manual_seed(0);
  return VisionTransformer(small_config(dropout));
}

/// Data that calls a function at each read, to stop or spoil a run at a chosen point.
class Watched : public Subset {
 public:
  using Watch = std::function<void(Index reads, std::span<float> sample)>;

  Watched(const Dataset& data, Watch watch)
      : Subset(data, 0, data.size()), watch_(std::move(watch)) {}

  void read(Index index, Random& random, std::span<float> sample) const override {
    Subset::read(index, random, sample);
    watch_(++reads_, sample);
  }

 private:
  Watch watch_;
  mutable std::atomic<Index> reads_ = 0;
};

/// A user's layer that notes the size of each batch that it is trained on.
class BatchSizes : public Layer {
 public:
  mutable std::vector<Index> seen;

 protected:
  Tensor on_forward(const Tensor& x, Tape& tape) const override {
    if (tape.records()) seen.push_back(x.dim(0));
    return x;
  }
  Tensor on_backward(const Tensor& dy, Tape& /*tape*/) override { return dy; }
};

}  // namespace

TEST_CASE("ten updates of the Trainer with a full recipe are PyTorch's", "[device-fp32]") {
  const NamedTensors all = fixture("training");
  VisionTransformer model(small_config());
  set_parameters(model, all, "initial.");
  place(model);
  const Recipe recipe{.epochs = 10,
                      .batch_size = 4,
                      .accumulation_steps = 2,
                      .lr = 0.01,
                      .weight_decay = 0.3,
                      .warmup = 0.2,
                      .min_lr = 0.001,
                      .layer_decay = 0.75,
                      .clip_norm = 0.5,
                      .label_smoothing = 0.1,
                      .eps = 1e-4};
  const FitResult result =
      Trainer(model, recipe)
          .fit(TensorDataset(all.at("images"), as_labels(all.at("labels"))), {.quiet = true});
  std::vector<float> losses;
  for (const EpochMetrics& epoch : result.history)
    losses.push_back(static_cast<float>(epoch.train_loss));
  check_close(Tensor::from(losses), all.at("recipe.losses"), kThroughLayers);
  check_close(model.forward(all.at("images")), all.at("recipe.logits"), kThroughLayers);
}

TEST_CASE("threads and accumulation change a run by rounding alone, and a rerun not at all") {
  const TensorDataset data =
      small_dataset(49);  // the last batch has one sample, so slices are empty
  const auto logits = [&](int threads, int accumulation) {
    const ScopedThreads scoped(threads);
    VisionTransformer model = model_to_train();
    randomize(model);
    Trainer(model, {.epochs = 2,
                    .batch_size = 24 / accumulation,
                    .accumulation_steps = accumulation,
                    .class_weights = {1, 2, 3, 0.5F, 1},
                    .eps = 1e-4})
        .fit(data, {.quiet = true});
    return model.forward(load_batch(data, std::vector<Index>{0, 1, 2}).images);
  };
  check_close(logits(3, 1), logits(1, 1), kThroughLayers);
  check_close(logits(2, 3), logits(1, 1), kThroughLayers);
  CHECK(logits(3, 1).to_vector() == logits(3, 1).to_vector());
}

TEST_CASE("a user's model gets whole batches, learns, and is saved with no timm config") {
  const ScopedThreads threads(2);
  manual_seed(0);
  Sequential model(PatchEmbedding(12, 12, 2, 16), ClassTokenPooling(), GELU(), Linear(16, 5));
  const BatchSizes& sizes = model.add(BatchSizes());
  const TemporaryFolder folder;
  const FitResult result =
      Trainer(model, {.epochs = 10, .batch_size = 32, .lr = 0.01})
          .fit(small_dataset(200), small_dataset(100, 2), {.out = folder.path(), .quiet = true});
  CHECK(result.finished);
  CHECK(result.history.back().test_accuracy.value_or(0) > 0.95);

  CHECK(std::vector(sizes.seen.begin() + 5, sizes.seen.begin() + 8) ==
        std::vector<Index>{32, 8, 32});
  CHECK(SafetensorsFile(folder / "model.safetensors").read_all().contains("3.weight"));
  CHECK_FALSE(std::filesystem::exists(folder / "config.json"));
}

TEST_CASE("evaluate scores each sample once, by class") {
  const ScopedThreads threads(GENERATE(1, 3));
  const Sequential identity;
  const TensorDataset data(Tensor::from({1, 0, 0, 2, 0, 0, 0, 3, 0, 5, 0, 0, 0, 1, 0}, {5, 3}),
                           {0, 0, 0, 1, 1});
  const Evaluation result = evaluate(identity, data, GENERATE(2, 64));
  CHECK(result.accuracy == 0.6);
  CHECK(result.classes[0].recall() == 2.0 / 3);
  CHECK(result.classes[1].precision() == 0.5);
  CHECK(result.classes[2].recall() == 0);
  CHECK(result.confusion_matrix() ==
        std::vector<std::vector<Index>>{{2, 1, 0}, {1, 1, 0}, {0, 0, 0}});
  CHECK(result.worst_mistakes(5) == std::vector<Index>{3, 2});
  CHECK(std::abs(result.predictions[3].confidence - std::exp(5) / (std::exp(5) + 2)) < 1e-6);
  CHECK(std::abs(result.loss - 1.890148) < 1e-6);
}

TEST_CASE("a run that is stopped anywhere and resumed ends with the same bytes") {
  const TensorDataset data = small_dataset(40);
  const Recipe recipe{.epochs = 3, .batch_size = 16};
  const TemporaryFolder folder;
  VisionTransformer unbroken = model_to_train();
  const FitResult expected =
      Trainer(unbroken, recipe).fit(data, data, {.out = folder / "whole", .quiet = true});

  const FitOptions options{
      .out = folder / "broken", .resume = true, .metrics = folder / "metrics", .quiet = true};
  const Index reads_before_stop = GENERATE(1, 41, 84, 117, 132, 172);
  std::atomic<bool> stop = false;
  FitOptions stoppable = options;
  stoppable.stop = &stop;
  VisionTransformer stopped = model_to_train();
  const Watched stopping(data, [&](Index reads, std::span<float>) {
    if (reads == reads_before_stop) stop = true;
  });
  CHECK_FALSE(Trainer(stopped, recipe).fit(stopping, data, stoppable).finished);
  CHECK_FALSE(std::filesystem::exists(folder / "broken/model.safetensors"));

  for (int again = 0; again < 2; ++again) {  // the second time there is nothing left to train
    VisionTransformer resumed(small_config(0.1));
    const FitResult result = Trainer(resumed, recipe).fit(data, data, options);
    CHECK(file_content(folder / "broken/model.safetensors") ==
          file_content(folder / "whole/model.safetensors"));
    REQUIRE(result.history.size() == 3);
    for (int epoch = 0; epoch < 3; ++epoch) {
      CHECK(result.history[epoch].train_accuracy == expected.history[epoch].train_accuracy);
      CHECK(result.history[epoch].train_loss == expected.history[epoch].train_loss);
      CHECK(result.history[epoch].test_loss == expected.history[epoch].test_loss);
    }
    const std::string lines = file_content(folder / "metrics");
    CHECK(std::count(lines.begin(), lines.end(), '\n') == 3);
  }
}

TEST_CASE("a folder of another run is never overwritten") {
  const TensorDataset data = small_dataset(20);
  const TemporaryFolder folder;
  const auto fit = [&](const ViTConfig& config, const Recipe& recipe, const Dataset& on,
                       bool resume = true) {
    VisionTransformer model(config);
    Trainer(model, recipe).fit(on, {.out = folder.path(), .resume = resume, .quiet = true});
  };
  const Recipe recipe{.epochs = 1};
  fit(small_config(), recipe, data);
  const std::string before = file_content(folder / "checkpoint.safetensors");

  ViTConfig other_heads = small_config();
  other_heads.num_heads = 2;  // all tensors keep their shapes
  CHECK_FAILS(fit(small_config(), recipe, data, false), "already holds a run");
  CHECK_FAILS(fit(other_heads, recipe, data),
              "whose model was another: num_heads was 3 and is now 2");
  CHECK_FAILS(fit(small_config(), {.epochs = 1, .lr = 0.5}, data),
              "whose recipe was another: lr was 0.001 and is now 0.5");
  CHECK_FAILS(fit(small_config(), recipe, small_dataset(21)), "samples was 20 and is now 21");
  CHECK_FAILS(fit(small_config(), recipe, small_dataset(20, 2)), "hash_of_labels");
  CHECK_FAILS(fit(small_config(), recipe,
                  Watched(data, [](Index, std::span<float> sample) { sample[0] += 1; })),
              "the pixels or their augmentation have changed");
  {
    const RunFolder held(folder.path(), true);
    CHECK_FAILS(fit(small_config(), recipe, data), "another run is writing to");
  }
  CHECK(file_content(folder / "checkpoint.safetensors") == before);

  write_file(folder / "checkpoint.safetensors", before.substr(0, before.size() / 2));
  CHECK_FAILS(fit(small_config(), recipe, data), "is cut short");
  write_file(folder / "checkpoint.safetensors", file_content(folder / "model.safetensors"));
  CHECK_FAILS(fit(small_config(), recipe, data), "is not a checkpoint");
  std::filesystem::remove(folder / "checkpoint.safetensors");
  CHECK_FAILS(fit(small_config(), recipe, data),
              "already holds a model.safetensors, and no checkpoint");
}

TEST_CASE("a user's model is told from another with the same tensors") {
  const TemporaryFolder folder;
  const auto fit = [&](Index heads, double dropout = 0) {
    Sequential model(PatchEmbedding(12, 4, 2, 8), MultiHeadAttention(8, heads, dropout),
                     ClassTokenPooling(), Linear(8, 5));
    randomize(model);
    Trainer(model, {.epochs = 1})
        .fit(small_dataset(8), {.out = folder.path(), .resume = true, .quiet = true});
  };
  fit(1);
  fit(1);
  CHECK_FAILS(fit(1, 0.1), "its dropout rates have changed");
  CHECK_FAILS(fit(4), "the same weights now give other outputs");
}

TEST_CASE("a parameter that a layer does not list is an error") {
  struct Forgetful : Linear {
    using Linear::Linear;
    void list_members(const Members& members) override { members.add("weight", weight()); }
  } model(1, 2);
  const TensorDataset data(Tensor::zeros({16, 1}), std::vector<std::int32_t>(16));
  CHECK_FAILS(Trainer(model, {}).fit(data, {.quiet = true}), "list_members does not list");
}

TEST_CASE("run folders count up from the highest") {
  const TemporaryFolder folder;
  CHECK(new_run_folder(folder / "runs") == folder / "runs/1");
  create_folder(folder / "runs/41");
  create_folder(folder / "runs/notes");
  CHECK(new_run_folder(folder / "runs") == folder / "runs/42");
}

TEST_CASE(
    "a loss that is not finite stops the run, and leaves good weights and the last checkpoint") {
  const TensorDataset data = small_dataset(40);
  const Watched spoiled(data, [](Index reads, std::span<float> sample) {
    if (reads == 132) sample[0] = std::nanf("");
  });
  const Recipe recipe{.epochs = 3, .batch_size = 8};
  const TemporaryFolder folder;
  VisionTransformer model = model_to_train();
  CHECK_THROWS_WITH(Trainer(model, recipe).fit(spoiled, {.out = folder / "a", .quiet = true}),
                    ContainsSubstring("the loss is not finite") &&
                        ContainsSubstring("in epoch 2") &&
                        ContainsSubstring("the last good checkpoint is"));
  CHECK(std::isfinite(evaluate(model, data).loss));

  Trainer(model, recipe).fit(data, {.out = folder / "a", .resume = true, .quiet = true});
  VisionTransformer unspoiled = model_to_train();
  Trainer(unspoiled, recipe).fit(data, {.quiet = true});
  CHECK(all_values(model).to_vector() == all_values(unspoiled).to_vector());
}

TEST_CASE("the Trainer refuses bad recipes and data before it writes anything") {
  VisionTransformer model = model_to_train();
  const TensorDataset data = small_dataset(4);
  const TemporaryFolder folder;
  const FitOptions options{.out = folder / "run", .quiet = true};
  CHECK_FAILS(Trainer(model, {.batch_size = 0}), "batch_size must be between 1 and");
  CHECK_FAILS(Trainer(model, {.lr = std::nan("")}), "lr must be positive and finite, not nan");
  CHECK_FAILS(Trainer(model, {.weight_decay = -1}).fit(data, options),
              "weight_decay must be finite and at least 0, not -1");
  CHECK_FAILS(Trainer(model, {.class_weights = {1}}).fit(data, options),
              "1 class weights for 5 classes");
  Trainer trainer(model, {});
  CHECK_FAILS(trainer.fit(data, {.resume = true}), "resume needs the folder");
  CHECK_FAILS(trainer.fit(Subset(data, 0, 0), options), "the training set is empty");
  CHECK_FAILS(
      trainer.fit(data, TensorDataset(Tensor::zeros({2, 2, 12, 12}), {0, 5}), options),
      "sample 1 of the test set has the label 5, which is out of range for a model of 5 classes");
  CHECK_FAILS(trainer.fit(TensorDataset(Tensor::zeros({1, 1, 12, 12}), {0}), options),
              "not [1, 1, 12, 12]");
  model.freeze();
  CHECK_FAILS(trainer.fit(data, options), "no trainable parameter");
  CHECK_FALSE(std::filesystem::exists(folder / "run"));
}

TEST_CASE("the report has every section, and class names stay text in it") {
  const GreyImages data({{3, 4, 4}, std::vector<std::uint8_t>(48, 9)}, {{3}, {0, 1, 1}},
                        {"<script>x", "a&'b\""});
  VisionTransformer model({.image_size = 4,
                           .patch_size = 2,
                           .num_classes = 2,
                           .embed_dim = 4,
                           .depth = 1,
                           .num_heads = 1,
                           .in_channels = 1});
  const TemporaryFolder folder;
  Trainer(model, {.epochs = 1}).fit(data, data, {.out = folder.path(), .quiet = true});
  const std::string page = file_content(folder / "report.html");
  for (const char* part : {"<svg", "Confusion matrix", "taken for", "attention in block 0",
                           "&#60;script&#62;x", "a&#38;&#39;b&#34;"}) {
    CHECK_THAT(page, ContainsSubstring(part));
  }
  CHECK_THAT(page, !ContainsSubstring("<script") && !ContainsSubstring("http") &&
                       !ContainsSubstring("nan"));
  CHECK(VisionTransformer::load(folder.path()).labels() == data.class_names());
}

}  // namespace vit::test
