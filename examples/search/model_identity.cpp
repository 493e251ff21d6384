#include "model_identity.hpp"

#include <map>
#include <set>

#include <nlohmann/json.hpp>

#include <vit/core/hash.hpp>
#include <vit/io/safetensors.hpp>
#include <vit/models/model_files.hpp>
#include <vit/models/model_folder.hpp>
#include <vit/models/stored_weights.hpp>

namespace examples {
namespace {

using nlohmann::json;
using vit::Path;

constexpr int kFormat = 1;

std::string hash_of(std::string_view bytes) { return vit::text(std::hex, vit::hash_bytes(bytes)); }

std::vector<Path> weight_files(const Path& folder) {
  if (exists(folder / vit::kWeightsFile)) return {folder / vit::kWeightsFile};
  const Path index = folder / vit::kShardIndexFile;
  if (!exists(index)) vit::detail::refuse_for_lack_of_weights(vit::text(folder));
  std::vector<Path> shards;
  for (const std::string& name : vit::detail::shard_names(vit::InputFile(index)))
    shards.push_back(folder / vit::path_of(name));
  return shards;
}

/// Training changes a tensor all over, so a sample from its middle stands for it.
std::string hash_of_weights(const Path& folder) {
  constexpr std::uint64_t kSampleBytes = 4096;
  std::map<std::string, std::string> tensors;  // by name, so that sharding makes no difference
  for (const Path& path : weight_files(folder)) {
    const vit::InputFile file(path);
    const vit::SafetensorsFile header(path);
    for (const auto& [name, entry] : header.entries()) {
      const int element = entry.dtype.ends_with("32") ? 4 : entry.dtype.ends_with("16") ? 2 : 1;
      const std::uint64_t bytes = entry.shape.elements() * element;
      std::string sample(std::min(bytes, kSampleBytes), '\0');
      file.read(sample.data(), entry.offset + (bytes - sample.size()) / 2, sample.size());
      tensors[name] = vit::text(entry.dtype, entry.shape, hash_of(sample));
    }
  }
  return hash_of(json(tensors).dump());
}

/// Without the keys that cannot change an embedding. What is not JSON is taken as it is.
json settings_in(const Path& file) {
  static const std::set<std::string> ignored{"_name_or_path", "transformers_version", "id2label",
                                             "label2id",      "label_names",          "torch_dtype",
                                             "dtype"};
  const auto keep = [&](int depth, json::parse_event_t event, const json& value) {
    vit::require(depth <= 32, file, " is nested deeper than 32");
    return event != json::parse_event_t::key || !ignored.contains(value.get<std::string>());
  };
  const std::string content = vit::read_file(file, 16 << 20);
  const json settings = json::parse(content, keep, /*allow_exceptions=*/false);
  return settings.is_discarded() ? json(hash_of(content)) : settings;
}

std::string hash_of_settings(const Path& folder) {
  const auto if_any = [&](const char* name) {
    return exists(folder / name) ? settings_in(folder / name) : json();
  };
  const json config = settings_in(folder / vit::kConfigFile);
  const json processor = if_any(vit::kProcessorFile);
  const json preprocessing = processor.contains("image_processor") ? processor["image_processor"]
                                                                   : if_any(vit::kPreprocessorFile);
  return hash_of(json::array({config, preprocessing}).dump());
}

}  // namespace

ModelIdentity ModelIdentity::of(std::string name, const Path& folder) {
  vit::require(!vit::base_model_name(folder), name,
               " is a PEFT adapter, and an index needs a whole model; save one with PEFT's "
               "merge_and_unload");
  std::string settings = hash_of_settings(folder);
  return {std::move(name), hash_of_weights(folder), std::move(settings)};
}

void ModelIdentity::save(const Path& file) const {
  const json saved{
      {"image_index", kFormat}, {"model", name}, {"weights", weights}, {"settings", settings}};
  vit::write_file(file, saved.dump(2, ' ', false, json::error_handler_t::replace) + '\n');
}

void ModelIdentity::expect_saved_in(const Path& file) const {
  json saved = settings_in(file);
  vit::require(saved.contains("image_index") && saved["model"].is_string(), file,
               " is damaged, or is not from image_search");
  vit::require(saved["image_index"] == kFormat, file, " is from a later version of image_search");
  vit::require(saved["weights"] == weights && saved["settings"] == settings, "the index ",
               file.parent_path(), " was made with another model: ", name, " has other ",
               saved["weights"] == weights ? "settings" : "weights", " than ",
               saved["model"].get<std::string>(), " had. Use that model, or another --index");
}

}  // namespace examples
