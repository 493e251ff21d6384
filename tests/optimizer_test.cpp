// The loss, the optimizers and the schedule.

#include <limits>

#include "support/support.hpp"

namespace vit::test {
namespace {

/// A parameter whose gradient is always 1, so that each Adam step moves it down by the rate.
struct Slope {
  Parameter parameter{Tensor::zeros({1})};

  void backward() const {
    if (parameter.trainable()) *parameter.grad().data() += 1;
  }
  Tensor value() const { return parameter.value(); }
};

void step(Optimizer& optimizer, std::initializer_list<Slope> slopes) {
  optimizer.zero_grad();
  for (const Slope& slope : slopes) slope.backward();
  optimizer.step();
}

}  // namespace

TEST_CASE("cross-entropy and its gradient are PyTorch's", "[device-fp32]") {
  const NamedTensors all = fixture("losses");
  const std::string kind = GENERATE("labels", "soft");
  const int weighted = GENERATE(0, 1);
  const int smoothed = GENERATE(0, 1);
  const Tensor targets =
      kind == "soft" ? all.at("soft") : Tensor::from(as_labels(all.at("labels")));
  const Loss loss =
      cross_entropy(on_device(all.at("logits")), targets,
                    {.label_smoothing = 0.1 * smoothed,
                     .class_weights = weighted != 0 ? all.at("class_weights").to_vector()
                                                    : std::vector<float>{}});
  const std::string name = text(kind, '.', weighted, '.', smoothed);
  INFO(name);
  check_close(loss.value(), all.at(name + ".loss"), roundings_of_sum(19));
  check_close(loss.grad, all.at(name + ".grad"), roundings_of_sum(19));
}

TEST_CASE("cross-entropy counts correct answers, and takes extreme logits", "[device-fp32]") {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  const Tensor logits = on_device(Tensor::from({1000, 0, -1000, 5, 5, -kInfinity}, {2, 3}));
  const Loss loss = cross_entropy(logits, {2, 0}, {.denominator = 1});
  check_close(loss.losses.slice(0, 1), Doubles{2000}, 1);
  check_close(loss.losses.slice(1, 2), Doubles{std::log(2)}, 2);
  check_close(loss.grad, Doubles{1, 0, -1, -0.5, 0.5, 0}, 2);
  CHECK(loss.count_correct() == 1);
  CHECK(argmax(logits).to_vector<std::int32_t>() == std::vector<std::int32_t>{0, 0});
  CHECK(std::isnan(cross_entropy(on_device(Tensor::from({1, std::nanf("")}, {1, 2})), {0}).item()));
}

TEST_CASE("cross-entropy names what is wrong with its arguments") {
  const Tensor logits = Tensor::zeros({2, 3});
  CHECK_FAILS(cross_entropy(logits, {0, 3}), "label 3 is out of range for 3 classes");
  CHECK_FAILS(cross_entropy(logits, {-1, 0}), "label -1");
  CHECK_FAILS(cross_entropy(logits, {0, 1, 2}), "need int32 labels [2]");
  CHECK_FAILS(cross_entropy(logits, Tensor::zeros({2})), "not fp32 [2]");
  CHECK_FAILS(cross_entropy(logits, {0, 1}, {.class_weights = {1, 1}}),
              "2 class weights for 3 classes");
  CHECK_FAILS(cross_entropy(logits, {0, 0}, {.class_weights = {0, 1, 1}}),
              "total class weight, is 0");
  CHECK_FAILS(cross_entropy(logits, {0, 1}, {.label_smoothing = 2}), "between 0 and 1, not 2");
}

TEST_CASE("ten steps of Adam and of AdamW on a whole model are PyTorch's", "[device-fp32]") {
  const NamedTensors all = fixture("training");
  const std::string name = GENERATE("adam", "adamw");
  VisionTransformer model(small_config());
  set_parameters(model, all, "initial.");
  place(model);
  const AdamOptions options{.lr = 0.01, .weight_decay = 0.3, .eps = 1e-4};
  Optimizer optimizer = name == "adam" ? Optimizer(Adam(model.parameters(), options))
                                       : AdamW(model.parameters(), options);

  std::vector<float> losses;
  for (int update = 0; update < 10; ++update) {
    Tape tape;
    const Loss loss =
        cross_entropy(model.forward(all.at("images"), tape), as_labels(all.at("labels")));
    optimizer.zero_grad();
    model.backward(loss.grad, tape);
    if (name == "adamw") clip_grad_norm(model.parameters(), 0.5);
    optimizer.step();
    losses.push_back(loss.item());
  }
  check_close(Tensor::from(losses), all.at(name + ".losses"), kThroughLayers);
  check_close(model.forward(all.at("images")), all.at(name + ".logits"), kThroughLayers);
}

TEST_CASE("clipping returns the norm, and scales only a gradient that is too long") {
  const Parameters parameters{Parameter(Tensor::zeros({1})), Parameter(Tensor::zeros({1}))};
  *parameters[0].grad().data() = 3;
  *parameters[1].grad().data() = 4;
  CHECK(clip_grad_norm(parameters, 6).item() == 5);
  CHECK(parameters[0].grad().item() == 3);
  CHECK(clip_grad_norm(parameters, 1).item() == 5);
  check_close(parameters[1].grad(), Doubles{0.8}, 4);
}

TEST_CASE("the rate warms up in a line, and falls along a cosine to its floor") {
  const WarmupCosine rate{.peak = 1, .warmup_updates = 4, .total_updates = 14, .floor = 0.25};
  CHECK(rate(0) == 0.25);
  CHECK(rate(3) == 1);
  CHECK(rate(4) == 1);
  CHECK(std::abs(rate(9) - 0.625) < 1e-12);
  CHECK(rate(14) == 0.25);
  CHECK(rate(1000) == 0.25);
}

TEST_CASE("layer decay steps down from the head to the embeddings") {
  const VisionTransformer model(small_config());
  std::map<std::string, std::pair<double, bool>> found;  // the rate, and whether it decays
  for (const ParameterGroup& group : parameter_groups(model, {.layer_decay = 0.5})) {
    for (const Parameter& parameter : group.parameters)
      found[parameter.name()] = {group.lr_scale, !group.weight_decay};
  }
  CHECK(found.size() == model.parameters().size());
  CHECK(found["head.weight"] == std::pair(1.0, true));
  CHECK(found["norm.weight"] == std::pair(1.0, false));
  CHECK(found["blocks.1.mlp.fc1.weight"] == std::pair(0.5, true));
  CHECK(found["blocks.0.attn.qkv.bias"] == std::pair(0.25, false));
  CHECK(found["patch_embed.proj.weight"] == std::pair(0.125, true));
  CHECK(found["pos_embed"] == std::pair(0.125, false));
  CHECK_FAILS(parameter_groups(Linear(1, 1), {.layer_decay = 0.5}),
              "needs a model with sublayers named blocks.0");
}

TEST_CASE("freezing and unfreezing take effect in a living optimizer") {
  const Slope always;
  const Slope sometimes;
  sometimes.parameter.freeze();
  Adam optimizer({always.parameter, sometimes.parameter}, {.lr = 1});
  step(optimizer, {always, sometimes});
  CHECK(sometimes.value().item() == 0);
  CHECK_FALSE(sometimes.parameter.grad().defined());

  sometimes.parameter.unfreeze();
  step(optimizer, {always, sometimes});
  check_close(sometimes.value(), Doubles{-1}, 8);  // a first step, with its own bias correction
  sometimes.parameter.freeze();
  step(optimizer, {always, sometimes});
  sometimes.parameter.unfreeze();
  step(optimizer, {always, sometimes});
  check_close(sometimes.value(), Doubles{-2}, 8);
  check_close(always.value(), Doubles{-4}, 8);
}

TEST_CASE("two optimizers can take turns on one parameter") {
  const Slope slope;
  Adam first({slope.parameter}, {.lr = 1});
  Adam second({slope.parameter}, {.lr = 10});
  for (int round = 0; round < 2; ++round) {
    step(first, {slope});
    step(second, {slope});
  }
  check_close(slope.value(), Doubles{-22}, 8);
}

TEST_CASE("frozen layers pass gradients on, and get none") {
  manual_seed(0);
  VisionTransformer model(small_config());
  randomize(model);
  model.block(1).freeze();
  model.head().freeze();
  const auto [total, trainable] = model.get_parameters_count();
  CHECK(total - trainable == count_parameters(model.block(1).parameters()).total + 65);
  CHECK(check_gradients(model, Tensor::randn({2, 2, 12, 12})).passed);
  for (const Parameter& parameter : model.parameters())
    CHECK(parameter.has_grad() == parameter.trainable());
}

TEST_CASE("a frozen beginning saves nothing, and changes no other gradient") {
  const Tensor x = Tensor::randn({2, 2, 12, 12});
  VisionTransformer model(small_config(0.2));
  randomize(model);
  const auto pass = [&] {
    Tape tape({.key = RandomKey{1}});
    const Tensor logits = model.forward(x, tape);
    const std::size_t bytes = tape.bytes();
    model.backward(logits, tape);
    return bytes;
  };
  const std::size_t whole_tape = pass();
  const Tensor in_the_block = all_gradients(model.block(1));
  const Tensor in_the_head = all_gradients(model.head());

  model.freeze();
  model.head().unfreeze();
  CHECK(pass() < whole_tape / 20);
  check_close(all_gradients(model.head()), in_the_head, 0);
  model.block(1).unfreeze();
  CHECK(pass() < whole_tape / 2);
  check_close(all_gradients(model.block(1)), in_the_block, 0);
  CHECK_FAILS(model.block(2), "block 2 is out of range; there are 2");
}

TEST_CASE("a moving average wraps an optimizer, and gives the weights back after an error") {
  const Parameter weight(Tensor::full({3}, 10));
  Adam adam({weight}, {.lr = 1});
  Ema ema(adam, 0.99);
  weight.grad().copy_from(Tensor::full({3}, 1));
  ema.step();  // to 9, with a decay of 0
  ema.step();  // to 8, with one of 0.1
  ema.with_average([&] { check_close(weight, Doubles(3, 8.1), 10); });
  CHECK_FAILS(ema.with_average([] { fail("disk full"); }), "disk full");
  check_close(weight, Doubles(3, 8), 10);
}

TEST_CASE("a guard that is not finite blocks the update") {
  const Slope slope;
  AdamW optimizer({slope.parameter});
  slope.backward();
  optimizer.step({.guard = Tensor::full({}, std::numeric_limits<float>::infinity())});
  CHECK(slope.value().item() == 0);
  optimizer.step({.guard = Tensor::full({}, 1)});
  CHECK(slope.value().item() < 0);
}

TEST_CASE("optimizers name what is wrong with their arguments") {
  const Parameters parameters = Linear(1, 1).parameters();
  CHECK_FAILS(Adam(Parameters{}), "no parameters");
  CHECK_FAILS(Adam(parameters, {.lr = -1}), "lr must be finite and at least 0, not -1");
  CHECK_FAILS(Adam(parameters, {.beta2 = 1}), "not 0.9 and 1");
  CHECK_FAILS(AdamW({{parameters}, {parameters, 0.5}}), "given weight twice");
}

}  // namespace vit::test
