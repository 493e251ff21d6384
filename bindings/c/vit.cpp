// vit.h on the C++ library: it checks pointers and sizes, and turns exceptions into statuses.

#include "vit.h"

#include <array>
#include <cstdio>
#include <new>
#include <utility>

#include "vit/hub.hpp"
#include "vit/text.hpp"

struct vit_model {  // NOLINT(readability-identifier-naming)
  vit::VisionTransformer model;
};

struct vit_text {  // NOLINT(readability-identifier-naming)
  vit::TextEncoder encoder;
};

namespace {

using vit::Index;
using vit::require;
using vit::Tensor;
using vit::VisionTransformer;

// Of a fixed size, so that reporting an error cannot throw.
thread_local std::array<char, 4096> last_error{};

template <class Body>
vit_status guarded(const char* function, const Body& body) noexcept {
  const auto report = [&](vit_status status, const char* message) {
    std::snprintf(last_error.data(), last_error.size(), "%s: %s", function, message);
    return status;
  };
  try {
    body();
    return VIT_OK;
  } catch (const vit::DeviceAbsent& error) {
    return report(VIT_ERROR_NO_DEVICE, error.what());
  } catch (const vit::Error& error) {
    return report(VIT_ERROR, error.what());
  } catch (const std::bad_alloc&) {
    return report(VIT_ERROR, "out of memory");
  } catch (const std::exception& error) {
    return report(VIT_ERROR_INTERNAL, error.what());
  } catch (...) {
    return report(VIT_ERROR_INTERNAL, "an unknown exception");
  }
}

template <class T>
T* not_null(T* pointer, const char* name) {
  require(pointer != nullptr, name, " is null");
  return pointer;
}

template <class Handle>
auto& unwrap(Handle* handle) {
  return not_null(handle, "model")->model;
}

Index to_index(std::size_t size, const char* name) {
  require(std::cmp_less_equal(size, vit::Shape::kMaxElements), name, " is too large: ", size);
  return static_cast<Index>(size);
}

std::string_view to_view(const void* bytes, std::size_t size) {
  to_index(size, "size");
  return {static_cast<const char*>(not_null(bytes, "bytes")), size};
}

vit::DType to_dtype(vit_precision precision) {
  switch (precision) {
    case VIT_PRECISION_FP32: return vit::DType::f32;
    case VIT_PRECISION_BF16: return vit::DType::bf16;
    case VIT_PRECISION_INT8: return vit::DType::i8;
    default: vit::fail(precision, " is not a vit_precision");
  }
}

vit_precision to_precision(vit::DType dtype) {
  if (dtype == vit::DType::i8) return VIT_PRECISION_INT8;
  return dtype == vit::DType::bf16 ? VIT_PRECISION_BF16 : VIT_PRECISION_FP32;
}

vit::PixelFormat to_format(vit_pixel_format format) {
  switch (format) {
    case VIT_PIXELS_RGB: return vit::PixelFormat::rgb;
    case VIT_PIXELS_BGR: return vit::PixelFormat::bgr;
    case VIT_PIXELS_GREY: return vit::PixelFormat::grey;
    case VIT_PIXELS_RGBA: return vit::PixelFormat::rgba;
    case VIT_PIXELS_BGRA: return vit::PixelFormat::bgra;
    default: vit::fail(format, " is not a vit_pixel_format");
  }
}

vit::LoadOptions to_options(const vit_load_options* given) {
  vit::LoadOptions options;
  if (given == nullptr) return options;
  if (given->device != nullptr) options.device = vit::Device::named(given->device);
  if (given->precision != VIT_PRECISION_DEFAULT) options.precision = to_dtype(given->precision);
  options.map_weights = given->map_weights != 0;
  return options;
}

vit::FilesInMemory to_files(const vit_file* files, std::size_t count) {
  vit::FilesInMemory by_name;
  for (const vit_file& file : std::span(not_null(files, "files"), to_index(count, "count"))) {
    const char* name = not_null(file.name, "a file's name");
    require(by_name.emplace(name, to_view(file.bytes, file.size)).second, name, " is given twice");
  }
  return by_name;
}

std::vector<std::string> to_strings(const char* const* texts, std::size_t count) {
  std::vector<std::string> strings;
  for (const char* one : std::span(not_null(texts, "the list"), to_index(count, "count")))
    strings.emplace_back(not_null(one, "a string"));
  return strings;
}

template <class Handle, class Read>
vit_status load(const char* function, Handle** model, const Read& read) {
  return guarded(function, [&] {
    *not_null(model, "model") = nullptr;
    *model = new Handle{read()};
  });
}

/// The caller's array as a tensor of this shape.
Tensor wrap_output(float* output, std::size_t capacity, const vit::Shape& shape) {
  require(std::cmp_less_equal(shape.elements(), capacity), "the output has ", shape.elements(),
          " floats, but the capacity is ", capacity);
  return Tensor::wrap(not_null(output, "the output"), shape);
}

void copy_out(const Tensor& image, float* output, std::size_t capacity) {
  wrap_output(output, capacity, image.shape()).copy_from(image);
}

/// The caller's images with no copy. Inference does not write to its input.
Tensor wrap_batch(const VisionTransformer& model, const float* images, std::size_t batch) {
  require(batch > 0, "batch is 0");
  const vit::ImageSize size = model.config().input_size();
  return Tensor::wrap(
      const_cast<float*>(not_null(images, "images")),
      {to_index(batch, "batch"), model.config().in_channels, size.height, size.width});
}

/// A GPU may give bf16.
Tensor in_fp32(const Tensor& x) { return x.backend().convert(x, vit::DType::f32); }

const VisionTransformer& with_head(const vit_model* model) {
  require(unwrap(model).has_head(), "this model has no head; use vit_embeddings or vit_tokens");
  return model->model;
}

}  // namespace

