// Models that transformers and timm saved, against their outputs there.

#include "support/support.hpp"

namespace vit::test {
namespace {

Path model_path(const std::string& name) { return fixture_path("models/" + name); }

auto all_models() {
  return Catch::Generators::values<std::string>({"vit", "vit_new_names", "vit_backbone",
                                                 "dinov2_backbone", "dinov2_registers",
                                                 "timm_deit3", "timm_mean", "timm_clip"});
}

/// Loads a copy of a model in which one file has `before` replaced.
VisionTransformer load_changed(const std::string& name, const char* file, const std::string& before,
                               const std::string& after) {
  const TemporaryFolder folder;
  std::filesystem::copy(model_path(name), folder.path());
  std::string content = file_content(folder / file);
  REQUIRE(content.find(before) != std::string::npos);
  write_file(folder / file, content.replace(content.find(before), before.size(), after));
  return VisionTransformer::load(folder.path());
}

}  // namespace

TEST_CASE("a loaded model gives its home library's input, tokens and output, at any size",
          "[device]") {
  const std::string name = GENERATE(all_models());
  CAPTURE(name);
  const NamedTensors all = fixture("models/outputs");
  VisionTransformer model = VisionTransformer::load(model_path(name));
  place(model);
  const Tensor images = model.preprocess(fixture_path("pictures/rgb.png"));
  check_close(images, all.at(name + ".images"), 4);
  check_close(model.forward_features(images), all.at(name + ".features"),
              through_layers_on_device());
  check_close(model.forward(images), all.at(name + ".output"), through_layers_on_device());
  if (name.ends_with("backbone")) {
    CHECK(model.labels().empty());
    CHECK(model.embed(images).to_vector() == model.forward(images).to_vector());
  } else {
    CHECK(model.labels() == std::vector<std::string>{"ant", "bee", "wasp"});
    check_close(model.head().forward(model.embed(images)), all.at(name + ".output"),
                through_layers_on_device());
  }

  model.set_image_size(4);  // a size on the way leaves no trace
  model.set_image_size({8, 20});
  check_close(model.forward(all.at("other_images")), all.at(name + ".other_output"),
              through_layers_on_device());
}

TEST_CASE("a loaded model is saved whole") {
  VisionTransformer model = VisionTransformer::load(model_path(GENERATE(all_models())));
  if (GENERATE(false, true)) model.set_image_size({8, 20});
  const TemporaryFolder folder;
  model.save(folder.path());
  const VisionTransformer again = VisionTransformer::load(folder.path());
  CHECK(again.config() == model.config());
  CHECK(again.preprocessing() == model.preprocessing());
  CHECK(again.labels() == model.labels());
  const Image image = noise({30, 17});
  CHECK(again.forward(again.preprocess(image)).to_vector() ==
        model.forward(model.preprocess(image)).to_vector());
}

TEST_CASE("every imported architecture's backward agrees with finite differences",
          "[device-fp32]") {
  VisionTransformer model = VisionTransformer::load(
      model_path(GENERATE("dinov2_backbone", "dinov2_registers", "timm_mean", "timm_clip")));
  model.set_image_size({4, 8});
  model.set_dropout(0.1, 0.2);
  place(model);
  manual_seed(0);
  const GradientCheck check = check_gradients(model, Tensor::randn({2, 3, 4, 8}), {.probes = 3});
  INFO(check);
  CHECK(check.passed);
}

TEST_CASE("a frame gives the input of its PNG, whatever its layout") {
  Preprocessing settings{.resize =
                             GENERATE(ResizeMode::crop, ResizeMode::stretch, ResizeMode::pad)};
  ViTConfig config = small_config();
  config.in_channels = GENERATE(1, 3);
  settings.mean.resize(config.in_channels);
  settings.deviation.resize(config.in_channels);
  VisionTransformer model(config);
  model.set_preprocessing(settings);
  const Image whole = noise({40, 50}, static_cast<PixelFormat>(GENERATE(range(0, 5))));
  const ImageView frame(whole.row(39), 31, 40, -whole.row_bytes(), whole.format());
  CHECK(model.preprocess(frame).to_vector() ==
        model.preprocess(decode_image(encode_png(frame))).to_vector());
}

TEST_CASE("a new head pools as timm can, and an optimizer follows a new head and a new size") {
  VisionTransformer model = VisionTransformer::load(model_path("dinov2_registers"));
  const Tensor images = Tensor::randn({2, 3, 8, 8});
  AdamW optimizer(model.parameters(), {.lr = 0.01});
  optimizer.step();
  model.set_image_size(8);
  const Tensor class_tokens =
      model.device().backend().first_tokens(model.forward_features(images), 1);
  model.reset_head({"no", "yes"});
  CHECK(model.config().pooling == Pooling::class_token);
  check_close(model.embed(images), class_tokens.reshape({2, 8}), kThroughLayers);

  const std::vector<float> positions = named_weights(model).at("pos_embed").to_vector();
  for (int step = 0; step < 40; ++step) {
    Tape tape;
    const Loss loss = cross_entropy(model.forward(images, tape), std::vector{1, 0});
    optimizer.zero_grad();
    model.backward(loss.grad, tape);
    optimizer.step();
  }
  CHECK(argmax(model.forward(images)).to_vector<std::int32_t>() == std::vector{1, 0});
  const Tensor trained = named_weights(model).at("pos_embed").clone();
  CHECK(trained.to_vector() != positions);
  model.set_image_size(16);  // from the trained table, not the first one
  CHECK(named_weights(model).at("pos_embed").to_vector() ==
        PositionTable{trained, 2}.resampled(4, PositionFilter::antialiased).to_vector());
}

TEST_CASE("what would change the result and is not supported is refused by name") {
  const auto config = [](const char* name, const std::string& before, const std::string& after) {
    return load_changed(name, "config.json", before, after);
  };
  const auto processor = [](const std::string& before, const std::string& after) {
    return load_changed("dinov2_backbone", "preprocessor_config.json", before, after);
  };
  CHECK_FAILS(config("vit", "\"gelu\"", "\"relu\""), "\"hidden_act\" must be \"gelu\"");
  CHECK_FAILS(config("vit", "\"model_type\": \"vit\"", "\"model_type\": \"swin\""), "not \"swin\"");
  CHECK_FAILS(config("vit", "\"qkv_bias\": true", "\"qkv_bias\": false"), "attention.key.bias");
  CHECK_FAILS(config("vit", ", \"2\": \"wasp\"", ""), "2 labels for 3 classes");
  CHECK_FAILS(config("siglip", "\"siglip\"", "\"siglip2\""), "not \"siglip2\"");  // NaFlex
  CHECK_FAILS(config("timm_clip", "clip_224", "rope_clip_224"), "does not support \"rope\"");
  CHECK_FAILS(config("timm_eva02", "eva02_tiny", "eva02_enormous"),
              "does not support \"enormous\"");
  CHECK_FAILS(config("timm_eva02", "\"depth\"", "\"rope_type\": \"mixed\", \"depth\""),
              "model_args.rope_type");
  CHECK_FAILS(config("timm_eva02", "\"depth\"", "\"qk_norm\": true, \"depth\""),
              "model_args.qk_norm");
  CHECK_FAILS(config("timm_dinov3", "\"depth\"", "\"rope_rotate_half\": false, \"depth\""),
              "model_args.rope_rotate_half");
  CHECK_FAILS(config("timm_mean", "\"depth\"", "\"norm_layer\": \"rmsnorm\", \"depth\""),
              "model_args.norm_layer");
  CHECK_FAILS(config("timm_mean", "\"avg\", \"reg", "\"max\", \"reg"), "model_args.global_pool");
  CHECK_FAILS(config("timm_mean", "\"avg\", \"reg", "\"map\", \"reg"),
              "model_args.pool_include_prefix");
  CHECK_FAILS(config("timm_mean", "\"bicubic\"", "\"hamming\""), "pretrained_cfg.interpolation");
  CHECK_FAILS(processor("\"do_center_crop\": true", "\"do_center_crop\": false"),
              "with a centre crop");
  CHECK_FAILS(processor("\"resample\": 3", "\"resample\": 5"), "\"resample\"");
  CHECK_FAILS(processor("BitImage", "SamImage"), "SamImageProcessor");
  CHECK_FAILS(load_changed("dinov2_backbone", "model.safetensors", "mask_token", "dist_token"),
              "embeddings.dist_token");
  CHECK_FAILS(
      load_changed("vit_backbone", "model.safetensors.index.json", "\"model-", "\"../model-"),
      "a safetensors file in this folder");

  const TemporaryFolder folder;
  std::filesystem::copy(model_path("vit") / "config.json", folder.path());
  write_file(folder / "pytorch_model.bin", "a pickle");
  CHECK_FAILS(VisionTransformer::load(folder.path()),
              "pickles (.bin, .pth) are not read; convert one with");
}

TEST_CASE("settings in rarer places count too") {
  CHECK(load_changed("vit", "preprocessor_config.json", "\"do_normalize\": true",
                     "\"do_normalize\": null")
            .preprocessing()
            .mean[0] == 0);
  CHECK_FAILS(load_changed("vit", "preprocessor_config.json", "ViTImage", "ViTMatteImage"),
              "ViTMatte");
  CHECK_FAILS(
      load_changed("vit", "config.json", "{", R"({"transformers_weights": "b.safetensors", )"),
      "transformers_weights");

  const TemporaryFolder folder;
  std::filesystem::copy(model_path("vit"), folder.path());
  write_file(folder / "processor_config.json", R"({"image_processor": {"size": 20}})");
  CHECK(VisionTransformer::load(folder.path()).config().image_size == 20);
}

TEST_CASE("rollout is the product of the blocks' attention, each mixed with the identity") {
  const VisionTransformer model = VisionTransformer::load(model_path("timm_deit3"));
  const std::vector<Tensor> maps = model.get_attention_maps(Tensor::randn({1, 3, 12, 12}));
  const Index n = model.config().num_tokens();
  const auto mixed = [&](int block, Index from, Index to) {
    const float* weights = maps[block].data();
    return ((weights[from * n + to] + weights[(n + from) * n + to]) / 2.0 + (from == to ? 1 : 0)) /
           2;
  };
  Doubles expected(9);
  for (Index patch = 0; patch < 9; ++patch) {
    for (Index through = 0; through < n; ++through)
      expected[patch] += mixed(1, 0, through) * mixed(0, through, 3 + patch);
  }
  check_close(Tensor::from(attention_rollout(maps, model.config()).values), expected,
              roundings_of_sum(2 * n));
}

}  // namespace vit::test
