/// Saving a model, and opening ours and other people's.
#pragma once

#include "vit/models/model_folder.hpp"
#include "vit/models/stored_weights.hpp"
#include "vit/models/summary.hpp"
#include "vit/models/transformers_config.hpp"
#include "vit/models/vision_transformer.hpp"

namespace vit {
namespace detail {

inline ModelDescription describe_model(const JsonValue& config) {
  return is_timm_config(config) ? read_timm_config(config) : read_transformers_config(config);
}

/// What transformers says outside `config.json`: in the tensors, and in the processor's file.
inline void complete_from_transformers(ModelDescription& model, const ModelFiles& files,
                                       const StoredWeights& weights) {
  const bool is_dino = model.config.layer_scale > 0;
  if (weights.has("head.weight")) {
    require(weights.shape("head.weight").rank() == 2, files.folder(),
            ": the classifier's weight has the shape ", weights.shape("head.weight"));
    model.config.num_classes =
        static_cast<int>(std::min<Index>(weights.shape("head.weight")[0], ViTConfig::kLargestSize));
    if (is_dino) model.config.pooling = Pooling::class_and_mean;
  }
  if (model.info.labels.empty() || model.config.num_classes == 0)
    model.info.labels = numbered_labels(model.config.num_classes);
  const std::string usual_type = is_dino ? "BitImageProcessor" : "ViTImageProcessor";
  for (const std::string name : {kProcessorFile, kPreprocessorFile}) {
    if (!files.has(name)) continue;
    const InputFile bytes = files.open(name);
    const JsonFile file(bytes);
    if (file.root().gives("image_processor"))
      return read_preprocessor(file.root()["image_processor"], bytes.path(), usual_type, model);
    if (name == kPreprocessorFile) read_preprocessor(file.root(), bytes.path(), usual_type, model);
  }
}

inline void plan_qkv(StoredWeights& weights, const std::string& name, const Tensor& target) {
  const std::size_t at = name.find("qkv");
  const Index width = target.dim(0) / 3;
  for (Index part = 0; part < 3; ++part)
    weights.plan(std::string(name).replace(at, 3, 1, "qkv"[part]),
                 target.slice(part * width, (part + 1) * width));
}

inline void read_weights(StoredWeights& weights, const ModelDescription& model,
                         const NamedTensors& targets) {
  Tensor short_table;
  for (const auto& [name, target] : targets) {
    if (name.ends_with("qkv.bias") && !model.qkv_bias) {
      target.zero();
    } else if (name.find("attn.qkv.") != std::string::npos && !weights.has(name)) {
      plan_qkv(weights, name, target);
    } else if (name == "pos_embed" && weights.shape(name) != target.shape()) {
      // Some models give the registers no position, and some give the class token none either.
      const Index patches = model.config.num_patches();
      const Shape with_class_token = target.shape().with(1, 1 + patches);
      const Shape without = target.shape().with(1, patches);
      const Shape stored = weights.shape(name);
      short_table =
          Tensor::empty(stored == with_class_token || stored == without ? stored : target.shape());
      weights.plan(name, short_table);
    } else {
      weights.plan(name, target);
    }
  }
  weights.read();
  if (!short_table.defined()) return;

  const Tensor& table = targets.at("pos_embed");
  const Index of_patches = model.config.num_patches() * table.dim(2);
  const Index before = short_table.size() - of_patches;
  table.zero();
  std::copy_n(short_table.data(), before, table.data());
  std::copy_n(short_table.data() + before, of_patches, table.data() + table.size() - of_patches);
}

}  // namespace detail

VIT_API void VisionTransformer::save(const Path& folder, DType dtype) const {
  create_folder(folder);
  AtomicFile weights(folder / kWeightsFile);
  AtomicFile config(folder / kConfigFile);
  write_weights(weights, *this, dtype);
  const std::string json = to_text(write_timm_config(config_, info_), 2) + '\n';
  parse_json(json, text("cannot save ", folder));  // it must be within the limits of `load`
  config.write(json);
  // Both are on the disk before either replaces a file of an earlier model.
  config.finish();
  weights.commit();
  config.commit();
}

VIT_API VisionTransformer VisionTransformer::read(const ModelFiles& files) {
  const Path& folder = files.folder();
  const InputFile bytes = files.open(kConfigFile);
  const std::string source = text(bytes.path());
  const JsonFile file(bytes);
  const bool from_timm = is_timm_config(file.root());
  ModelDescription description = detail::describe_model(file.root());
  description.config.checked(source);
  detail::StoredWeights weights(files, [&](std::string name) {
    if (!from_timm) return name_from_transformers(std::move(name));
    return name.starts_with("timm_model.") ? name.substr(name.find('.') + 1) : name;
  });
  if (!from_timm) detail::complete_from_transformers(description, files, weights);

  // Before anything is allocated on the config's word. A smaller mismatch is told by name below.
  const Index described = summarize(description.config.checked(source)).total_parameters;
  require(described <= 2 * weights.elements(), folder, " is of another model: it holds ",
          weights.elements(), " parameters, but ", kConfigFile, " describes ", described);

  ViTConfig resized = description.config;
  resized.set_input_size(description.input_size.checked(source));
  resized.checked(source);
  const Index columns = std::max(resized.grid().width, description.config.grid().width);
  const Index table =
      resized.grid().height * columns * resized.embed_dim;  // also bounds the resampling's time
  require(table <= 16 * described + (1 << 20), folder,
          ": its input size would make its position table ", table, " floats, in a model of ",
          described);

  const ScopedValue uninitialized(detail::skip_initialization, true);
  VisionTransformer model(description.config);
  detail::read_weights(weights, description, named_weights(model));
  model.info_.position_filter = description.info.position_filter;
  try {
    model.set_labels(std::move(description.info.labels));
    model.set_preprocessing(description.info.preprocessing);
    model.set_image_size(description.input_size);
  } catch (const Error& error) {
    fail(folder, ": ", error.what());
  }
  return model;
}

VIT_API void expect_whole_model_file(const Path& file, const std::string& name) {
  if (name.ends_with(".json")) {
    parse_json(read_file(file, kMostJsonBytes), name);
  } else {
    SafetensorsFile{file};
  }
}

VIT_API void fetch_model_files(const std::string& model,
                               FunctionRef<std::optional<Path>(const std::string&)> fetch) {
  const std::optional<Path> config = fetch(kConfigFile);
  if (!config) fail(model, " has no ", kConfigFile);
  const JsonFile file{InputFile(*config)};
  detail::describe_model(file.root());
  if (!is_timm_config(file.root())) {
    const std::optional<Path> processor = fetch(kProcessorFile);
    const auto has_settings = [](const JsonFile& json) {
      return json.root().gives("image_processor");
    };
    if (!processor || !has_settings(JsonFile(InputFile(*processor)))) fetch(kPreprocessorFile);
  }
  if (fetch(kWeightsFile)) return;
  const std::optional<Path> index = fetch(kShardIndexFile);
  if (!index) detail::refuse_for_lack_of_weights(model);
  for (const std::string& shard : detail::shard_names(InputFile(*index)))
    require(fetch(shard).has_value(), model, " lacks its shard ", shard);
}

}  // namespace vit
