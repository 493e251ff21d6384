// From a file to a model's input: JPEGs at reduced scale, and resizing in floats.

#include "support/images.hpp"

namespace vit::test {
namespace {

/// Steep enough that a shift of a few pixels shows. Its sides are 1 more than a multiple of 8,
/// which leaves the reduced image's last row and column emptiest.
std::string large_jpeg(int orientation = 1) {
  using namespace std::string_literals;
  static const std::string jpeg =
      encode_jpeg(resize(noise({9, 12}), {289, 401}, Filter::bicubic), 95);
  const std::string exif = "\xff\xe1\0\x1c"s + "Exif\0\0MM\0*\0\0\0\x08\0\1\1\x12\0\3\0\0\0\1\0"s +
                           static_cast<char>(orientation) + "\0\0"s;
  return std::string(jpeg).insert(2, exif);
}

ReducedImage decoded_for(const std::string& jpeg, ImageSize size) {
  return decode_reduced(jpeg, [&](ImageSize /*whole*/) { return size; });
}

double largest_difference(const Tensor& a, const Tensor& b) {
  REQUIRE(a.shape() == b.shape());
  double largest = 0;
  for (Index i = 0; i < a.size(); ++i)
    largest = std::max<double>(largest, std::abs(a.data()[i] - b.data()[i]));
  return largest;
}

}  // namespace

TEST_CASE("floats are resized as DINOv3's image processor resizes them") {
  const NamedTensors expected = fixture("codecs/float_inputs");
  const auto difference = [&](const char* name, ImageSize size, const Preprocessing& settings) {
    const Image image(noise(size), PixelFormat::bgra);
    return largest_difference(settings.input({image}, 12), expected.at(name));
  };
  Preprocessing settings{.resize = ResizeMode::stretch};
  CHECK(difference("shrunk", {41, 67}, settings) > 1e-3);
  settings.resizes_floats = true;
  CHECK(difference("shrunk", {41, 67}, settings) < 1e-5);
  CHECK(difference("enlarged", {5, 7}, settings) < 1e-5);
  settings.filter = Filter::bicubic;
  CHECK(difference("bicubic", {41, 67}, settings) < 1e-5);
  CHECK(difference("cropped", {41, 67}, {.crop_share = 0.75, .resizes_floats = true}) < 1e-5);
}

TEST_CASE("floats have the crop and the border that bytes have") {
  const Image image = noise({23, 40});
  Preprocessing settings = Preprocessing::plain(GENERATE(1, 3));
  settings.resize = GENERATE(ResizeMode::crop, ResizeMode::stretch, ResizeMode::pad);
  settings.crop_share = GENERATE(0.8, 1.3);
  settings.mean[0] = 0.4;
  const Tensor bytes = settings.input({image}, {10, 14});
  settings.resizes_floats = true;
  CHECK(largest_difference(settings.input({image}, {10, 14}), bytes) < 1.0 / 255);
}

TEST_CASE("a JPEG is reduced as far as leaves twice the size needed, upright") {
  needs_libjpeg();
  CHECK(decoded_for(large_jpeg(), {18, 25}).pixels.size() == ImageSize(37, 51));
  CHECK(decoded_for(large_jpeg(), {19, 25}).factor == 4);
  CHECK(decoded_for(large_jpeg(), {18, 26}).factor == 4);
  CHECK(decoded_for(large_jpeg(), {72, 100}).factor == 2);
  CHECK(decoded_for(large_jpeg(), {73, 100}).pixels == decode_image(large_jpeg()));
  CHECK(decoded_for(large_jpeg(6), {25, 18}).factor == 8);
  CHECK(decoded_for(large_jpeg(6), {18, 25}).factor == 4);
  CHECK_FAILS(decoded_for(large_jpeg().substr(0, 9000), 1), "is cut short");
}

TEST_CASE("a reduced JPEG has the whole one's geometry in each orientation") {
  needs_libjpeg();
  const std::string jpeg = large_jpeg(GENERATE(range(1, 9)));
  const Image whole = decode_image(jpeg);
  const ReducedImage reduced = decoded_for(jpeg, 1);
  REQUIRE(reduced.view().size() == whole.size());
  for (const ResizeMode mode : {ResizeMode::crop, ResizeMode::stretch, ResizeMode::pad}) {
    CAPTURE(mode);
    const Preprocessing settings{.resize = mode, .filter = Filter::bicubic, .crop_share = 0.875};
    const Image expected = settings.fit(whole, 14);
    const double error = mean_difference(settings.fit(reduced.view(), 14), expected);
    CHECK(error < 1);
    CHECK(error < mean_difference(settings.fit(reduced.pixels, 14), expected) / 2);
  }
}

TEST_CASE("a model decodes files and bytes at reduced scale, unless every pixel matters") {
  needs_libjpeg();
  const TemporaryFolder folder;
  write_file(folder / "a.jpg", large_jpeg(6));
  auto model = VisionTransformer::load(fixture_path("models/vit"));
  const auto difference = [&](Preprocessing settings) {
    settings.deviation = {1, 1, 1};
    model.set_preprocessing(settings);
    const Tensor input = model.preprocess(folder / "a.jpg");
    CHECK(largest_difference(input, model.preprocess_bytes(large_jpeg(6))) == 0);
    return 255 * largest_difference(input, model.preprocess(load_image(folder / "a.jpg")));
  };
  const double in_bytes = difference({});
  const double in_floats = difference({.resizes_floats = true});
  CHECK((in_bytes > 0 && in_bytes < 4));
  CHECK((in_floats > 0 && in_floats < 4 && in_floats != in_bytes));
  CHECK(difference({.filter = Filter::nearest}) == 0);
  CHECK_FAILS(model.preprocess_bytes("text", "the upload"), "the upload is not a JPEG");
}

TEST_CASE(
    "a data set reduces JPEGs if its transform starts by resizing, and draws the same crops") {
  needs_libjpeg();
  const TemporaryFolder folder;
  create_folder(folder / "a");
  write_file(folder / "a/1.jpg", large_jpeg(7));
  const auto difference = [&](const Compose& transform) {
    const auto samples = [&](bool reduce) {
      const ImageSet set =
          load_image_set(folder.path(), {.validation_share = 0, .reduce_jpegs = reduce});
      const ImageDataset data(set.train, transform);
      const Index size = data.sample_shape().elements();
      Tensor all = Tensor::empty({8, size});
      Random random(RandomKey{3});
      for (Index i = 0; i < 8; ++i) data.read(0, random, all.values().subspan(i * size, size));
      return all;
    };
    return 255 * largest_difference(samples(true), samples(false));
  };
  const Augmentation crops{.crop_scale = 0.1, .flip = 0.5};
  for (const Compose& transform :
       {Augmentation{}.transform(Preprocessing::plain(3), 16),
        crops.transform(Preprocessing::plain(3), 16), crops.transform(Preprocessing::plain(1), 16),
        Compose(Resize(18), CenterCrop{16})}) {
    const double levels = difference(transform);
    CHECK((levels > 0 && levels < 12));
  }
  CHECK(difference({CenterCrop{64}, Resize(8)}) == 0);
}

}  // namespace vit::test