const char* vit_last_error() { return last_error.data(); }

const char* vit_version() { return VIT_VERSION; }

int32_t vit_num_threads() {
  int32_t threads = 1;
  guarded(__func__, [&] { threads = vit::num_threads(); });  // the first call reads files
  return threads;
}

vit_status vit_set_num_threads(int32_t threads) {
  return guarded(__func__, [&] { vit::set_num_threads(threads); });
}

vit_status vit_load(const char* name, const vit_load_options* options, vit_model** model) {
  return load(__func__, model,
              [&] { return vit::load_model(not_null(name, "name"), to_options(options)); });
}

vit_status vit_load_folder(const char* folder, const vit_load_options* options, vit_model** model) {
  return load(__func__, model, [&] {
    return VisionTransformer::load(vit::path_of(not_null(folder, "folder")), to_options(options));
  });
}

vit_status vit_load_memory(const vit_file* files, size_t count, const vit_load_options* options,
                           vit_model** model) {
  return load(__func__, model, [&] {
    return VisionTransformer::from_memory(to_files(files, count), to_options(options));
  });
}

void vit_free(vit_model* model) { delete model; }

vit_status vit_get_info(const vit_model* model, vit_info* info) {
  return guarded(__func__, [&] {
    const VisionTransformer& self = unwrap(model);
    const vit::ViTConfig& config = self.config();
    *not_null(info, "info") = {.channels = static_cast<size_t>(config.in_channels),
                               .height = static_cast<size_t>(config.input_size().height),
                               .width = static_cast<size_t>(config.input_size().width),
                               .classes = self.labels().size(),
                               .embedding_dim = static_cast<size_t>(config.feature_dim()),
                               .tokens = static_cast<size_t>(config.num_tokens()),
                               .token_dim = static_cast<size_t>(config.embed_dim),
                               .device = self.device().name().c_str(),
                               .precision = to_precision(self.precision())};
  });
}

vit_status vit_get_label(const vit_model* model, size_t index, const char** label) {
  return guarded(__func__, [&] {
    const std::vector<std::string>& labels = unwrap(model).labels();
    *not_null(label, "label") =
        labels[vit::checked_index("label", to_index(index, "index"), std::ssize(labels))].c_str();
  });
}

vit_status vit_set_image_size(vit_model* model, size_t height, size_t width) {
  return guarded(__func__, [&] {
    unwrap(model).set_image_size({to_index(height, "height"), to_index(width, "width")});
  });
}

vit_status vit_set_token_merging(vit_model* model, double share) {
  return guarded(__func__, [&] { unwrap(model).set_token_merging(share); });
}

vit_status vit_preprocess_file(const vit_model* model, const char* path, float* image,
                               size_t capacity) {
  return guarded(__func__, [&] {
    copy_out(unwrap(model).preprocess(vit::path_of(not_null(path, "path"))), image, capacity);
  });
}

