// WebP, through libwebp.

#include <memory>

#include <webp/decode.h>
#include <webp/demux.h>

#include "vit/image/codecs/checks.hpp"
#include "vit/image/codecs/decoder.hpp"
#include "vit/image/codecs/exif.hpp"
#include "vit/image/geometry.hpp"

namespace vit::detail {
namespace {

/// Empty if there is no such chunk. The bytes are the file's own.
std::string_view chunk_of(const WebPDemuxer* demuxer, const char* name) {
  WebPChunkIterator found;
  if (WebPDemuxGetChunk(demuxer, name, 1, &found) == 0) return {};
  const WebPData chunk = found.chunk;
  WebPDemuxReleaseChunkIterator(&found);
  return {reinterpret_cast<const char*>(chunk.bytes), chunk.size};
}

}  // namespace

StoredImage decode_webp(const EncodedImage& file) {
  const std::uint64_t riff_bytes = 8 + Bytes{file.bytes, false}.number(4, 4);
  require(riff_bytes <= file.bytes.size(), file.source, " is cut short");
  const WebPData data{reinterpret_cast<const std::uint8_t*>(file.bytes.data()), file.bytes.size()};
  const std::unique_ptr<WebPDemuxer, void (*)(WebPDemuxer*)> demuxer(WebPDemux(&data),
                                                                     WebPDemuxDelete);
  WebPIterator frame;
  require(demuxer != nullptr && WebPDemuxGetFrame(demuxer.get(), 1, &frame) != 0, file.source,
          " is damaged: its chunks do not make a WebP image");
  const std::unique_ptr<WebPIterator, void (*)(WebPIterator*)> release(&frame,
                                                                       WebPDemuxReleaseIterator);
  const ImageSize canvas(WebPDemuxGetI(demuxer.get(), WEBP_FF_CANVAS_HEIGHT),
                         WebPDemuxGetI(demuxer.get(), WEBP_FF_CANVAS_WIDTH));
  // A few bytes can describe a frame of any size. An empty canvas is held to a GIF's bound.
  canvas.checked(file.source);
  if (canvas != ImageSize(frame.height, frame.width)) expect_to_hold(file, canvas, kMostLzwRatio);

  // Into libwebp's memory, of which a file that only claims to be large touches little.
  const bool keeps_alpha = channels_of(file.format) == 4;
  const auto decode = keeps_alpha ? WebPDecodeRGBA : WebPDecodeRGB;
  int width = 0;
  int height = 0;
  const std::unique_ptr<std::uint8_t, void (*)(void*)> pixels(
      decode(frame.fragment.bytes, frame.fragment.size, &width, &height), WebPFree);
  require(pixels != nullptr, file.source, " is damaged: its pixels cannot be decoded");
  const ImageView decoded(pixels.get(), width, height, 0,
                          keeps_alpha ? PixelFormat::rgba : PixelFormat::rgb);

  // An animation's first frame may cover only a part of the canvas.
  return {{crop(decoded, {-frame.y_offset, -frame.x_offset, canvas})},
          exif::orientation(chunk_of(demuxer.get(), "EXIF"), chunk_of(demuxer.get(), "XMP "))};
}

}  // namespace vit::detail
