// The recipe's moving average and early stopping.

#include <atomic>

#include "support/format_1_run.hpp"
#include "support/support.hpp"

namespace vit::test {
namespace {

VisionTransformer seeded_model() {
  manual_seed(0);
  return VisionTransformer(small_config(0.1));
}

/// Its merit in each epoch is given, and its outputs are pulled towards 0.
class Scripted : public Task {
 public:
  explicit Scripted(Doubles merits) : merits_(std::move(merits)) {}

  std::string name() const override { return "scripted"; }
  TaskLoss loss(const Tensor& outputs, const Tensor& /*targets*/, Index batch_size) const override {
    const Tensor grad = outputs.backend().scale(outputs, 1 / static_cast<float>(batch_size));
    return {outputs.backend().multiply(grad, outputs), grad};
  }
  bool begin_update(const Dataset& /*data*/, std::span<const Index> /*samples*/) override {
    ++updates;
    return true;
  }
  Metrics metrics(Metrics /*totals*/, Index /*samples*/) const override {
    return {{"score", merits_.at(std::max(updates - 1, 0))}};
  }
  double merit(const Metrics& validation) const override { return validation.at("score"); }
  Evaluation evaluate(const Layer& /*model*/, const Dataset& /*data*/,
                      const EvaluationOptions& /*options*/) const override {
    return {.loss = 1, .metrics = metrics_of({}, 1)};
  }

  int updates = 0;

 private:
  Doubles merits_;
};

}  // namespace

TEST_CASE("the Trainer scores and returns the average of the weights that it trains", "[device]") {
  const TensorDataset data = small_dataset(16);
  Recipe recipe{.epochs = 14, .batch_size = 16, .lr = 0.01};
  VisionTransformer plain = seeded_model();
  place(plain);
  Doubles expected;
  const auto average = [&](const EpochMetrics& epoch) {
    const Doubles weights = doubles(all_values(plain));
    const double decay = std::min(0.5, (epoch.epoch - 1.0) / (epoch.epoch + 8.0));
    expected.resize(weights.size());
    for (std::size_t i = 0; i < weights.size(); ++i)
      expected[i] = decay * expected[i] + (1 - decay) * weights[i];
  };
  const FitResult raw = Trainer(plain, recipe).fit(data, {.quiet = true, .on_epoch = average});

  recipe.ema = 0.5;
  VisionTransformer model = seeded_model();
  place(model);
  const FitResult result = Trainer(model, recipe).fit(data, data, {.quiet = true});
  check_close(all_values(model), expected, 10);
  CHECK(result.history.back().train_loss == raw.history.back().train_loss);
  CHECK(result.history.back().test_loss == evaluate(model, data, 16).loss);
}

TEST_CASE("the average follows the steps of a replayed graph", "[device-fp32]") {
  const TensorDataset all(concatenate(std::vector(6, Tensor::full({1, 2, 12, 12}, 0.5F))),
                          std::vector<std::int32_t>(6, 1));
  // All samples are alike, so six epochs of one update are one epoch of six.
  const auto weights = [&](const Dataset& samples, int epochs) {
    manual_seed(0);
    VisionTransformer model(small_config());
    place(model);
    Trainer(model, {.epochs = epochs, .batch_size = 1, .lr = 0.01, .eps = 1e-3, .ema = 0.9})
        .fit(samples, {.quiet = true});
    return all_values(model);
  };
  check_close(weights(all, 1), weights(Subset(all, 0, 1), 6), kThroughLayers);
}

TEST_CASE("a run with an average resumes to the same bytes, whatever on_epoch does") {
  const TensorDataset data = small_dataset(32);
  const TemporaryFolder folder;
  const auto run = [&](const char* name, int stop_after) {
    VisionTransformer model = seeded_model();
    model.block(0).freeze();
    std::atomic<bool> stop = false;
    const auto change = [&](const EpochMetrics& epoch) {
      if (epoch.epoch == 1) model.block(0).unfreeze();
      if (epoch.epoch == 2) model.patch_embedding().freeze();
      if (epoch.epoch == 4) model.head().bias().value().data()[0] = 7;
      stop = epoch.epoch == stop_after;
    };
    const FitResult result = Trainer(model, {.epochs = 4, .batch_size = 8, .lr = 0.01, .ema = 0.9})
                                 .fit(data, data,
                                      {.out = folder / name,
                                       .resume = true,
                                       .quiet = true,
                                       .stop = &stop,
                                       .on_epoch = change,
                                       .keep_best = true});
    if (!result.finished) return;
    const VisionTransformer saved = VisionTransformer::load(folder / name);
    CHECK(all_values(saved).to_vector() == all_values(model).to_vector());
    CHECK(saved.head().bias().value().to_vector()[0] == 7);
    CHECK(evaluate(VisionTransformer::load(folder / name / "best"), data, 8).loss ==
          result.history[result.best_epoch - 1].test_loss);
  };
  run("whole", 0);
  for (const int stop_after : {1, 2, 3, 0, 0}) run("parts", stop_after);
  for (const char* file : {"model.safetensors", "best/model.safetensors"})
    CHECK(file_content(folder / "parts" / file) == file_content(folder / "whole" / file));
}

TEST_CASE("a checkpoint with an average is of format 2, and opens") {
  const Recipe recipe{.epochs = 3, .batch_size = 4, .lr = 0.01, .eps = 1e-4, .ema = 0.9};
  const TemporaryFolder folder;
  Format1Run run;
  std::filesystem::copy(fixture_path("format_2/ema/checkpoint.safetensors"), folder.path());
  Trainer(run.model, recipe).fit(run.data, {.out = folder.path(), .resume = true, .quiet = true});
  check_close(run.model.forward(Format1Run::images().slice(0, 1)),
              Doubles{-0.011928982, 0.049351361, 0.039374031}, kThroughLayers);
  CHECK_THAT(file_content(folder / "checkpoint.safetensors"),
             Catch::Matchers::ContainsSubstring(R"(format_version\":2)"));
}

TEST_CASE("a run out of patience has finished, and a merit that is not finite is the worst") {
  const TensorDataset data = small_dataset(4);
  const TemporaryFolder folder;
  const double none = std::nan("");
  Scripted task({none, 1, 0, 2, 2, HUGE_VAL, 3, 4});
  const Recipe recipe{.epochs = 8, .patience = 2};
  for (int again = 0; again < 2; ++again) {
    VisionTransformer model = seeded_model();
    const FitResult result = Trainer(model, task, recipe)
                                 .fit(data, data,
                                      {.out = folder / "run",
                                       .resume = true,
                                       .metrics = folder / "metrics",
                                       .quiet = true,
                                       .keep_best = true});
    CHECK((result.finished && result.stopped_early));
    CHECK(task.updates == 6);
    CHECK(result.best_epoch == 4);
    CHECK(std::isnan(result.history.at(0).test.at("score")));
  }
  using Catch::Matchers::ContainsSubstring;
  CHECK_THAT(file_content(folder / "run/report.html"),
             ContainsSubstring("stopped early") && !ContainsSubstring(",nan"));
  CHECK_THAT(file_content(folder / "metrics"), ContainsSubstring(R"("test_score":null)"));
  CHECK_THAT(file_content(folder / "run/checkpoint.safetensors"),
             ContainsSubstring(R"(format_version\":2)"));
  VisionTransformer model = seeded_model();
  CHECK_FAILS(Trainer(model, recipe).fit(data), "patience needs a set to validate on");
  CHECK_FAILS(Trainer(model, {.ema = 1}), "ema must be at least 0 and below 1");
}

}  // namespace vit::test
