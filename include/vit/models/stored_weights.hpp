/// The tensors in a model's folder, in one file or in shards.
#pragma once

#include <list>
#include <set>

#include "vit/io/json.hpp"
#include "vit/models/model_files.hpp"
#include "vit/nn/weights.hpp"

namespace vit::detail {

inline std::set<std::string> shard_names(const InputFile& index) {
  const JsonFile file(index);
  const JsonValue shards = file.root()["weight_map"];
  std::set<std::string> names;
  for (const std::string& tensor : shards.keys()) {
    const auto name = shards[tensor].as<std::string>();
    shards[tensor].expect(name.ends_with(".safetensors") && name.find_first_of(std::string_view(
                                                                "/\\:\0", 4)) == std::string::npos,
                          "the name of a safetensors file in this folder");
    names.insert(name);
  }
  return names;
}

[[noreturn]] inline void refuse_for_lack_of_weights(const std::string& model) {
  fail(model, " has no ", kWeightsFile,
       ". Python pickles (.bin, .pth) are not read; convert one with transformers' "
       "from_pretrained(DIR).save_pretrained(DIR), or timm's save_for_hf(model, DIR, "
       "safe_serialization=True). On the hub, a pull request often has them converted: "
       "NAME@refs/pr/N");
}

/// DistributedDataParallel and torch.compile each put their model under an attribute.
inline std::string without_wrappers(const std::string& stored_name) {
  std::string name = '.' + stored_name;
  for (const std::string_view wrapper : {"._orig_mod.", ".module.", "._orig_mod."}) {
    for (std::size_t at = 0; (at = name.find(wrapper, at)) != std::string::npos;)
      name.erase(at, wrapper.size() - 1);
  }
  return name.substr(1);
}

inline bool is_same_but_for_leading_ones(const Shape& a, const Shape& b) {
  const auto start = [](const Shape& shape) {
    return std::find_if(shape.begin(), shape.end(), [](Index size) { return size != 1; });
  };
  return std::equal(start(a), a.end(), start(b), b.end());
}

class StoredWeights {
 public:
  struct Stored {
    const SafetensorsFile* file;
    std::string name;
    Shape shape;
    bool is_indices;
    float lora_scale = 0;  ///< if it is an adapter's A or B

    Tensor read(DType dtype = DType::f32) const {
      Tensor values = Tensor::empty(shape, dtype);
      file->read(name, values);
      return values;
    }
    Tensor map() const {
      Tensor mapped = file->map(name);
      return mapped.defined() ? mapped.reshape(shape) : read();
    }
  };

  /// A LoRA adapter's update to a tensor.
  struct Update {
    Stored a;
    Stored b;
    float scale;
  };

  /// `rename` gives each tensor timm's name, or an empty one to leave it out.
  StoredWeights(const ModelFiles& source, FunctionRef<std::string(std::string)> rename)
      : folder_(source.folder()) {
    std::set<std::string> names{kWeightsFile};
    if (!source.has(kWeightsFile)) {
      if (!source.has(kShardIndexFile)) refuse_for_lack_of_weights(text(folder_));
      names = shard_names(source.open(kShardIndexFile));
    }
    for (const std::string& file_name : names) {
      const SafetensorsFile& file = open(source.open(file_name));
      for (const auto& [stored_name, entry] : file.entries()) {
        const std::string name = rename(without_wrappers(stored_name));
        if (name.empty() || entry.shape.elements() == 0) continue;
        const bool is_indices = entry.is_integer && entry.dtype != "I8";
        require(tensors_.emplace(name, Stored{&file, stored_name, entry.shape, is_indices}).second,
                folder_, " has the tensor ", to_text(stored_name), " twice");
      }
    }
  }

  /// Keeps one more file open.
  const SafetensorsFile& open(InputFile file) { return files_.emplace_back(std::move(file)); }

  /// Adds a tensor, in place of any of that name.
  void put(const std::string& name, const Stored& stored) {
    tensors_.insert_or_assign(name, stored);
  }

  /// Adds an adapter's A or B for the tensor of this name.
  void put_factor(const std::string& name, bool is_a, Stored stored, float scale) {
    stored.lora_scale = scale;
    require(tensors_.emplace(name + (is_a ? kA : kB), stored).second, stored.file->path(),
            " has the tensor ", to_text(stored.name), " twice");
  }

  /// Hands over the update to a matrix [rows, columns], if an adapter has one.
  std::optional<Update> take_update(const std::string& name, Index rows, Index columns) {
    if (!has(name + kA) || !has(name + kB)) return std::nullopt;  // one alone is left over
    const Index rank = shape(name + kA)[0];
    const auto as_matrix = [&](const std::string& factor, Index height, Index width) {
      Shape& found = tensors_.at(factor).shape;  // a convolution's has more dimensions
      if (found[0] == height && found.elements() / height == width) found = {height, width};
      return take(factor, {height, width});
    };
    const Stored a = as_matrix(name + kA, rank, columns);
    return Update{a, as_matrix(name + kB, rows, rank), a.lora_scale};
  }

  bool is_from(const std::string& name, const std::string& file) const {
    return has(name) && find(name).file->path().filename() == file;
  }

  bool has(const std::string& name) const { return tensors_.contains(name); }
  const Shape& shape(const std::string& name) const { return find(name).shape; }

  Index elements() const {
    Index total = 0;
    for (const auto& [name, stored] : tensors_)
      total += stored.is_indices ? 0 : stored.shape.elements();
    return total;
  }

  /// The first size of a matrix, such as a classifier's, that no config describes.
  int rows(const std::string& name) const {
    const Stored& stored = find(name);
    require(stored.shape.rank() == 2, folder_, ": the tensor ", to_text(stored.name),
            " has the shape ", stored.shape);
    return static_cast<int>(std::min<Index>(stored.shape[0], std::numeric_limits<int>::max()));
  }

  /// Leaves out the tensors whose names start so.
  void drop(std::string_view prefix) {
    std::erase_if(tensors_, [&](const auto& item) { return item.first.starts_with(prefix); });
  }

  /// Hands over a tensor, which must have this shape but for leading sizes of 1.
  Stored take(const std::string& name, const Shape& shape) {
    Stored stored = find(name);
    require(is_same_but_for_leading_ones(stored.shape, shape), stored.file->path(),
            " is of another model: its ", stored.name, " has the shape ", stored.shape, ", not ",
            shape);
    tensors_.erase(name);
    stored.shape = shape;
    return stored;
  }

  /// A tensor that is left over would have changed the result, unless it is of integers: a buffer
  /// of indices, which cannot have been trained.
  void expect_none_left() const {
    for (const auto& [name, extra] : tensors_) {
      if (extra.is_indices) continue;
      fail(extra.file->path(), " is of another model: it has the tensor ", to_text(extra.name),
           ", for which this one has no place");
    }
  }

 private:
  static constexpr const char* kA = ".lora_A";
  static constexpr const char* kB = ".lora_B";

  const Stored& find(const std::string& name) const {
    const auto found = tensors_.find(name);
    require(found != tensors_.end(), folder_, " is of another model: it has no tensor for ", name);
    return found->second;
  }

  Path folder_;
  std::list<SafetensorsFile> files_;
  std::map<std::string, Stored> tensors_;
};

}  // namespace vit::detail
