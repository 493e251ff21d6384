// Dense cross-entropy, upsampling, masks, and the task that is made of them.

#include "support/op_case.hpp"

namespace vit::test {
namespace {

constexpr std::int32_t kVoid = 255;
const MaskClasses kMaskClasses{{"<sky>", "road", "car"}, kVoid};

struct Expected {
  Doubles losses, grad, correct;
};

/// PyTorch's definition, for logits [B, classes, ...].
Expected expected_cross_entropy(const Tensor& logits, const std::vector<std::int32_t>& labels,
                                const LossOptions& options) {
  const Doubles x = doubles(logits);
  const Index classes = logits.dim(1);
  const Index pixels = std::ssize(labels) / logits.dim(0);
  std::vector<float> weights = options.class_weights;
  weights.resize(classes, 1);
  double denominator = 0;
  for (const std::int32_t label : labels)
    denominator += label == options.ignore_index ? 0 : weights[label];

  Expected out{Doubles(labels.size()), Doubles(x.size()), Doubles(labels.size())};
  for (Index i = 0; i < std::ssize(labels); ++i) {
    if (labels[i] == options.ignore_index) continue;
    const auto at = [&](Index c) { return (i / pixels * classes + c) * pixels + i % pixels; };
    double total = 0;
    Index best = 0;
    for (Index c = 0; c < classes; ++c) {
      total += std::exp(x[at(c)]);
      if (x[at(c)] > x[at(best)]) best = c;
    }
    out.correct[i] = best == labels[i] ? 1 : 0;
    for (Index c = 0; c < classes; ++c) {
      const double smoothing = options.label_smoothing;
      const double share =
          ((c == labels[i] ? 1 - smoothing : 0) + smoothing / classes) * weights[c] / denominator;
      out.losses[i] -= share * std::log(std::exp(x[at(c)]) / total);
      for (Index k = 0; k < classes; ++k)
        out.grad[at(k)] += share * (std::exp(x[at(k)]) / total - (k == c ? 1 : 0));
    }
  }
  return out;
}

/// How much of an input an output takes: a tent around the output's place among the inputs.
double tent(Index input, Index inputs, Index output, Index outputs) {
  const double place = (output + 0.5) * inputs / outputs - 0.5;
  return std::max(1 - std::abs(std::clamp(place, 0.0, inputs - 1.0) - input), 0.0);
}

/// Tokens [1 + 2 · 3, 4], and masks [5, 7] of which a random share is void. So augmentation changes
/// how many pixels count, and the samples differ widely in that.
class HoledMasks : public Dataset {
 public:
  Index size() const override { return 24; }
  Shape sample_shape() const override { return {7, 4}; }
  std::optional<Shape> target_shape() const override { return Shape{5, 7}; }
  void read(Index /*index*/, Random& random, std::span<float> sample) const override {
    for (float& value : sample) value = random.normal();
  }
  void read_target(Index index, Random& random, std::span<float> mask) const override {
    const Index kept = index % 3 == 0 ? 0 : random.below(36);
    for (Index i = 0; i < 35; ++i) mask[i] = static_cast<float>(i < kept ? random.below(3) : kVoid);
  }
};

Sequential small_head() {
  manual_seed(0);
  Sequential head(Linear(4, 3), UpsampleTokens({2, 3}, {5, 7}));
  randomize(head);
  place(head);
  return head;
}

}  // namespace

TEST_CASE("cross-entropy with an ignored index matches the reference", "[device-fp32]") {
  const int seed = GENERATE(range(0, 24));
  INFO("seed " << seed);
  Case c(seed);
  const Index classes = 1 + c.size(20);
  const Shape shape = seed % 4 == 0 ? Shape{c.size(40), classes}
                                    : Shape{c.size(3), classes, c.size(9), c.size(seed * 3)};
  const std::int32_t ignored = std::array{kVoid, -100, 1}[seed % 3];
  std::vector<std::int32_t> labels(shape.elements() / classes);
  for (std::size_t i = 1; i < labels.size(); ++i)
    labels[i] = c.flip() ? ignored : static_cast<std::int32_t>(c.size(classes) - 1);
  LossOptions options{.label_smoothing = c.flip() ? 0.2 : 0, .ignore_index = ignored};
  for (Index k = c.flip() ? classes : 0; k > 0; --k)
    options.class_weights.push_back(static_cast<float>(c.size(5)));

  const Tensor logits = Case::parameter(shape);
  const Loss loss = cross_entropy(logits, Tensor::from(labels, labels_shape(shape)), options);
  const Expected expected = expected_cross_entropy(logits, labels, options);
  CHECK(loss.losses.shape() == labels_shape(shape));
  check_close(loss.losses, expected.losses, roundings_of_sum(classes));
  check_close(loss.grad, expected.grad, roundings_of_sum(classes));
  CHECK(doubles(loss.correct) == expected.correct);
}

TEST_CASE("dense cross-entropy takes extreme logits, and ignored ones never count",
          "[device-fp32]") {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  const float nan = std::nanf("");
  const Tensor logits =
      on_device(Tensor::from({1000, 5, nan, 0, 5, 1, -1000, -kInfinity, kInfinity}, {1, 3, 3}));
  const auto loss_of = [&](const std::vector<std::int32_t>& labels) {
    return cross_entropy(logits, Tensor::from(labels, {1, 3}), {.ignore_index = 3});
  };
  const Loss loss = loss_of({2, 0, 3});
  check_close(loss.losses, Doubles{1000, std::log(2) / 2, 0}, 1);
  check_close(loss.grad, Doubles{0.5, -0.25, 0, 0, 0.25, 0, -0.5, 0, 0}, 2);
  CHECK(loss.count_correct() == 1);
  CHECK(std::isnan(loss_of({3, 3, 0}).item()));
  CHECK(loss_of({3, 3, 3}).item() == 0);
  CHECK(doubles(loss_of({3, 3, 3}).grad) == Doubles(9));
}

TEST_CASE("dense cross-entropy names what is wrong with its arguments") {
  const Tensor logits = Tensor::zeros({1, 3, 1, 2});
  const Tensor labels = Tensor::from<std::int32_t>({0, 3}, {1, 1, 2});
  CHECK_FAILS(cross_entropy(logits, labels), "label 3 is out of range for 3 classes, and no index");
  CHECK_FAILS(cross_entropy(logits, labels, {.ignore_index = 255}), "is not the ignored index");
  CHECK_FAILS(cross_entropy(logits, labels.reshape({1, 2, 1})), "need int32 labels [1, 1, 2]");
  CHECK_FAILS(cross_entropy(logits, logits), "need int32 labels [1, 1, 2], not fp32");
  const Tensor rows = Tensor::zeros({2, 3});
  CHECK_FAILS(cross_entropy(rows, rows, {.ignore_index = 0}), "not probabilities");
}

TEST_CASE("upsampling and its gradient match the reference", "[device]") {
  const int seed = GENERATE(range(0, 16));
  INFO("seed " << seed);
  Case c(seed);
  const ImageSize grid(c.size(5), c.size(5));
  const ImageSize size(c.size(seed % 2 == 0 ? 4 : 20), c.size(seed % 3 == 0 ? 4 : 90));
  const Index prefix = c.size(3) - 1;
  const Tensor x = Case::randn({c.size(2), prefix + grid.height * grid.width, c.size(4)});
  const Index channels = x.dim(2);
  const Tensor dy = Case::parameter({x.dim(0), channels, size.height, size.width});

  const Doubles inputs = doubles(x);
  const Doubles gradients = doubles(dy);
  Doubles y(dy.size());
  Doubles dx(x.size());
  for (Index i = 0; i < dy.size(); ++i) {
    const Index plane = i / (size.height * size.width);
    for (Index patch = 0; patch < grid.height * grid.width; ++patch) {
      const Index at = (plane / channels * x.dim(1) + prefix + patch) * channels + plane % channels;
      const double weight =
          tent(patch / grid.width, grid.height, i / size.width % size.height, size.height) *
          tent(patch % grid.width, grid.width, i % size.width, size.width);
      y[i] += weight * inputs[at];
      dx[at] += weight * gradients[i];
    }
  }
  UpsampleTokens layer(grid, size);
  place(layer);
  Tape tape;
  check_close(layer.forward(x, tape), y, roundings_of_sum(4), 1);
  check_op(layer.backward(dy, tape), dx, roundings_of_sum(size.height * size.width), 1);
  CHECK_FAILS(UpsampleTokens({9, 9}, size).forward(Tensor::zeros({1, 80, 2})), "at least 81");
}

TEST_CASE("segmentation takes the mean over the whole update, however it is cut up",
          "[device-fp32]") {
  const HoledMasks data;
  const ScopedThreads threads(GENERATE(1, 3));
  const int steps = GENERATE(1, 2, 12);
  // So large an eps keeps Adam from hiding a gradient's scale.
  const Recipe recipe{.epochs = 2,
                      .batch_size = 12 / steps,
                      .accumulation_steps = steps,
                      .lr = 1,
                      .schedule = Schedule::constant,
                      .warmup = 0,
                      .clip_norm = 0,
                      .label_smoothing = 0.1,
                      .class_weights = {1, 3, 0.5},
                      .eps = 1};
  Sequential model = small_head();
  Segmentation task(kMaskClasses);
  const FitResult result = Trainer(model, task, recipe).fit(data, {.quiet = true});

  Sequential by_hand = small_head();
  Optimizer optimizer = recipe.make_optimizer(by_hand);
  for (int number = 0; number < recipe.epochs; ++number) {
    const Epoch epoch(data.size(), recipe.seed, number, true);
    double mean = 0;
    for (Index update = 0; update < 2; ++update) {
      const auto [tokens, masks] = load_batch(data, epoch.batch(update, 12), epoch.augmentation);
      Tape tape;
      const Loss loss = cross_entropy(
          by_hand.forward(tokens, tape), Tensor::from(as_labels(masks), masks.shape()),
          {.label_smoothing = 0.1, .class_weights = recipe.class_weights, .ignore_index = kVoid});
      optimizer.zero_grad();
      by_hand.backward(loss.grad, tape);
      optimizer.step();
      mean += loss.item() / 2;
    }
    CHECK(std::abs(result.history[number].train_loss - mean) < 1e-5);
  }
  check_close(all_values(model), all_values(by_hand), kThroughLayers);
}

TEST_CASE("segmentation skips an update whose pixels are all ignored", "[device]") {
  manual_seed(1);
  const Tensor tokens = Tensor::randn({2, 7, 4});
  const Tensor masks = Tensor::full({2, 5, 7}, kVoid);
  masks.data()[0] = 1;
  const TensorDataset both(tokens, masks);
  const auto trained_on = [](const Dataset& data) {
    Sequential model = small_head();
    Segmentation task(kMaskClasses);
    const Recipe recipe{.epochs = 4, .batch_size = 1, .schedule = Schedule::constant, .warmup = 0};
    Trainer(model, task, recipe).fit(data, {.quiet = true});
    return doubles(all_values(model));
  };
  const auto on_both = trained_on(both);  // which may skip the test, so not inside the check
  CHECK(on_both == trained_on(Subset(both, 0, 1)));
  CHECK_FAILS(trained_on(Subset(both, 1, 2)), "every pixel of the training set is ignored");
  masks.data()[40] = 3;
  CHECK_FAILS(trained_on(both), "the mask of sample 1: label 3 is out of range for 3 classes");
  masks.data()[40] = 0.5;
  CHECK_FAILS(trained_on(both), "label 0.5 is not a whole number");
  CHECK_FAILS(trained_on(TensorDataset(tokens, Tensor::zeros({2, 7, 5}))), "for masks [1, 7, 5]");
}

TEST_CASE("segmentation counts IoU over the whole set", "[device-fp32]") {
  // Logits for 3 pixels each, which predict 0, 0, 1 and 1, 2, 1.
  const Tensor tokens =
      Tensor::from({1, 0, 0, 1, 1, 0, 0, 1, 0, 0, 1, 0, 0, 0, 1, 0, 1, 0}, {2, 3, 3});
  const Tensor masks = Tensor::from({0, 1, 1, 1, kVoid, 1}, {2, 1, 3});
  UpsampleTokens model({1, 3}, {1, 3});
  place(model);
  const Segmentation task(kMaskClasses);
  const Evaluation result = evaluate(model, task, TensorDataset(tokens, masks), GENERATE(1, 2));
  CHECK(result.metrics == Metrics{{"mIoU", (0.5 + 0.75) / 2}, {"pixel_accuracy", 0.8}});
  const double e = std::numbers::e;
  CHECK(std::abs(result.loss - (4 * std::log(e + 2) + std::log(2 * e + 1) - 5) / 5) < 1e-6);
  CHECK(task.describe(result) ==
        "mIoU 62.50%, pixel accuracy 80.00%\n     IoU  pixels  class\n"
        "   50.0%   20.0%  <sky>\n   75.0%   80.0%  road\n       -    0.0%  car\n");
  CHECK(task.report({.evaluation = &result}).find("<sky>") == std::string::npos);
}

}  // namespace vit::test
