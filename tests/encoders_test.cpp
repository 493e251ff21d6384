// CLIP, SigLIP, DINOv3, EVA-02 and distilled DeiT, against their home libraries' outputs.

#include "support/precision.hpp"
#include "support/support.hpp"

namespace vit::test {
namespace {

auto all_encoders() {
  return Catch::Generators::values<std::string>(
      {"clip", "clip_tower", "siglip", "siglip_classifier", "mae", "dinov3", "dinov3_gated",
       "dinov2_swiglu", "deit_distilled", "timm_siglip", "timm_dinov3", "timm_eva02",
       "timm_eva02_clip", "timm_distilled"});
}

VisionTransformer load(const std::string& name, const LoadOptions& options = {}) {
  return VisionTransformer::load(fixture_path("models/" + name), options);
}

Tensor random_images(const VisionTransformer& model, Index count = 2) {
  const ImageSize size = model.config().input_size();
  manual_seed(0);
  return Tensor::randn({count, 3, size.height, size.width});
}

void check_saved_whole(const VisionTransformer& model) {
  const TemporaryFolder folder;
  model.save(folder.path());
  const VisionTransformer again = VisionTransformer::load(folder.path());
  CHECK(again.config() == model.config());
  CHECK(again.preprocessing() == model.preprocessing());
  const Tensor images = random_images(model);
  CHECK(again.forward(images).to_vector() == model.forward(images).to_vector());
  CHECK(model.clone().forward(images).to_vector() == model.forward(images).to_vector());
}

/// A valid mix of the options, most of which no family has.
ViTConfig random_config(std::uint64_t seed) {
  Random random(RandomKey{seed});
  const auto pick = [&](int count) { return static_cast<int>(random.uniform(0, 1000)) % count; };
  for (;;) {
    ViTConfig config{.image_size = 8,
                     .patch_size = 4,
                     .num_classes = 3,
                     .embed_dim = 8,
                     .depth = 2,
                     .num_heads = 2,
                     .mlp_ratio = 1.45,
                     .dropout = 0.1};
    config.layer_norm_eps = pick(2) == 0 ? 1e-5 : 1e-6;
    config.layer_scale = 0.5 * pick(2);
    config.registers = pick(3);
    config.pooling = static_cast<Pooling>(pick(6));
    config.activation = static_cast<Activation>(pick(4));
    config.rope = static_cast<RopeKind>(pick(3));
    config.rope_grid = 3 * pick(2);
    config.projection_dim = 5 * pick(2);
    for (bool* flag :
         {&config.pre_norm, &config.gated_mlp, &config.mlp_norm, &config.attention_norm,
          &config.class_token, &config.position_table, &config.cosine_head, &config.drops_edges})
      *flag = pick(2) == 0;
    if (config.drops_edges) config.set_input_size({9, 11});
    if (config.problems().empty()) return config;
  }
}

}  // namespace

TEST_CASE("an encoder gives its home library's input, tokens, embedding and output", "[device]") {
  const std::string name = GENERATE(all_encoders());
  CAPTURE(name);
  const NamedTensors all = fixture("models/encoder_outputs");
  VisionTransformer model = load(name);
  place(model);
  const Tensor images = model.preprocess(fixture_path("pictures/rgb.png"));
  check_close(images, all.at(name + ".images"), model.preprocessing().resizes_floats ? 16 : 4);
  const auto check_if_kept = [&](const std::string& what, const Tensor& ours) {
    CAPTURE(what);
    if (all.contains(name + what))
      check_close(ours, all.at(name + what), through_layers_on_device());
  };
  REQUIRE((all.contains(name + ".embedding") || all.contains(name + ".output")));
  check_if_kept(".features", model.forward_features(images));
  check_if_kept(".embedding", model.embed(images));
  check_if_kept(".output", model.forward(images));
  if (model.has_head()) check_if_kept(".output", model.embed_and_forward(images).logits);
  model.set_image_size({8, 20});
  check_if_kept(".other_output", model.forward(all.at("other_images")));
}

TEST_CASE("an encoder is saved whole, as published and with a new head") {
  const std::string name = GENERATE(all_encoders());
  CAPTURE(name);
  VisionTransformer model = load(name);
  check_saved_whole(model);
  model.set_image_size({8, 20});
  model.reset_head({"no", "yes"});
  randomize(model.head());
  check_saved_whole(model);
  CHECK(model.config().projection_dim == 0);
  const Tensor images = random_images(model);
  check_close(model.head().forward(model.embed(images)), model.forward(images), kThroughLayers);
}

TEST_CASE("format 2's encoders open, and give their home library's output") {
  const std::string name =
      GENERATE(as<std::string>{}, "clip", "siglip", "dinov3_gated", "dinov2_swiglu",
               "timm_eva02_clip", "deit_distilled", "siglip_classifier");
  CAPTURE(name);
  const NamedTensors all = fixture("models/encoder_outputs");
  const auto model = VisionTransformer::load(fixture_path("format_2/encoders/" + name));
  const char* output = name == "clip" ? ".zero_shot" : name == "siglip" ? ".embedding" : ".output";
  check_close(model.forward(model.preprocess(fixture_path("pictures/rgb.png"))),
              all.at(name + output), kThroughLayers, 1);
}

TEST_CASE("any mix of the encoders' options is saved whole, and counted right") {
  const ViTConfig config = random_config(GENERATE(range(0, 60)));
  CAPTURE(config);
  VisionTransformer model(config);
  randomize(model);
  check_saved_whole(model);
  const ModelSummary summary = summarize(config);
  Index parameters = 0;
  for (const LayerSummary& layer : summary.layers) parameters += layer.parameters;
  CHECK(parameters == model.get_parameters_count().total);
}

TEST_CASE("the encoders' backward agrees with finite differences", "[device-fp32]") {
  const std::string name = GENERATE(as<std::string>{}, "clip", "siglip", "siglip_classifier",
                                    "dinov3_gated", "timm_eva02_clip", "deit_distilled");
  CAPTURE(name);
  VisionTransformer model = load(name);
  if (name == "clip")
    model.set_cosine_head({"a", "b"}, Tensor::from({1, 2, 3, 4, 5, 6, 6, 1, 0, 2, 0, -3}, {2, 6}),
                          3);
  if (name == "dinov3_gated") model.set_recomputation(true);
  model.set_image_size({4, name == "siglip_classifier" ? 9 : 8});
  model.set_dropout(0.1, 0.2);
  place(model);
  const GradientCheck check = check_gradients(model, random_images(model), {.probes = 3});
  INFO(check);
  CHECK(check.passed);
}

TEST_CASE("any mix of the encoders' options has the right backward") {
  const ViTConfig config = random_config(GENERATE(range(100, 112)));
  CAPTURE(config);
  manual_seed(0);
  VisionTransformer model(config);
  randomize(model);
  const GradientCheck check = check_gradients(model, random_images(model), {.probes = 2});
  INFO(check);
  CHECK(check.passed);
}

TEST_CASE("an encoder in a lower precision is close to fp32, also from an int8 folder") {
  const DType precision = available(GENERATE(DType::bf16, DType::i8));
  const std::string name = GENERATE(all_encoders());
  CAPTURE(name, precision);
  const VisionTransformer exact = load(name);
  const VisionTransformer rounded = load(name, {.precision = precision});
  const Tensor images = random_images(exact, 3);
  const Tensor output = rounded.forward(images);
  CHECK(output.to_vector() != exact.forward(images).to_vector());
  check_close(output, exact.forward(images), precision == DType::bf16 ? 0x1p18 : 0x1p19);
  if (precision != DType::i8) return;
  const TemporaryFolder folder;
  exact.save(folder.path(), DType::i8);
  CHECK(VisionTransformer::load(folder.path()).forward(images).to_vector() == output.to_vector());
}

TEST_CASE("the encoders' gradients in bf16 are nearly fp32's") {
  const std::string name = GENERATE(as<std::string>{}, "siglip", "dinov3_gated", "timm_eva02_clip");
  const double dropout = GENERATE(0.0, 0.1);
  CAPTURE(name, dropout);
  const auto gradients = [&](DType precision) {
    VisionTransformer model = load(name);
    model.set_dropout(dropout, 0);
    model.set_precision(precision);
    Tape tape({.key = RandomKey{}});
    const Tensor output = model.forward(random_images(model), tape);
    model.backward(Tensor::randn(output.shape()), tape);
    return all_gradients(model);
  };
  check_close(gradients(available(DType::bf16)), gradients(DType::f32), 0x1p18);
}

TEST_CASE("pixels past the last patch are ignored, and get no gradient", "[device]") {
  const Backend& ops = test_device().backend();
  const Index width = GENERATE(17, 20, 24);
  const Tensor images = on_device(Tensor::full({2, 3, 19, width}, 1));
  const Tensor patches = ops.patchify(images, 8);
  REQUIRE(patches.shape() == Shape{2, 2 * (width / 8), 192});
  Doubles expected(images.size());
  for (Index i = 0; i < images.size(); ++i)
    expected[i] = i % width < width / 8 * 8 && i / width % 19 < 16 ? 1 : 0;
  check_close(ops.unpatchify(patches, images.shape(), 8), expected, 0);
}

TEST_CASE("a saved config has no null, and hides from timm only what it cannot express") {
  const auto saved = [](ViTConfig config) {
    config.depth = 1;
    config.embed_dim = 48;
    const TemporaryFolder folder;
    VisionTransformer(config).save(folder.path());
    return file_content(folder / "config.json");
  };
  for (const ViTConfig& config : {ViTConfig{.image_width = 224}, ViTConfig{.gated_mlp = true},
                                  ViTConfig{.layer_norm_eps = 1e-5, .rope = RopeKind::eva}}) {
    CHECK(saved(config).find("null") == std::string::npos);
    CHECK(saved(config).find("vit_only") == std::string::npos);
  }
  CHECK(saved({.projection_dim = 4}).find("vit_only") != std::string::npos);
}

TEST_CASE("the builder takes the encoders' options, and names a mix that makes no model") {
  const auto builder = [](const std::string& fields) {
    return TransformerBuilder::from_json(R"({"num_classes": 0, "transformer_config": {)" + fields +
                                         "}}");
  };
  // The sizes of the published models.
  CHECK(builder(R"("class_token": false, "pooling": "attention", "activation": "gelu_tanh")")
            .get_parameters_count()
            .total == 92'884'224);
  CHECK(builder(R"("patch_size": 32, "pre_norm": true, "projection_dim": 512)")
            .get_parameters_count()
            .total == 87'849'216);
  CHECK_FAILS(builder(R"("class_token": false)").build(),
              "the pooling class_token needs class_token");
  CHECK_FAILS(builder(R"("mlp_norm": true)").build(), "mlp_norm needs gated_mlp");
  CHECK_FAILS(builder(R"("pooling": "distilled")").build(), "needs one register");
  CHECK_FAILS(builder(R"("rope": "eva", "num_heads": 128)").build(), "a multiple of 4, not 6");
  CHECK_FAILS(builder(R"("activation": "relu")"), "one of gelu, gelu_tanh, quick_gelu, silu");
}

TEST_CASE("tokens merge in a model with no class token, and not under RoPE") {
  CHECK_FAILS(load("dinov3").set_token_merging(0.05), "a model with RoPE cannot merge tokens");
  VisionTransformer model = load("siglip");
  model.set_image_size(24);
  model.stem().tokens.positions().value().value().zero();
  const Tensor blank = Tensor::full({1, 3, 24, 24}, 0.5);  // equal tokens, which merge with no loss
  const Tensor whole = model.embed(blank);
  model.set_token_merging(0.2);
  check_close(model.embed(blank), whole, kThroughLayers);
}

}  // namespace vit::test
