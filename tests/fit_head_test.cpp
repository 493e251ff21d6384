// Fitting a head to embeddings, and reading how a run was started.

#include <atomic>

#include "support/format_1_run.hpp"
#include "support/support.hpp"

namespace vit::test {
namespace {

VisionTransformer backbone(std::uint64_t seed = 0) {
  manual_seed(seed);
  VisionTransformer model(small_config());
  init_like_pytorch(model);
  return model;
}

/// Three classes, `apart` from each other and far from the origin.
TensorDataset clusters(Index samples, float apart, std::uint64_t seed = 1) {
  constexpr Index kWidth = 12;
  manual_seed(seed);
  const Tensor x = Tensor::randn({samples, kWidth});
  std::vector<std::int32_t> labels(samples);
  for (Index i = 0; i < samples; ++i) {
    labels[i] = static_cast<std::int32_t>(i % 3);
    x.data()[i * kWidth + labels[i]] += apart;
    x.data()[i * kWidth + 5] += 20;
  }
  return {x, labels};
}

Batch all_of(const Dataset& data) {
  return load_batch(data, Epoch(data.size(), 0, 0, false).order);
}

/// Counts its reads, and raises `stop` once a run has saved some embeddings.
class Counted : public Subset {
 public:
  explicit Counted(const Dataset& data, Path run = {}, float gain = 1)
      : Subset(data, 0, data.size()), run_(std::move(run)), gain_(gain) {}

  std::optional<std::uint64_t> content_hash(Index index) const override { return index; }
  void read(Index index, Random& random, std::span<float> sample) const override {
    Subset::read(index, random, sample);
    for (float& value : sample) value *= gain_;
    ++reads;
    const Path file = run_ / "checkpoint.embeddings";
    if (!run_.empty() && exists(file) && file_size(file) > 0) stop = true;
  }

  mutable std::atomic<Index> reads = 0;
  mutable std::atomic<bool> stop = false;

 private:
  Path run_;
  float gain_;
};

/// Squared error, with each output in a unit of its own.
class Squares : public Task {
 public:
  static constexpr std::array<float, 2> kUnits{1000, 0.01F};

