#include "vit/text/text_encoder.hpp"

#include <algorithm>
#include <cmath>
#include <functional>

#include "vit/models/families/clip.hpp"
#include "vit/models/families/siglip.hpp"
#include "vit/models/weight_loader.hpp"
#include "vit/text/tokenizer.hpp"

namespace vit {
namespace {

using detail::StoredWeights;
using detail::TextDescription;

TextDescription read_text_config(const InputFile& bytes, const std::string& model) {
  const JsonFile file(bytes);
  const auto type = file.root().value_or<std::string>("model_type", "");
  require(type == "clip" || type == "siglip", model,
          " has no text tower; that takes a whole CLIP or SigLIP as transformers saves it");
  file.root().expect_if_given("quantization_config", nullptr);
  TextDescription text = type == "clip" ? detail::ClipFamily::read_text(file.root())
                                        : detail::SiglipFamily::read_text(file.root());
  text.layers.config.checked(model);
  require_between("the text tower: vocab_size", text.vocabulary, 1, ViTConfig::kLargestSize);
  require_between("the text tower: max_position_embeddings", text.max_tokens, 2, 1 << 12);
  return text;
}

/// The blocks, the last norm and the projection.
class TextLayers final : public PerSampleLayer {
 public:
  TextLayers(const TextDescription& text, Index outputs, bool has_bias)
      : encoder(text.layers.config),
        norm(text.layers.config.embed_dim, text.layers.config.layer_norm_eps),
        projection(Shape{outputs, text.layers.config.embed_dim}, has_bias) {
    encoder.set_attention({}, text.end_token.has_value());
  }

  Encoder encoder;
  LayerNorm norm;
  Linear projection;

 protected:
  /// Every token's embedding: [B, N, D] to [B, N, outputs].
  Tensor on_forward(const Tensor& x, Tape& tape) const override {
    return projection.forward(norm.forward(encoder.forward(x, tape), tape), tape);
  }
  Tensor on_backward(const Tensor& /*dy*/, Tape& /*tape*/) override {
    fail("the text tower is for inference");
  }
  void list_members(const Members& members) override {
    members.add("", encoder);
    members.add("norm", norm);
    members.add("projection", projection);
  }
};

std::string fill_in(std::string_view prompt, const std::string& label) {
  std::string filled;
  for (std::size_t at = 0; (at = prompt.find("{}")) != std::string_view::npos;) {
    filled.append(prompt.substr(0, at)).append(label);
    prompt.remove_prefix(at + 2);
  }
  return filled.append(prompt);
}

}  // namespace

class TextEncoder::Tower {
 public:
  Tower(const ModelFiles& files, const LoadOptions& options)
      : text_(read_text_config(files.open(kConfigFile), text(files.folder()))), tokenizer_(files) {
    StoredWeights weights(
        files, [](std::string name) { return detail::text_tensor_name(std::move(name)); });
    const auto read = [&](const std::string& name, const Shape& shape) {
      const StoredWeights::Stored stored = weights.take(name, shape);
      return options.map_weights ? stored.map() : stored.read();
    };
    token_table_ = read("token_embed", {text_.vocabulary, width()});
    positions_ = read("pos_embed", {text_.max_tokens, width()});
    scale = std::exp(read("logit_scale", {1}).item());
    if (text_.scores_by_sigmoid) bias = read("logit_bias", {1}).item();

    const ScopedValue no_memory(detail::initialization, detail::Initialization::shapes_only);
    layers_.emplace(text_, weights.rows("projection.weight"), weights.has("projection.bias"));
    detail::load_layer(*layers_, weights, text_.layers, options);
  }

  Index feature_dim() const { return layers_.value().projection.out_features(); }

  Tensor embed(const std::vector<std::string>& texts) const {
    if (texts.empty()) return Tensor::empty({0, feature_dim()});
    const Tensor ids = Tensor::empty({std::ssize(texts), text_.max_tokens}, DType::i32);
    parallel_each(ids.dim(0), [&](Index i) { tokenize(texts[i], ids.slice(i, i + 1)); });
    if (!layers_.value().device().is_host()) {
      constexpr Index kBatch = 256;
      std::vector<Tensor> batches;
      for (Index first = 0; first < ids.dim(0); first += kBatch)
        batches.push_back(encode(ids.slice(first, std::min(first + kBatch, ids.dim(0)))));
      return concatenate(batches);
    }
    constexpr Index kMicroBatch = 8;
    const auto infer = [&](const Tensor& part) { return encode(part); };
    Tensor embeddings;
    run_request([&] { embeddings = infer_in_micro_batches(ids, kMicroBatch, infer); });
    return embeddings;
  }

