/// Gives a model's parameters their values from its files, each in the form that it is to keep.
#pragma once

#include <functional>

#include "vit/models/image_model.hpp"
#include "vit/models/stored_weights.hpp"

namespace vit::detail {

// An int8 folder has these two in place of each "NAME.weight" of the blocks' projections.
inline constexpr const char* kInt8Suffix = "_int8";
inline constexpr const char* kScaleSuffix = "_scale";

inline bool is_saved_in_int8(const Parameter& parameter) {
  return parameter.name().starts_with("blocks.") && parameter.shape().rank() == 2;
}

struct TensorPart {
  std::string name;
  Range rows;
};

/// The tensors in which other libraries keep a projection that is one GEMM here.
inline std::vector<TensorPart> parts_of(const std::string& name, Index rows,
                                        const ViTConfig& config) {
  const std::size_t dot = std::min(name.rfind('.'), name.size());
  const std::string layer = name.substr(0, dot);
  const auto part = [&](const char* word, Index begin, Index end, Index of) {
    return TensorPart{layer.substr(0, layer.rfind('.') + 1) + word + name.substr(dot),
                      {rows * begin / of, rows * end / of}};
  };
  if (layer.ends_with("attn.qkv"))
    return {part("q", 0, 1, 3), part("k", 1, 2, 3), part("v", 2, 3, 3)};
  if (layer == "attn_pool.qkv") return {part("q", 0, 1, 3), part("kv", 1, 3, 3)};
  if (layer.starts_with("blocks.") && layer.ends_with("mlp.fc1") && config.gated_mlp)
    return {part("fc1_g", 0, 1, 2), part("fc1_x", 1, 2, 2)};
  return {{name, {0, rows}}};
}

class WeightLoader {
 public:
  WeightLoader(StoredWeights& weights, const ModelDescription& model, bool map)
      : weights_(weights), model_(model), map_(map) {}

  /// The parameters have shapes and precisions, but no values yet. Every stored tensor is checked
  /// before any is read.
  void load(const Parameters& parameters) {
    std::vector<std::function<void()>> jobs;
    for (const Parameter& parameter : parameters) {
      if (model_.int8_weights && is_saved_in_int8(parameter)) {
        jobs.push_back(int8_job(parameter));
      } else {
        jobs.emplace_back(
            [&parameter, read = updated_reader(parameter)] { keep(parameter, read()); });
      }
    }
    weights_.expect_none_left();
    parallel_each(std::ssize(jobs), [&](Index i) { jobs[i](); });
    Device::cpu().release_cached_memory();  // the fp32 tensors that were rounded
  }

 private:
  using Reader = std::function<Tensor()>;

  static void keep(const Parameter& parameter, const Tensor& values) {
    if (parameter.precision() == DType::f32) return parameter.load(values);
    parameter.load_prepared(values.backend().prepare_weight(values, parameter.precision()));
  }

  std::function<void()> int8_job(const Parameter& parameter) {
    const Shape shape = parameter.shape();
    const Shape padded = shape.with(1, QuantizedWeight::padded_k(shape[1]));
    return [&parameter, shape, bytes = weights_.take(parameter.name() + kInt8Suffix, padded),
            scales = weights_.take(parameter.name() + kScaleSuffix, {shape[0]})] {
      const QuantizedWeight weight{bytes.read(DType::i8), scales.read()};
      require(std::memchr(weight.values.raw(), 0x80, weight.values.bytes()) == nullptr,
              bytes.file->path(), " is damaged: ", bytes.name, " holds -128");
      const Backend& ops = Device::cpu().backend();
      const Tensor prepared = ops.prepare_quantized(weight);
      parameter.precision() == DType::i8
          ? parameter.load_prepared(prepared)
          : keep(parameter, ops.restore_weight(prepared, DType::i8, shape));
    };
  }

