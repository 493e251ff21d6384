// Patch dropout: its ops, and models that train with it.

#include "support/op_case.hpp"

namespace vit::test {
namespace {

using Places = std::vector<std::int32_t>;

Places places_for(Index batch, Index count, const DropoutMask& mask) {
  const Tensor samples = on_device(Tensor::zeros({batch}));
  return samples.backend().shuffled_places(samples, count, mask).to_vector<std::int32_t>();
}

ViTConfig variant(Pooling pooling, bool class_token, int registers) {
  ViTConfig config = small_config(0.1);
  config.pooling = pooling;
  config.class_token = class_token;
  config.registers = registers;
  config.pre_norm = registers > 0;
  return config;
}

VisionTransformer dropping_model(const ViTConfig& config) {
  manual_seed(5);
  VisionTransformer model(config);
  randomize(model);
  model.set_patch_dropout(0.45);  // 5 of the 9 are kept
  return model;
}

const std::vector<ViTConfig> kVariants{
    variant(Pooling::class_token, true, 0), variant(Pooling::class_and_mean, true, 2),
    variant(Pooling::mean, false, 0), variant(Pooling::attention, false, 1)};

}  // namespace

TEST_CASE("shuffled_places ranks each sample's hashes", "[device]") {
  const Index count = GENERATE(1, 7, 196);
  const DropoutMask mask{.rate = 0.5F, .key = RandomKey{11}, .first_sample = 4, .site = 2};
  Places expected;
  for (Index sample = 0; sample < 3; ++sample) {
    const RandomKey key = mask.of_sample(sample).key;
    for (Index item = 0; item < count; ++item) {
      expected.push_back(0);
      for (Index other = 0; other < count; ++other)
        expected.back() += key.word(other) < key.word(item) ? 1 : 0;
    }
  }
  const Places places = places_for(3, count, mask);
  CHECK(places == expected);
}

TEST_CASE("every patch is as likely to be kept") {
  constexpr Index kSamples = 4000;
  const Places places = places_for(kSamples, 16, {.rate = 0.5F});
  for (Index patch = 0; patch < 16; ++patch) {
    Index kept = 0;
    for (Index sample = 0; sample < kSamples; ++sample)
      kept += places[sample * 16 + patch] < 8 ? 1 : 0;
    CHECK(std::abs(kept - kSamples / 2) < 130);  // four deviations
  }
}

TEST_CASE("gather_tokens and scatter_tokens match the reference", "[device]") {
  const int seed = GENERATE(range(0, 8));
  Case c(seed);
  const Index batch = c.size(4);
  const Index patches = c.size(40);
  const Index width = c.size(70);
  const Index prefix = seed % 3;
  // The CPU's residual stream is fp32 in any precision.
  const Tensor x = on_device(Tensor::randn({batch, prefix + patches, width}),
                             test_device().driver().activation_type(test_precision()));
  const TokenSubset subset{c.ops().shuffled_places(x, patches, {.key = next_random_key()}),
                           c.size(patches), prefix};
  const Places places = subset.places.to_vector<std::int32_t>();

  Doubles all = doubles(x);
  Doubles kept(batch * subset.tokens() * width);
  for (Index i = 0; i < x.size(); ++i) {
    const Index sample = i / width / x.dim(1);
    const Index token = i / width % x.dim(1);
    const Index place = token < prefix ? token : prefix + places[sample * patches + token - prefix];
    if (place >= subset.tokens()) {
      all[i] = 0;
    } else {
      kept[(sample * subset.tokens() + place) * width + i % width] = all[i];
    }
  }
  const Tensor y = c.ops().gather_tokens(x, subset);
  CHECK(doubles(y) == kept);
  CHECK(doubles(c.ops().scatter_tokens(y, subset)) == all);
}

TEST_CASE("a kept token is that of the whole image, with its own position", "[device]") {
  VisionTransformer model = dropping_model(GENERATE(from_range(kVariants)));
  model.set_dropout(0, 0);
  place(model);
  const Index prefix = model.config().prefix_tokens();
  const Tensor images = on_device(Tensor::randn({3, 2, 12, 12}));
  Tape tape({.key = RandomKey{9}});
  const Tensor kept = model.stem().forward(images, tape);
  REQUIRE(kept.shape() == Shape{3, prefix + 5, 12});

  const Backend& ops = images.backend();
  const TokenSubset subset{ops.shuffled_places(images, 9, {.key = RandomKey{9}}), 5, prefix};
  check_close(kept, ops.gather_tokens(model.stem().forward(images), subset),
              through_layers_on_device());
}

TEST_CASE("patch dropout has the right gradients") {
  VisionTransformer model = dropping_model(GENERATE(from_range(kVariants)));
  model.set_recomputation(GENERATE(false, true));
  const GradientCheck check = check_gradients(model, Tensor::randn({2, 2, 12, 12}));
  INFO(check);
  CHECK(check.passed);
}

TEST_CASE("the dropped patches depend on a sample's place in the batch alone") {
  const VisionTransformer model = dropping_model(small_config());
  const Tensor images = Tensor::randn({3, 2, 12, 12});
  const auto last_logits = [&](Index begin, Index first_sample) {
    Tape tape({.key = RandomKey{1}, .first_sample = first_sample});
    const Tensor logits = model.forward(images.slice(begin, 3), tape);
    return logits.slice(2 - begin, 3 - begin).to_vector();
  };
  CHECK(last_logits(0, 0) == last_logits(2, 2));
  CHECK(last_logits(0, 0) != last_logits(2, 0));
}

TEST_CASE("patch dropout is for training, and hides no lost token") {
  VisionTransformer model = dropping_model(small_config());
  const Tensor images = Tensor::randn({2, 2, 12, 12});
  const std::vector<float> logits = model.forward(images).to_vector();
  Tape tape;
  CHECK_FAILS(model.forward_features(images, tape), "patch dropout would leave out tokens");
  CHECK(model.forward_features(images).dim(1) == 10);
  model.eval();
  Tape evaluating;
  CHECK(model.forward_features(images, evaluating).dim(1) == 10);
  CHECK(model.clone().patch_dropout() == 0.45);
  model.set_patch_dropout(0);
  CHECK(model.forward(images).to_vector() == logits);

  for (const double share : {-0.1, 1.0, std::nan("")})
    CHECK_FAILS(model.set_patch_dropout(share), "at least 0 and below 1");
  ViTConfig rotary = small_config();
  rotary.rope = RopeKind::dinov3;
  CHECK_FAILS(dropping_model(rotary), "a model with RoPE cannot drop patches");
}

TEST_CASE("a run on the device drops the patches that it drops on the CPU", "[device]") {
  const auto train = [](bool on_the_device) {
    VisionTransformer model = dropping_model(small_config());
    if (on_the_device) place(model);
    const FitResult result = Trainer(model, {.epochs = 1, .batch_size = 2, .eps = 1e-4})
                                 .fit(small_dataset(10), {.quiet = true});
    CHECK(result.graph_unsupported_reason.empty());
    return Tensor::from({static_cast<float>(result.history[0].train_loss)});
  };
  const Tensor expected = train(false);
  const ScopedThreads threads(2);
  check_close(train(true), expected, through_layers_on_device());
}

TEST_CASE("a resumed run keeps its patch dropout, also one that on_epoch has set") {
  const TensorDataset data = small_dataset(8);
  const TemporaryFolder folder;
  std::atomic<bool> stop = false;
  const auto fit = [&](const char* out, double share, int last_epoch) {
    VisionTransformer model = dropping_model(small_config());
    model.set_patch_dropout(share);
    stop = false;
    const auto on_epoch = [&](const EpochMetrics& metrics) {
      if (metrics.epoch == 1) model.set_patch_dropout(0.2);
      stop = metrics.epoch == last_epoch;
    };
    Trainer(model, {.epochs = 3, .batch_size = 4})
        .fit(data, {.out = folder / out,
                    .resume = true,
                    .quiet = true,
                    .stop = &stop,
                    .on_epoch = on_epoch});
  };
  fit("whole", 0.5, 0);
  fit("broken", 0.5, 2);
  CHECK_FAILS(fit("broken", 0, 0), "patch_dropout was 0.5 and is now 0.0");
  fit("broken", 0.5, 0);
  CHECK(file_content(folder / "broken" / kWeightsFile) ==
        file_content(folder / "whole" / kWeightsFile));
}

}  // namespace vit::test
