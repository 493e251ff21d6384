// WebP, TIFF, HEIC and AVIF, and what libjpeg-turbo adds, against what Pillow gave.

#include "support/images.hpp"

namespace vit::test {
namespace {

using namespace std::string_literals;

std::string codec_file(const std::string& name) {
  return file_content(fixture_path("codecs/" + name));
}

/// Without its library the file must be refused by its format's name, and the test is skipped.
void needs_decoder_of(const std::string& bytes) {
  const ImageKind kind = image_kind(bytes).value_or(ImageKind::png);
  if (can_decode(kind)) return;
  CHECK_FAILS(decode_image(bytes), text("is in the ", kind, " format, which this build cannot"));
  SKIP(text("this build has no decoder for ", kind));
}

/// A little-endian TIFF with other values for tags that have one.
std::string with_tags(std::string tiff, const std::map<int, int>& values) {
  const detail::Bytes bytes{tiff, false};
  const std::uint64_t directory = bytes.number(4, 4);
  for (std::uint64_t i = 0; i < bytes.number(directory, 2); ++i) {
    const std::uint64_t entry = directory + 2 + 12 * i;
    if (const auto value = values.find(bytes.number(entry, 2)); value != values.end())
      std::memcpy(&tiff[entry + 8], &value->second, 4);
  }
  return tiff;
}

}  // namespace

TEST_CASE("each format gives Pillow's pixels, upright, and no others when cut short") {
  const std::string extension = GENERATE(".webp", ".tif", ".heic", ".avif");
  // libheif and Pillow's libraries round differently on the way from YCbCr.
  const double allowed = extension == ".heic" || extension == ".avif" ? 2 : 0;
  int count = 0;
  for (const auto& [name, pixels] : fixture("codecs/pixels")) {
    if (!name.ends_with(extension)) continue;
    CAPTURE(name);
    const std::string bytes = codec_file(name);
    needs_decoder_of(bytes);
    CHECK(largest_difference(decode_image(bytes), pixels) <= allowed);
    check_cuts_of(bytes);
    ++count;
  }
  CHECK(count >= 3);
}

TEST_CASE("WebP and TIFF keep their alpha, and come in any pixel format") {
  const std::string bytes = codec_file(GENERATE("alpha.webp", "alpha.tif", "grey_alpha.tif"));
  needs_decoder_of(bytes);
  const Image alpha = noise({18, 21}, PixelFormat::grey);
  const Image image = decode_image(bytes, PixelFormat::bgra);
  Image found = alpha;
  for (std::size_t i = 0; i < found.bytes().size(); ++i)
    found.bytes()[i] = image.bytes()[4 * i + 3];
  CHECK(found == alpha);
  CHECK(Image(image, PixelFormat::rgb) == decode_image(bytes));
  CHECK(Image(image, PixelFormat::grey) == decode_image(bytes, PixelFormat::grey));
}

TEST_CASE("one photo reads alike from the files that browsers and cameras write") {
  const Path folder = public_data("awkward");
  const std::string lossless = file_content(folder / "lossless.webp");
  needs_decoder_of(lossless);
  const std::string name = GENERATE("deflate.tif", "grey-16-bit.tiff", "photo.avif",
                                    "really-webp.jpg", "padding-before-restart.jpg");
  CAPTURE(name);
  if (name.starts_with("padding")) needs_libjpeg();
  needs_decoder_of(file_content(folder / name));
  const PixelFormat format = name.starts_with("grey") ? PixelFormat::grey : PixelFormat::rgb;
  CHECK(mean_difference(load_image(folder / name, format), decode_image(lossless, format)) <=
        (name.find(".tif") != std::string::npos ? 0 : 6));
}

TEST_CASE("a TIFF that cannot be read rightly, or claims too much, is refused by its cause") {
  const std::string tiff = codec_file("white_is_zero.tif");
  needs_decoder_of(tiff);
  constexpr int kWidth = 256;
  constexpr int kHeight = 257;
  constexpr int kBits = 258;
  constexpr int kPhotometric = 262;
  constexpr int kRowsPerStrip = 278;
  constexpr int kTileWidth = 322;
  constexpr int kTileHeight = 323;
  CHECK_FAILS(decode_image(with_tags(tiff, {{kBits, 12}})), "has 12 bits a sample");
  CHECK_FAILS(decode_image(with_tags(tiff, {{kPhotometric, 8}})), "is not grey, RGB");
  CHECK_FAILS(decode_image(with_tags(tiff, {{kPhotometric, 2}})), "1 samples a pixel, for 3");
  const auto square = [&](int side) {
    return with_tags(codec_file("turned7.tif"),
                     {{kWidth, side}, {kHeight, side}, {kRowsPerStrip, side}});
  };
  CHECK_FAILS(decode_image(square(20000)), "between 1 and 2^28");
  CHECK_FAILS(decode_image(square(16000)), "bytes cannot hold 16000 by 16000 pixels");
  CHECK_FAILS(decode_image(square(100)), "cannot be decoded: ");
  CHECK_FAILS(
      decode_image(with_tags(codec_file("tiles.tif"), {{kTileWidth, 8192}, {kTileHeight, 8192}})),
      "bytes cannot hold");
}

TEST_CASE("a TIFF reads if all its pixels are there, and only then") {
  const std::string name = GENERATE("broken_tag.tif", "no_next_page.tif", "long_last_strip.tif");
  CAPTURE(name);
  needs_decoder_of(codec_file(name));
  CHECK(decode_image(codec_file(name), PixelFormat::grey) == noise({3, 4}, PixelFormat::grey));
  CHECK_FAILS(decode_image(codec_file("half_a_jpeg.tif")), "cut short or damaged");
}

TEST_CASE("WebP, HEIC and AVIF cannot claim more pixels than the limit") {
  const std::string name = GENERATE("animated.webp", "rgb.heic", "rgb.avif");
  std::string bytes = codec_file(name);
  needs_decoder_of(bytes);
  if (name.ends_with("webp")) {
    bytes.replace(bytes.find("VP8X") + 12, 6, "\x9f\x0f\0\x9f\x0f\0"s);
    CHECK_FAILS(decode_image(bytes), "bytes cannot hold 4000 by 4000 pixels");
    bytes.replace(bytes.find("VP8X") + 12, 6, "\x1f\x4e\0\x1f\x4e\0"s);
  } else {
    bytes.replace(bytes.find("ispe") + 8, 8, "\0\0\x4e\x20\0\0\x4e\x20"s);
  }
  CHECK_FAILS(decode_image(bytes), "20000 by 20000 pixels");
}

TEST_CASE("libjpeg-turbo gives Pillow's pixels exactly, and refuses what it would invent") {
  needs_libjpeg();
  for (const auto& [name, pixels] : fixture("pictures/pixels")) {
    CAPTURE(name);
    if (name.ends_with("jpg"))
      CHECK(largest_difference(load_image(fixture_path("pictures/" + name)), pixels) == 0);
  }
  const std::string jpeg = encode_jpeg(noise(64));
  CHECK_FAILS(decode_image(jpeg.substr(0, jpeg.size() / 2) + "\xff\xd9"), "ends before its pixels");
  CHECK_FAILS(decode_image(jpeg.substr(0, jpeg.size() / 2) + std::string(jpeg.size() * 9, '\0')),
              "is cut short");
  const Image a_byte_short = decode_image(jpeg.substr(0, jpeg.size() - 4) + "\xff\xd9");
  CHECK(crop(a_byte_short, {0, 0, {46, 64}}) == crop(decode_image(jpeg), {0, 0, {46, 64}}));

  std::string scans = file_content(fixture_path("pictures/progressive.jpg"));
  const std::size_t first = scans.find("\xff\xda");
  const std::string scan = scans.substr(first, scans.find("\xff\xc4", first) - first);
  for (int i = 0; i < 100; ++i) scans.insert(first, scan);
  CHECK_FAILS(decode_image(scans), "more than 100 scans");
}

TEST_CASE("a search finds the new formats by name or by content, but no video or raw file") {
  const TemporaryFolder folder;
  for (const char* name : {"a.WEBP", "b.tif", "c.tiff", "d.heic", "e.HIF", "f.avif"})
    write_file(folder / name, "");
  write_file(folder / "g", codec_file("lossy.webp"));
  write_file(folder / "h.download", codec_file("rgb.avif"));
  write_file(folder / "raw.nef", codec_file("lzw.tif"));
  write_file(folder / "video.mp4", "\0\0\0\x14"s + "ftypisom\0\0\0\0mp41\0\0\0\0heic"s);
  Skipped skipped;
  CHECK(find_images(folder.path(), skipped).size() == 8);
  CHECK(skipped.other == 2);
}

}  // namespace vit::test
