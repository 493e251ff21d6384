// TIFF, through libtiff. Its own conversion to RGBA multiplies by alpha and rounds 16 bits, which
// Pillow does not, so it is used for YCbCr alone.

#include "tiff_file.hpp"
#include "vit/image/codecs/checks.hpp"
#include "vit/image/codecs/colours.hpp"
#include "vit/image/codecs/exif.hpp"

namespace vit::detail {
namespace {

/// What the tags say about the samples. A chunk is a strip or a tile.
struct Layout {
  explicit Layout(const TiffFile& tiff)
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

void expect_supported(const TiffFile& tiff, const Layout& layout, const std::string& source) {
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

/// Before any memory is taken for the pixels.
void expect_whole(const TiffFile& tiff, const Layout& layout, const EncodedImage& file) {
  layout.size.checked(file.source);
  const std::uint32_t chunks =
      layout.is_tiled ? TIFFNumberOfTiles(tiff.get()) : TIFFNumberOfStrips(tiff.get());
  for (std::uint32_t chunk = 0; chunk < chunks; ++chunk) {
    const std::uint64_t count = TIFFGetStrileByteCount(tiff.get(), chunk);
    const std::uint64_t offset = TIFFGetStrileOffset(tiff.get(), chunk);
    require(count > 0 && Bytes{file.bytes}.part(offset).size() >= count, file.source,
            " is cut short");
  }
  // The most bytes that one byte can stand for. Fax codes, LZMA and Zstandard have no useful bound.
  const Index ratio = layout.compression == COMPRESSION_NONE            ? 2  // YCbCr's subsampling
                      : layout.compression == COMPRESSION_PACKBITS      ? 2 * 64
                      : layout.compression == COMPRESSION_ADOBE_DEFLATE ? 2 * 1032
                      : layout.compression == COMPRESSION_LZW           ? 2 * 2731
                                                                        : ImageSize::kMostPixels;
  // Tiles are decoded whole, however far they stick out.
  layout.chunk.checked(file.source);
  const ImageSize padded(round_up(layout.size.height, layout.chunk.height),
                         round_up(layout.size.width, layout.chunk.width));
  expect_to_hold(file, layout.is_tiled ? padded : layout.size, ceil_div(8 * ratio, layout.bits));
}

/// Sample `index` of a row, as a byte. A palette's index is not scaled.
std::uint8_t sample_of(const std::uint8_t* row, Index index, const Layout& layout) {
  if (layout.bits == 8) return row[index];
  if (layout.bits == 16) {
    std::uint16_t sample = 0;
    std::memcpy(&sample, row + 2 * index, 2);
    return static_cast<std::uint8_t>(sample >> 8);
  }
  const int most = (1 << layout.bits) - 1;
  const Index bit = index * layout.bits;
  const int sample = row[bit / 8] >> (8 - layout.bits - bit % 8) & most;
  return static_cast<std::uint8_t>(layout.photometric == PHOTOMETRIC_PALETTE ? sample
                                                                             : sample * 255 / most);
}

/// Four bytes a pixel, of which the first `layout.channels()` are its samples.
Image read_samples(const TiffFile& tiff, const Layout& layout, const std::string& source) {
  const int interleaved = layout.is_planar ? 1 : layout.samples;
  const Index row_bytes = ceil_div(layout.chunk.width * interleaved * layout.bits, 8);
  const Index chunk_bytes = layout.chunk.height * row_bytes;
  require(chunk_bytes <= TiffFile::kMostBlockBytes, source, " has a strip or tile of ", chunk_bytes,
          " bytes; the limit is ", TiffFile::kMostBlockBytes);
  std::vector<std::uint8_t> chunk(chunk_bytes);
  Image image(layout.size, PixelFormat::rgba);

  const auto read_chunk = [&](std::uint32_t top, std::uint32_t left, std::uint16_t plane) {
    TIFF* const file = tiff.get();
    const Index rows = std::min(layout.chunk.height, image.height() - top);
    const Index columns = std::min(layout.chunk.width, image.width() - left);
    const tmsize_t count =
        layout.is_tiled ? TIFFReadEncodedTile(file, TIFFComputeTile(file, left, top, 0, plane),
                                              chunk.data(), chunk_bytes)
                        : TIFFReadEncodedStrip(file, TIFFComputeStrip(file, top, plane),
                                               chunk.data(), chunk_bytes);
    tiff.check(count >= rows * row_bytes);
    const int wanted = layout.is_planar ? 1 : layout.channels();
    for (Index y = 0; y < rows; ++y) {
      std::uint8_t* to = image.row(top + y) + 4 * Index{left} + plane;
      for (Index x = 0; x < columns; ++x) {
        for (int i = 0; i < wanted; ++i)
          to[4 * x + i] = sample_of(&chunk[y * row_bytes], x * interleaved + i, layout);
      }
    }
  };
  for (int plane = 0; plane < (layout.is_planar ? layout.channels() : 1); ++plane) {
    for (Index top = 0; top < image.height(); top += layout.chunk.height) {
      for (Index left = 0; left < image.width(); left += layout.chunk.width)
        read_chunk(top, left, plane);
    }
  }
  return image;
}

/// In place, from what `read_samples` gives.
void samples_to_rgba(const TiffFile& tiff, const Layout& layout, Image& image) {
  const std::uint16_t* palette[3] = {};
  if (layout.photometric == PHOTOMETRIC_PALETTE)
    tiff.check(TIFFGetField(tiff.get(), TIFFTAG_COLORMAP, palette, palette + 1, palette + 2) != 0);
  for (std::size_t at = 0; at < image.bytes().size(); at += 4) {
    std::uint8_t* pixel = &image.bytes()[at];
    const std::uint8_t first = pixel[0];
    const std::uint8_t alpha = layout.has_alpha ? pixel[layout.colours()] : 255;
    for (int i = 0; i < 3; ++i) {
      if (layout.photometric == PHOTOMETRIC_MINISBLACK) pixel[i] = first;
      if (layout.photometric == PHOTOMETRIC_MINISWHITE) pixel[i] = 255 - first;
      if (layout.photometric == PHOTOMETRIC_PALETTE) pixel[i] = palette[i][first] >> 8;
      if (layout.photometric == PHOTOMETRIC_SEPARATED) pixel[i] = light_left(pixel[i], pixel[3]);
    }
    pixel[3] = alpha;
  }
  if (layout.is_premultiplied) unpremultiply(image.row(0), image.height() * image.width());
}

Image read_ycbcr(const TiffFile& tiff, const Layout& layout) {
  Image image(layout.size, PixelFormat::rgba);
  const int as_stored = tiff.field<std::uint16_t>(TIFFTAG_ORIENTATION);
  tiff.check(TIFFReadRGBAImageOriented(tiff.get(), image.width(), image.height(),
                                       reinterpret_cast<std::uint32_t*>(image.row(0)), as_stored,
                                       1) != 0);  // little-endian, so red is first
  return image;
}

}  // namespace

StoredImage decode_tiff(const EncodedImage& file) {
  const TiffFile tiff(file);
  const Layout layout(tiff);
  expect_supported(tiff, layout, file.source);
  expect_whole(tiff, layout, file);

  std::uint16_t in_tag = 0;
  TIFFGetField(tiff.get(), TIFFTAG_ORIENTATION, &in_tag);
  const auto xmp = tiff.list<char, std::uint32_t>(TIFFTAG_XMLPACKET);
  const int orientation = exif::chosen(in_tag, exif::orientation_in_xmp({xmp.data(), xmp.size()}));
  if (layout.photometric == PHOTOMETRIC_YCBCR) return {{read_ycbcr(tiff, layout)}, orientation};
  Image image = read_samples(tiff, layout, file.source);
  samples_to_rgba(tiff, layout, image);
  return {{std::move(image)}, orientation};
}

}  // namespace vit::detail
