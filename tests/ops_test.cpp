// The back end's ops against slow references, on seeded random shapes.

#include <limits>
#include <numeric>

#include "support/op_case.hpp"
#include "vit/core/scoped_value.hpp"

namespace vit::test {
namespace {

using reference::Matrix;

void check_linear(Case& c, const Shape& input, Index outputs) {
  const Index inputs = input[-1];
  const Index rows = input.elements() / inputs;
  CAPTURE(input, outputs);
  const Tensor x = c.randn(input);
  const Tensor weight =
      uniform({outputs, inputs}, 3 / std::sqrt(static_cast<float>(inputs))).to(x.device());
  const Tensor bias = c.parameter({outputs});
  const Tensor dy = c.randn(input.with(-1, outputs));

  const Matrix y = Matrix::of(x) * Matrix::of(weight).transposed() + Matrix::of(bias);
  check_op(c.ops().linear(x, weight, bias), y.values, roundings_of_sum(inputs), 1);

  const DropoutMask mask = c.mask();
  const Matrix kept = reference::dropout_factors(mask, dy.shape());
  const Activated activated =
      c.ops().linear_activation(x, weight, bias, {Activation::gelu, mask}, true);
  check_op(activated.y, y.map(reference::gelu).times(kept).values, roundings_of_sum(inputs), 1);
  check_op(activated.derivative, y.map(reference::gelu_derivative).times(kept).values,
           roundings_of_sum(inputs), 4);
  CHECK(doubles(c.ops().linear_activation(x, weight, bias, {Activation::gelu, mask}, false).y) ==
        doubles(activated.y));

  // The gradients add to what is there.
  const LinearGradients gradients{c.parameter(weight.shape()), c.parameter(bias.shape())};
  const Matrix d_weight =
      Matrix::of(gradients.weight) + Matrix::of(dy).transposed() * Matrix::of(x);
  const Matrix d_bias = Matrix::of(gradients.bias) + Matrix::of(dy).column_sums();
  const Matrix dx = Matrix::of(dy) * Matrix::of(weight);
  check_op(c.ops().linear_backward(dy, x, weight, gradients), dx.values, roundings_of_sum(outputs),
           1);
  check_close(gradients.weight, d_weight.values, roundings_of_sum(rows), 1);
  check_close(gradients.bias, d_bias.values, roundings_of_sum(rows), std::sqrt(rows));

  const Tensor derivative = c.randn(input);
  check_op(c.ops().linear_backward(dy, x, weight, {.input = {.derivative = derivative}}),
           dx.times(Matrix::of(derivative)).values, roundings_of_sum(outputs), 1);
  const Tensor earlier_bias = c.parameter({inputs});
  const Matrix dz = dx.times(Matrix::of(derivative));
  const Matrix d_earlier_bias = Matrix::of(earlier_bias) + dz.column_sums();
  check_op(c.ops().linear_backward(dy, x, weight,
                                   {.input = {.derivative = derivative, .bias = earlier_bias}}),
           dz.values, roundings_of_sum(outputs), 1);
  check_op(earlier_bias, d_earlier_bias.values, roundings_of_sum(rows + outputs), 1);
  CHECK_FALSE(c.ops().linear_backward(dy, x, weight, {.input = {.wanted = false}}).defined());
}

void check_attention(Case& c, const QkvViews& qkv, const QkvViews& gradients,
                     const AttentionOptions& options) {
  const Index batch = qkv.batch();
  const Index heads = options.heads;
  const Index size = qkv.width / heads;
  const Index tokens = qkv.keys();
  const Index queries = qkv.queries();
  CAPTURE(batch, heads, size, tokens, queries);
  const Tensor dy = c.randn({batch, queries, qkv.width});

  const Attended out = c.ops().attention(qkv, options);
  const bool biased = options.key_bias.defined();
  if (biased) {
    CHECK_FAILS(c.ops().attention_backward(gradients, dy, qkv, out, options), "key bias");
  } else {
    c.ops().attention_backward(gradients, dy, qkv, out, options);
  }
  const Tensor weights =
      c.ops().attention_weights(qkv, options).reshape({batch * heads, queries, tokens});

  // The reference scales by 1 / √size, so Q carries the rest of another scale.
  const double rest = options.scale ? *options.scale * std::sqrt(size) : 1;
  const double roundings = 2 * roundings_of_sum(tokens + size);
  for (Index item = 0; item < batch * heads; ++item) {
    const HeadOf of{item / heads, item % heads, size};
    const Matrix kept = Matrix::from(queries, tokens, [&](Index query, Index key) {
      return options.dropout.of_sample(of.sample).factor(
          static_cast<std::uint32_t>((of.head * tokens + key) * tokens + query));
    });
    const Matrix bias =
        biased ? Matrix::of(options.key_bias.slice(of.sample, of.sample + 1)) : Matrix{1, 1};
    const reference::Attention expected(of(qkv.q).scaled(rest), of(qkv.k), of(qkv.v), kept,
                                        of({dy}), bias);
    check_close(weights.slice(item, item + 1), expected.weights.values, roundings);
    check_op(as_tensor(of({out.y})), expected.y.values, roundings, 1);
    if (biased) continue;
    check_op(as_tensor(of(gradients.q)), expected.dq.scaled(rest).values, roundings, 1);
    check_op(as_tensor(of(gradients.k)), expected.dk.values, roundings, 1);
    check_op(as_tensor(of(gradients.v)), expected.dv.values, roundings, 1);
  }
}

/// In a model's layouts: one projection, or with fewer queries one for Q and one for K and V.
void check_attention(Case& c, Index batch, Index heads, Index size, Index tokens, Index queries,
                     bool may_drop = true) {
  const Index width = heads * size;
  const auto views = [&](const auto& make) {
    if (queries == tokens) return QkvViews::split(make({batch, tokens, 3 * width}));
    const Tensor kv = make({batch, tokens, 2 * width});
    return QkvViews{{make({batch, queries, width})}, {kv}, {kv, width}, width};
  };
  const QkvViews qkv = views(Case::randn);
  const QkvViews gradients =
      views([&](const Shape& shape) { return qkv.q.tensor.empty_like(shape); });
  check_attention(c, qkv, gradients,
                  {.heads = heads, .dropout = may_drop ? c.mask() : DropoutMask{}});
}

}  // namespace

TEST_CASE("an op that a back end lacks is named") {
  const Tensor x = Tensor::zeros({2});
  CHECK_FAILS(Backend{}.multiply(x, x), "has no op 'multiply'");
}

TEST_CASE("an observer sees each op once, with its FLOPs", "[device]") {
  Case c(0);
  const Tensor x = c.randn({1, 5, 24});
  const Tensor weight = c.parameter({8, 24});
  const Doubles expected = doubles(c.ops().linear(x, weight, {}));

  std::vector<std::pair<std::string, double>> seen;
  const auto observe = [&](const char* op, double flops, FunctionRef<void()> run) {
    seen.emplace_back(op, flops);
    run();
  };
  const ScopedValue observing(op_observer, decltype(op_observer)(observe));
  const Tensor y = c.ops().linear(x, weight, {});
  c.ops().linear_backward(y, x, weight, {.weight = weight.clone()});
  c.ops().attention(QkvViews::split(x), {});
  c.ops().accumulate(x, x);
  CHECK(seen == decltype(seen){{"linear", 2 * 5 * 24 * 8},
                               {"linear_backward", 4 * 5 * 24 * 8},
                               {"attention", 4 * 5 * 5 * 8},
                               {"accumulate", 0}});
  CHECK(doubles(y) == expected);
}

TEST_CASE("a parameter notices an op that writes to it in place", "[device]") {
  Case c(0);
  const Parameter parameter(c.parameter({1, 2, 8}));
  const Tensor x = c.parameter({1, 2, 8});
  const auto changes = [&](FunctionRef<void()> work) {
    const std::uint64_t before = parameter.changed_at();
    work();
    return parameter.changed_at() != before;
  };
  CHECK(changes([&] { c.ops().accumulate(parameter, x); }));
  CHECK(changes([&] { c.ops().add_to_first_tokens(parameter, x); }));
  CHECK(
      changes([&] { c.ops().accumulate_sum(parameter.value().reshape({16}).slice(0, 1), x, 1); }));
  CHECK(changes([&] { c.ops().clip(parameter, {c.ops().norm({&x, 1}), 0.1F}); }));
  CHECK_FALSE(changes([&] { c.ops().accumulate(x, parameter); }));
}

TEST_CASE("linear matches the reference", "[device]") {
  Case c(GENERATE(range(0, 60)));
  check_linear(c, {c.size(3), c.size(40), c.size(100)}, c.size(150));
}

TEST_CASE("linear matches the reference across cache blocks and threads", "[device]") {
  Case c(GENERATE(0, 1, 2));
  check_linear(c, {1, 403, 141}, 270);
  check_linear(c, {2, 17, 801}, 65);
  check_linear(c, {3, 500, 33}, 49);
  check_linear(c, {1, 1, 320}, 1000);
}

TEST_CASE("linear matches the reference at widths of whole vectors", "[device]") {
  Case c(GENERATE(range(0, 12)));
  check_linear(c, {c.size(2), c.size(150), 8 * c.size(40)}, 8 * c.size(40));
}

TEST_CASE("attention matches the reference at the kernels' own head sizes", "[device]") {
  const Index size = GENERATE(32, 64, 80, 128);
  const Index tokens = GENERATE(1, 64, 127, 197, 330);
  Case c(static_cast<int>(size + tokens));
  check_attention(c, 1, 2, size, tokens, tokens, false);
  check_attention(c, 2, 1, size, tokens, c.size(tokens), false);
}

TEST_CASE("attention matches the reference", "[device]") {
  Case c(GENERATE(range(0, 60)));
  const Index tokens = c.size(90);
  check_attention(c, c.size(3), c.size(3), c.size(40), tokens,
                  c.flip()   ? tokens
                  : c.flip() ? 1
                             : c.size(tokens));
}

TEST_CASE("attention matches the reference at ViT's lengths and head sizes", "[device]") {
  const auto [tokens, size] =
      GENERATE(std::pair(17, 16), std::pair(50, 32), std::pair(65, 128), std::pair(197, 64),
               std::pair(257, 80), std::pair(577, 32), std::pair(785, 16), std::pair(1370, 8));
  Case c(tokens);
  check_attention(c, 1, tokens < 500 ? 2 : 1, size, tokens, tokens);
  check_attention(c, 2, 1, size, tokens, 1);
}

TEST_CASE("attention takes Q, K and V from separate tensors, and any scale", "[device]") {
  const Index size = GENERATE(12, 64);
  const Index queries = GENERATE(1, 33, 81);
  // Unused columns on each side of a view. An odd number leaves the heads unaligned.
  const auto [margin, gradient_margin] =
      GENERATE(std::pair(0, 0), std::pair(8, 16), std::pair(3, 0), std::pair(0, 1));
  CAPTURE(margin, gradient_margin);
  Case c(static_cast<int>(size + queries + margin));
  const Index width = 2 * size;
  const auto views = [&](Index unused) {
    const auto view = [&](Index rows, Index first) {
      return ColumnView{c.randn({2, rows, first + width + unused}), first};
    };
    return QkvViews{view(queries, unused), view(70, 2 * unused), view(70, 0), width};
  };
  const QkvViews qkv = views(margin);
  const QkvViews gradients = views(gradient_margin);
  const Matrix before = Matrix::of(gradients.k.tensor);
  check_attention(c, qkv, gradients, {.heads = 2, .scale = 0.07F});

  const Matrix after = Matrix::of(gradients.k.tensor);
  Index changed_outside = 0;
  for (Index row = 0; row < after.rows; ++row) {
    for (Index column = 0; column < gradients.k.tensor.dim(2); ++column) {
      const bool inside = column >= gradients.k.first && column < gradients.k.first + width;
      if (!inside && after(row, column) != before(row, column)) ++changed_outside;
    }
  }
  CHECK(changed_outside == 0);
}

TEST_CASE("attention adds a bias to each key's scores, in forward alone", "[device]") {
  const Index size = GENERATE(12, 64);
  const auto [tokens, queries] = GENERATE(std::pair(5, 5), std::pair(70, 1), std::pair(97, 97));
  Case c(static_cast<int>(size + tokens));
  const Index width = 2 * size;
  const Tensor kv = c.randn({3, tokens, 2 * width});
  const QkvViews qkv{{c.randn({3, queries, width})}, {kv}, {kv, width}, width};
  check_attention(c, qkv, qkv, {.heads = 2, .key_bias = c.parameter({3, tokens})});
  check_attention(c, qkv, qkv, {.heads = 2, .scale = 0.07F, .key_bias = c.parameter({3, tokens})});
}

TEST_CASE("attention survives scores that would overflow an exponential", "[device]") {
  Case c(0);
  const Tensor packed = on_device(uniform({1, 33, 48}, 100), test_precision());
  const HeadOf of{0, 0, 16};
  const auto qkv = QkvViews::split(packed);
  const Matrix weights = reference::softmax((of(qkv.q) * of(qkv.k).transposed()).scaled(0.25));
  // Scores reach 1e4, and their rounding is the relative error of the weights.
  check_op(c.ops().attention(qkv, {}).y, (weights * of(qkv.v)).values, 1e4);
}

TEST_CASE("layer_norm matches the reference", "[device]") {
  const int seed = GENERATE(range(0, 46));
  Case c(seed);
  constexpr std::array<Index, 6> kWide{192, 768, 1024, 1280, 1537, 6144};
  const Shape shape =
      seed < 40 ? Shape{c.size(4), c.size(70), 2 + c.size(200)} : Shape{2, 23, kWide.at(seed - 40)};
  CAPTURE(shape);
  const Tokens input{c.randn(shape), c.flip() ? c.randn(shape) : Tensor{}, c.mask()};
  const Tensor weight = c.parameter({shape[-1]});
  const Tensor bias = c.parameter({shape[-1]});
  Matrix sum = Matrix::of(input.x);
  if (input.branch.defined())
    sum = sum + Matrix::of(input.branch).times(reference::dropout_factors(input.mask, shape));

  const reference::LayerNorm expected(sum, 1e-2);
  const Normalized out = c.ops().layer_norm(input, weight, bias, 1e-2F, input.x.dtype());
  const double roundings = roundings_of_sum(shape.elements() / shape[-1] + shape[-1]);
  check_op(out.sum, sum.values, 2);
  check_op(out.y, (expected.standard.times(Matrix::of(weight)) + Matrix::of(bias)).values,
           roundings);

  const Tensor dy = c.randn(shape);
  const Tensor bypass = c.flip() ? c.randn(shape) : Tensor{};
  const AffineGradients gradients{weight.clone(), bias.clone()};
  Matrix dx = expected.backward(Matrix::of(dy).times(Matrix::of(weight)));
  if (bypass.defined()) dx = dx + Matrix::of(bypass);
  check_op(c.ops().layer_norm_backward(dy, bypass, out.sum, out.statistics, weight, gradients),
           dx.values, roundings, 1);
  check_op(gradients.weight,
           (Matrix::of(weight) + Matrix::of(dy).times(expected.standard).column_sums()).values,
           roundings);
  check_close(gradients.bias, (Matrix::of(bias) + Matrix::of(dy).column_sums()).values, roundings);
}

TEST_CASE("layer_norm keeps its accuracy far from zero", "[device]") {
  Case c(0);
  const Tensor x = c.ops().add(c.parameter({5, 70}), on_device(Tensor::full({5, 70}, 1000)));
  const Tensor ones = Tensor::full({70}, 1).to(x.device());
  const Matrix expected = reference::LayerNorm(Matrix::of(x), 1e-6).standard + Matrix::of(ones);
  check_close(c.ops().layer_norm({x}, ones, ones, 1e-6F, x.dtype()).y, expected.values,
              1000);  // the mean's own rounding
}

TEST_CASE("gelu is the erf form over the whole range, and keeps a NaN", "[device]") {
  Case c(0);

  for (const float bound : {1.0F, 6.0F, 1e4F}) {
    const Tensor x = on_device(uniform({4001}, bound), test_precision());
    const Activated out = c.ops().activate(x, Activation::gelu, true);
    check_op(out.y, Matrix::of(x).map(reference::gelu).values, 4);
    check_op(out.derivative, Matrix::of(x).map(reference::gelu_derivative).values, 4);
  }
  CHECK(std::isnan(
      c.ops()
          .activate(on_device(Tensor::full({1}, std::numeric_limits<float>::quiet_NaN())),
                    Activation::gelu, false)
          .y.item()));
}

TEST_CASE("element-wise ops and softmax match the reference", "[device]") {
  Case c(GENERATE(range(0, 12)));
  const Shape shape{c.size(5), c.size(200), c.size(300)};
  const Tensor a = c.randn(shape);
  const Tensor b = c.randn(shape);
  const DropoutMask mask = c.mask();
  check_op(c.ops().add(a, b), (Matrix::of(a) + Matrix::of(b)).values, 1);
  check_op(c.ops().multiply(a, b), Matrix::of(a).times(Matrix::of(b)).values, 1);
  check_op(c.ops().dropout(a, mask),
           Matrix::of(a).times(reference::dropout_factors(mask, shape)).values, 1);

  const Tensor logits = c.parameter(shape);
  const Matrix x = Matrix::of(logits);
  check_close(softmax(logits), reference::softmax(x).values, roundings_of_sum(shape[-1]));
  CHECK(argmax(logits).to_vector<std::int32_t>() == reference::argmax(x));
  const double squares = x.times(x).row_sums().column_sums()(0, 0);
  check_close(c.ops().norm(std::vector{logits, logits}), Doubles{std::sqrt(2 * squares)}, 4);
}

TEST_CASE("argmax takes the first of equal elements, wherever they are", "[device]") {
  const Index classes = GENERATE(1, 2, 31, 32, 33, 100);
  // Row i has its largest value, which is negative, from column i on.
  const Matrix x = Matrix::from(classes, classes, [](Index i, Index j) { return j < i ? -2 : -1; });
  std::vector<std::int32_t> expected(classes);
  std::iota(expected.begin(), expected.end(), 0);
  const Tensor logits = on_device(as_tensor(x).reshape({classes, classes}));
  CHECK(argmax(logits).to_vector<std::int32_t>() == expected);
}

TEST_CASE("patchify orders pixels as a convolution's weights are, and unpatchify undoes it",
          "[device]") {
  Case c(GENERATE(range(0, 12)));
  const Index patch = c.size(18);
  const Index across = c.size(4);
  const Shape shape{c.size(3), c.size(3), c.size(4) * patch, across * patch};
  const Tensor images = c.randn(shape);
  const Doubles pixels = doubles(images);
  const Tensor patches = c.ops().patchify(images, patch);
  REQUIRE(patches.shape() == Shape{shape[0], shape[2] / patch * across, shape[1] * patch * patch});
  const Matrix expected = Matrix::of(patches).like([&](Index row, Index column) {
    const Index square = row % patches.dim(1);
    const Index plane = row / patches.dim(1) * shape[1] + column / (patch * patch);
    const Index y = square / across * patch + column / patch % patch;
    return pixels[(plane * shape[2] + y) * shape[3] + square % across * patch + column % patch];
  });
  check_close(patches, expected.values, 0);
  check_close(c.ops().unpatchify(patches, shape, patch), images, 0);
}

TEST_CASE("the token ops match the reference", "[device]") {
  Case c(GENERATE(range(0, 12)));
  const Shape shape{c.size(70), 1 + c.size(9), c.size(50)};
  const Index width = shape[2];
  const Index size = shape[1] * width;
  const Tensor patches = c.randn(shape.with(1, shape[1] - 1));
  const Tensor class_token = c.parameter({width});
  const Tensor positions = c.parameter({size});
  const Matrix table = Matrix::of(positions);
  const Matrix first = Matrix::of(class_token);
  const Matrix rest = Matrix::of(patches.reshape({shape[0], size - width}));
  const Tensor tokens = c.ops().embed_tokens(patches, class_token, positions);
  const auto joined = [&](Index i, Index j) {
    return j < width ? first(0, j) : rest(i, j - width);
  };
  check_op(tokens, (Matrix::from(shape[0], size, joined) + table).values, 1);

  const Matrix dy = Matrix::of(tokens.reshape({shape[0], size}));
  const auto columns = [&](Index from, Index count) {
    return Matrix::from(shape[0], count, [&](Index i, Index j) { return dy(i, from + j); });
  };
  check_close(c.ops().embed_tokens_backward(tokens, 1, class_token, positions),
              columns(width, size - width).values, 0);
  check_close(class_token, (first + columns(0, width).column_sums()).values,
              roundings_of_sum(shape[0]), 1);
  check_close(positions, (table + dy.column_sums()).values, roundings_of_sum(shape[0]));

  const Index count = c.size(shape[1]);
  const Tensor taken = c.ops().first_tokens(tokens, count);
  check_close(taken, columns(0, count * width).values, 0);
  c.ops().add_to_first_tokens(tokens, taken);
  check_close(
      tokens,
      dy.like([&](Index i, Index j) { return dy(i, j) * (j < count * width ? 2 : 1); }).values, 0);
}

TEST_CASE("scaling columns and averaging tokens match the reference", "[device]") {
  Case c(GENERATE(range(0, 12)));
  const Shape shape{c.size(9), 1 + c.size(40), c.size(70)};
  const Index width = shape[2];
  const Tensor x = c.randn(shape);
  const Tensor dy = c.randn(shape);
  const Tensor gain = c.parameter({width});
  const Tensor gain_gradient = c.parameter({width});
  const Matrix tokens = Matrix::of(x);
  const Matrix d = Matrix::of(dy);
  const Matrix gains = Matrix::of(gain);
  const Matrix before = Matrix::of(gain_gradient);
  check_op(c.ops().scale_columns(x, gain),
           tokens.like([&](Index i, Index j) { return tokens(i, j) * gains(0, j); }).values, 1);
  check_op(c.ops().scale_columns_backward(dy, x, gain, gain_gradient),
           d.like([&](Index i, Index j) { return d(i, j) * gains(0, j); }).values, 1);
  check_op(gain_gradient,
           (before + d.like([&](Index i, Index j) { return d(i, j) * tokens(i, j); }).column_sums())
               .values,
           roundings_of_sum(shape[0] * shape[1]), 1);

  const TokenMean mean{c.size(shape[1] - 1), c.flip()};
  const auto count = static_cast<double>(shape[1] - mean.first);
  const Index start = mean.after_class_token ? width : 0;
  const Tensor pooled = c.ops().mean_tokens(x, mean);
  const Matrix expected = Matrix::from(shape[0], start + width, [&](Index sample, Index j) {
    if (j < start) return tokens(sample * shape[1], j);
    double total = 0;
    for (Index token = mean.first; token < shape[1]; ++token)
      total += tokens(sample * shape[1] + token, j - start);
    return total / count;
  });
  check_op(pooled, expected.values, roundings_of_sum(shape[1]), 1);
  const Matrix given = Matrix::of(pooled);
  const Matrix spread = tokens.like([&](Index row, Index j) {
    if (row % shape[1] >= mean.first) return given(row / shape[1], start + j) / count;
    return row % shape[1] == 0 && mean.after_class_token ? given(row / shape[1], j) : 0;
  });
  check_op(c.ops().mean_tokens_backward(pooled, shape, mean), spread.values, 2);
}

}  // namespace vit::test
