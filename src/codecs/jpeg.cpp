// JPEG, through libjpeg-turbo. Its inverse DCT can give 1/2, 1/4 or 1/8 of the size directly.

#include <csetjmp>
#include <cstdio>  // jpeglib.h needs it first

#include <jerror.h>
#include <jpeglib.h>

#include "vit/image/codecs/checks.hpp"
#include "vit/image/codecs/colours.hpp"
#include "vit/image/codecs/decoder.hpp"
#include "vit/image/codecs/exif.hpp"

namespace vit::detail {
namespace {

/// libjpeg's state. It prints nothing, and its errors become exceptions.
class Decompressor {
 public:
  explicit Decompressor(const std::string& source) : source_(source) {
    info.err = jpeg_std_error(&errors_);
    info.client_data = this;
    errors_.error_exit = stop;
    errors_.emit_message = on_warning;
    call([&] { jpeg_create_decompress(&info); });
    info.progress = &progress_;
    progress_.progress_monitor = limit_scans;
  }

  ~Decompressor() { jpeg_destroy_decompress(&info); }
  Decompressor(const Decompressor&) = delete;
  Decompressor& operator=(const Decompressor&) = delete;

  /// libjpeg leaves by `longjmp`, so nothing in `work` may have a destructor.
  void call(FunctionRef<void()> work) {
    if (setjmp(exit_) == 0) return work();
    require(info.input_scan_number <= kMostScans, source_, " has more than ", kMostScans, " scans");
    require(errors_.msg_code != JWRN_JPEG_EOF, source_, " is cut short");
    require(errors_.msg_code != JWRN_HIT_MARKER, source_,
            " is cut short or damaged: its data ends before its pixels do");
    char reason[JMSG_LENGTH_MAX];
    errors_.format_message(reinterpret_cast<j_common_ptr>(&info), reason);
    fail(source_, " cannot be decoded: ", reason);
  }

  jpeg_decompress_struct info{};

 private:
  /// Encoders write about ten. Each is a pass over all blocks, however few its bytes.
  static constexpr int kMostScans = 100;

  static Decompressor& owner(j_common_ptr common) {
    return *static_cast<Decompressor*>(common->client_data);
  }

  [[noreturn]] static void stop(j_common_ptr common) { std::longjmp(owner(common).exit_, 1); }

  /// After these warnings libjpeg would go on with invented pixels. The others are harmless.
  static void on_warning(j_common_ptr common, int /*level*/) {
    // Some encoders leave out the last byte or so of a whole image.
    const jpeg_decompress_struct& info = owner(common).info;
    const bool in_last_row = info.progressive_mode == FALSE && info.input_iMCU_row > 0 &&
                             info.input_iMCU_row + 1 == info.total_iMCU_rows;
    if (common->err->msg_code == JWRN_HIT_MARKER && in_last_row) return;
    for (const int code : {JWRN_JPEG_EOF, JWRN_HIT_MARKER, JWRN_MUST_RESYNC, JWRN_HUFF_BAD_CODE}) {
      if (common->err->msg_code == code) stop(common);
    }
  }

  static void limit_scans(j_common_ptr common) {
    if (owner(common).info.input_scan_number > kMostScans) stop(common);
  }

  const std::string& source_;
  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{};
  std::jmp_buf exit_{};
};

/// The largest factor that leaves twice the size needed. With less than that, the resize that
/// follows would no longer hide how the DCT's filter differs from its own.
int reduction_factor(ImageSize whole, ImageSize needed) {
  for (const int factor : {8, 4, 2}) {
    if (whole.height / (2 * factor) >= needed.height && whole.width / (2 * factor) >= needed.width)
      return factor;
  }
  return 1;
}

/// Adobe stores the inks inverted.
void inverted_cmyk_to_rgb(const std::uint8_t* from, std::uint8_t* to, Index pixels) {
  for (; pixels > 0; --pixels, from += 4, to += 3) {
    for (int ink = 0; ink < 3; ++ink) to[ink] = light_left(255 - from[ink], 255 - from[3]);
  }
}

}  // namespace

StoredImage decode_jpeg(const EncodedImage& file) {
  Decompressor jpeg(file.source);
  jpeg_decompress_struct& info = jpeg.info;
  jpeg.call([&] {
    jpeg_mem_src(&info, reinterpret_cast<const unsigned char*>(file.bytes.data()),
                 static_cast<unsigned long>(file.bytes.size()));
    jpeg_read_header(&info, TRUE);
  });
  const ImageSize size(info.image_height, info.image_width);
  expect_to_hold(file, size, kMostJpegPixelsAByte);

  const int orientation = exif::orientation(file.bytes);
  const ImageSize upright = exif::upright(size, orientation);
  const int factor = file.size_needed ? reduction_factor(upright, file.size_needed(upright)) : 1;
  const bool has_inks = info.num_components == 4;
  info.out_color_space = has_inks ? JCS_CMYK : JCS_RGB;
  info.scale_num = 1;
  info.scale_denom = factor;
  jpeg.call([&] { jpeg_start_decompress(&info); });

  Image image({info.output_height, info.output_width});
  std::vector<std::uint8_t> inks(has_inks ? 4 * image.width() : 0);
  jpeg.call([&] {
    for (Index y = 0; y < image.height(); ++y) {
      JSAMPROW row = has_inks ? inks.data() : image.row(y);
      jpeg_read_scanlines(&info, &row, 1);
      if (has_inks) inverted_cmyk_to_rgb(row, image.row(y), image.width());
    }
    jpeg_finish_decompress(&info);  // a file that was cut and filled with zeros has no end marker
  });
  return {{std::move(image), factor, {.size = size}}, orientation};
}

}  // namespace vit::detail
