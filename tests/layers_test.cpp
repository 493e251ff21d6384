// Layers: against PyTorch, against finite differences, and against each other.

#include <numeric>

#include "support/support.hpp"

namespace vit::test {
namespace {

void check_against_pytorch(const std::string& name, Layer&& layer) {
  INFO(name);
  const NamedTensors all = fixture("layers");
  const auto tensor = [&](const std::string& key) { return all.at(name + '.' + key); };
  set_parameters(layer, all, name + ".value.");
  place(layer);
  const double roundings = through_layers_on_device();
  check_close(layer.forward(tensor("x")), tensor("y"), roundings);

  Tape tape({.image_gradient = true});
  check_close(layer.forward(tensor("x"), tape), tensor("y"), roundings);
  check_close(layer.backward(tensor("dy"), tape), tensor("dx"), roundings);
  for (const Parameter& parameter : layer.parameters()) {
    INFO(parameter.name());
    check_close(parameter.grad(), tensor("grad." + parameter.name()), roundings);
  }
  const auto in_pytorch = std::count_if(all.begin(), all.end(), [&](const auto& item) {
    return item.first.starts_with(name + ".grad.");
  });
  CHECK(std::ssize(layer.parameters()) == in_pytorch);
}

void check_differences(Layer&& layer, const Shape& input) {
  randomize(layer);
  place(layer);
  const GradientCheck check =
      check_gradients(layer, Tensor::randn(input), {.probes = layer.device().is_host() ? 24 : 3});
  INFO(check);
  CHECK(check.passed);
}

/// Checks that two layers with parameters in the same order are one function, dropout included.
void check_same_function(Layer& fused, Layer& plain, const Tensor& x) {
  randomize(fused);
  const Parameters from = fused.parameters();
  const Parameters to = plain.parameters();
  REQUIRE(from.size() == to.size());
  for (std::size_t i = 0; i < from.size(); ++i) to[i].value().copy_from(from[i].value());

  Tape first({.key = RandomKey{7}, .image_gradient = true});
  Tape second({.key = RandomKey{7}, .image_gradient = true});
  const Tensor y = fused.forward(x, first);
  check_close(y, plain.forward(x, second), kThroughLayers);
  const Tensor dy = Tensor::randn(y.shape());
  check_close(fused.backward(dy, first), plain.backward(dy, second), kThroughLayers);
  check_close(all_gradients(fused), all_gradients(plain), kThroughLayers);
}

/// y = gain · x, whose backward can be made wrong.
class Gain : public Layer {
 public:
  Gain(float input_fault, float gain_fault) : input_fault_(input_fault), gain_fault_(gain_fault) {}

 protected:
  Tensor on_forward(const Tensor& x, Tape& tape) const override {
    tape.save(x);
    return scaled(x, gain_.value().item());
  }

  Tensor on_backward(const Tensor& dy, Tape& tape) override {
    const Tensor x = tape.restore();
    *gain_.grad().data() +=
        gain_fault_ * std::inner_product(x.data(), x.data() + x.size(), dy.data(), 0.0F);
    return scaled(dy, input_fault_ * gain_.value().item());
  }

  void list_members(const Members& members) override { members.add("gain", gain_); }

 private:
  static Tensor scaled(const Tensor& x, float factor) {
    return x.backend().multiply(x, Tensor::full(x.shape(), factor));
  }

  Parameter gain_{Tensor::full({1}, 1.5F)};
  float input_fault_;
  float gain_fault_;
};

/// y = x + offset, with a backward that is spoilt on request.
class Spoilt : public Layer {
 public:
  enum Fault { overwrites, leaves_an_item, hides_behind_a_large_element };
  explicit Spoilt(Fault fault) : fault_(fault) {}

 protected:
  Tensor on_forward(const Tensor& x, Tape& tape) const override {
    if (fault_ == leaves_an_item) tape.save(x);
    return x.backend().add(x, offset_);
  }

  Tensor on_backward(const Tensor& dy, Tape& /*tape*/) override {
    if (fault_ == overwrites) offset_.grad().zero();
    dy.backend().accumulate(offset_.grad(), dy);
    if (fault_ != hides_behind_a_large_element) return dy;
    Tensor dx = Tensor::zeros(dy.shape());
    *dx.data() = 1000;
    return dx;
  }

  void list_members(const Members& members) override { members.add("offset", offset_); }

