// IDX files, MNIST folders, augmentation and the loader.

#include <numeric>

#include "support/support.hpp"

namespace vit::test {
namespace {

Path sample_folder() { return Path(VIT_SOURCE_DIR) / "data" / "mnist-sample"; }

/// An IDX file whose bytes count up from 0.
std::string idx_file(const std::vector<std::uint32_t>& sizes) {
  std::string content{0, 0, 8, static_cast<char>(sizes.size())};
  std::size_t elements = 1;
  for (const std::uint32_t size : sizes) {
    for (const int shift : {24, 16, 8, 0}) content += static_cast<char>(size >> shift);
    elements *= size;
  }
  for (std::size_t i = 0; i < std::min<std::size_t>(elements, 1000); ++i)
    content += static_cast<char>(i);
  return content;
}

void write_small_mnist(const Path& folder, char separator = '-') {
  create_folder(folder);
  for (const char* split : {"train", "t10k"}) {
    write_file(folder / text(split, "-images", separator, "idx3-ubyte"), idx_file({3, 2, 2}));
    write_file(folder / text(split, "-labels", separator, "idx1-ubyte"), idx_file({3}));
  }
}

Tensor image(const Dataset& data, Index index, RandomKey key = {}) {
  return load_batch(data, {&index, 1}, key).images;
}

}  // namespace

TEST_CASE("the bundled sample has 400 and 100 of each digit") {
  const Mnist sample = load_mnist(sample_folder());
  CHECK(sample.kind == Mnist::Kind::digits_sample);
  CHECK(sample.train.sample_shape() == Shape{1, 28, 28});
  for (const auto& [data, each] : {std::pair(sample.train, 400), std::pair(sample.test, 100)}) {
    std::vector<int> counts(10);
    for (Index i = 0; i < data.size(); ++i) ++counts.at(data.label(i));
    CHECK(counts == std::vector<int>(10, each));
  }
}

TEST_CASE("MNIST is found under each of its usual names") {
  const TemporaryFolder folder;
  write_small_mnist(folder / GENERATE(".", "raw", "MNIST/raw", "FashionMNIST/raw"),
                    GENERATE('-', '.'));
  const Mnist data = load_mnist(folder.path());
  CHECK(data.kind == Mnist::Kind::other);
  CHECK(data.test.label(2) == 2);
  check_close(image(data.train, 1), Doubles{4 / 255.0, 5 / 255.0, 6 / 255.0, 7 / 255.0}, 1);
}

TEST_CASE("a folder that is not one MNIST is refused by its cause") {
  const TemporaryFolder folder;
  CHECK_FAILS(load_mnist(folder / "none"), "there is no folder");
  CHECK_FAILS(load_mnist(folder.path()), "has no train-images-idx3-ubyte");
  write_small_mnist(folder / "MNIST/raw");
  write_small_mnist(folder / "FashionMNIST/raw");
  CHECK_FAILS(load_mnist(folder.path()), "holds several data sets");

  write_small_mnist(folder.path());
  write_file(folder / "t10k-images-idx3-ubyte", idx_file({3, 4, 4}));
  CHECK_FAILS(load_mnist(folder.path()), "2 pixels a side, but the test images have 4");
  write_file(folder / "train-labels-idx1-ubyte", idx_file({4}));
  CHECK_FAILS(load_mnist(folder.path()), "train-labels-idx1-ubyte\" has the shape [4]");
  write_file(folder / "train-images-idx3-ubyte", idx_file({4}));
  CHECK_FAILS(load_mnist(folder.path()), "not that of square images");
}

TEST_CASE("a damaged IDX file is refused by its cause") {
  const TemporaryFolder folder;
  const auto read = [&](const std::string& content) {
    write_file(folder / "file", content);
    return read_idx(folder / "file");
  };
  const std::string good = idx_file({3, 2, 2});
  CHECK_FAILS(read(""), "ends within its header");
  CHECK_FAILS(read(good.substr(0, 10)), "ends within its header");
  CHECK_FAILS(read(good.substr(0, good.size() - 1)), "it has 11 of the 12 bytes");
  CHECK_FAILS(read(good + "x"), "has more bytes than its shape [3, 2, 2] needs");
  CHECK_FAILS(read("<html>Not found</html>"), "it starts with 0x3c68746d");
  CHECK_FAILS(read(idx_file({0, 28, 28})), "claims the shape [0, 28, 28]");
  CHECK_FAILS(read(idx_file({0xffffffff, 0xffffffff, 3})),
              "claims the shape [4294967295, 4294967295, 3]");
  CHECK_FAILS(read(idx_file({4'000'000, 28, 28})), "it has 1000 of the 3136000000 bytes");

  std::string packed = file_content(sample_folder() / "t10k-images-idx3-ubyte.gz");
  CHECK_FAILS(read(packed.substr(0, packed.size() / 2)), "is cut short");
  CHECK_FAILS(read(packed.substr(0, packed.size() - 3)), "is cut short");
  packed[packed.size() - 6] ^= 1;  // in the checksum
  CHECK_FAILS(read(packed), "is damaged");
}

TEST_CASE("a larger image size pads evenly with black") {
  const GreyImages data({{1, 2, 2}, {255, 255, 0, 255}}, {{1}, {0}});
  check_close(image(data.padded_to(4), 0), Doubles{0, 0, 0, 0, 0, 1, 1, 0, 0, 0, 1, 0, 0, 0, 0, 0},
              0);
  CHECK_FAILS(data.padded_to(1), "image size 1 is smaller than the images, which have 2");
}

TEST_CASE("data sets refuse sizes, indices and warps that are out of range") {
  CHECK_FAILS(GreyImages({{1, 2, 2}, {1, 2, 3}}, {{1}, {0}}),
              "3 bytes do not fill the shape [1, 2, 2]");
  const GreyImages data({{1, 2, 2}, {1, 2, 3, 4}}, {{1}, {0}});
  CHECK_FAILS(image(data, 1), "sample 1 is out of range; there are 1");
  CHECK_FAILS(image(Subset(data, 0, 0), 0), "sample 0 is out of range");
  CHECK_FAILS(image(small_dataset(2), -1), "sample -1 is out of range");
  CHECK_FAILS(data.warped({.degrees = 2e38F}), "a rotation of 2e+38 degrees");
  CHECK_FAILS(data.warped({.zoom = 1}), "a zoom of 1");
  CHECK_FAILS(data.warped({.shift = std::nanf("")}), "a shift of nan");
}

TEST_CASE("a warp turns, zooms and shifts about the centre, within its limits") {
  // A blob whose centre of mass is 6 pixels right of the image's.
  ByteArray pixels{{1, 27, 27}, std::vector<std::uint8_t>(729)};
  for (int i = 0; i < 25; ++i) pixels.bytes[(11 + i / 5) * 27 + 17 + i % 5] = 255;
  const GreyImages data(pixels, {{1}, {0}});
  const auto largest_move = [&](const RandomAffine& warp) {
    std::pair<double, double> largest;
    for (std::uint64_t key = 0; key < 200; ++key) {
      const Doubles values = doubles(image(data.warped(warp), 0, RandomKey{key}));
      const double mass = std::accumulate(values.begin(), values.end(), 0.0);
      double x = 0;
      double y = 0;
      for (int row = 0; row < 27; ++row) {
        for (int column = 0; column < 27; ++column) {
          x += values[row * 27 + column] * (column - 19) / mass;
          y += values[row * 27 + column] * (row - 13) / mass;
        }
      }
      largest = {std::max(largest.first, std::abs(x)), std::max(largest.second, std::abs(y))};
    }
    return Tensor::from({static_cast<float>(largest.first), static_cast<float>(largest.second)});
  };
  constexpr double kSampling = 0.05 * 0x1p23;  // 200 draws come within 5% of a limit
  check_close(largest_move({.shift = 3}), Doubles{3, 3}, kSampling);
  check_close(largest_move({.zoom = 0.25F}), Doubles{1.5, 0}, kSampling);
  check_close(largest_move({.degrees = 30}), Doubles{6 - 6 * std::sqrt(0.75), 3}, kSampling);
  for (const float move : largest_move({.bend = 1}).to_vector())
    CHECK((move > 0.6F && move < 1.1F));
}

TEST_CASE("the loader gives each sample once an epoch, in a new order, and keeps the short batch") {
  std::vector<std::int32_t> numbers(10);
  std::iota(numbers.begin(), numbers.end(), 0);
  const TensorDataset data(
      Tensor::from(std::vector<float>(numbers.begin(), numbers.end()), {10, 1}), numbers);
  const auto epoch = [](DataLoader& loader) {
    std::vector<std::int32_t> seen;
    std::vector<Index> sizes;
    for (const auto& [images, labels] : loader) {
      CHECK(as_labels(images) == labels.to_vector<std::int32_t>());
      sizes.push_back(images.dim(0));
      for (const std::int32_t label : labels.values<std::int32_t>()) seen.push_back(label);
    }
    CHECK(sizes == std::vector<Index>{4, 4, 2});
    return seen;
  };

  DataLoader loader(data, {.batch_size = 4, .seed = 1});
  const std::vector<std::int32_t> first = epoch(loader);
  CHECK(std::is_permutation(first.begin(), first.end(), numbers.begin(), numbers.end()));
  CHECK(epoch(loader) != first);
  loader.set_epoch(0);
  CHECK(epoch(loader) == first);
  DataLoader other_seed(data, {.batch_size = 4, .seed = 2});
  CHECK(epoch(other_seed) != first);
  DataLoader in_order(data, {.batch_size = 4, .shuffle = false});
  CHECK(epoch(in_order) == numbers);
}

TEST_CASE("a sample's augmentation depends on the key, and not on its batch") {
  const GreyImages data = load_mnist(sample_folder()).test.warped({.degrees = 20});
  const std::vector<Index> indices{5, 9};
  const std::vector<float> in_a_batch =
      load_batch(data, indices, RandomKey{1}).images.slice(1, 2).to_vector();
  CHECK(image(data, 9, RandomKey{1}).to_vector() == in_a_batch);
  CHECK(image(data, 9, RandomKey{2}).to_vector() != in_a_batch);
}

}  // namespace vit::test
