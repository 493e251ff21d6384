// Decoding and changing images, against what Pillow and torchvision gave.

#include "support/images.hpp"

#include <fstream>
#include <set>

#include <zlib.h>

namespace vit::test {
namespace {

std::uint64_t checksum(const Image& image) {
  return crc32_z(0, image.bytes().data(), image.bytes().size());
}

Image apply(const std::string& operation, Image image, std::istream& arguments) {
  Random unused(RandomKey{});
  const auto next = [&]<class T>(T value) {
    arguments >> value;
    return value;
  };
  if (operation == "resize" || operation == "center_crop") {
    const ImageSize size{next(Index{}), next(Index{})};
    if (operation == "center_crop") return CenterCrop{size}(image, unused);
    return Resize(size.height, size.width,
                  from_name<Filter>(next(std::string{})).value_or(Filter{}))(image, unused);
  }
  if (operation == "short_side") return Resize(next(Index{}))(image, unused);
  if (operation == "rotate") return rotate(image, next(0.0));
  if (operation == "flip") return flip_horizontally(image);
  if (operation == "grey") return Grayscale{}(image, unused);
  if (operation == "brightness") adjust_brightness(image, next(0.0F));
  if (operation == "contrast") adjust_contrast(image, next(0.0F));
  if (operation == "saturation") adjust_saturation(image, next(0.0F));
  return image;
}

}  // namespace

TEST_CASE("resize, crop, rotation and jitter give Pillow's bytes") {
  std::ifstream cases(fixture_path("pictures/operations.txt"));
  int count = 0;
  for (std::string line; std::getline(cases, line); ++count) {
    CAPTURE(line);
    std::istringstream words(line);
    std::string operation;
    ImageSize size;
    int channels = 0;
    words >> operation >> size.height >> size.width >> channels;
    const Image result =
        apply(operation, noise(size, channels == 1 ? PixelFormat::grey : PixelFormat::rgb), words);
    std::uint64_t expected = 0;
    words >> expected;
    CHECK(checksum(result) == expected);
  }
  CHECK(count > 100);
}

TEST_CASE("a window of a resize is the crop of the whole one") {
  Random random(RandomKey{GENERATE(range(0U, 30U))});
  const auto size = [&] { return ImageSize(1 + random.below(90), 1 + random.below(90)); };
  const Image image = noise(size(), PixelFormat::bgra);
  const ImageSize to = size();
  const Box window{random.below(60) - 20, random.below(60) - 20, size()};
  const auto filter = static_cast<Filter>(random.below(4));
  CHECK(resize(image, to, filter, window) == crop(resize(image, to, filter), window));
}

TEST_CASE("the hue turns as it does in torchvision") {
  Image image = load_image(fixture_path("pictures/rgb.png"));
  adjust_hue(image, -0.3F);
  CHECK(largest_difference(image, fixture("pictures/pixels").at("hue")) < 0.7);
}

TEST_CASE(
    "every kind of file gives Pillow's pixels, upright, and none gives others when cut short") {
  NamedTensors expected = fixture("pictures/pixels");
  expected.erase("hue");
  for (const auto& [name, pixels] : expected) {
    CAPTURE(name);
    const std::string bytes = file_content(fixture_path("pictures/" + name));
    // Two JPEG decoders round in the transform, the upsampling and the colours.
    CHECK(largest_difference(decode_image(bytes), pixels) <= (name.ends_with("jpg") ? 3 : 0));
    check_cuts_of(bytes);
  }
}

TEST_CASE("all of PngSuite gives Pillow's pixels") {
  const Path folder = public_data("pngsuite");
  std::ifstream cases(fixture_path("pictures/pngsuite.txt"));
  int count = 0;
  std::uint64_t expected = 0;
  for (std::string name; cases >> name >> expected; ++count) {
    CAPTURE(name);
    CHECK(checksum(load_image(folder / name)) == expected);
  }
  CHECK(count == 161);
}

TEST_CASE("a photo comes out upright from each of the eight orientations") {
  const Path folder = public_data("exif");
  const Image upright = load_image(folder / "Landscape_1.jpg");
  const double mirrored = mean_difference(upright, flip_horizontally(upright));
  CHECK(mean_difference(upright, load_image(folder / text("Landscape_", GENERATE(range(2, 9)),
                                                          ".jpg"))) < mirrored / 10);
}

TEST_CASE("a file that is no image, is damaged or is too large is refused by its cause") {
  CHECK_FAILS(decode_image(""), "is empty");
  CHECK_FAILS(decode_image("RIFF....WAVE"), "is not a JPEG, PNG, BMP, GIF, WebP, TIFF, HEIC or");
  CHECK_FAILS(load_image("no such.png"), "\"no such.png\": No such file");
  std::string png = file_content(fixture_path("pictures/rgb.png"));
  png[png.size() / 2] ^= 1;
  CHECK_FAILS(decode_image(png), "does not match its checksum");
  std::string gif = file_content(fixture_path("pictures/animated.gif"));
  CHECK_FAILS(decode_image(gif.replace(6, 4, "\xff\x4f\xff\x4f")), "20479 by 20479 pixels");
  const std::string jpeg = file_content(fixture_path("pictures/baseline.jpg"));
  CHECK_FAILS(decode_image(jpeg.substr(0, jpeg.find("\xff\xda")) + "\xff\xd9"), "has no pixels");
  std::string cmyk = file_content(fixture_path("pictures/cmyk.jpg"));
  CHECK_FAILS(decode_image(cmyk.replace(cmyk.find("Adobe"), 1, "_")), "no Adobe marker");
}

TEST_CASE("images survive PNG in every format, and views check their sizes") {
  const auto format = static_cast<PixelFormat>(GENERATE(range(0, 5)));
  const Image image = noise({7, 9}, format);
  CHECK(decode_image(encode_png(image), format) == image);
  CHECK_FAILS(ImageView(image.row(0), 9, 7, 8, format), "a stride of 8");
  CHECK_FAILS(ImageView(nullptr, 9, 7), "null");
  CHECK_FAILS(ImageView(image.row(0), 0, 7), "0 by 7 pixels");
  CHECK_FAILS(image.view().part({1, 0, {7, 9}}), "leaves the image");
}

TEST_CASE("random crops and erased boxes have torchvision's sizes and places") {
  Random random(RandomKey{1});
  const RandomResizedCrop cropper{8, {0.1, 0.4}};
  std::set<Index> lefts;
  double area = 0;
  double log_ratio = 0;
  int erased = 0;
  for (int i = 0; i < 2000; ++i) {
    const Box box = cropper.choose({200, 300}, random);
    REQUIRE((box.top + box.size.height <= 200 && box.left + box.size.width <= 300));
    lefts.insert(box.left);
    area += static_cast<double>(box.size.height * box.size.width) / (200 * 300) / 2000;
    log_ratio +=
        std::log(static_cast<double>(box.size.width) / static_cast<double>(box.size.height)) / 2000;

    std::vector<float> ones(2 * 30 * 30, 1);
    RandomErasing{0.25}({ones, 2, 30}, random);
    const auto zeros = static_cast<double>(std::count(ones.begin(), ones.end(), 0.0F)) / 1800;
    REQUIRE((zeros == 0 || (zeros > 0.01 && zeros < 0.37)));
    erased += zeros > 0 ? 1 : 0;
  }
  CHECK(std::abs(area - 0.25) < 0.01);
  CHECK(std::abs(log_ratio) < 0.015);
  CHECK((*lefts.begin() == 0 && *lefts.rbegin() > 200));
  CHECK(std::abs(erased - 500) < 70);
  // No box of that area fits a strip, so it gets the widest one in its middle.
  const Box middle = cropper.choose({3, 1000}, random);
  CHECK((middle.left == 498 && middle.size == ImageSize(3, 4)));
}

TEST_CASE("transforms compose in order, and floats come last") {
  const Image image = noise({6, 9});
  const Compose steps{CenterCrop{4}, RandomHorizontalFlip{1}, Normalize{{0.5, 0, 0}, {2, 1, 1}}};
  const Tensor sample = steps(image);
  CHECK(sample.shape() == Shape{3, 4, 4});
  CHECK(*sample.data() == (static_cast<float>(image.row(1)[5 * 3]) / 255 - 0.5F) / 2);
  CHECK_FAILS(Compose(RandomErasing{}, CenterCrop{4}), "cannot follow one on floats");
  CHECK_FAILS(Augmentation{.flip = 2}.transform({}, 8), "flip must be between 0 and 1");
}

TEST_CASE("stretch and pad keep an image's edges, and crop does not, also in training") {
  Image wide({20, 80});
  for (Index y = 0; y < 20; ++y) std::fill_n(wide.row(y), 3 * 22, 255);
  const auto mode = GENERATE(ResizeMode::crop, ResizeMode::stretch, ResizeMode::pad);
  const Augmentation augmentation{.crop_scale = GENERATE(1.0, 0.9)};
  const Tensor sample = augmentation.transform(Preprocessing::plain(3, mode), 16)(wide);
  CHECK((std::ranges::max(sample.to_vector()) > 0.9F) == (mode != ResizeMode::crop));
}

TEST_CASE("a digit on shaded paper, a chalk board or nothing at all comes to MNIST's form") {
  const Mnist data = load_mnist(fixture_path("../../data/mnist-sample"));
  const Index index = GENERATE(range(0, 10));
  Image original(28, PixelFormat::grey);
  const std::vector<float> values = load_batch(data.test, {&index, 1}).images.to_vector();
  std::transform(values.begin(), values.end(), original.row(0),
                 [](float value) { return std::lround(255 * value); });
  CHECK(to_mnist_form(original) == original);

  const Image ink = resize(original, 200, Filter::bicubic, {-30, -170, {300, 400}});
  Image paper(ink.size(), PixelFormat::grey);
  Image board = paper;
  Image drawing(ink.size(), PixelFormat::rgba);
  for (std::size_t i = 0; i < ink.bytes().size(); ++i) {
    const std::size_t light = 230 - i % 400 / 5 + i * i % 7;
    const std::size_t dark = i == 9000 ? 255 : ink.bytes()[i];  // a speck
    paper.bytes()[i] = static_cast<std::uint8_t>(light * (300 - dark) / 300);
    board.bytes()[i] = static_cast<std::uint8_t>(40 + dark * 2 / 3);
    drawing.bytes()[4 * i + 3] = ink.bytes()[i];
  }
  const double from_blank = mean_difference(original, Image(28, PixelFormat::grey));
  for (const Image& image : {paper, board, drawing})
    CHECK(mean_difference(to_mnist_form(image), original) < 0.6 * from_blank);
  CHECK_FAILS(to_mnist_form(Image(50)), "shows no digit");
}

}  // namespace vit::test