 private:
  Fault fault_;
  Parameter offset_{Tensor::zeros({8, 64})};
};

double share_of_zeros(const Tensor& x) {
  const std::vector<float> values = x.to_vector();
  return static_cast<double>(std::count(values.begin(), values.end(), 0.0F)) /
         static_cast<double>(values.size());
}

}  // namespace

TEST_CASE("every layer's output and gradients are PyTorch's", "[device]") {
  check_against_pytorch("linear", Linear(19, 7));
  check_against_pytorch("layer_norm", LayerNorm(21));
  check_against_pytorch("gelu", GELU());
  check_against_pytorch("mlp", Mlp(10, 23));
  check_against_pytorch("patch_embedding", PatchEmbedding(12, 4, 3, 10));
  check_against_pytorch("attention", MultiHeadAttention(18, 3));
  check_against_pytorch("block", TransformerBlock(12, 2, 2.5));
  check_against_pytorch("vit", VisionTransformer(small_config()));
}

TEST_CASE("every layer's backward agrees with finite differences, with dropout on",
          "[device-fp32]") {
  manual_seed(GENERATE(0, 1, 2));
  check_differences(Linear(5, 3), {5});
  check_differences(LayerNorm(9), {4, 9});
  check_differences(GELU(), {2, 20});
  check_differences(Dropout(0.4), {3, 4, 5});
  check_differences(Mlp(6, 17, 0.2), {2, 3, 6});
  check_differences(PatchEmbedding(6, 3, 2, 5), {2, 2, 6, 6});
  check_differences(TokenEmbedding(4, 5), {3, 4, 5});
  check_differences(TokenEmbedding(4, 8, 3), {3, 4, 8});
  check_differences(ClassTokenPooling(), {2, 3, 4});
  check_differences(MeanPooling({2}), {2, 5, 19});
  check_differences(MeanPooling({1, true}), {2, 3, 4});
  check_differences(LayerScale(19), {2, 3, 19});
  check_differences(MultiHeadAttention(8, 2, 0.3), {2, 17, 8});
  check_differences(TransformerBlock(8, 2, 2, 0.2, {.drop_path = 0.3}), {4, 5, 8});
  check_differences(
      Sequential(Linear(4, 6), GELU(), Residual(LayerNorm(6), Linear(6, 6)), Dropout(0.1)), {3, 4});
  check_differences(VisionTransformer(small_config(0.1)), {2, 2, 12, 12});
}

TEST_CASE("check_gradients finds a backward that is off by 5%, and changes nothing") {
  manual_seed(0);
  const Tensor x = Tensor::randn({3, 4});
  Gain right(1, 1);
  *right.parameters()[0].grad().data() = 42;
  CHECK(check_gradients(right, x).passed);
  CHECK(all_gradients(right).item() == 42);
  CHECK(all_values(right).item() == 1.5F);

  Gain wrong_input(1.05F, 1);
  Gain wrong_gain(1, 1.05F);
  CHECK_THAT(text(check_gradients(wrong_input, x)),
             Catch::Matchers::ContainsSubstring("DISAGREE; the worst is input["));
  CHECK_THAT(text(check_gradients(wrong_gain, x)),
             Catch::Matchers::ContainsSubstring("DISAGREE; the worst is gain[0]"));
  Gain not_a_number(std::nanf(""), 1);
  CHECK_FALSE(check_gradients(not_a_number, x).passed);
}

TEST_CASE("the usual slips in a layer of one's own are caught") {
  const auto check = [](Spoilt&& layer) {
    return text(check_gradients(layer, Tensor::randn({8, 64})));
  };
  using Catch::Matchers::Matches;
  CHECK_THAT(check(Spoilt(Spoilt::overwrites)), Matches(".*DISAGREE.*offset.*over two passes.*"));
  CHECK_THAT(check(Spoilt(Spoilt::hides_behind_a_large_element)),
             Matches(".*DISAGREE.*backward gives 1000.*"));
  CHECK_FAILS(check(Spoilt(Spoilt::leaves_an_item)),
              "saved 1 items on the tape, but its backward restored 0");
}

TEST_CASE("the fused block is the plain composition of its parts") {
  TransformerBlock fused(12, 3, 2, 0.2);
  Sequential plain(
      Residual(LayerNorm(12), MultiHeadAttention(12, 3, 0.2), Dropout(0.2)),
      Residual(LayerNorm(12), Linear(12, 24), GELU(), Dropout(0.2), Linear(24, 12), Dropout(0.2)));
  check_same_function(fused, plain, Tensor::randn({3, 18, 12}));
}

TEST_CASE("skipping all but the class token in the last block is exact") {
  ViTConfig config = small_config(0.2);
  config.drop_path = 0.4;
  VisionTransformer fused(config);
  Sequential plain(PatchEmbedding(12, 4, 2, 12), TokenEmbedding(9, 12), Dropout(0.2),
                   TransformerBlock(12, 3, 1.5, 0.2),
                   TransformerBlock(12, 3, 1.5, 0.2, {.drop_path = 0.4}), LayerNorm(12),
                   ClassTokenPooling(), Linear(12, 5));
  // The model lists its tokens before its patches, as timm does.
  struct InTimmOrder : Sequential {
    explicit InTimmOrder(Sequential&& layers) : Sequential(std::move(layers)) {}
    void list_members(const Members& members) override {
      for (Index i = 0; i < std::ssize(*this); ++i)
        members.add(text(i), (*this)[i < 2 ? 1 - i : i]);
    }
  } reordered(std::move(plain));
  check_same_function(fused, reordered, Tensor::randn({6, 2, 12, 12}));
}

TEST_CASE("dropout acts only in training with a tape, at its rate, anew for each tape") {
  manual_seed(0);
  Dropout dropout(0.25);
  const Tensor ones = Tensor::full({200, 500}, 1);
  Tape first;
  Tape second;
  const Tensor y = dropout.forward(ones, first);
  CHECK(std::abs(share_of_zeros(y) - 0.25) < 0.005);
  CHECK(*std::max_element(y.values().begin(), y.values().end()) == 1 / 0.75F);

  // Independent masks keep 0.75² together: across tapes, sites, samples and neighbours.
  const auto check_independent = [](const Tensor& a, const Tensor& b) {
    CHECK(std::abs(share_of_zeros(a.backend().multiply(a, b)) - (1 - 0.75 * 0.75)) < 0.007);
  };
  const Tensor flat = y.reshape({y.size()});
  check_independent(y, dropout.forward(ones, second));
  check_independent(y, dropout.forward(ones, first));
  check_independent(y.slice(0, 199), y.slice(1, 200));
  check_independent(flat.slice(0, y.size() - 1), flat.slice(1, y.size()));

  CHECK(share_of_zeros(dropout.forward(ones)) == 0);
  dropout.eval();
  CHECK(share_of_zeros(dropout.forward(ones, first)) == 0);
}

TEST_CASE("stochastic depth skips a branch for whole samples") {
  manual_seed(0);
  TransformerBlock block(4, 1, 1, 0, {.drop_path = 0.5});
  randomize(block);
  const Tensor x = Tensor::randn({2000, 2, 4});
  Tape tape;
  const Tensor y = block.forward(x, tape);
  int untouched = 0;
  for (Index i = 0; i < 2000; ++i)
    untouched += y.slice(i, i + 1).to_vector() == x.slice(i, i + 1).to_vector() ? 1 : 0;
  CHECK(std::abs(untouched - 500) < 60);  // both branches, each with a chance of one half
}

TEST_CASE("a slice of a batch gets the masks that it has in the whole") {
  VisionTransformer model(small_config(0.3));
  randomize(model);
  const Tensor x = Tensor::randn({5, 2, 12, 12});
  Tape whole({.key = RandomKey{3}});
  Tape part({.key = RandomKey{3}, .first_sample = 2});
  check_close(model.forward(x.slice(2, 5), part), model.forward(x, whole).slice(2, 5),
              kThroughLayers);
}

TEST_CASE("images get a gradient only if something needs it") {
  const Tensor x = Tensor::randn({1, 1, 4, 4});
  const auto has_gradient = [&](Layer&& layer) {
    Tape tape;
    return layer.backward(layer.forward(x, tape), tape).defined();
  };
  CHECK_FALSE(has_gradient(PatchEmbedding(4, 2, 1, 3)));
  CHECK_FALSE(has_gradient(Sequential(PatchEmbedding(4, 2, 1, 3), GELU())));
  CHECK(has_gradient(Sequential(Gain(1, 1), PatchEmbedding(4, 2, 1, 3))));
  CHECK(has_gradient(Sequential(Dropout(0), PatchEmbedding(4, 2, 1, 3))));
}

TEST_CASE("layers name what is wrong with their arguments") {
  CHECK_FAILS(Linear(0, 3), "Linear: in_features must be positive, not 0");
  CHECK_FAILS(Dropout(1), "Dropout: rate must be at least 0 and below 1, not 1");
  CHECK_FAILS(MultiHeadAttention(10, 3), "embed_dim 10 is not divisible by num_heads 3");
  CHECK_FAILS(PatchEmbedding(30, 4, 1, 8), "image_size 30 is not divisible by patch_size 4");
  CHECK_FAILS(TransformerBlock(8, 2, 0.01), "mlp_ratio 0.01");
  CHECK_FAILS(Linear(4, 3).forward(Tensor::zeros({2, 5})),
              "Linear: expected a last dimension of 4, not the shape [2, 5]");
  CHECK_FAILS(Linear(4, 3).forward(Tensor::zeros({0, 4})), "the input is empty");
  CHECK_FAILS(Linear(4, 3).forward(Tensor{}), "the input is empty");
  CHECK_FAILS(GELU().forward(Tensor::zeros({2}, DType::i32)), "expected fp32, not int32");
  CHECK_FAILS(MultiHeadAttention(4, 2).forward(Tensor::zeros({2, 4})),
              "expected [batch, tokens, 4], not [2, 4]");
  CHECK_FAILS(PatchEmbedding(8, 4, 3, 2).forward(Tensor::zeros({1, 8, 8, 3})),
              "[batch, 3, 8, 8], not [1, 8, 8, 3]");
  CHECK_FAILS(Residual(Linear(4, 3)).forward(Tensor::zeros({2, 4})),
              "turn the shape [2, 4] into [2, 3]");
}

TEST_CASE("backward refuses a tape or a gradient that is not its own") {
  Linear layer(4, 3);
  Linear other(4, 3);
  Tape tape;
  const Tensor y = layer.forward(Tensor::zeros({2, 4}), tape);
  CHECK_FAILS(other.backward(y, tape), "not this layer's");
  CHECK_FAILS(layer.backward(Tensor::zeros({1, 3}), tape),
              "the shape [1, 3] but the output had [2, 3]");
  CHECK_FAILS(layer.backward(Tensor::zeros({2, 3}, DType::bf16), tape), "bf16");
}

}  // namespace vit::test
