/// How a TIFF's samples are stored, and whether vit can read them.
#pragma once

#include "tiff_file.hpp"
#include "vit/image/codecs/checks.hpp"

namespace vit::detail {

/// What the tags say about the samples. A chunk is a strip or a tile.
struct TiffLayout {
  explicit TiffLayout(const TiffFile& tiff)
      : size(tiff.field<std::uint32_t>(TIFFTAG_IMAGELENGTH),
             tiff.field<std::uint32_t>(TIFFTAG_IMAGEWIDTH)),
        chunk(std::min<Index>(tiff.field<std::uint32_t>(TIFFTAG_ROWSPERSTRIP), size.height),
              size.width),
        bits(tiff.field<std::uint16_t>(TIFFTAG_BITSPERSAMPLE)),
        samples(tiff.field<std::uint16_t>(TIFFTAG_SAMPLESPERPIXEL)),
        photometric(tiff.field<std::uint16_t>(TIFFTAG_PHOTOMETRIC)),
        compression(tiff.field<std::uint16_t>(TIFFTAG_COMPRESSION)),
        is_tiled(TIFFIsTiled(tiff.get()) != 0),
        is_planar(tiff.field<std::uint16_t>(TIFFTAG_PLANARCONFIG) == PLANARCONFIG_SEPARATE) {
    if (is_tiled) {
      chunk = {tiff.field<std::uint32_t>(TIFFTAG_TILELENGTH),
               tiff.field<std::uint32_t>(TIFFTAG_TILEWIDTH)};
    }
    const auto extras = tiff.list<std::uint16_t, std::uint16_t>(TIFFTAG_EXTRASAMPLES);
    has_alpha = photometric != PHOTOMETRIC_SEPARATED && samples > colours() && !extras.empty() &&
                extras[0] != EXTRASAMPLE_UNSPECIFIED;
    is_premultiplied = has_alpha && extras[0] == EXTRASAMPLE_ASSOCALPHA;
  }

  int colours() const {
    if (photometric == PHOTOMETRIC_SEPARATED) return 4;
    return photometric == PHOTOMETRIC_RGB || photometric == PHOTOMETRIC_YCBCR ? 3 : 1;
  }

  /// The samples that are read. Any others are of unknown meaning.
  int channels() const { return colours() + (has_alpha ? 1 : 0); }

  ImageSize size;
  ImageSize chunk;
  int bits;
  int samples;
  int photometric;
  int compression;
  bool is_tiled;
  bool is_planar;
  bool has_alpha = false;
  bool is_premultiplied = false;
};

inline void expect_supported(const TiffFile& tiff, const TiffLayout& layout,
                             const std::string& source) {
  const bool is_preview =
      (tiff.field<std::uint32_t>(TIFFTAG_SUBFILETYPE) & FILETYPE_REDUCEDIMAGE) != 0;
  require(!is_preview || tiff.list<std::uint64_t, std::uint16_t>(TIFFTAG_SUBIFD).empty(), source,
          " starts with a thumbnail, as a camera's raw file does; convert it");
  require(tiff.field<std::uint16_t>(TIFFTAG_SAMPLEFORMAT) == SAMPLEFORMAT_UINT, source,
          " has signed or floating-point samples, whose range is not known; convert it");
  require(layout.bits > 0 && 16 % layout.bits == 0, source, " has ", layout.bits,
          " bits a sample, and only 1, 2, 4, 8 and 16 are read");
  require(layout.photometric <= PHOTOMETRIC_YCBCR && layout.photometric != PHOTOMETRIC_MASK, source,
          " is not grey, RGB, CMYK, YCbCr or a palette: its photometric interpretation is ",
          layout.photometric);
  require(layout.samples >= layout.colours() && layout.samples <= layout.colours() + 3, source,
          " has ", layout.samples, " samples a pixel, for ", layout.colours(), " colour channels");
  require(layout.photometric != PHOTOMETRIC_PALETTE || layout.bits <= 8, source,
          " has a palette of more than 256 colours");
}

/// The most bytes that one byte can stand for.
inline Index most_ratio(int compression) {
  if (compression == COMPRESSION_NONE) return 1;
  if (compression == COMPRESSION_PACKBITS) return 64;
  if (compression == COMPRESSION_ADOBE_DEFLATE || compression == COMPRESSION_DEFLATE)
    return kMostDeflateRatio;
  if (compression == COMPRESSION_LZW) return kMostLzwRatio;
  return ImageSize::kMostPixels;  // fax codes, LZMA and Zstandard have no useful bound
}

/// Before any memory is taken for the pixels.
inline void expect_whole(const TiffFile& tiff, const TiffLayout& layout, const EncodedImage& file) {
  layout.size.checked(file.source);
  const std::uint32_t chunks =
      layout.is_tiled ? TIFFNumberOfTiles(tiff.get()) : TIFFNumberOfStrips(tiff.get());
  for (std::uint32_t chunk = 0; chunk < chunks; ++chunk) {
    const std::uint64_t count = TIFFGetStrileByteCount(tiff.get(), chunk);
    const std::uint64_t offset = TIFFGetStrileOffset(tiff.get(), chunk);
    // A short last strip may state a whole one's bytes. Reading it shows whether it is cut.
    const std::uint64_t least = layout.compression == COMPRESSION_NONE ? 1 : count;
    require(count > 0 && Bytes{file.bytes}.part(offset).size() >= least, file.source,
            " is cut short");
  }
  // Tiles are decoded whole, however far they stick out.
  layout.chunk.checked(file.source);
  const ImageSize padded(round_up(layout.size.height, layout.chunk.height),
                         round_up(layout.size.width, layout.chunk.width));
  expect_to_hold(file, layout.is_tiled ? padded : layout.size,
                 ceil_div(8 * most_ratio(layout.compression), layout.bits));
}

}  // namespace vit::detail
