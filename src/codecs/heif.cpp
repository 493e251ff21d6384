// HEIC and AVIF, through libheif. It applies the container's rotation, mirror and crop, which in
// these formats take the place of EXIF's orientation.

#include <array>
#include <memory>

#include <libheif/heif.h>

#include "vit/image/codecs/chunks.hpp"
#include "vit/image/codecs/colours.hpp"
#include "vit/image/codecs/decoder.hpp"
#include "vit/image/image_kind.hpp"

namespace vit::detail {
namespace {

template <class Object, class Release>
std::unique_ptr<Object, Release> owned(Object* object, Release release) {
  return {object, release};
}

void check(const heif_error& error, const std::string& source) {
  require(error.subcode != heif_suberror_End_of_data, source, " is cut short or damaged");
  if (error.code == heif_error_Ok) return;
  const bool is_old = heif_get_version_number() < 0x01120000;
  fail(source, " cannot be decoded: ", error.message,
       is_old ? text(" (this is libheif ", heif_get_version(), "; photos from iOS 18 on need 1.18)")
              : "");
}

/// The file is a row of boxes, each of which starts with its size.
bool ends_inside_a_box(std::string_view bytes) {
  const Bytes file{bytes};
  for (std::uint64_t at = 0; at + 8 <= bytes.size();) {
    const std::uint64_t size =
        file.number(at, 4) == 1 ? file.number(at + 8, 8) : file.number(at, 4);
    const std::string_view type = file.part(at + 4, 4);
    // Some phones append data of their own, which is no box.
    if (size > bytes.size() - at) return type == "ftyp" || type == "meta" || type == "mdat";
    if (size < 8) break;  // 0 says that it takes the rest
    at += size;
  }
  return false;
}

/// libaom if libheif has it, and else libheif's choice. That is dav1d, which prints its errors.
const char* quiet_av1_decoder() {
  std::array<const heif_decoder_descriptor*, 8> decoders{};
  const int count = heif_get_decoder_descriptors(heif_compression_AV1, decoders.data(), 8);
  for (const heif_decoder_descriptor* decoder : std::span(decoders).first(count)) {
    const char* name = heif_decoder_descriptor_get_id_name(decoder);
    if (name != nullptr && std::string_view(name) == "aom") return name;
  }
  return nullptr;
}

}  // namespace

StoredImage decode_heif(const EncodedImage& file) {
  [[maybe_unused]] static const heif_error codecs_loaded = heif_init(nullptr);
  require(!ends_inside_a_box(file.bytes), file.source, " is cut short");
  const auto context = owned(heif_context_alloc(), heif_context_free);
  check(heif_context_read_from_memory_without_copy(context.get(), file.bytes.data(),
                                                   file.bytes.size(), nullptr),
        file.source);
  heif_image_handle* primary = nullptr;
  check(heif_context_get_primary_image_handle(context.get(), &primary), file.source);
  const auto handle = owned(primary, heif_image_handle_release);
  const int height = heif_image_handle_get_ispe_height(primary);
  const int width = heif_image_handle_get_ispe_width(primary);
  ImageSize(height, width).checked(file.source);
  // A grid of tiles states its size again, and libheif believes that one.
  heif_context_set_maximum_image_size_limit(context.get(), std::max({height, width, 1 << 14}) + 1);

  const auto options = owned(heif_decoding_options_alloc(), heif_decoding_options_free);
  options->convert_hdr_to_8bit = 1;
  if (image_kind(file.bytes) == ImageKind::avif) options->decoder_id = quiet_av1_decoder();
  const bool has_alpha = heif_image_handle_has_alpha_channel(primary) != 0;
  heif_image* decoded = nullptr;
  check(heif_decode_image(primary, &decoded, heif_colorspace_RGB,
                          has_alpha ? heif_chroma_interleaved_RGBA : heif_chroma_interleaved_RGB,
                          options.get()),
        file.source);
  const auto image = owned(decoded, heif_image_release);

  int stride = 0;
  std::uint8_t* pixels = heif_image_get_plane(decoded, heif_channel_interleaved, &stride);
  const ImageView view(pixels, heif_image_get_width(decoded, heif_channel_interleaved),
                       heif_image_get_height(decoded, heif_channel_interleaved), stride,
                       has_alpha ? PixelFormat::rgba : PixelFormat::rgb);
  if (has_alpha && heif_image_handle_is_premultiplied_alpha(primary) != 0) {
    for (Index y = 0; y < view.height(); ++y) unpremultiply(pixels + y * stride, view.width());
  }
  return {{Image(view, file.format)}};
}

}  // namespace vit::detail
