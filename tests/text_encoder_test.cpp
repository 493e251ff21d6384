// The text towers and zero-shot heads, against transformers' outputs.

#include <vit/text.hpp>

#include "support/support.hpp"

namespace vit::test {
namespace {

Path two_towers(const std::string& name) {
#ifdef VIT_WITHOUT_TOKENIZERS
  SKIP("this build has no SentencePiece or no utf8proc");
#endif
  return fixture_path("models/" + name);
}

/// Those of make_encoder_fixtures.py. The last is too long for the models.
std::vector<std::string> texts() {
  std::string overlong;
  for (int i = 0; i < 40; ++i) overlong += "Bee! ";
  return {"a photo of a ant.", "a photo of a honey bee.", "a photo of a wasp.", "", overlong};
}

TextEncoder changed_text_tower(const std::string& name, const std::string& before,
                               const std::string& after) {
  const TemporaryFolder folder;
  std::filesystem::copy(two_towers(name), folder.path());
  std::string config = file_content(folder / "config.json");
  REQUIRE(config.find(before) != std::string::npos);
  write_file(folder / "config.json", config.replace(config.find(before), before.size(), after));
  return TextEncoder::load(folder.path());
}

}  // namespace

TEST_CASE("a text tower gives transformers' embeddings, alone or in a batch", "[device]") {
  const std::string name = GENERATE("clip", "siglip");
  CAPTURE(name);
  const Tensor expected = fixture("models/encoder_outputs").at(name + ".texts");
  const TextEncoder encoder =
      TextEncoder::load(two_towers(name), {test_precision(), test_device(), name == "clip"});
  check_close(encoder.embed(texts()), expected, through_layers_on_device());
  check_close(encoder.embed({texts()[1]}), expected.slice(1, 2), through_layers_on_device());
  CHECK(encoder.embed({}).shape() == Shape{0, encoder.feature_dim()});
}

TEST_CASE("a zero-shot head scores as its family does, and is saved as a classifier", "[device]") {
  const std::string name = GENERATE("clip", "siglip");
  CAPTURE(name);
  const NamedTensors all = fixture("models/encoder_outputs");
  const Tensor& images = all.at(name + ".images");
  VisionTransformer model = VisionTransformer::load(two_towers(name));
  place(model);
  const std::vector<float> embedding = model.embed(images).to_vector();
  TextEncoder::load(two_towers(name)).set_zero_shot_head(model, {"ant", "honey bee", "wasp"});
  check_close(model.forward(images), all.at(name + ".zero_shot"), through_layers_on_device(), 1);
  const auto both = model.embed_and_forward(images);
  CHECK(both.embedding.to_vector() == embedding);
  check_close(both.logits, all.at(name + ".zero_shot"), through_layers_on_device(), 1);

  const TemporaryFolder folder;
  model.save(folder.path());
  const VisionTransformer saved = VisionTransformer::load(folder.path());
  CHECK(saved.labels() == std::vector<std::string>{"ant", "honey bee", "wasp"});
  Doubles scores = doubles(all.at(name + ".zero_shot"));
  const double sum = std::exp(scores[0]) + std::exp(scores[1]) + std::exp(scores[2]);
  for (double& score : scores)
    score = name == "clip" ? std::exp(score) / sum : 1 / (1 + std::exp(-score));
  check_close(saved.predict(images), scores, kThroughLayers);
}

TEST_CASE("a text tower refuses what it cannot score, and leaves the model as it was") {
  VisionTransformer model = VisionTransformer::load(two_towers("clip"));
  const TextEncoder clip = TextEncoder::load(two_towers("clip"));
  CHECK_FAILS(clip.set_zero_shot_head(model, {"ant", "bee"}, "a photo"), "has no {}");
  CHECK_FAILS(clip.set_zero_shot_head(model, {"ant"}), "at least two");
  CHECK_FAILS(clip.set_zero_shot_head(model, {}), "no labels");
  CHECK_FAILS(clip.set_zero_shot_head(model, {"ant", "\xff"}), "UTF-8");
  CHECK_FAILS(TextEncoder::load(two_towers("siglip")).set_zero_shot_head(model, {"ant"}),
              "the image tower is of another model");
  CHECK_FALSE(model.has_head());
  for (const char* name : {"vit", "clip_tower", "timm_clip"})
    CHECK_FAILS(TextEncoder::load(two_towers(name)), "has no text tower");
  CHECK_FAILS(changed_text_tower("siglip", "\"max_position_embeddings\": 24",
                                 "\"max_position_embeddings\": 25"),
              "position_embedding.weight has the shape");
}

}  // namespace vit::test
