// Token merging in whole models.

#include "support/token_merging.hpp"

#include <limits>
#include <map>

namespace vit::test {
namespace {

using reference::Matrix;

/// 36 patches and 4 blocks.
ViTConfig merging_config(Pooling pooling = Pooling::class_token, int registers = 0) {
  ViTConfig config = small_config();
  config.image_size = 24;
  config.embed_dim = 24;
  config.depth = 4;
  config.pooling = pooling;
  config.registers = registers;
  return config;
}

VisionTransformer random_model(const ViTConfig& config = merging_config()) {
  manual_seed(0);
  VisionTransformer model(config);
  init_like_pytorch(model);
  return model;
}

Tensor random_images(Index batch) { return Tensor::randn({batch, 2, 24, 24}); }

/// The FLOPs of the GEMMs and the attention that `forward` runs.
double measured_flops(const VisionTransformer& model) {
  const ImageSize size = model.config().input_size();
  const Tensor image = Tensor::randn({1, 2, size.height, size.width});
  double total = 0;
  const auto count = [&](const char* /*op*/, double flops, FunctionRef<void()> run) {
    total += flops;
    run();
  };
  const ScopedValue<decltype(op_observer)> observing(op_observer, count);
  model.embed(image);
  return total;
}

/// One image's features and maps. It keeps every token, and merges by giving a group its mean, so
/// it needs neither sizes nor a key bias.
struct WithCopies {
  WithCopies(VisionTransformer& model, const Tensor& image) {
    const ViTConfig& config = model.config();
    Matrix x = Matrix::of(model.stem().forward(image));
    const auto through = [](const Layer& layer, const Matrix& input) {
      const std::vector<float> values(input.values.begin(), input.values.end());
      return Matrix::of(layer.forward(Tensor::from(values, {1, input.rows, input.columns})));
    };
    reference::Groups groups(x.rows);
    for (Index i = 0; i < config.depth; ++i) {
      TransformerBlock& block = model.block(i);
      std::map<std::string_view, Layer*> part;
      block.list({{}, [&](std::string_view name, Layer& layer) { part[name] = &layer; }});
      const Matrix normed = through(*part["norm1"], x);
      x = x + through(block.attention(), normed);

      const Matrix qkv = through(block.attention().qkv(), normed);
      const auto columns = [&](Index first, Index count) {
        return Matrix::from(qkv.rows, count, [&](Index r, Index c) { return qkv(r, first + c); });
      };
      const Index size = config.embed_dim / config.num_heads;
      const Matrix scores = columns(0, size) * columns(config.embed_dim, size).transposed();
      first_head_maps.push_back(reference::softmax(scores.scaled(1 / std::sqrt(size))).values);
      if (const Index merges = model.merge_schedule()[i]; merges > 0) {
        groups.follow(
            reference::match_tokens(groups.mean() * columns(config.embed_dim, config.embed_dim),
                                    {config.num_heads, size, config.prefix_tokens(), merges}));
      }
      x = groups.members() * (groups.mean() * x);
      x = x + through(block.mlp(), through(*part["norm2"], x));
    }
    features = config.pooling == Pooling::mean ? x : through(model.final_norm(), x);
    const Index prefix = config.prefix_tokens();
    const Matrix patch_mean =
        Matrix::from(1, x.rows,
                     [&](Index, Index token) {
                       return token < prefix ? 0 : 1 / static_cast<double>(x.rows - prefix);
                     }) *
        features;
    embedding = config.pooling == Pooling::mean ? through(model.final_norm(), patch_mean).values
                : config.pooling == Pooling::mean_of_norms
                    ? patch_mean.values
                    : Doubles(features.values.begin(), features.values.begin() + x.columns);
  }