vit_status vit_preprocess_bytes(const vit_model* model, const void* bytes, size_t size,
                                float* image, size_t capacity) {
  return guarded(__func__, [&] {
    copy_out(unwrap(model).preprocess_bytes(to_view(bytes, size)), image, capacity);
  });
}

vit_status vit_preprocess_pixels(const vit_model* model, const vit_pixels* pixels, float* image,
                                 size_t capacity) {
  return guarded(__func__, [&] {
    const vit_pixels& given = *not_null(pixels, "pixels");
    const vit::ImageView view(given.data, to_index(given.width, "width"),
                              to_index(given.height, "height"), given.stride,
                              to_format(given.format));
    copy_out(unwrap(model).preprocess(view), image, capacity);
  });
}

vit_status vit_logits(const vit_model* model, const float* images, size_t batch, float* logits,
                      size_t capacity) {
  return guarded(__func__, [&] {
    const VisionTransformer& self = with_head(model);
    const Tensor x = wrap_batch(self, images, batch);
    const Tensor y = wrap_output(logits, capacity, {x.dim(0), self.config().num_classes});
    y.copy_from(in_fp32(self.forward(x)));
  });
}

vit_status vit_scores(const vit_model* model, const float* images, size_t batch, float* scores,
                      size_t capacity) {
  return guarded(__func__, [&] {
    const VisionTransformer& self = with_head(model);
    const Tensor x = wrap_batch(self, images, batch);
    const Tensor y = wrap_output(scores, capacity, {x.dim(0), self.config().num_classes});
    y.copy_from(in_fp32(self.predict(x)));
  });
}

vit_status vit_embeddings(const vit_model* model, const float* images, size_t batch,
                          float* embeddings, size_t capacity) {
  return guarded(__func__, [&] {
    const VisionTransformer& self = unwrap(model);
    const Tensor x = wrap_batch(self, images, batch);
    const Tensor y = wrap_output(embeddings, capacity, {x.dim(0), self.config().feature_dim()});
    y.copy_from(in_fp32(self.embed(x)));
  });
}

vit_status vit_tokens(const vit_model* model, const float* images, size_t batch, float* tokens,
                      size_t capacity) {
  return guarded(__func__, [&] {
    const VisionTransformer& self = unwrap(model);
    const Tensor x = wrap_batch(self, images, batch);
    const Tensor y = wrap_output(tokens, capacity,
                                 {x.dim(0), self.config().num_tokens(), self.config().embed_dim});
    y.copy_from(in_fp32(self.forward_features(x)));
  });
}

vit_status vit_text_load(const char* name, const vit_load_options* options, vit_text** text) {
  return load(__func__, text,
              [&] { return vit::load_text_encoder(not_null(name, "name"), to_options(options)); });
}

vit_status vit_text_load_memory(const vit_file* files, size_t count,
                                const vit_load_options* options, vit_text** text) {
  return load(__func__, text, [&] {
    return vit::TextEncoder::from_memory(to_files(files, count), to_options(options));
  });
}

void vit_text_free(vit_text* text) { delete text; }

vit_status vit_text_embedding_dim(const vit_text* text, size_t* embedding_dim) {
  return guarded(__func__, [&] {
    *not_null(embedding_dim, "embedding_dim") = not_null(text, "text")->encoder.feature_dim();
  });
}

vit_status vit_text_embeddings(const vit_text* text, const char* const* texts, size_t count,
                               float* embeddings, size_t capacity) {
  return guarded(__func__, [&] {
    const vit::TextEncoder& encoder = not_null(text, "text")->encoder;
    const Tensor y =
        wrap_output(embeddings, capacity, {to_index(count, "count"), encoder.feature_dim()});
    y.copy_from(encoder.embed(to_strings(texts, count)));
  });
}

vit_status vit_set_zero_shot_head(vit_model* model, const vit_text* text, const char* const* labels,
                                  size_t count, const char* prompt) {
  return guarded(__func__, [&] {
    not_null(text, "text")
        ->encoder.set_zero_shot_head(unwrap(model), to_strings(labels, count),
                                     prompt != nullptr ? prompt : vit::TextEncoder::kDefaultPrompt);
  });
}
