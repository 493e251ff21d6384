// LoRA: its ops, training with adapters, and PEFT's folders.

#include "support/op_case.hpp"
#include "support/precision.hpp"

namespace vit::test {
namespace {

using reference::Matrix;

/// With adapters that already do something.
VisionTransformer adapted_model(const ViTConfig& config = small_config()) {
  manual_seed(3);
  VisionTransformer model(config);
  model.add_lora({.rank = 3, .alpha = 2});
  randomize(model);
  return model;
}

ViTConfig gated_config() {
  ViTConfig config = small_config();
  config.gated_mlp = config.mlp_norm = true;
  config.pooling = Pooling::mean;
  return config;
}

Parameter find(const Layer& model, const std::string& name) {
  const Parameters all = model.parameters();
  const auto found = std::ranges::find(all, name, &Parameter::name);
  REQUIRE(found != all.end());
  return *found;
}

VisionTransformer load_adapter(const Path& adapter, const std::string& base) {
  return VisionTransformer::load(adapter, {.base_model = fixture_path("models/" + base)});
}

}  // namespace

TEST_CASE("lora_merge and lora_backward match the reference", "[device]") {
  const int seed = GENERATE(range(0, 8));
  Case c(seed);
  const Index rows = c.size(200);
  const Index inputs = c.size(130);
  const Index outputs = c.size(130);
  const Index rank = c.size(20);
  CAPTURE(seed, rows, inputs, outputs, rank);
  const Tensor weight = Case::parameter({outputs, inputs});
  const LowRank update{Case::parameter({rank, inputs}), Case::parameter({outputs, rank}), 0.75F};
  const Matrix a = Matrix::of(update.a);
  const Matrix b = Matrix::of(update.b);
  check_op(c.ops().lora_merge(weight, update, test_precision()),
           (Matrix::of(weight) + (b * a).scaled(0.75)).values, roundings_of_sum(rank));

  const Tensor x = Case::randn({rows, inputs});
  const Tensor dy = Case::randn({rows, outputs});
  const LowRankGradients sums{Case::parameter({rank, inputs}), Case::parameter({outputs, rank})};
  const Matrix dw = (Matrix::of(dy).transposed() * Matrix::of(x)).scaled(0.75);
  const Matrix da = Matrix::of(sums.a) + b.transposed() * dw;
  const Matrix db = Matrix::of(sums.b) + dw * a.transposed();
  c.ops().lora_backward({.a = sums.a}, dy, x, update, test_precision());
  c.ops().lora_backward({.b = sums.b}, dy, x, update, test_precision());
  check_op(sums.a, da.values, roundings_of_sum(rows + outputs));
  check_op(sums.b, db.values, roundings_of_sum(rows + inputs));
}

TEST_CASE("new adapters change no output, and only they and the head train") {
  VisionTransformer model(small_config());
  randomize(model);
  const Tensor images = Tensor::randn({2, 2, 12, 12});
  const std::vector<float> before = model.forward(images).to_vector();
  model.add_lora({.rank = 2});
  CHECK(model.forward(images).to_vector() == before);
  CHECK(model.get_parameters_count().trainable == 2 * 2 * (48 + 24 + 30 + 30) + 5 * 13);

  Tape tape;
  model.backward(model.forward(images, tape), tape);
  for (const Parameter& parameter : model.parameters())
    CHECK(parameter.has_grad() == parameter.trainable());
}

TEST_CASE("adapters get the gradients that the merged weights imply", "[device]") {
  VisionTransformer model = adapted_model(GENERATE(small_config(0.1), gated_config()));
  model.set_recomputation(GENERATE(false, true));
  place(model);
  VisionTransformer merged = model.clone();
  merge_lora(merged);
  merged.unfreeze();
  const Tensor images = Tensor::randn({3, 2, 12, 12});
  const Tensor dy = Tensor::randn({3, 5});
  const auto pass = [&](VisionTransformer& one) {
    Tape tape({.key = RandomKey{7}});
    Tensor y = one.forward(images, tape);
    one.backward(dy, tape);
    return y;
  };
  check_close(pass(model), pass(merged), through_layers_on_device());

  for (const std::string block : {"blocks.0.", "blocks.1."}) {
    for (const char* projection : {"attn.qkv.", "attn.proj.", "mlp.fc1.", "mlp.fc2."}) {
      const std::string layer = block + projection;
      CAPTURE(layer);
      const Matrix dw = Matrix::of(find(merged, layer + "weight").grad()).scaled(2.0 / 3);
      const Parameter a = find(model, layer + "lora_a");
      const Parameter b = find(model, layer + "lora_b");
      check_close(a.grad(), (Matrix::of(b).transposed() * dw).values, through_layers_on_device());
      check_close(b.grad(), (dw * Matrix::of(a).transposed()).values, through_layers_on_device());
    }
  }
}

TEST_CASE("a model with adapters keeps its low precision on the CPU") {
  VisionTransformer model = adapted_model();
  model.set_precision(available(GENERATE(DType::bf16, DType::i8)));
  VisionTransformer merged = model.clone();
  merge_lora(merged);
  CHECK(model.block(0).mlp().operand_type() == merged.block(0).mlp().operand_type());
  const Tensor images = Tensor::randn({2, 2, 12, 12});
  CHECK(model.forward(images).to_vector() == merged.forward(images).to_vector());
}

TEST_CASE("a model with adapters is saved merged, and keeps them") {
  VisionTransformer model = adapted_model(gated_config());
  const Tensor images = Tensor::randn({2, 2, 12, 12});
  const TemporaryFolder folder;
  const DType dtype = GENERATE(DType::f32, DType::i8);
  model.save(folder / "adapted", dtype);
  CHECK(lora_options(model) == LoraOptions{3, 2});
  const std::vector<float> logits = model.forward(images).to_vector();

  merge_lora(model);
  CHECK_FALSE(lora_options(model));
  CHECK(model.forward(images).to_vector() == logits);
  model.save(folder / "merged", dtype);
  for (const char* file : {kWeightsFile, kConfigFile})
    CHECK(file_content(folder / "adapted" / file) == file_content(folder / "merged" / file));
}

TEST_CASE("a run with adapters resumes exactly, and has no moments for frozen weights",
          "[device]") {
  const TensorDataset data = small_dataset(16);
  const TemporaryFolder folder;
  std::atomic<bool> stop = false;
  const auto fit = [&](const char* out, const LoraOptions& lora, bool stops = false) {
    manual_seed(1);
    VisionTransformer model(small_config(0.1));
    model.add_lora(lora);
    place(model);
    stop = false;
    const FitResult result = Trainer(model, {.epochs = 2, .batch_size = 4})
                                 .fit(data, {.out = folder / out,
                                             .resume = true,
                                             .quiet = true,
                                             .stop = &stop,
                                             .on_epoch = [&](const auto&) { stop = stops; }});
    CHECK(result.graph_unsupported_reason.empty());
    CHECK(result.finished != stops);
    CHECK(find(model, "blocks.0.attn.qkv.lora_b").value().to_vector().at(0) != 0);
  };
  fit("whole", {2, 4});
  fit("broken", {2, 4}, true);
  CHECK_FAILS(fit("broken", {2, 8}), R"(lora was "rank 2, alpha 4" and is now "rank 2, alpha 8")");
  fit("broken", {2, 4});
  CHECK(file_content(folder / "broken" / kWeightsFile) ==
        file_content(folder / "whole" / kWeightsFile));

  const SafetensorsFile checkpoint(folder / "whole/checkpoint.safetensors");
  CHECK(checkpoint.entries().contains("adam.mean.blocks.0.mlp.fc1.lora_a"));
  CHECK_FALSE(checkpoint.entries().contains("adam.mean.blocks.0.mlp.fc1.weight"));
}

TEST_CASE("add_lora refuses what it cannot do, and changes nothing then") {
  VisionTransformer model(small_config());
  CHECK_FAILS(model.add_lora({.rank = 0}), "rank must be between 1 and 12, not 0");
  CHECK_FAILS(model.add_lora({.rank = 13}), "rank must be between 1 and 12, not 13");
  CHECK_FAILS(model.add_lora({.alpha = 0}), "alpha must be above 0");
  CHECK(model.get_parameters_count().trainable == model.get_parameters_count().total);

  AdamW early(model.parameters());
  model.add_lora();
  CHECK_FAILS(model.add_lora(), "there is an adapter already");
  Tape tape;
  model.backward(model.forward(Tensor::randn({1, 2, 12, 12}), tape), tape);
  CHECK_FAILS(early.step(), "or LoRA adapters; make it again");
}

TEST_CASE("PEFT's adapters give the outputs that they give in PEFT") {
  const auto [name, base] =
      GENERATE(table<std::string, std::string>({{"new_head", "vit"},
                                                {"patterns", "vit"},
                                                {"head_on_backbone", "dinov2_backbone"},
                                                {"swiglu", "dinov2_swiglu"},
                                                {"gated", "dinov3_gated"},
                                                {"timm", "timm_mean"}}));
  CAPTURE(name);
  const NamedTensors expected = fixture("adapters/outputs");
  const Path adapter = fixture_path("adapters/" + name);
  CHECK(base_model_name(adapter) == "models/" + base);
  VisionTransformer model = load_adapter(adapter, base);
  model.set_image_size(12);
  check_close(model.forward(expected.at("images")), expected.at(name), kThroughLayers);
  if (name == "new_head")
    CHECK(model.labels() == std::vector<std::string>{"oak", "ash", "elm", "fir"});
}

TEST_CASE("a PEFT adapter is refused where vit would give another result") {
  const TemporaryFolder folder;
  const Path original = fixture_path("adapters/new_head");
  std::filesystem::copy(original / kAdapterWeightsFile, folder.path());
  const auto load_with = [&](const std::string& settings) {
    write_file(folder / kAdapterConfigFile, R"({"lora_alpha": 5, )" + settings + '}');
    return load_adapter(folder.path(), "vit");
  };
  const std::string usual = R"("peft_type": "LORA", "r": 2)";
  CHECK(load_with(usual).labels() == numbered_labels(4));  // the base's three are of other classes
  CHECK_FAILS(load_with(R"("peft_type": "LOHA")"), R"("peft_type" must be "LORA")");
  CHECK_FAILS(load_with(R"("peft_type": "LORA", "r": 4)"), R"("r" must be 2)");
  for (const std::string key : {"use_dora", "lora_bias", "fan_in_fan_out", "from_the_future"})
    CHECK_FAILS(load_with(text(usual, ", \"", key, "\": true")), text('"', key, "\" must be off"));
  CHECK_FAILS(load_with(usual + R"(, "init_lora_weights": "pissa")"), "init_lora_weights");
  CHECK_FAILS(load_with(usual + R"(, "alpha_pattern": {".*q_proj": 1})"), "regular expression");
  CHECK_FAILS(load_with(usual + R"(, "alpha_pattern": {"query": 1})"), R"(unlike "query")");
  CHECK_FAILS(load_with(usual + R"(, "alpha_pattern": {"q_proj": 1, "attention.q_proj": 2})"),
              "of one value");
  CHECK_FAILS(base_model_name(folder.path()), "base_model_name_or_path");

  CHECK_FAILS(VisionTransformer::load(original), R"(is a PEFT adapter for "models/vit")");
  CHECK_FAILS(load_adapter(fixture_path("models/vit"), "vit"), "is no PEFT adapter");
  CHECK_FAILS(load_adapter(fixture_path("adapters/swiglu"), "vit"), "is of another model");
}

}  // namespace vit::test