  std::string name() const override { return "squares"; }
  TaskLoss loss(const Tensor& outputs, const Tensor& targets, Index batch_size) const override {
    std::vector<float> grad = outputs.to_vector();
    std::vector<float> losses = targets.to_vector();
    for (std::size_t i = 0; i < grad.size(); ++i) {
      const float error = (grad[i] - losses[i]) / kUnits[i % 2];
      losses[i] = error * error / static_cast<float>(batch_size);
      grad[i] = 2 * error / kUnits[i % 2] / static_cast<float>(batch_size);
    }
    return {Tensor::from(losses), Tensor::from(grad, outputs.shape())};
  }
};

}  // namespace

TEST_CASE("a fitted head is where the penalised, weighted loss has no gradient", "[device-fp32]") {
  const TensorDataset data = clusters(90, 2);
  const std::vector<float> weights{0.5F, 2, 0.5F};  // they average 1
  Linear head(12, 3);
  place(head);
  const std::size_t memory = GENERATE(0, 1 << 20);
  CHECK(fit_head(head, data, {.l2 = 0.05, .class_weights = weights, .memory_bytes = memory})
            .converged);

  const auto [x, labels] = all_of(data);
  const Doubles probabilities = doubles(softmax(head.forward(x)));
  Doubles gradient = doubles(head.weight());
  for (double& element : gradient) element *= 0.05;
  for (Index i = 0; i < 90; ++i) {
    for (Index k = 0; k < 3; ++k) {
      const double error = weights[i % 3] * (probabilities[i * 3 + k] - (k == i % 3 ? 1 : 0)) / 90;
      for (Index d = 0; d < 12; ++d) gradient[k * 12 + d] += error * x.data()[i * 12 + d];
    }
  }
  for (const double element : gradient) CHECK(std::abs(element) < 5e-3);
}

TEST_CASE("cross-validation penalises noise more than signal, and copes with few samples") {
  Linear head(12, 3);
  const HeadFit noise = fit_head(head, clusters(150, 0));
  CHECK(evaluate(head, clusters(600, 0, 2)).loss < std::log(3) + 0.03);
  const HeadFit signal = fit_head(head, clusters(150, 3));
  CHECK(evaluate(head, clusters(600, 3, 2)).accuracy > 0.95);
  CHECK(noise.l2 / noise.scale > 10 * signal.l2 / signal.scale);
  CHECK((signal.folds == 5 && signal.held_out == 150));

  const auto [samples, folds, held_out] =
      GENERATE(table<Index, int, Index>({{3, 0, 0}, {4, 2, 2}, {6, 2, 6}}));
  const HeadFit few = fit_head(head, clusters(samples, 12));
  CHECK((few.folds == folds && few.held_out == held_out));
  CHECK(evaluate(head, clusters(60, 12, 2)).accuracy == 1);
}

TEST_CASE("a head is fitted to float targets, whatever their units") {
  const Tensor x = all_of(clusters(60, 0)).images;
  const Tensor targets = Tensor::empty({60, 2});
  for (Index i = 0; i < targets.size(); ++i)
    targets.data()[i] = Squares::kUnits[i % 2] * (50 + x.data()[i / 2 * 12 + i % 2]);
  const TensorDataset data(x, targets);
  Linear head(12, 2);
  Squares task;
  fit_head(head, task, Subset(data, 0, 40));
  CHECK(evaluate(head, task, Subset(data, 40, 60)).loss < 1e-3);  // the mean would score 2
}

TEST_CASE("fit_head reads a sample once, and spilling changes nothing") {
  const TensorDataset data = small_dataset(300);
  const TemporaryFolder folder;
  const auto fitted = [&](std::size_t memory) {
    VisionTransformer model = backbone();
    const Counted counted(data);
    fit_head(model, counted, {.memory_bytes = memory, .spill_folder = folder.path()});
    CHECK(counted.reads < 350);                                    // and a few for the checks
    CHECK(evaluate(model, small_dataset(100, 2)).accuracy > 0.4);  // twice that of a guess
    CHECK(model.block(0).parameters()[2].value().to_vector() ==
          backbone().block(0).parameters()[2].value().to_vector());
    return all_values(model).to_vector();
  };
  CHECK(fitted(1 << 20) == fitted(4000));
  CHECK(is_empty(folder.path()));
  VisionTransformer model = backbone();
  CHECK_FAILS(fit_head(model, data, {.memory_bytes = 0, .spill_folder = folder / "absent"}),
              "cannot write");
  CHECK_FAILS(fit_head(model, data, {.l2 = 0}), "l2 must be positive");
}

TEST_CASE("a weak penalty lets a head learn a few samples by heart", "[device]") {
  const TensorDataset data = small_dataset(6);
  VisionTransformer model = backbone();
  place(model);
  fit_head(model, data, {.l2 = 1e-6});
  CHECK(evaluate(model, data).loss < 0.2);  // a guess has 1.6
}

TEST_CASE("a head's run goes on from its embeddings, and only with the same backbone") {
  const ScopedThreads threads(1);
  const TensorDataset data = small_dataset(100);
  const TensorDataset test = small_dataset(20, 2);
  const TemporaryFolder folder;
  const auto run = [&](const Counted& train, const char* name, std::uint64_t seed = 0) {
    VisionTransformer model = backbone(seed);
    const FitResult result = HeadTrainer(model).fit(train, test,
                                                    {.out = folder / name,
                                                     .resume = true,
                                                     .metrics = folder / text(name, ".jsonl"),
                                                     .quiet = true,
                                                     .stop = &train.stop,
                                                     .keep_best = true});
    if (result.finished)
      CHECK(result.history.at(0).test_accuracy == evaluate(model, test).accuracy);
    return result.finished;
  };
  const Counted whole(data);
  CHECK(run(whole, "whole"));
  CHECK_FALSE(run(Counted(data, folder / "parts"), "parts"));
  const Path saved = folder / "parts/checkpoint.embeddings";
  write_file(saved, file_content(saved) + std::string(200, 'x'));  // as a crash might leave it

  CHECK_FAILS(run(Counted(data), "parts", 1), "started from another model");
  CHECK_FAILS(run(Counted(data, {}, -1), "parts"), "now has another embedding");
  VisionTransformer model = backbone();
  CHECK_FAILS(Trainer(model, {}).fit(data, {.out = folder / "parts", .resume = true}),
              "it fits the head alone");
  for (int again = 0; again < 2; ++again) {  // the second time there is nothing left to do
    const Counted rest(data);
    CHECK(run(rest, "parts"));
    CHECK(rest.reads < whole.reads);
    CHECK(file_content(folder / "parts/best/model.safetensors") ==
          file_content(folder / "whole/model.safetensors"));
    CHECK(std::ranges::count(file_content(folder / "parts.jsonl"), '\n') == 1);
  }
  CHECK_FALSE(exists(saved));
  CHECK_FAILS(run(Counted(Subset(data, 0, 99)), "parts"), "samples was 100 and is now 99");
}

TEST_CASE("a stopped head's run of format 2 opens") {
  const TemporaryFolder folder;
  std::filesystem::copy(fixture_path("format_2/head"), folder.path());
  CHECK(read_saved_run(folder.path()).value_or(SavedRun{}).fits_head);
  VisionTransformer model = VisionTransformer::load(fixture_path("format_1/model"));
  const Format1Run run;
  const FitOptions options{.out = folder.path(), .resume = true, .quiet = true};
  CHECK_FAILS(HeadTrainer(model).fit(Counted(run.data, {}, -1), options), "another embedding");
  CHECK(HeadTrainer(model).fit(Counted(run.data), options).finished);
}

TEST_CASE("a checkpoint says how its run was started") {
  const SavedRun old = read_saved_run(fixture_path("format_1")).value_or(SavedRun{});
  CHECK(old.recipe == Recipe{.epochs = 2, .batch_size = 4, .lr = 0.01, .eps = 1e-4});
  CHECK(old.config.value_or(ViTConfig{}).hidden_dim() == 8);
  CHECK((old.settings.empty() && !old.fits_head));

  const TemporaryFolder folder;
  CHECK_FALSE(read_saved_run(folder.path()));
  const Recipe recipe{.epochs = 1,
                      .optimizer = OptimizerKind::adam,
                      .schedule = Schedule::constant,
                      .class_weights = {0.1F, 2, 3},
                      .seed = ~std::uint64_t{0},
                      .ema = 0.9};
  Format1Run run;
  Trainer(run.model, recipe)
      .fit(run.data, {.out = folder.path(), .quiet = true, .settings = {{"flip", 0.1}}});
  const SavedRun saved = read_saved_run(folder.path()).value_or(SavedRun{});
  CHECK(saved.recipe == recipe);
  CHECK(saved.settings == Settings{{"flip", 0.1}});
}

}  // namespace vit::test
