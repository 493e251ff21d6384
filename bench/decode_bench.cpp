// Times loading image files as a model's input on one core, for bench/peers/decode.py.

#include <chrono>
#include <cmath>
#include <iostream>
#include <numeric>

#include <vit/vit.hpp>

#include "common/program.hpp"

namespace {

double cosine(const std::vector<float>& a, const std::vector<float>& b) {
  const auto dot = [](const std::vector<float>& x, const std::vector<float>& y) {
    return std::inner_product(x.begin(), x.end(), y.begin(), 0.0);
  };
  return dot(a, b) / std::sqrt(dot(a, a) * dot(b, b));
}

int run(CLI::App& app, int argc, char** argv) {
  vit::Path model_folder;
  vit::Path folder;
  bool every_pixel = false;
  bool compares = false;
  examples::add_path(app, "model", model_folder, "A model's folder")->required();
  examples::add_path(app, "folder", folder, "Of images")->required();
  app.add_flag("--full", every_pixel, "Decode every pixel");
  app.add_flag("--cosines", compares,
               "Print instead each image's cosine between the embeddings from both decodings");
  app.parse(argc, argv);

  vit::Skipped skipped;
  const std::vector<vit::Path> files = vit::find_images(folder, skipped);
  vit::require(!files.empty(), "there are no images in ", folder);
  const auto model = vit::VisionTransformer::load(model_folder);
  const auto input = [&](const vit::Path& file, bool full) {
    return full ? model.preprocess(vit::load_image(file)) : model.preprocess(file);
  };
  if (compares) {
    std::cout.precision(7);
    for (const vit::Path& file : files) {
      const auto embedding = [&](bool full) { return model.embed(input(file, full)).to_vector(); };
      std::cout << cosine(embedding(false), embedding(true)) << '\n';
    }
    return 0;
  }
  for (int pass = 0; pass < 4; ++pass) {
    const auto start = std::chrono::steady_clock::now();
    for (const vit::Path& file : files) input(file, every_pixel);
    const std::chrono::duration<double, std::milli> spent =
        std::chrono::steady_clock::now() - start;
    if (pass > 0) std::cout << spent.count() / static_cast<double>(files.size()) << '\n';
  }
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  return examples::run_program(
      "decode_bench", "Prints the milliseconds an image takes, for three passes over a folder.",
      argc, argv, run);
}
