/// Inference with Vision Transformers, from C99.
///
/// Strings are UTF-8. Arrays are dense and row-major, and belong to the caller; a `capacity` counts
/// floats. Threads may share a model in every function that takes it as `const`.
#ifndef VIT_H
#define VIT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// Errors

typedef int32_t vit_status;
enum {
  VIT_OK = 0,
  VIT_ERROR = 1,            ///< bad input, a failed download, no memory, or a GPU error
  VIT_ERROR_NO_DEVICE = 2,  ///< the machine or this build has no such device
  VIT_ERROR_INTERNAL = 3    ///< any other exception
};

/// The message of this thread's last failed call, valid until its next failure. Never null.
const char* vit_last_error(void);

// The process

/// "MAJOR.MINOR.PATCH".
const char* vit_version(void);

/// The most threads that one call uses. It starts at the number of available cores.
int32_t vit_num_threads(void);
vit_status vit_set_num_threads(int32_t threads);

// Loading

typedef struct vit_model vit_model;

typedef int32_t vit_precision;
enum {
  VIT_PRECISION_DEFAULT = 0,  ///< fp32, or int8 for a model saved in int8
  VIT_PRECISION_FP32 = 1,
  VIT_PRECISION_BF16 = 2,
  VIT_PRECISION_INT8 = 3
};

/// All zeros, or a null pointer to it, gives the defaults.
typedef struct vit_load_options {
  const char* device;  ///< "cpu" (the default), "cuda" or "auto"
  vit_precision precision;
  /// Non-zero maps fp32 weights, which loads faster. Their file must then not be overwritten in
  /// place while the model lives.
  int32_t map_weights;
} vit_load_options;

/// One file of a model's folder, such as "config.json".
typedef struct vit_file {
  const char* name;
  const void* bytes;
  size_t size;
} vit_file;

/// Opens a folder, or "owner/name[@revision]" on the Hugging Face hub. A failure of any of these
/// three functions sets `*model` to null.
vit_status vit_load(const char* name, const vit_load_options* options, vit_model** model);
/// Never uses the network.
vit_status vit_load_folder(const char* folder, const vit_load_options* options, vit_model** model);
/// The files are not needed afterwards.
vit_status vit_load_memory(const vit_file* files, size_t count, const vit_load_options* options,
                           vit_model** model);

/// Null is allowed.
void vit_free(vit_model* model);

// Properties

typedef struct vit_info {
  size_t channels, height, width;  ///< of a preprocessed image
  size_t classes;                  ///< 0 if the model has no head
  size_t embedding_dim;
  size_t tokens, token_dim;  ///< any class token and registers, then the patches
  const char* device;        ///< "cpu" or "cuda"; never freed
  vit_precision precision;
} vit_info;

vit_status vit_get_info(const vit_model* model, vit_info* info);

/// The label lives until the model is freed or gets another head.
vit_status vit_get_label(const vit_model* model, size_t index, const char** label);

/// Makes the model take another size, by resampling its position table.
vit_status vit_set_image_size(vit_model* model, size_t height, size_t width);

/// Merges similar tokens to save this share of the FLOPs; 0 turns that off. It changes the outputs.
vit_status vit_set_token_merging(vit_model* model, double share);

// Preprocessing: each function writes one image, [channels, height, width].

typedef int32_t vit_pixel_format;
enum {
  VIT_PIXELS_RGB = 0,
  VIT_PIXELS_BGR = 1,
  VIT_PIXELS_GREY = 2,
  VIT_PIXELS_RGBA = 3,
  VIT_PIXELS_BGRA = 4
};

/// 8-bit pixels with interleaved channels.
typedef struct vit_pixels {
  const uint8_t* data;  ///< the top row
  size_t width, height;
  ptrdiff_t
      stride;  ///< bytes from a row to the next: 0 if they have no gaps, negative if bottom up
  vit_pixel_format format;
} vit_pixels;

/// An image file. A large JPEG is decoded only as finely as the model needs.
vit_status vit_preprocess_file(const vit_model* model, const char* path, float* image,
                               size_t capacity);
/// The bytes of such a file.
vit_status vit_preprocess_bytes(const vit_model* model, const void* bytes, size_t size,
                                float* image, size_t capacity);
vit_status vit_preprocess_pixels(const vit_model* model, const vit_pixels* pixels, float* image,
                                 size_t capacity);

// Inference: `images` is [batch, channels, height, width], on the host.

/// [batch, classes].
vit_status vit_logits(const vit_model* model, const float* images, size_t batch, float* logits,
                      size_t capacity);
/// [batch, classes]: a softmax; a sigmoid for a multi-label model or a single logit; the logits
/// themselves for regression.
vit_status vit_scores(const vit_model* model, const float* images, size_t batch, float* scores,
                      size_t capacity);
/// [batch, embedding_dim]: what the head sees.
vit_status vit_embeddings(const vit_model* model, const float* images, size_t batch,
                          float* embeddings, size_t capacity);
/// [batch, tokens, token_dim].
vit_status vit_tokens(const vit_model* model, const float* images, size_t batch, float* tokens,
                      size_t capacity);

// Text: the other tower of a whole CLIP or SigLIP

typedef struct vit_text vit_text;

/// As `vit_load` and `vit_load_memory`. The files must include the tokenizer's.
vit_status vit_text_load(const char* name, const vit_load_options* options, vit_text** text);
vit_status vit_text_load_memory(const vit_file* files, size_t count,
                                const vit_load_options* options, vit_text** text);
/// Null is allowed.
void vit_text_free(vit_text* text);

vit_status vit_text_embedding_dim(const vit_text* text, size_t* embedding_dim);
/// [count, embedding_dim], to compare with `vit_embeddings` by their cosine.
vit_status vit_text_embeddings(const vit_text* text, const char* const* texts, size_t count,
                               float* embeddings, size_t capacity);

/// Makes the model a classifier of these labels. Each stands for the "{}" in `prompt`, which is
/// "a photo of a {}." if null. `text` may be freed afterwards.
vit_status vit_set_zero_shot_head(vit_model* model, const vit_text* text, const char* const* labels,
                                  size_t count, const char* prompt);

#ifdef __cplusplus
}
#endif

#endif