  Matrix features{0, 0};
  Doubles embedding;
  std::vector<Doubles> first_head_maps;
};

}  // namespace

TEST_CASE("a merging model equals one that keeps copies of the merged tokens", "[device-fp32]") {
  const Pooling pooling = GENERATE(Pooling::class_token, Pooling::mean, Pooling::mean_of_norms);
  const int registers = GENERATE(0, 3);
  CAPTURE(pooling, registers);
  VisionTransformer model = random_model(merging_config(pooling, registers));
  model.set_token_merging(0.3);
  const Tensor image = random_images(1);
  const WithCopies expected(model, image);

  place(model);
  check_close(model.forward_features(image), expected.features.values, kThroughLayers);
  check_close(model.embed(image), expected.embedding, kThroughLayers);
  const std::vector<Tensor> maps = model.get_attention_maps(image);
  const Index tokens = model.config().num_tokens();
  REQUIRE(maps.size() == 4);
  for (std::size_t i = 0; i < maps.size(); ++i) {
    REQUIRE(maps[i].shape() == Shape{1, 3, tokens, tokens});
    check_close(maps[i].reshape({3, tokens, tokens}).slice(0, 1), expected.first_head_maps[i],
                kThroughLayers);
  }
}

TEST_CASE("merging identical patches changes nothing", "[device]") {
  VisionTransformer model = random_model(merging_config(Pooling::class_and_mean, 2));
  model.stem().tokens.positions().value().value().zero();
  const Tensor image = Tensor::full({1, 2, 24, 24}, 0.5F);
  const Tensor features = model.forward_features(image);
  const Tensor logits = model.forward(image);
  const Tensor last_map = model.get_attention_maps(image).back();

  model.set_token_merging(0.4);
  SECTION("in one precision") { place(model); }
  SECTION("with one block in a precision of its own") {
    model.to(test_device());
    model.block(2).set_precision(test_precision());
  }
  SECTION("with one block on a device of its own") { place(model.block(2)); }
  check_close(model.forward_features(image), features, through_layers_on_device());
  check_close(model.forward(image), logits, through_layers_on_device());
  check_close(model.get_attention_maps(image).back(), last_map, through_layers_on_device());
}

TEST_CASE("an image's merged result depends on neither its batch nor the threads") {
  ViTConfig config = merging_config();
  config.patch_size = 2;  // enough work for the threads to share each op
  config.embed_dim = 96;
  VisionTransformer model = random_model(config);
  model.set_token_merging(0.3);
  const Tensor images = random_images(5);
  const auto features = [&](const Tensor& batch, int threads) {
    const ScopedThreads scoped(threads);
    return model.forward_features(batch);
  };
  const Tensor together = features(images, GENERATE(1, 2, 7));
  for (Index i = 0; i < 5; ++i) {
    CHECK(features(images.slice(i, i + 1), 1 + static_cast<int>(i)).to_vector() ==
          together.slice(i, i + 1).to_vector());
  }
}

TEST_CASE("the merge schedule saves the share of the FLOPs, at any depth and image size") {
  ViTConfig config = merging_config(GENERATE(Pooling::class_token, Pooling::mean), 2);
  config.depth = GENERATE(3, 12, 40);
  const double share = GENERATE(0.05, 0.3);
  CAPTURE(config.pooling, config.depth, share);
  VisionTransformer plain(config);
  VisionTransformer merging(config);
  merging.set_token_merging(share);
  for (const ImageSize size : {ImageSize(24), ImageSize(60, 44)}) {
    plain.set_image_size(size);
    merging.set_image_size(size);
    const double saved = 1 - measured_flops(merging) / measured_flops(plain);
    CHECK(saved >= share);
    CHECK(saved < share + 1 / static_cast<double>(plain.config().num_patches()));
  }
}

TEST_CASE("a share that merging cannot save is refused, and changes nothing") {
  VisionTransformer model = random_model();
  model.set_token_merging(0.3);
  const std::vector<Index> schedule = model.merge_schedule();
  for (const double share : {-0.1, 0.9, 1.0, std::numeric_limits<double>::quiet_NaN()})
    CHECK_FAILS(model.set_token_merging(share), "between 0 and 0.53 of the work");
  CHECK_FAILS(model.set_image_size(4), "set_image_size: token merging");
  CHECK(model.config().image_size == 24);
  CHECK(model.token_merging() == 0.3);
  CHECK(model.merge_schedule() == schedule);

  model.set_token_merging(0.53);
  CHECK(model.merge_schedule() == std::vector<Index>{18, 9, 4, 0});
}

TEST_CASE("merging is cloned, follows a new pooling, and is not saved") {
  VisionTransformer model = random_model(merging_config(Pooling::class_and_mean));
  const Tensor images = random_images(2);
  const std::vector<float> plain = model.forward(images).to_vector();
  model.set_token_merging(0.3);
  const std::vector<float> merged = model.forward(images).to_vector();
  CHECK(merged != plain);
  CHECK(model.clone().forward(images).to_vector() == merged);

  model.reset_head({"a", "b"});
  const TemporaryFolder folder;
  model.save(folder.path());
  VisionTransformer loaded = VisionTransformer::load(folder.path());
  CHECK(loaded.merge_schedule().empty());
  loaded.set_token_merging(0.3);
  CHECK(loaded.merge_schedule() == model.merge_schedule());
}

TEST_CASE("a new share takes effect after a pass has been recorded", "[device]") {
  VisionTransformer model = random_model();
  place(model);
  const Tensor images = random_images(2);
  const auto steady_logits = [&] {
    std::vector<float> first = model.forward(images).to_vector();
    for (int call = 0; call < 3; ++call) CHECK(model.forward(images).to_vector() == first);
    return first;
  };
  const std::vector<float> plain = steady_logits();
  model.set_token_merging(0.3);
  CHECK(steady_logits() != plain);
  model.set_token_merging(0);
  CHECK(steady_logits() == plain);
}

TEST_CASE("training refuses token merging") {
  VisionTransformer model(small_config());
  model.set_token_merging(0.1);
  Tape tape;
  CHECK_FAILS(model.forward(Tensor::randn({1, 2, 12, 12}), tape),
              "forward: token merging is for inference");
  Sequential outer(std::move(model));
  const TemporaryFolder folder;
  CHECK_FAILS(Trainer(outer, {}).fit(small_dataset(4), {.out = folder / "run", .quiet = true}),
              "Trainer: token merging is for inference");
  CHECK_FALSE(std::filesystem::exists(folder / "run"));
}

}  // namespace vit::test