  /// With an adapter's updates to the weight or to its parts.
  Reader updated_reader(const Parameter& parameter) {
    Reader read = reader(parameter);
    const Shape shape = parameter.shape();
    std::vector<TensorPart> parts = parts_of(parameter.name(), shape[0], model_.config);
    if (parts.size() > 1) parts.push_back({parameter.name(), {0, shape[0]}});
    for (const TensorPart& part : parts) {
      const auto update =
          weights_.take_update(part.name, part.rows.size(), shape.elements() / shape[0]);
      if (!update) continue;
      read = [read, rows = part.rows, lora = *update] {
        Tensor all = read();
        const Tensor own = all.slice(rows.begin, rows.end);
        own.copy_from(
            own.backend().lora_merge(own, {lora.a.read(), lora.b.read(), lora.scale}, DType::f32));
        return all;
      };
    }
    return read;
  }

  Reader reader(const Parameter& parameter) {
    const std::string& name = parameter.name();
    const Shape shape = parameter.shape();
    if (name == "pos_embed") return positions_reader(shape);
    if (!weights_.has(name) || is_absent(name)) return parts_reader(name, shape);
    const bool map = map_ && parameter.precision() == DType::f32;
    return
        [map, stored = weights_.take(name, shape)] { return map ? stored.map() : stored.read(); };
  }

  bool is_absent(const std::string& name) const {
    return std::ranges::any_of(model_.absent_biases, [&](const std::string& layer) {
      return name.starts_with("blocks.") && name.ends_with(layer + ".bias");
    });
  }

  /// From several tensors, one below the other.
  Reader parts_reader(const std::string& name, const Shape& shape) {
    std::vector<std::pair<Range, StoredWeights::Stored>> stored;
    for (const auto& [part, rows] : parts_of(name, shape[0], model_.config)) {
      if (!is_absent(part))
        stored.emplace_back(rows, weights_.take(part, shape.with(0, rows.size())));
    }
    return [=] {
      Tensor all = shape.rank() == 1 ? Tensor::zeros(shape) : Tensor::empty(shape);
      for (const auto& [rows, part] : stored)
        part.file->read(part.name, all.slice(rows.begin, rows.end));
      return all;
    };
  }

  /// Some models give the registers no position, and some give the class token none either.
  Reader positions_reader(const Shape& shape) {
    const Index patches = model_.config.num_patches();
    const Shape found = weights_.shape("pos_embed");
    const bool is_short = found == shape.with(1, patches) ||
                          (model_.config.class_token && found == shape.with(1, 1 + patches));
    return [=, stored = weights_.take("pos_embed", is_short ? found : shape)] {
      const Tensor given = stored.read();
      Tensor table = Tensor::zeros(shape);
      const Index of_patches = patches * shape[2];
      const Index before = given.size() - of_patches;
      std::copy_n(given.data(), before, table.data());
      std::copy_n(given.data() + before, of_patches, table.data() + table.size() - of_patches);
      return table;
    };
  }

  StoredWeights& weights_;
  const ModelDescription& model_;
  bool map_;
};

/// Gives a layer that has only shapes its weights, its device and its precision.
inline void load_layer(Layer& layer, StoredWeights& weights, const ModelDescription& model,
                       const LoadOptions& options) {
  const Device device = options.device;
  const bool stays_int8 = model.int8_weights && device.computes_in(DType::i8);
  const DType precision = options.precision.value_or(stays_int8 ? DType::i8 : DType::f32);
  if (device.is_host()) layer.set_precision(precision);  // first, so that no fp32 copy is kept
  WeightLoader(weights, model, options.map_weights).load(layer.parameters());
  layer.to(device);
  if (!device.is_host()) layer.set_precision(precision);
}

/// What an int8 folder holds of a model. All else stays fp32.
inline NamedTensors int8_tensors(const Parameters& parameters) {
  NamedTensors tensors;
  for (const Parameter& parameter : parameters) {
    if (!is_saved_in_int8(parameter)) {
      tensors[parameter.name()] = parameter.value();
      continue;
    }
    const bool has_bytes = parameter.precision() == DType::i8;
    const Tensor values = has_bytes ? Tensor{} : parameter.value().to(Device::cpu());
    const QuantizedWeight weight = Device::cpu().backend().quantize_weight(
        has_bytes ? parameter.operand(true) : Weight(values));
    tensors[parameter.name() + kInt8Suffix] = weight.values;
    tensors[parameter.name() + kScaleSuffix] = weight.scales;
  }
  return tensors;
}

}  // namespace vit::detail