  float scale = 1;
  std::optional<float> bias;  ///< if the scores are sigmoids

 private:
  Index width() const { return text_.layers.config.embed_dim; }

  void tokenize(const std::string& text, const Tensor& row) const {
    std::vector<int> ids = tokenizer_.encode(text, text_.max_tokens);
    ids.resize(text_.max_tokens, tokenizer_.pad_id());
    for (const int id : ids)
      checked_index("the tokenizer is of another model: its token", id, text_.vocabulary);
    std::ranges::copy(ids, row.data<std::int32_t>());
  }

  /// The position whose output is the text's embedding.
  Index pooled_position(std::span<const std::int32_t> ids) const {
    if (!text_.end_token) return std::ssize(ids) - 1;
    if (text_.end_token == TextDescription::kLargestId)
      return std::ranges::max_element(ids) - ids.begin();
    const auto end = std::ranges::find(ids, *text_.end_token);
    require(end != ids.end(), "the tokenizer is of another model: it gives no end token ",
            *text_.end_token);
    return end - ids.begin();
  }

  /// Ids [B, max_tokens] to embeddings [B, feature_dim].
  Tensor encode(const Tensor& ids) const {
    const auto ids_of = [&](Index i) {
      return ids.values<std::int32_t>().subspan(i * ids.dim(1), ids.dim(1));
    };
    std::vector<Index> pooled(ids.dim(0));
    for (Index i = 0; i < ids.dim(0); ++i) pooled[i] = pooled_position(ids_of(i));
    const Index tokens = std::ranges::max(pooled) + 1;  // a causal tower needs no later ones

    const Tensor x = Tensor::empty({ids.dim(0), tokens, width()});
    for (Index row = 0; row < ids.dim(0) * tokens; ++row) {
      const float* token = token_table_.data() + ids_of(row / tokens)[row % tokens] * width();
      const float* position = positions_.data() + row % tokens * width();
      std::transform(token, token + width(), position, x.data() + row * width(), std::plus{});
    }
    const Tensor all = layers_.value().forward(x).reshape({ids.dim(0) * tokens, feature_dim()});
    Tensor embeddings = Tensor::empty({ids.dim(0), feature_dim()});
    for (Index i = 0; i < ids.dim(0); ++i) {
      const Index row = i * tokens + pooled[i];
      embeddings.slice(i, i + 1).copy_from(all.slice(row, row + 1));
    }
    return embeddings;
  }

  TextDescription text_;
  Tokenizer tokenizer_;
  Tensor token_table_;  // [vocabulary, D], on the host
  Tensor positions_;    // [max_tokens, D]
  std::optional<TextLayers> layers_;
};

TextEncoder::TextEncoder(const ModelFiles& files, const LoadOptions& options)
    : tower_(std::make_shared<Tower>(files, options)) {}

Tensor TextEncoder::embed(const std::vector<std::string>& texts) const {
  return tower_->embed(texts);
}

Index TextEncoder::feature_dim() const { return tower_->feature_dim(); }

void TextEncoder::set_zero_shot_head(VisionTransformer& model,
                                     const std::vector<std::string>& labels,
                                     std::string_view prompt) const {
  require(prompt.find("{}") != std::string_view::npos, "the template ",
          to_text(std::string(prompt)), " has no {} for the label");
  require(!labels.empty(), "there are no labels");
  require(labels.size() > 1 || tower_->bias,
          "CLIP scores labels against each other, so it needs at least two");
  require(model.config().feature_dim() == feature_dim(),
          "the image tower is of another model: ", "its embeddings have ",
          model.config().feature_dim(), " values, not ", feature_dim());
  std::vector<std::string> texts;
  texts.reserve(labels.size());
  for (const std::string& label : labels) texts.push_back(fill_in(prompt, label));
  model.set_cosine_head(labels, embed(texts), tower_->scale, tower_->bias.value_or(0));
  if (tower_->bias) model.set_problem_type(ProblemType::multi_label);
}

void fetch_text_model_files(const std::string& model, FetchFile fetch) {
  if (const std::optional<Path> config = fetch(kConfigFile))
    read_text_config(InputFile(*config), model);
  fetch_tokenizer_files(fetch);  // first, so that a refusal comes before the weights
  fetch_model_files(model, fetch);
}

}  // namespace vit
