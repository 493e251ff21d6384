// The ops that CLIP, SigLIP, DINOv3 and EVA-02 add to the plain ViT, against references in doubles.

#include <limits>

#include "support/op_case.hpp"
#include "support/precision.hpp"

namespace vit::test {
namespace {

using reference::Matrix;
using enum Activation;

Matrix columns(const Matrix& x, Index first, Index count) {
  return Matrix::from(x.rows, count, [&](Index i, Index j) { return x(i, first + j); });
}

/// `rounding` is what the results' types add to the allowance.
void check_gate(const Tensor& x, const Tensor& dy, Activation activation, double rounding) {
  CAPTURE(x.shape(), x.dtype(), dy.dtype(), activation);
  const Index width = dy.dim(-1);
  const Matrix gates = columns(Matrix::of(x), 0, width);
  const Matrix values = columns(Matrix::of(x), width, width);
  const Matrix activated = reference::activated(activation, gates);
  const Tensor y = x.backend().gate(x, activation, dy.dtype());
  CHECK(y.shape() == dy.shape());
  CHECK(y.dtype() == dy.dtype());
  check_close(y, activated.times(values).values, 4 + rounding, 1);

  const Matrix d_gates = reference::derivative(activation, gates).times(values);
  const Matrix both = Matrix::of(x).like(
      [&](Index i, Index j) { return j < width ? d_gates(i, j) : activated(i, j - width); });
  const Tensor dx = x.backend().gate_backward(dy, x, activation);
  CHECK(dx.shape() == x.shape());
  CHECK(dx.dtype() == x.dtype());
  check_close(dx, both.times(Matrix::of(dy)).values, 4 + rounding, 1);
}

/// All of `x` [B, rows, stride], with the heads in `width` columns from each of `firsts` on turned.
Matrix rotated(const Tensor& x, std::initializer_list<Index> firsts, Index width,
               const Rope& rope) {
  const Matrix before = Matrix::of(x);
  const Matrix table = Matrix::of(rope.table);
  const Index half = table.columns / 2;
  Matrix after = before;
  for (Index row = 0; row < before.rows; ++row) {
    const Index position = row % x.dim(1) - rope.prefix;
    for (const Index first : firsts) {
      for (Index pair = 0; position >= 0 && pair < width / 2; ++pair) {
        const Index j = pair % half;
        const Index a = first + pair / half * 2 * half + (rope.interleaved ? 2 * j : j);
        const Index b = a + (rope.interleaved ? 1 : half);
        const double cosine = table(position, j);
        const double sine = table(position, half + j) * (rope.inverse ? -1 : 1);
        after(row, a) = before(row, a) * cosine - before(row, b) * sine;
        after(row, b) = before(row, a) * sine + before(row, b) * cosine;
      }
    }
  }
  return after;
}

}  // namespace

TEST_CASE("sigmoid activations match the reference over the whole range", "[device]") {
  const Activation activation = GENERATE(gelu_tanh, quick_gelu, silu);
  Case c(0);
  for (const float bound : {1.0F, 6.0F, 60.0F, 1e4F, 1e38F}) {
    CAPTURE(activation, bound);
    const Tensor x = on_device(uniform({2001}, bound), test_precision());
    const Activated out = c.ops().activate(x, activation, true);
    check_op(out.y, reference::activated(activation, Matrix::of(x)).values, 4);
    check_op(out.derivative, reference::derivative(activation, Matrix::of(x)).values, 4);
  }
  const Tensor extremes =
      on_device(Tensor::from({-1e38F, std::numeric_limits<float>::quiet_NaN()}, {2}));
  const Doubles y = doubles(c.ops().activate(extremes, activation, false).y);
  CHECK(std::abs(y[0]) < 1e-15);
  CHECK(std::isnan(y[1]));
}

// The activations are closer to each other than a rounding of the largest output to bf16. So the
// sums here are exact, and between -4 and -2, where outputs are small.
TEST_CASE("linear_activation applies the activation that it is given", "[device]") {
  const Activation activation = GENERATE(gelu, gelu_tanh, quick_gelu, silu);
  const auto [rows, inputs, outputs] = GENERATE(std::tuple(5, 7, 19), std::tuple(130, 64, 136));
  CAPTURE(activation, rows, inputs, outputs);
  Case c(rows);
  const auto pick = [](Index i, Index j) { return i % 7 == j ? 1 : 0; };
  const Tensor x = on_device(as_tensor(Matrix::from(rows, inputs, pick)).reshape({1, rows, inputs}),
                             test_precision());
  const Tensor weight = on_device(Tensor::sampled({outputs, inputs}, [](Random& random) {
    return static_cast<float>(random.below(64)) / -32;
  }));
  const Tensor bias = on_device(Tensor::full({outputs}, -2));
  const Matrix sums = Matrix::of(x) * Matrix::of(weight).transposed() + Matrix::of(bias);
  const Matrix y = reference::activated(activation, sums);
  const double roundings = 100 + bf16_roundings(1);  // GELU's tail has an absolute error

  for (const DropoutMask& mask : {DropoutMask{}, DropoutMask{0.5F, 0, next_random_key()}}) {
    const Matrix kept = reference::dropout_factors(mask, {1, rows, outputs});
    const Activated out = c.ops().linear_activation(x, weight, bias, {activation, mask}, true);
    check_close(out.y, y.times(kept).values, roundings);
    check_close(out.derivative, reference::derivative(activation, sums).times(kept).values,
                roundings);
  }
  const Epilogue inference{.activation = activation, .inference = true};
  check_close(c.ops().linear_activation(x, weight, bias, inference, false).y, y.values, roundings);
}

TEST_CASE("in low precision on the CPU each activation has its own rough formula") {
  const DType precision = available(GENERATE(DType::bf16, DType::i8));
  const Activation activation = GENERATE(gelu, gelu_tanh, quick_gelu, silu);
  CAPTURE(precision, activation);
  const Backend& ops = Device::cpu().backend();
  manual_seed(0);
  const Tensor x = Tensor::randn({1, 9, 40});
  const Parameter weight(uniform({75, 40}, 0.4F));
  weight.set_precision(precision);
  const Tensor bias = Tensor::zeros({75});
  bias.data()[0] = -1e38F;
  const Matrix sums = Matrix::of(ops.linear(x, weight, bias));
  const Epilogue inference{.activation = activation, .inference = true};
  const Matrix error = Matrix::of(ops.linear_activation(x, weight, bias, inference, false).y) -
                       reference::activated(activation, sums);
  CHECK(std::ranges::all_of(error.values, [](double each) { return std::abs(each) < 6e-5; }));
}

TEST_CASE("gate matches the reference", "[device]") {
  const Activation activation = GENERATE(gelu, gelu_tanh, silu);
  const Index width = GENERATE(1, 21, 64, 2730);
  Case c(static_cast<int>(width));
  check_gate(c.randn({2, 3, 2 * width}), c.randn({2, 3, width}), activation, bf16_roundings(1));
}

TEST_CASE("on the CPU gate takes fp32 and bf16 in any mixture") {
  const DType x_type = GENERATE(DType::f32, DType::bf16);
  const DType y_type = GENERATE(DType::f32, DType::bf16);
  available(DType::bf16);
  const Backend& ops = Device::cpu().backend();
  manual_seed(0);
  check_gate(ops.convert(Tensor::randn({5, 86}), x_type),
             ops.convert(Tensor::randn({5, 43}), y_type), silu, 0x1p15);
}

TEST_CASE("rope turns Q and K, and nothing else", "[device]") {
  const auto [size, prefix, margin] = GENERATE(std::tuple(2, 0, 0), std::tuple(12, 1, 3),
                                               std::tuple(64, 5, 0), std::tuple(72, 1, 8));
  const bool interleaved = GENERATE(false, true);
  const bool inverse = GENERATE(false, true);
  CAPTURE(size, prefix, margin, interleaved, inverse);
  Case c(size);
  constexpr Index kTokens = 37;
  const Index width = Index{3} * size;
  const Rope rope{c.parameter({kTokens - prefix, size}), prefix, interleaved, inverse};
  const double roundings = 2 + bf16_roundings(1);

  const Tensor qkv = c.randn({2, kTokens, 3 * width});
  const Matrix expected = rotated(qkv, {0, width}, width, rope);
  c.ops().rope(QkvViews::split(qkv), rope);
  check_close(qkv, expected.values, roundings);

  for (const Index queries : {1, 9}) {
    const Tensor q = c.randn({2, queries, margin + width});
    const Tensor kv = c.randn({2, kTokens, 2 * width + margin});
    const Matrix expected_q = rotated(q, {margin}, width, rope);
    const Matrix expected_kv = rotated(kv, {0}, width, rope);
    c.ops().rope({{q, margin}, {kv}, {kv, width}, width}, rope);
    check_close(q, expected_q.values, roundings);
    check_close(kv, expected_kv.values, roundings);
  }
}

TEST_CASE("causal attention matches the reference", "[device]") {
  const auto [tokens, size] = GENERATE(std::pair(1, 8), std::pair(17, 12), std::pair(77, 64),
                                       std::pair(65, 32), std::pair(130, 80), std::pair(197, 64));
  const bool biased = GENERATE(false, true);
  CAPTURE(tokens, size, biased);
  Case c(tokens);
  const Index batch = tokens < 100 ? 2 : 1;
  const auto qkv = QkvViews::split(c.randn({batch, tokens, Index{6} * size}));
  const AttentionOptions options{
      .heads = 2, .key_bias = biased ? c.parameter({batch, tokens}) : Tensor{}, .causal = true};
  const Tensor y = c.ops().attention(qkv, options).y;
  const Tensor weights =
      c.ops().attention_weights(qkv, options).reshape({batch * 2, tokens, tokens});

  const Matrix mask = Matrix::from(tokens, tokens, [](Index query, Index key) {
    return key > query ? -std::numeric_limits<double>::infinity() : 0;
  });
  const double roundings = 2 * roundings_of_sum(tokens + size);
  for (Index item = 0; item < batch * 2; ++item) {
    const HeadOf of{item / 2, item % 2, size};
    Matrix scores = (of(qkv.q) * of(qkv.k).transposed()).scaled(1 / std::sqrt(size)) + mask;
    if (biased) scores = scores + Matrix::of(options.key_bias.slice(of.sample, of.sample + 1));
    const Matrix expected = reference::softmax(scores);
    check_close(weights.slice(item, item + 1), expected.values, roundings);
    check_op(as_tensor(of({y})), (expected * of(qkv.v)).values, roundings, 1);
  }
}

TEST_CASE("causal attention refuses backward, dropout and fewer queries", "[device]") {
  Case c(0);
  const auto qkv = QkvViews::split(c.randn({1, 4, 24}));
  const Attended out = c.ops().attention(qkv, {.causal = true});
  CHECK_FAILS(c.ops().attention_backward(qkv, out.y, qkv, out, {.causal = true}), "for inference");
  CHECK_FAILS(c.ops().attention(qkv, {.dropout = {0.5F}, .causal = true}), "dropout");
  const QkvViews one_query{{c.randn({1, 1, 8})}, qkv.k, qkv.v, 8};
  CHECK_FAILS(c.ops().attention(one_query, {.causal = true}), "not 1 for 4");
  CHECK_FAILS(c.ops().attention_weights(one_query, {.causal = true}), "not 1 for 4");
}

TEST_CASE("scale and l2_normalize match the reference", "[device]") {
  const Index width = GENERATE(1, 19, 512, 1153);
  Case c(static_cast<int>(width));
  const Tensor input = c.randn({3, 4, width});
  const Tensor output_gradient = c.randn(input.shape());
  const Matrix x = Matrix::of(input);
  const Matrix dy = Matrix::of(output_gradient);
  check_op(c.ops().scale(input, -2.5F), x.scaled(-2.5).values, 1);

  const Matrix inverse = x.times(x).row_sums().map([](double sum) { return 1 / std::sqrt(sum); });
  const Matrix y = x.times(inverse);
  check_op(c.ops().l2_normalize(input), y.values, roundings_of_sum(width));
  check_op(c.ops().l2_normalize_backward(output_gradient, input),
           (dy - y.times(y.times(dy).row_sums())).times(inverse).values, roundings_of_sum(width),
           std::ranges::max(dy.times(inverse).values));
}

TEST_CASE("l2_normalize divides a tiny row by a constant", "[device]") {
  Case c(0);
  const Tensor x = on_device(Tensor::from({0.0F, 0.0F, 3e-13F, 4e-13F}, {2, 2}), test_precision());
  const Tensor dy = c.randn({2, 2});
  check_op(c.ops().l2_normalize(x), Matrix::of(x).scaled(1e12).values, 2);
  check_op(c.ops().l2_normalize_backward(dy, x), Matrix::of(dy).scaled(1e12).values, 2);
}

TEST_CASE("embed_tokens needs no prefix and no positions", "[device]") {
  const Index first = GENERATE(0, 2);
  const bool has_positions = GENERATE(false, true);
  const auto [batch, width] = GENERATE(std::pair(3, 13), std::pair(1, 256));
  CAPTURE(first, has_positions, batch, width);
  Case c(2);
  constexpr Index kPatches = 70;
  const Index tokens = first + kPatches;
  const Tensor patches = c.randn({batch, kPatches, width});
  const Tensor prefix = first > 0 ? c.parameter({1, first, width}) : Tensor{};
  const Tensor positions = has_positions ? c.parameter({1, tokens, width}) : Tensor{};

  const Matrix x = Matrix::of(patches);
  const Matrix in_front = first > 0 ? Matrix::of(prefix) : Matrix{1, 1};
  const Matrix table = has_positions ? Matrix::of(positions) : Matrix{1, 1};
  const Matrix joined = Matrix::from(batch * tokens, width, [&](Index i, Index j) {
    return i % tokens < first ? in_front(i % tokens, j) : x(i - (i / tokens + 1) * first, j);
  });
  const Tensor y = c.ops().embed_tokens(patches, prefix, positions);
  REQUIRE(y.shape() == Shape{batch, tokens, width});
  check_op(y, (joined + table).values, 1);

  const Matrix dy = Matrix::of(y.reshape({batch, tokens * width}));
  const Tensor dx = c.ops().embed_tokens_backward(y, first, prefix, positions);
  REQUIRE(dx.shape() == patches.shape());
  CHECK(doubles(dx) == columns(dy, first * width, kPatches * width).values);
  const auto check_gradient = [&](const Tensor& gradient, const Matrix& before) {
    const Matrix sums = columns(dy, 0, gradient.size()).column_sums();
    check_close(gradient, (sums + Matrix{1, gradient.size(), before.values}).values, 4);
  };
  if (first > 0) check_gradient(prefix, in_front);
  if (has_positions) check_gradient(positions, table);
}

TEST_CASE("mean_tokens can start at the first token", "[device]") {
  const auto [tokens, width] = GENERATE(std::pair(1, 5), std::pair(49, 72));
  Case c(tokens);
  const Tensor x = c.randn({2, tokens, width});
  const Matrix mean = Matrix::from(2, Index{2} * tokens, [count = tokens](Index sample, Index row) {
    return row / count == sample ? 1.0 / count : 0;
  });
  const Tensor y = c.ops().mean_tokens(x, {.first = 0});
  check_op(y, (mean * Matrix::of(x)).values, roundings_of_sum(tokens), 1);
  check_op(c.ops().mean_tokens_backward(y, x.shape(), {.first = 0}),
           (mean.transposed() * Matrix::of(y)).values, 2);
}

}  // namespace vit::test
