/// A folder of PEFT's with a LoRA adapter, which is merged into its base model as that loads.
#pragma once

#include <cctype>
#include <cmath>

#include "vit/models/families/family.hpp"

namespace vit::detail {

/// What `adapter_config.json` says. It refuses any setting that vit would not honour.
class PeftConfig {
 public:
  explicit PeftConfig(const InputFile& bytes) : file_(bytes), document_(file_.root()) {
    document_["peft_type"].expect(document_["peft_type"].json() == "LORA",
                                  R"("LORA" for vit to load this adapter)");
    for (const std::string& key : document_.keys()) {
      const Json& value = document_[key].json();
      const bool is_off = value == false || value.empty();
      document_[key].expect(is_off || std::ranges::count(kUnderstood, key) > 0,
                            "off for vit to load this adapter");
    }
    if (document_.gives("init_lora_weights")) {  // PiSSA and the like change the base as well
      const JsonValue start = document_["init_lora_weights"];
      start.expect(start.json().is_boolean() || start.json() == "gaussian" ||
                       start.json() == "orthogonal" || start.json() == "eva",
                   "one that leaves the base model's weights as they are");
    }
    for (const std::string& key : pattern_keys("alpha_pattern")) {
      const std::string plain = without_escapes(key);
      document_["alpha_pattern"].expect(
          std::ranges::all_of(plain.substr(plain.starts_with('^') ? 1 : 0), is_of_a_name),
          "keyed by the names of modules, with no regular expression such as " + to_text(key));
    }
  }

  /// A folder, or "owner/name[@revision]". Empty if the file does not say.
  std::string base_model() const {
    const auto name = document_.value_or<std::string>("base_model_name_or_path", "");
    const auto revision = document_.value_or<std::string>("revision", "");
    std::error_code absent;
    const bool is_local = name.empty() || std::filesystem::is_directory(path_of(name), absent);
    return is_local || revision.empty() ? name : name + '@' + revision;
  }

  /// What B·A is multiplied by in this module, whose tensors have this rank.
  float scale(const std::string& module, Index rank) const {
    if (pattern_keys("rank_pattern").empty()) {
      document_["r"].expect(document_["r"].as<Index>() == rank,
                            text(rank, ", the rank of the tensors of ", to_text(module)));
    }
    std::optional<double> alpha;
    for (const std::string& key : pattern_keys("alpha_pattern")) {
      if (!matches(key, module)) continue;
      const auto own = document_["alpha_pattern"][key].as<double>();
      document_["alpha_pattern"].expect(alpha.value_or(own) == own,
                                        "of one value for " + to_text(module));
      alpha = own;
    }
    const auto r = static_cast<double>(rank);
    const double scale = (alpha ? *alpha : document_["lora_alpha"].as<double>()) /
                         (document_.value_or("use_rslora", false) ? std::sqrt(r) : r);
    document_.expect(std::abs(scale) <= 1e30, "of an alpha that fits fp32");
    return static_cast<float>(scale);
  }

  /// A key that names none of the modules may be in another version's words for one of them.
  void expect_patterns_used(const std::vector<std::string>& modules) const {
    for (const std::string& key : pattern_keys("alpha_pattern")) {
      document_["alpha_pattern"].expect(
          std::ranges::any_of(modules, [&](const auto& module) { return matches(key, module); }),
          "keyed by modules that the adapter has, unlike " + to_text(key));
    }
  }

 private:
  /// Settings that are honoured, that the tensors show, or that matter only in training.
  static constexpr std::string_view kUnderstood[] = {
      "alpha_pattern",  "auto_mapping",      "base_model_name_or_path",
      "bias",           "eva_config",        "exclude_modules",
      "inference_mode", "init_lora_weights", "layers_to_transform",
      "layers_pattern", "lora_alpha",        "lora_dropout",
      "megatron_core",  "modules_to_save",   "peft_type",
      "peft_version",   "qalora_group_size", "r",
      "rank_pattern",   "revision",          "runtime_config",
      "target_modules", "task_type",         "use_rslora"};

  std::vector<std::string> pattern_keys(const std::string& pattern) const {
    constexpr std::size_t kMostKeys = 4096;  // each is tried on each module
    if (!document_.gives(pattern)) return {};
    document_[pattern].expect(document_[pattern].json().size() <= kMostKeys, "4,096 keys at most");
    return document_[pattern].keys();
  }

  static bool is_of_a_name(unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_' || letter == '.';
  }

  static std::string without_escapes(const std::string& key) {
    std::string plain;
    for (std::size_t i = 0; i < key.size(); ++i) {
      if (key.compare(i, 2, "\\.") != 0) plain += key[i];
    }
    return plain;
  }

  /// A key is a module's whole name, or with no ^ before it also the last of its dotted parts.
  static bool matches(const std::string& key, const std::string& module) {
    const std::string plain = without_escapes(key);
    return plain.starts_with('^') ? plain.substr(1) == module
                                  : ('.' + module).ends_with('.' + plain);
  }

  JsonFile file_;
  JsonValue document_;
};

/// Gives the base model's `weights` the adapter's updates, and the tensors that it replaces.
inline void add_peft_adapter(StoredWeights& weights, const ModelFiles& files,
                             const PeftConfig& config,
                             FunctionRef<std::string(std::string)> rename) {
  require(files.has(kAdapterWeightsFile), files.folder(), " has no ", kAdapterWeightsFile,
          ". Python pickles (.bin) are not read");
  const SafetensorsFile& file = weights.open(files.open(kAdapterWeightsFile));
  std::vector<std::string> modules;
  for (const auto& [stored_name, entry] : file.entries()) {
    const std::string name =
        renamed(without_wrappers(stored_name), {{"base_model.model.", ""}, {".base_layer.", "."}});
    const StoredWeights::Stored stored{&file, stored_name, entry.shape, false};
    const bool is_a = name.ends_with(".lora_A.weight");
    if (!is_a && !name.ends_with(".lora_B.weight")) {
      if (const std::string ours = rename(name); !ours.empty()) weights.put(ours, stored);
      continue;
    }
    const std::string module = name.substr(0, name.rfind(".lora_"));
    require(entry.shape.rank() >= 2 && entry.shape.elements() > 0, file.path(), ": the tensor ",
            to_text(stored_name), " has the shape ", entry.shape);
    if (is_a) modules.push_back(module);
    if (const std::string ours = rename(module + ".weight"); !ours.empty())
      weights.put_factor(ours, is_a, stored, config.scale(module, entry.shape[is_a ? 0 : 1]));
  }
  require(!modules.empty(), file.path(), " has no LoRA tensors");
  config.expect_patterns_used(modules);
}

}  // namespace vit::detail
