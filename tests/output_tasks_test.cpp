// The tasks MultiLabel and Regression. The metrics' values are those of scikit-learn.

#include <thread>

#include "support/support.hpp"

namespace vit::test {
namespace {

using Catch::Matchers::ContainsSubstring;

/// Gives its samples back, so that they are the outputs.
Linear identity(Index width) {
  Linear layer(width, width);
  std::vector<float> weight(width * width);
  for (Index i = 0; i < width; ++i) weight[i * width + i] = 1;
  layer.weight().value().copy_from(Tensor::from(weight, {width, width}));
  return layer;
}

Tensor rows(const std::vector<float>& values, Index width) {
  return Tensor::from(values, {std::ssize(values) / width, width});
}

bool agree(double a, double b) { return std::abs(a - b) < 1e-9; }

/// Two targets that follow the brightness of the two channels.
TensorDataset brightness_data(Index samples, float (*target)(Index, float)) {
  manual_seed(samples);
  const Tensor images = Tensor::randn({samples, 2, 12, 12});
  std::vector<float> targets = Tensor::randn({samples, 2}).to_vector();
  for (Index i = 0; i < images.size(); ++i) images.data()[i] += targets[i / 144];
  for (Index i = 0; i < std::ssize(targets); ++i) targets[i] = target(i % 2, targets[i]);
  return {images, rows(targets, 2)};
}

float in_odd_units(Index k, float level) { return k == 0 ? 5000 + 300 * level : 1e-3F * level; }
float as_tag(Index /*k*/, float level) { return level > 0.3F ? 1 : 0; }

VisionTransformer two_output_model() {
  manual_seed(0);
  VisionTransformer model(small_config(0.05));
  init_like_pytorch(model);
  model.reset_head({"<a>", "b"});
  return model;
}

TEST_CASE("the metrics of tags are scikit-learn's, with ties and a tag that no sample has") {
  const TensorDataset data(rows({2, -1, .5, -2, 1,  1,  .5, -1, 1, -3, .5, .25, -.5, 2,  .5, -4,
                                 1, 0,  .5, -1, -2, -1, .5, -3, 3, .5, .5, -2,  -1,  -1, .5, -1},
                                4),
                           rows({1, 0, 1, 0, 0, 1, 0, 0, 1, 0, 0, 0, 1, 0, 1, 0,
                                 0, 1, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0, 1, 1, 0, 0},
                                4));
  const Evaluation result = evaluate(identity(4), MultiLabel(), data, 3);
  CHECK(agree(result.metrics.at("map"), 0.3508928571428571));
  CHECK(agree(result.loss, 0.7501339700873189));
  const Doubles average_precision{0.4928571428571429, 0.5357142857142857, 0.375, 0};
  const Doubles precision{0.4, 1.0 / 3, 0.375, 0};
  const Doubles recall{0.5, 0.25, 1, 0};
  for (std::size_t k = 0; k < 4; ++k) {
    const TagScore score(result.outputs[k]);
    CHECK(agree(score.average_precision, average_precision[k]));
    CHECK(agree(score.at_half.precision(), precision[k]));
    CHECK(agree(score.at_half.recall(), recall[k]));
  }
  CHECK_THAT(MultiLabel().describe(result),
             ContainsSubstring("mAP 35.09%, where guessing scores 34.38%; 46.79% without the 1"));
}

TEST_CASE("the metrics of regression are scikit-learn's, beside guessing the training mean") {
  const TensorDataset data(
      rows({1180, .75, 7, 1400, .5, 8, 1010, .25, 7, 1420, .5, 7, 1130, .5, 7}, 3),
      rows({1200, .5, 7, 1350, .25, 7, 990, .75, 7, 1500, .125, 7, 1100, 1, 7}, 3));
  const Tensor training = rows({900, 0, 7, 1100, 1, 7}, 3);
  const Regression task(TensorDataset(training, training));
  const Evaluation result = evaluate(identity(3), task, data, 2);
  CHECK(agree(result.metrics.at("mae"), 13.525));
  CHECK(agree(result.metrics.at("r2"), 0.14697965580590164));
  CHECK(task.describe(result) ==
        "R2 0.1470 on average, beside always guessing the training mean\n"
        "    MAE      R2  mean  its MAE  its R2  target\n"
        "     40   0.935  1000      232  -1.598  0\n"
        "  0.375  -0.494   0.5    0.275  -0.006  1\n"
        "    0.2   0.000     7        0   1.000  2\n");
}

TEST_CASE("the losses of tags and numbers give their gradients on bare logits, in any thread") {
  const Tensor targets = rows({1, 0, 0.25, 1, 0, 0}, 2);
  const Tensor logits = rows({0.5, -2, 3, -200, 200, 0}, 2);
  const MultiLabel tags;
  const Regression plain;
  const Regression scaled(TensorDataset(targets, targets));
  for (const Task* task : std::initializer_list<const Task*>{&tags, &plain, &scaled}) {
    const TaskLoss at = task->loss(logits, targets, 5);
    for (Index i = 0; i < logits.size(); ++i) {
      const auto loss_after = [&](float step) {
        const Tensor moved = logits.clone();
        moved.data()[i] += step;
        return task->loss(moved, targets, 5).losses.data()[i / 2];
      };
      const float grad = at.grad.data()[i];
      CHECK(std::abs(4 * (loss_after(0.125) - loss_after(-0.125)) - grad) <
            1e-4 + 1e-3 * std::abs(grad));
    }
    std::vector<TaskLoss> results(4);
    std::vector<std::thread> threads;
    threads.reserve(results.size());
    for (TaskLoss& result : results)
      threads.emplace_back([&, out = &result] { *out = task->loss(logits, targets, 5); });
    for (std::thread& thread : threads) thread.join();
    for (const TaskLoss& result : results) CHECK(doubles(result.grad) == doubles(at.grad));
  }
}

TEST_CASE("tags and numbers are learnt, saved with their meaning, and resumed exactly",
          "[device-fp32]") {
  const bool regression = GENERATE(false, true);
  const auto target = regression ? in_odd_units : as_tag;
  const TensorDataset train = brightness_data(48, target);
  const TensorDataset test = brightness_data(20, target);
  const TemporaryFolder folder;
  MultiLabel tags;
  Regression numbers;
  Task& task = regression ? static_cast<Task&>(numbers) : tags;
  const char* metric = regression ? "r2" : "map";
  const auto fit = [&](const char* out, int stop_after) {
    std::atomic<bool> stop = false;
    VisionTransformer model = two_output_model();
    place(model);
    FitResult result =
        Trainer(model, task, {.epochs = 5, .batch_size = 12, .lr = 2e-2})
            .fit(train, test,
                 {.out = folder / out,
                  .resume = true,
                  .quiet = true,
                  .stop = &stop,
                  .on_epoch = [&](const EpochMetrics& epoch) { stop = epoch.epoch == stop_after; },
                  .keep_best = true});
    // Stopped or not, the model in memory is in the data's units.
    CHECK(std::abs(evaluate(model, task, test).metrics.at(metric) -
                   result.history.back().test.at(metric)) < 1e-4);
    return result;
  };
  const FitResult whole = fit("whole", 0);
  CHECK(whole.history.back().test.at(metric) > (regression ? 0.7 : 0.9));
  CHECK_FALSE(fit("parts", 2).finished);
  fit("parts", 0);
  for (const char* file : {"model.safetensors", "best/model.safetensors"})
    CHECK(file_content(folder / "parts" / file) == file_content(folder / "whole" / file));

  const auto best = VisionTransformer::load(folder / "whole/best");
  CHECK(best.problem_type() == (regression ? ProblemType::regression : ProblemType::multi_label));
  const double score = regression ? evaluate(best, Regression(), test).metrics.at(metric)
                                  : evaluate(best, tags, test).metrics.at(metric);
  CHECK(std::abs(score - whole.history[whole.best_epoch - 1].test.at(metric)) < 1e-4);
  for (const EpochMetrics& epoch : whole.history) CHECK(epoch.test.at(metric) < score + 1e-4);
  CHECK_THAT(file_content(folder / "whole/report.html"),
             ContainsSubstring(regression ? "Predicted against true" : "Precision and recall") &&
                 ContainsSubstring("&#60;a&#62;") && !ContainsSubstring("<a>"));
}

TEST_CASE("a regression model that is trained again starts from its answers") {
  const TensorDataset first = brightness_data(32, in_odd_units);
  const TensorDataset other = brightness_data(8, [](Index, float level) { return 70 + level; });
  VisionTransformer whole = two_output_model();
  Linear bare(2, 2);
  const TensorDataset flat(Tensor::randn({32, 2}), all_targets(first));
  const TensorDataset other_flat(Tensor::randn({8, 2}), all_targets(other));
  const auto check = [](Layer& model, const Dataset& before, const Dataset& after) {
    Regression task;
    Trainer(model, task, {.epochs = 1, .batch_size = 8}).fit(before, {.quiet = true});
    const Tensor samples = load_batch(before, Epoch(4, 0, 0, false).order).images;
    const Tensor answers = model.forward(samples);
    CHECK(answers.data()[0] > 4000);
    Trainer(model, task, {.epochs = 1, .lr = 1e-12}).fit(after, {.quiet = true});
    check_close(model.forward(samples), answers, 10);
  };
  whole.set_problem_type(ProblemType::regression);  // its head of zeros is new all the same
  check(whole, first, other);
  check(bare, flat, other_flat);
}

TEST_CASE("tags and numbers refuse what they cannot learn") {
  const Tensor samples = Tensor::randn({2, 2});
  Linear model(2, 2);
  const auto fit = [&](Layer& layer, auto task, const Tensor& targets) {
    Trainer(layer, task, {}).fit(TensorDataset(samples, targets), {.quiet = true});
  };
  CHECK_FAILS(fit(model, MultiLabel(), rows({0, 1, 2, 0}, 2)),
              "sample 1 of the training set has the target 2");
  CHECK_FAILS(fit(model, Regression(), rows({0, NAN, 2, 0}, 2)), "not finite");
  CHECK_FAILS(fit(model, Regression(), rows({0, 1}, 1)), "which has 1 targets");
  CHECK_FAILS(evaluate(model, MultiLabel(), TensorDataset(samples, {0, 1})), "a row of targets");
  Sequential squashed(Linear(2, 2), GELU());
  const Tensor before = all_values(squashed);
  CHECK_FAILS(fit(squashed, Regression(), samples), "must end in a Linear");
  CHECK(doubles(all_values(squashed)) == doubles(before));
}

}  // namespace
}  // namespace vit::test
