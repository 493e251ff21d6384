// The header-only form, from two source files: each definition must be inline, and both files must
// see one registry, one pool and one random stream.

#include <iostream>

// A user's own Eigen, and stb with settings of its own: here before vit, in the other file after.
#define STB_IMAGE_IMPLEMENTATION
#define STBI_ONLY_PNM
#include <Eigen/Core>
#include <nlohmann/json.hpp>
#include <stb_image.h>
// Names that both libraries have, as many programs bring them in.
using namespace Eigen;  // NOLINT(google-build-using-namespace)

#include <vit/vit.hpp>

vit::Tensor draw_in_other_file();
float users_eigen_product();
bool users_stb_reads(const std::string& bytes);
vit::Tensor train_save_load_and_run(vit::VisionTransformer& model, const vit::Tensor& images,
                                    const vit::Path& folder);

int main(int /*argc*/, char** argv) try {
  vit::manual_seed(5);
  const vit::Tensor here = vit::Tensor::randn({4});
  vit::manual_seed(5);
  const vit::Tensor there = draw_in_other_file();
  vit::require(here.device() == there.device(), "the files have a CPU each");
  vit::require(here.to_vector() == there.to_vector(), "the files have a random stream each");

  const std::string png = vit::encode_png(vit::Image({2, 3}));
  vit::require(vit::decode_image(png).width() == 3, "the user's settings changed vit's stb");
  vit::require(users_stb_reads("P5 1 1 255 x") && !users_stb_reads(png),
               "vit's settings changed the user's stb");

  vit::require(users_eigen_product() == 20 && Vector2f(3, 4).norm() == 5,
               "the user's Eigen is wrong");
  vit::require(nlohmann::json::parse("[7]")[0] == 7, "the user's JSON library is wrong");

  vit::VisionTransformer model({.image_size = 8,
                                .patch_size = 4,
                                .num_classes = 2,
                                .embed_dim = 8,
                                .depth = 1,
                                .num_heads = 2});
  const vit::Tensor images = vit::Tensor::randn({2, 3, 8, 8});
  const vit::Tensor logits = train_save_load_and_run(model, images, argv[1]);
  vit::require(logits.to_vector() == model.forward(images).to_vector(), "the loaded model differs");
  vit::require(vit::argmax(logits).to_vector<std::int32_t>() == std::vector{1, 0},
               "the model did not learn");
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
