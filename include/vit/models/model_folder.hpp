#pragma once

#include <optional>
#include <string>

#include "vit/core/api.hpp"
#include "vit/models/model_files.hpp"

#ifdef VIT_DEFINE_MODELS
#include "vit/models/families/clip.hpp"
#include "vit/models/families/deit.hpp"
#include "vit/models/families/dinov2.hpp"
#include "vit/models/families/dinov3.hpp"
#include "vit/models/families/siglip.hpp"
#include "vit/models/families/timm.hpp"
#include "vit/models/families/vit.hpp"
#include "vit/models/peft_adapter.hpp"
#include "vit/models/vision_transformer.hpp"
#include "vit/models/weight_loader.hpp"
#endif

namespace vit {

/// Asks for each file that `VisionTransformer::load` would read, as a downloader needs to. A model
/// that is not supported is refused before its weights are asked for. `model` names it in errors.
VIT_API void fetch_model_files(const std::string& model, FetchFile fetch);

/// If the folder holds a PEFT adapter and no whole model, the base that it names: a folder, or
/// "owner/name[@revision]". Else nothing.
VIT_API std::optional<std::string> base_model_name(const Path& folder);

/// Throws unless `file` is what the `name` that was asked for says: whole JSON or safetensors, and
/// else at least no web page.
VIT_API void expect_whole_model_file(const Path& file, const std::string& name);

#ifdef VIT_DEFINE_MODELS
namespace detail {

inline std::shared_ptr<Family> family_of(const JsonValue& config) {
  // timm comes first, because transformers' wrapper adds a "model_type" to timm's config.
  if (config.has("architecture")) return std::make_shared<TimmFamily>();
  const std::pair<std::string, std::shared_ptr<Family>> by_model_type[] = {
      {"vit", std::make_shared<VitFamily>()},
      {"vit_mae", std::make_shared<MaeFamily>()},
      {"deit", std::make_shared<DeitFamily>()},
      {"clip", std::make_shared<ClipFamily>()},
      {"clip_vision_model", std::make_shared<ClipFamily>()},
      {"siglip", std::make_shared<SiglipFamily>()},
      {"siglip_vision_model", std::make_shared<SiglipFamily>()},
      {"dinov3_vit", std::make_shared<Dinov3Family>()},
      {"dinov2", std::make_shared<Dinov2Family>()},
      {"dinov2_with_registers", std::make_shared<Dinov2Family>()},
  };
  std::vector<std::string> known;
  for (const auto& [type, family] : by_model_type) {
    if (config["model_type"].as<std::string>() == type) return family;
    known.push_back(type);
  }
  config["model_type"].expect(false, "one of " + join(known));
  return nullptr;
}

inline bool is_adapter(const ModelFiles& files) {
  return files.has(kAdapterConfigFile) && !files.has(kWeightsFile) && !files.has(kShardIndexFile);
}

/// The adapter's config, or nothing if the files are a whole model's.
inline std::unique_ptr<PeftConfig> adapter_in(const ModelFiles& files, const LoadOptions& options) {
  if (!is_adapter(files)) {
    require(options.base_model.empty(), files.folder(),
            " is no PEFT adapter, so it takes no base model");
    return nullptr;
  }
  auto adapter = std::make_unique<PeftConfig>(files.open(kAdapterConfigFile));
  require(!options.base_model.empty(), files.folder(), " is a PEFT adapter for ",
          to_text(adapter->base_model()),
          "; give that model's folder as the option base_model, or call load_model");
  return adapter;
}

/// A classifier that an adapter brings decides the classes. The base's labels may be of others.
inline void fit_to_new_head(ModelDescription& model, const StoredWeights& weights) {
  if (!weights.is_from("head.weight", kAdapterWeightsFile)) return;
  model.config.num_classes = std::min(weights.rows("head.weight"), ViTConfig::kLargestSize);
  if (std::ssize(model.info.labels) != model.config.num_classes)
    model.info.labels = numbered_labels(model.config.num_classes);
}

/// False if the model is no adapter.
inline bool fetch_adapter_files(const std::string& model, FetchFile fetch) {
  const std::optional<Path> config = fetch(kAdapterConfigFile);
  if (!config) return false;
  const PeftConfig supported{InputFile(*config)};
  TransformersFamily::fetch_processor(fetch);
  require(fetch(kAdapterWeightsFile).has_value(), model, " has no ", kAdapterWeightsFile,
          ". Python pickles (.bin) are not read");
  return true;
}

}  // namespace detail

VIT_API std::optional<std::string> base_model_name(const Path& folder) {
  const ModelFiles files(folder);
  if (!detail::is_adapter(files)) return std::nullopt;
  std::string name = detail::PeftConfig(files.open(kAdapterConfigFile)).base_model();
  require(!name.empty(), folder / kAdapterConfigFile, " has no \"base_model_name_or_path\"");
  return name;
}

VIT_API void VisionTransformer::write(const Path& folder, DType dtype) const {
  std::error_code absent;
  require(!std::filesystem::equivalent(folder, rounded_from_, absent),
          "save: this model's weights were rounded as they were loaded from ", folder,
          ", and would replace the exact ones there; choose another folder");
  AtomicFile weights(folder / kWeightsFile);
  AtomicFile config(folder / kConfigFile);
  const bool int8 = dtype == DType::i8;
  const Parameters merged = merged_parameters(*this);
  int8 ? write_safetensors(weights, detail::int8_tensors(merged), {})
       : write_safetensors(weights, detail::timm_tensors(merged, config_), pytorch_layout(), dtype);
  const std::string json = to_text(detail::write_timm_config(config_, info(), int8), 2) + '\n';
  parse_json(json, text("cannot save ", folder));  // it must be within the limits of `load`
  config.write(json);
  // Both are on the disk before either replaces a file of an earlier model.
  config.finish();
  weights.commit();
  config.commit();
}

VIT_API VisionTransformer VisionTransformer::read(const ModelFiles& files,
                                                  const LoadOptions& options) {
  const Path& folder = files.folder();
  // An adapter's own config and processor, if it has them, count in place of its base's.
  const auto adapter = detail::adapter_in(files, options);
  const ModelFiles base = adapter ? ModelFiles(options.base_model) : files;
  require(!detail::is_adapter(base), "the base model ", base.folder(), " is an adapter too");
  const InputFile bytes = (files.has(kConfigFile) ? files : base).open(kConfigFile);
  const std::string source = text(bytes.path());
  const JsonFile file(bytes);
  const auto family = detail::family_of(file.root());
  ModelDescription description = family->read_config(file.root());
  description.config.checked(source);
  const auto rename = [&](std::string name) {
    return family->tensor_name(std::move(name), description.config);
  };
  detail::StoredWeights weights(base, rename);
  if (adapter) {
    detail::add_peft_adapter(weights, files, *adapter, rename);
    detail::fit_to_new_head(description, weights);
  }
  const bool has_processor = files.has(kPreprocessorFile) || files.has(kProcessorFile);
  family->complete(description, has_processor ? files : base, weights);
  require(!adapter || !description.int8_weights,
          "an adapter cannot be merged into the int8 weights of ", base.folder());

  // Before anything is allocated on the config's word. A smaller mismatch is told by name below.
  const Index described = outline(description.config.checked(source)).get_parameters_count().total;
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

  const auto naming_the_folder = [&](const auto& work) {
    try {
      return work();
    } catch (const Error& error) {
      fail(folder, ": ", error.what());
    }
  };
  VisionTransformer model = outline(description.config);
  naming_the_folder([&] { model.describe(description.info); });
  LoadOptions loading = options;
  loading.map_weights &= !adapter;  // merging writes to them
  detail::load_layer(model, weights, description, loading);
  naming_the_folder([&] { model.set_image_size(description.input_size); });
  model.encoder_.set_attention(rope_of(model.config_));
  if (const auto& positions = model.stem_.tokens.positions()) positions->mark_loaded();
  if (options.device.is_host() && model.precision() != DType::f32 && !description.int8_weights &&
      base.is_on_disk())
    model.rounded_from_ = std::filesystem::absolute(base.folder());
  return model;
}

VIT_API void expect_whole_model_file(const Path& file, const std::string& name) {
  if (name.ends_with(".json")) {
    parse_json(read_file(file, kMostJsonBytes), name);
  } else if (name.ends_with(".safetensors")) {
    SafetensorsFile{file};
  } else {
    require(!read_file(file, 1 << 26).starts_with('<'), name, " is a web page");
  }
}

VIT_API void fetch_model_files(const std::string& model, FetchFile fetch) {
  const std::optional<Path> config = fetch(kConfigFile);
  if (!config && detail::fetch_adapter_files(model, fetch)) return;
  if (!config) fail(model, " has no ", kConfigFile);
  const JsonFile file{InputFile(*config)};
  const auto family = detail::family_of(file.root());
  family->read_config(file.root());
  family->fetch_other_files(fetch);
  if (fetch(kWeightsFile)) return;
  const std::optional<Path> index = fetch(kShardIndexFile);
  if (!index && detail::fetch_adapter_files(model, fetch)) return;
  if (!index) detail::refuse_for_lack_of_weights(model);
  for (const std::string& shard : detail::shard_names(InputFile(*index)))
    require(fetch(shard).has_value(), model, " lacks its shard ", shard);
}

#endif

}  // namespace vit
