#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "vit/core/device.hpp"
#include "vit/core/function_ref.hpp"
#include "vit/io/file.hpp"

namespace vit {

inline constexpr const char* kPreprocessorFile = "preprocessor_config.json";

/// May hold that file's settings under "image_processor", which then count instead.
inline constexpr const char* kProcessorFile = "processor_config.json";

inline constexpr const char* kShardIndexFile = "model.safetensors.index.json";

inline constexpr const char* kAdapterConfigFile = "adapter_config.json";
inline constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";

/// The bytes of a model folder's files, by their names.
using FilesInMemory = std::map<std::string, std::string_view>;

/// Gives the path of a model's file, or nothing if it has none of that name.
using FetchFile = FunctionRef<std::optional<Path>(const std::string&)>;

/// Asks for each file that is needed of the model with this name, as `fetch_model_files` does.
using FetchFiles = void (*)(const std::string& model, FetchFile);

struct LoadOptions {
  /// By default fp32, or int8 for an int8 folder on a device that computes in it. On the CPU, a
  /// lower precision keeps no fp32 copy of the weights that it rounds.
  std::optional<DType> precision{};
  Device device = Device::cpu();
  /// Uses fp32 weights in the file's own pages, which is quicker than reading them. The file must
  /// then not be overwritten in place while the model lives. `save` never does that.
  bool map_weights = false;
  /// If the folder holds a PEFT adapter: the folder of the model that it is merged into.
  Path base_model{};
};

/// A model's files, in a folder or in the caller's memory.
class ModelFiles {
 public:
  explicit ModelFiles(Path folder) : folder_(std::move(folder)) {}
  explicit ModelFiles(const FilesInMemory& files) : folder_("the memory"), in_memory_(&files) {}

  /// What errors call it.
  const Path& folder() const { return folder_; }

  bool is_on_disk() const { return in_memory_ == nullptr; }

  bool has(const std::string& name) const {
    std::error_code unreadable;
    return in_memory_ != nullptr
               ? in_memory_->contains(name)
               : std::filesystem::exists(folder_ / path_of(name), unreadable) || unreadable;
  }

  InputFile open(const std::string& name) const {
    if (in_memory_ == nullptr) return InputFile(folder_ / path_of(name));
    require(has(name), "from_memory: there is no ", name);
    return {path_of(name), in_memory_->at(name)};
  }

 private:
  Path folder_;
  const FilesInMemory* in_memory_ = nullptr;
};

}  // namespace vit
