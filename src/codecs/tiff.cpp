// TIFF, through libtiff. Its own conversion to RGBA multiplies by alpha and rounds 16 bits, which
// Pillow does not, so it is used for YCbCr alone.

#include <array>
#include <utility>

#include "tiff_layout.hpp"
#include "vit/image/codecs/colours.hpp"
#include "vit/image/codecs/exif.hpp"

namespace vit::detail {
namespace {

/// One row of a chunk, as a byte for each sample. A palette's indices are not scaled.
void unpack_row(const std::uint8_t* from, std::span<std::uint8_t> to, const TiffLayout& layout) {
  const int bits = layout.bits;
  if (bits == 8) {
    std::memcpy(to.data(), from, to.size());
  } else if (bits == 16) {
    for (std::uint8_t& byte : to) {
      std::uint16_t sample = 0;
      std::memcpy(&sample, std::exchange(from, from + 2), 2);
      byte = static_cast<std::uint8_t>(sample >> 8);
    }
  } else {
    const int most = (1 << bits) - 1;
    const int scale = layout.photometric == PHOTOMETRIC_PALETTE ? 1 : 255 / most;
    for (Index i = 0, bit = 0; i < std::ssize(to); ++i, bit += bits)
      to[i] = static_cast<std::uint8_t>(scale * (from[bit / 8] >> (8 - bits - bit % 8) & most));
  }
}

/// Copies one channel between rows whose pixels have other sizes.
void copy_channel(const std::uint8_t* from, int from_step, std::uint8_t* to, int to_step,
                  Index pixels) {
  for (; pixels > 0; --pixels, from += from_step, to += to_step) *to = *from;
}

/// The first `layout.channels()` bytes of each pixel are its samples.
Image read_samples(const TiffFile& tiff, const TiffLayout& layout, const std::string& source) {
  const int interleaved = layout.is_planar ? 1 : layout.samples;
  const Index row_bytes = ceil_div(layout.chunk.width * interleaved * layout.bits, 8);
  const Index chunk_bytes = layout.chunk.height * row_bytes;
  require(chunk_bytes <= TiffFile::kMostBlockBytes, source, " has a strip or tile of ", chunk_bytes,
          " bytes; the limit is ", TiffFile::kMostBlockBytes);
  std::vector<std::uint8_t> chunk(chunk_bytes);
  std::vector<std::uint8_t> row(layout.chunk.width * interleaved);
  const bool has_four = layout.has_alpha || layout.channels() == 4;
  Image image(layout.size, has_four ? PixelFormat::rgba : PixelFormat::rgb);
  const int step = image.channels();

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
    for (Index y = 0; y < rows; ++y) {
      unpack_row(&chunk[y * row_bytes], row, layout);
      std::uint8_t* to = image.row(top + y) + step * Index{left} + plane;
      for (int i = 0; i < std::min(interleaved, layout.channels()); ++i)
        copy_channel(&row[i], interleaved, to + i, step, columns);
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
void samples_to_colours(const TiffFile& tiff, const TiffLayout& layout, Image& image) {
  if (layout.photometric == PHOTOMETRIC_RGB) return;
  const std::span<std::uint8_t> bytes = image.bytes();
  if (layout.photometric == PHOTOMETRIC_SEPARATED) {
    for (std::size_t at = 0; at < bytes.size(); at += 4) {
      const std::uint8_t black = std::exchange(bytes[at + 3], 255);
      for (std::uint8_t& ink : bytes.subspan(at, 3)) ink = light_left(ink, black);
    }
    return;
  }

  // Grey is a palette too.
  std::array<std::array<std::uint8_t, 3>, 256> palette{};
  if (layout.photometric == PHOTOMETRIC_PALETTE) {
    const std::uint16_t* map[3] = {};
    tiff.check(TIFFGetField(tiff.get(), TIFFTAG_COLORMAP, map, map + 1, map + 2) != 0);
    for (int i = 0; i < 3 << layout.bits; ++i) palette[i / 3][i % 3] = map[i % 3][i / 3] >> 8;
  } else {
    for (int i = 0; i < 256; ++i)
      palette[i].fill(layout.photometric == PHOTOMETRIC_MINISWHITE ? 255 - i : i);
  }
  for (std::size_t at = 0, step = image.channels(); at < bytes.size(); at += step) {
    if (step == 4) bytes[at + 3] = bytes[at + 1];
    std::memcpy(&bytes[at], palette[bytes[at]].data(), 3);
  }
}

Image read_ycbcr(const TiffFile& tiff, const TiffLayout& layout) {
  Image image(layout.size, PixelFormat::rgba);
  const int as_stored = tiff.field<std::uint16_t>(TIFFTAG_ORIENTATION);
  tiff.check(TIFFReadRGBAImageOriented(tiff.get(), image.width(), image.height(),
                                       reinterpret_cast<std::uint32_t*>(image.row(0)), as_stored,
                                       1) != 0);  // little-endian, so red is first
  return image;
}

}  // namespace

StoredImage decode_tiff(const EncodedImage& file) {
  TiffFile tiff(file);  // not const: libtiff moves its position
  const TiffLayout layout(tiff);
  expect_supported(tiff, layout, file.source);
  expect_whole(tiff, layout, file);

  std::uint16_t in_tag = 0;
  TIFFGetField(tiff.get(), TIFFTAG_ORIENTATION, &in_tag);
  const auto xmp = tiff.list<char, std::uint32_t>(TIFFTAG_XMLPACKET);
  const int orientation = exif::chosen(in_tag, exif::orientation_in_xmp({xmp.data(), xmp.size()}));
  if (layout.photometric == PHOTOMETRIC_YCBCR) return {{read_ycbcr(tiff, layout)}, orientation};
  Image image = read_samples(tiff, layout, file.source);
  samples_to_colours(tiff, layout, image);
  if (layout.is_premultiplied) unpremultiply(image.row(0), image.height() * image.width());
  return {{std::move(image)}, orientation};
}

}  // namespace vit::detail
